"""Prompts as people keep them: in lists, text files, tables and folders."""

import itertools
import json
import os
from collections.abc import Iterable, Mapping, Sized
from pathlib import Path
from typing import Any

import torch

from workbench.core import files
from workbench.core.errors import InputError, one_line
from workbench.inputs import audio
from workbench.inputs.datasets import as_dataset, tables
from workbench.inputs.datasets.items import Item, ItemDataset
from workbench.inputs.reading import lines_of, text_of

_MOST_FROM_A_STREAM = 100_000


def items_of(given: Any, takes_sound: bool) -> list[Item]:
    """Return an item for each prompt. A text in a list names a file only if the model takes sound."""
    if is_path(given, takes_sound):
        items = _read(files.existing(given))
    elif isinstance(given, ItemDataset):
        items = given.items
    else:
        listed = [Path(x) if _names_a_sound(x, takes_sound) else x for x in _listed(given)]
        items = [Item(x, None, f"Prompt {n} ({one_line(source_of(x), 40)!r})") for n, x in enumerate(listed)]
    if not items:
        raise InputError("There are no prompts.")
    return [Item("\n".join(x.content), x.label, x.place) if _is_row(x.content) else x for x in items]


def _listed(given: Any) -> list[Any]:
    if not isinstance(given, Iterable) or isinstance(given, Mapping):
        raise InputError(f"Prompts are a list of texts or a path, not a {type(given).__name__}.")
    if isinstance(given, str) or is_conversation(given):
        return [given]
    if isinstance(given, Sized):
        return list(given)
    listed = list(itertools.islice(given, _MOST_FROM_A_STREAM + 1))
    if len(listed) > _MOST_FROM_A_STREAM:
        raise InputError(
            f"The prompts did not end after {_MOST_FROM_A_STREAM:,}. Take some with itertools.islice, or pass a list."
        )
    return listed


def _names_a_sound(given: Any, takes_sound: bool) -> bool:
    may_be_a_path = isinstance(given, os.PathLike) or (takes_sound and isinstance(given, str))
    return may_be_a_path and audio.is_audio(str(given))


def _is_row(content: Any) -> bool:
    return isinstance(content, tuple) and all(isinstance(cell, str) for cell in content)


def is_path(given: Any, takes_sound: bool) -> bool:
    if not isinstance(given, str):
        return isinstance(given, os.PathLike)
    if audio.is_audio(given):
        return takes_sound or os.path.isfile(given)
    return given.lower().endswith((".txt", *tables.SUFFIXES)) or os.path.isdir(given)


def _read(path: Path) -> list[Item]:
    if path.is_dir() or audio.is_audio(path):
        found = sorted(path.iterdir()) if path.is_dir() else [path]
        return [Item(x, None, x.name) for x in found if audio.is_audio(x) and not x.name.startswith(".")]
    if path.suffix.lower() == ".jsonl" and '"messages"' in "".join(lines_of(path)[:1]):
        return _lines(path, _messages)
    if path.suffix.lower() in tables.SUFFIXES:
        return tables.read_prompts(path).items
    return data.items if isinstance(data := as_dataset(path), ItemDataset) else _lines(path, str.strip)


def _lines(path: Path, read: Any) -> list[Item]:
    lines = enumerate(text_of(path).split("\n"), 1)
    return [Item(read(x), None, f"Line {n} of {path.name} ({one_line(x, 40)!r})") for n, x in lines if x.strip()]


def _messages(line: str) -> Any:
    try:
        return json.loads(line)["messages"]
    except (ValueError, KeyError, TypeError):
        raise InputError(f'This line is not a JSON object with "messages": {one_line(line, 60)}') from None


def is_conversation(content: Any) -> bool:
    return isinstance(content, list) and bool(content) and isinstance(content[0], Mapping)


def is_text(content: Any) -> bool:
    return isinstance(content, str) or is_conversation(content)


def source_of(content: Any) -> str:
    if is_conversation(content):
        return str(content[-1].get("content"))
    return (
        one_line(str(content.tolist() if content.ndim == 1 else "features"))
        if torch.is_tensor(content)
        else str(content)
    )
