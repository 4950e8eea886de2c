"""Labelled data that streams: tables, class folders, CoNLL, SQuAD and COCO files, and data loaders."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils import data as torch_data

from workbench.core import files
from workbench.core.errors import InputError
from workbench.core.tasks import task_named
from workbench.inputs.datasets import coco, conll, folders, squad, table_files, tables, typed_tables
from workbench.inputs.datasets.base import Dataset
from workbench.inputs.datasets.columns import Names
from workbench.inputs.datasets.items import Item, ItemDataset
from workbench.inputs.datasets.streams import StreamDataset
from workbench.inputs.reading import FILE_KINDS, lines_of
from workbench.loaders import load

_LARGEST_BATCH = 10**7


def dataset(
    source: Any,
    model: Any = None,
    *,
    inputs: str | Sequence[str] | None = None,
    label: str | Sequence[str] | None = None,
    group: str | None = None,
    batch_size: int | None = None,
    limit: int | None = None,
) -> Dataset:
    """Open data for `compare`, `calibrate`, `explain` and `repair`. Iterating gives `(inputs, labels)` batches.

    source: a table of texts, features or file paths, as a DataFrame, a Hugging Face dataset, CSV, TSV, JSONL, Parquet
        or Excel; a folder with one subfolder for each class; CoNLL; SQuAD or COCO JSON; a DataLoader or other
        re-iterable of `(inputs, labels)`. Without labels: a .txt file, a folder of pictures, or a list of texts.
    model: whose preprocessing and class names apply; by default, the model that it is used with.
    inputs, label: a table's columns, where that is not clear. `label=""` says that there is none.
    group: the column whose items belong together, such as a query's or a patient's. Intervals resample the groups.
    limit: take only the first items.
    """
    for name, value in (("batch_size", batch_size), ("limit", limit)):
        if value is not None and not (isinstance(value, int) and value > 0):
            raise InputError(f"{name} is a whole number above 0, not {value!r}.")
    if batch_size is not None and batch_size > _LARGEST_BATCH:
        raise InputError(f"batch_size is at most {_LARGEST_BATCH:,}, not {batch_size:,}.")
    made: Dataset
    if isinstance(source, str | os.PathLike):
        made = _from_path(path := files.existing(source), inputs, label, group)
        made.read_from = str(path)
    elif typed_tables.is_frame(source):
        made = tables.read(typed_tables.of_frame(source), inputs, label, group)
    elif typed_tables.is_hugging_face(source):
        made = tables.read(typed_tables.of_hugging_face(source, limit), inputs, label, group)
    elif isinstance(source, list) and source and all(isinstance(text, str) for text in source):
        made = ItemDataset("the texts", [Item((text,), None, f"text {n}") for n, text in enumerate(source)])
    elif isinstance(source, Iterator):
        raise InputError("A generator can be read only once. Pass a DataLoader or a list of its batches.")
    elif _is_iterable(source):
        made = StreamDataset(source, label, group)
    else:
        kinds = "a path, a DataFrame, a Hugging Face dataset, a DataLoader or a list of batches"
        raise InputError(f"A dataset is {kinds}, not a {type(source).__name__}.")
    if group is not None and not made.has_queries:
        raise InputError(f"group= names a column, and {made.name} is no table.")
    made.batch_size, made.limit, made.model = batch_size, limit, None if model is None else load(model)
    if made.model:
        made.check_labels(made.model, task_named(made.model.task).needs)
    return made


def _from_path(path: Path, inputs: Names, label: Names, group: str | None) -> ItemDataset:
    suffix = path.suffix.lower()
    if path.is_dir():
        return folders.read(path)
    if suffix in tables.SUFFIXES or conll.is_conll(path) or table_files.is_json_table(path):
        return tables.read(tables.of_file(path), inputs, label, group)
    if squad.is_squad(path):
        return tables.read(squad.read(path), inputs, label, group)
    if suffix == ".json":
        return coco.read(path)
    if suffix == ".txt":
        return ItemDataset(path.name, [Item((x,), None, f"text {n}") for n, x in enumerate(lines_of(path), 1)])
    raise InputError(f"{path.name} is no dataset. {FILE_KINDS}")


def _is_iterable(source: Any) -> bool:
    one_call = torch.Tensor | np.ndarray | Mapping | str | bytes
    return isinstance(source, Iterable | torch_data.Dataset) and not isinstance(source, one_call)


def as_dataset(given: Any, *, for_a_task: bool = False) -> Dataset | None:
    """Return the dataset that `given` stands for, or None if it is the inputs of one call.

    A .txt file, a flat folder and a list are one call, unless a task is named.
    """
    if isinstance(given, Dataset):
        return given
    if isinstance(given, str | os.PathLike):
        path = Path(given).expanduser()
        if path.is_dir():
            is_data = for_a_task or folders.has_classes(path)
        else:
            suffix = path.suffix.lower()
            is_data = suffix in (*tables.SUFFIXES, ".json") or (
                suffix == ".txt" and (for_a_task or conll.is_conll(path))
            )
    elif typed_tables.is_frame(given) or typed_tables.is_hugging_face(given):
        is_data = True
    elif isinstance(given, list | tuple):
        is_data = for_a_task and isinstance(given, list) and all(isinstance(x, str) or _is_pair(x) for x in given)
    else:
        is_data = isinstance(given, torch_data.DataLoader | torch_data.Dataset) or (for_a_task and _is_iterable(given))
    return dataset(given) if is_data else None


def _is_pair(batch: Any) -> bool:
    return isinstance(batch, list | tuple) and len(batch) == 2
