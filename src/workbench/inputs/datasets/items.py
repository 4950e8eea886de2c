"""A dataset whose items are known in advance: texts, files or rows of numbers, each with its label."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from workbench.core.errors import InputError, WorkbenchError
from workbench.core.files import FilePath
from workbench.core.tasks import DataNeeds
from workbench.inputs import audio, reading
from workbench.inputs.datasets import labels as label_texts
from workbench.inputs.datasets import masks, windows
from workbench.inputs.datasets.base import Batch, Dataset, fixed_batch_size
from workbench.inputs.datasets.features import features
from workbench.inputs.datasets.labels import Classes
from workbench.inputs.datasets.rows import FrameRow
from workbench.loaders.model import Model
from workbench.loaders.tasks import transformers_config

_FEWEST_BATCHES = 8  # so that some can be set aside, to calibrate on or to check a repair
_Prepared = tuple[Sequence[int], Any, list[Any] | None]  # the item in each row, the inputs, and `Batch.details`


@dataclass(slots=True)
class Item:
    content: Any  # a Path; a tuple of a row's cells, which are texts or numbers; a FrameRow of features; or a prompt
    label: Any  # as it is written, which may be a list, or the Path of a mask; None if there is none
    place: str  # where to find it, for messages
    group: str | None = None
    words: list[str] | None = None  # if its text was given as a list of them

    @property
    def source(self) -> str:
        if isinstance(self.content, FrameRow):
            return str(self.content)
        return FilePath(self.content) if isinstance(self.content, Path) else " | ".join(map(str, self.content))

    def texts(self) -> tuple[str, ...]:
        """Return its cells, for a model that reads them as a text or a pair of texts."""
        if isinstance(self.content, Path) or not all(isinstance(cell, str) for cell in self.content):
            raise InputError(f"{self.place} has a path or a list where the model needs a text, or a list of its words.")
        if len(self.content) > 2:
            raise InputError(
                f"{self.place} has {len(self.content)} inputs, where the model reads a text or a pair of them. "
                "Choose the columns with wb.inputs.dataset(inputs=), or --column."
            )
        if not all(cell.strip() for cell in self.content):
            raise InputError(f"{self.place} has nothing in one of its texts.")
        return self.content


class ItemDataset(Dataset):
    def __init__(self, name: str, items: list[Item]) -> None:
        super().__init__(name)
        if not items:
            raise InputError(f"There are no items in {name}.")
        self._items = items
        self.label_names: list[str] = []  # of the classes that its labels count, or of the columns that hold them
        self.has_pairs = isinstance(items[0].content, tuple) and len(items[0].content) == 2
        sharing = Counter(str(item.content[0]) for item in items if self.has_pairs).values()
        self.has_queries = items[0].group is not None or 2 * sum(n for n in sharing if n > 1) > len(items)

    @property
    def items(self) -> list[Item]:
        return self._items[: self.limit]

    def __len__(self) -> int:
        """Count the items, and not the batches."""
        return len(self.items)

    def __repr__(self) -> str:
        kind = "unlabelled" if self._items[0].label is None else "labelled"
        return f"<Dataset: {self.name}, {len(self):,} {kind} items>"

    def check_labels(self, model: Model, needs: DataNeeds) -> None:
        self._labels(model, needs)

    def class_names(self, model: Model) -> list[str]:
        return model.class_names or self.label_names

    def frame(self, model: Model) -> Any:
        """Return the inputs of all the rows as a DataFrame, whose index names their places."""
        import pandas as pd

        return pd.DataFrame([item.content for item in self._items], [item.place for item in self._items])

    def _labels(self, model: Model | None, needs: DataNeeds) -> list[Any]:
        """Read the labels as the task needs them. They become numbers if they are numbers or class names."""
        written, names = [item.label for item in self.items], self.label_names
        if needs.labels == "unused":
            return [None] * len(written)
        if not isinstance(written[0], str | list) or needs.labels == "texts":
            return written
        places, classes = [item.place for item in self.items], Classes(self.class_names(model) if model else [])
        if needs.labels == "values":
            return [np.float64(x[0]) if len(x) == 1 else np.array(x) for x in map(label_texts.values, written, places)]
        if needs.labels == "tags":
            return [label_texts.tags(x, place, classes, names) for x, place in zip(written, places, strict=True)]
        if needs.labels == "sets":  # a limit must not change how they are read
            every = [item.label for item in self._items], [item.place for item in self._items]
            return label_texts.class_sets(*every, classes, names)[: self.limit]
        for item in self._items:
            if item.label == "" or (isinstance(item.label, list) and needs.labels == "classes"):
                raise InputError(f"{item.place} has {'a list' if item.label else 'nothing'} where one label is needed.")
        if any(isinstance(label, list) for label in written):
            return _as_numbers_if_possible(written)
        counted = classes.are_counted_by(item.label for item in self._items)
        if classes.has_all(names):  # the data may number the classes otherwise than the model
            written, counted = [label_texts.by_name(label, names) for label in written], False
        return classes.numbers(written, places, counted=counted, classes_only=needs.labels == "classes")

    def batches(self, model: Model | None, needs: DataNeeds) -> Iterator[Batch]:
        items, labels = self.items, self._labels(model, needs)
        usual = _usual_batch_size(items[0], model, needs)
        size = self.batch_size or fixed_batch_size(model) or min(usual, math.ceil(len(items) / _FEWEST_BATCHES))
        groups = [item.group for item in items]
        if needs.queries and groups[0] is None and self.has_pairs and model and model.tokenizer:
            groups = [item.content[0] for item in items]
        if needs.texts != "whole":
            prepared = self._windows(size, model, needs)
        else:
            keeps_together = needs.queries and groups[0] is not None
            prepared = self._whole(self._spans(groups if keeps_together else range(len(items)), size), model, needs)
        for numbers, inputs, details in prepared:
            are_pictures = isinstance(first := items[numbers[0]].content, Path) and reading.is_picture(first)
            sizes: list[Any] = reading.picture_sizes(inputs) if are_pictures else [()] * len(numbers)
            made = [self._label(labels[n], items[n], size_, model) for n, size_ in zip(numbers, sizes, strict=True)]
            batch = Batch(inputs, _together(made), len(numbers), [items[n].source for n in numbers], details=details)
            batch.groups = None if groups[0] is None else [groups[n] for n in numbers]
            yield batch

    def _spans(self, keys: Sequence[Any], size: int) -> Iterator[range]:
        """Cut rows into batches. Unless the user chose their size, a run of equal keys is cut only if it is longer."""
        start = 0
        while start < len(keys):
            end = min(start + size, len(keys))
            if not self.batch_size and end < len(keys):
                end = next((x for x in range(end, start, -1) if keys[x] != keys[x - 1]), end)
            yield range(start, end)
            start = end

    def _whole(self, spans: Iterator[range], model: Model | None, needs: DataNeeds) -> Iterator[_Prepared]:
        """Files of different shapes make separate batches."""
        items, of_files = self._items, isinstance(self._items[0].content, Path)
        frame = self.frame(model) if model and model.tokenizer is None and not of_files else None
        for span in spans:
            if model and frame is not None:
                yield span, features(frame.iloc[span.start : span.stop], model), None
            elif not of_files:
                rows = [items[n].texts() for n in span]
                yield (
                    span,
                    reading.text([x if len(x) > 1 else x[0] for x in rows], model),
                    rows if needs.queries else None,
                )
            elif model and model.preprocess_together:
                yield span, model.preprocess_together([_read(items[n], reading.upright_rgb) for n in span]), None
            else:
                tensors = {n: _read(items[n], lambda path: _tensor(path, model, needs)) for n in span}
                for _, alike in itertools.groupby(tensors.items(), lambda pair: pair[1].shape):
                    numbers, stacked = zip(*alike, strict=True)
                    yield numbers, torch.stack(stacked), None

    def _windows(self, size: int, model: Model | None, needs: DataNeeds) -> Iterator[_Prepared]:
        """Each window of a long text is a row of its own, which the task joins with the others again."""
        if model is None or not getattr(model.tokenizer, "is_fast", False):
            raise InputError("This task needs a fast tokenizer: load the model from hf://owner/name, or set its own.")
        for span in self._spans(range(len(self)), size):
            parts = [part for n in span for part in _tokenized(n, self._items[n], model, needs)]
            numbers: list[Any] = [part.window.item for part in parts]
            for rows in self._spans(numbers, size):
                yield numbers[rows.start : rows.stop], *windows.batch_of(parts[rows.start : rows.stop], model)

    def _label(self, label: Any, item: Item, size: tuple[int, ...], model: Model | None) -> Any:
        """Return an item's label for a batch. `size` is the height and width of the prepared picture."""
        if not isinstance(label, Path):
            return label
        return _read(item, lambda picture: masks.read(label, picture, model))


def _usual_batch_size(item: Item, model: Model | None, needs: DataNeeds) -> int:
    if needs.small_batches:
        return 2 if model and model.preprocess_together else 1
    if isinstance(item.content, Path):
        return 16
    if model and model.tokenizer is None and all(isinstance(cell, str) for cell in item.content):
        return 1024  # of rows of features, which cost a model little
    config = model and transformers_config(model)
    if needs.padding_token and config and getattr(config, "pad_token_id", 0) is None:
        return 1
    return 32


def _together(labels: list[Any]) -> Any:
    if labels[0] is None:
        return None
    if isinstance(labels[0], np.ndarray | np.float64) and len({x.shape for x in labels}) == 1:
        return torch.from_numpy(np.array(labels))
    if isinstance(labels[0], torch.Tensor) and labels[0].is_floating_point() and len({x.shape for x in labels}) == 1:
        return torch.stack(labels)
    return torch.tensor(labels) if isinstance(labels[0], int | float) else labels


def _as_numbers_if_possible(lists: list[Any]) -> list[Any]:
    try:
        return [torch.tensor(label_texts.values(label, "")) for label in lists]
    except InputError:
        return lists


def _tokenized(number: int, item: Item, model: Model, needs: DataNeeds) -> list[windows.Tokenized]:
    texts = item.texts()
    if len(texts) != (2 if needs.texts == "passages" else 1):
        wanted = "two texts, a question and then its passage" if needs.texts == "passages" else "one text"
        raise InputError(f"{item.place} must have {wanted}. Choose with wb.inputs.dataset(inputs=), or --column.")
    if needs.texts == "passages":
        return windows.of_passage(number, texts[0], texts[1], model)
    words = item.words or (windows.words_of(texts[0], model) if item.label is None else texts[0].split())
    tags = item.label.split() if isinstance(item.label, str) else item.label
    if tags is not None and len(tags) != len(words):
        raise InputError(f"{item.place} has {len(words)} words, but {len(tags)} tags.")
    return windows.of_words(number, words, model)


def _tensor(path: Path, model: Model | None, needs: DataNeeds) -> torch.Tensor:
    if reading.is_picture(path):
        return reading.pixels(path, model, crop=not needs.whole_pictures)
    if audio.is_audio(path):
        return audio.features(path, model and model.feature_extractor)
    return torch.as_tensor(reading.from_file(path))


def _read(item: Item, read: Any) -> Any:
    try:
        return read(item.content)
    except WorkbenchError as error:
        raise InputError(f"{item.place}: {error}") from None
