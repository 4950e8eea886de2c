"""A dataset whose items are known in advance: texts, files or rows of numbers, each with its label."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from workbench.core.errors import InputError, WorkbenchError, one_line
from workbench.core.files import FilePath
from workbench.core.tasks import DataNeeds
from workbench.inputs import reading
from workbench.inputs.datasets import masks
from workbench.inputs.datasets.base import Batch, Dataset, fixed_batch_size
from workbench.inputs.datasets.labels import Classes
from workbench.loaders.model import Model
from workbench.loaders.tasks import transformers_config

_FEWEST_BATCHES = 8  # so that some can be set aside, to calibrate on or to check a repair


@dataclass
class Item:
    content: Any  # a Path; a tuple of a row's cells, which are a text, a pair of texts, or numbers; or a prompt
    label: Any  # as it is written, or the Path of a mask; None if there is none
    place: str  # where to find it, for messages

    @property
    def source(self) -> str:
        return FilePath(self.content) if isinstance(self.content, Path) else " | ".join(self.content)


class ItemDataset(Dataset):
    def __init__(self, name: str, items: list[Item]) -> None:
        super().__init__(name)
        if not items:
            raise InputError(f"There are no items in {name}.")
        self._items = items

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

    def _labels(self, model: Model | None, needs: DataNeeds) -> list[Any]:
        """Read the labels as the task needs them. They become numbers if they are numbers or class names."""
        written = [item.label for item in self.items]
        if needs.labels == "unused":
            return [None] * len(written)
        if not isinstance(written[0], str) or needs.labels == "texts":
            return written
        places, classes = [item.place for item in self.items], Classes(self.class_names(model) if model else [])
        counted = classes.are_counted_by(item.label for item in self._items)  # a limit must not change their meaning
        return classes.numbers(written, places, counted=counted, classes_only=needs.labels == "classes")

    def batches(self, model: Model | None, needs: DataNeeds) -> Iterator[Batch]:
        items, labels = self.items, self._labels(model, needs)
        usual = _usual_batch_size(items[0], model, needs)
        size = self.batch_size or fixed_batch_size(model) or min(usual, math.ceil(len(items) / _FEWEST_BATCHES))
        for start in range(0, len(items), size):
            for count, inputs, sizes in _prepared(items[start : start + size], model, needs):
                group = range(start, start + count)
                made = [self._label(labels[n], items[n], size_, model) for n, size_ in zip(group, sizes, strict=True)]
                yield Batch(inputs, _together(made), count, [items[n].source for n in group])
                start += count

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
    config = model and transformers_config(model)
    if needs.padding_token and config and getattr(config, "pad_token_id", 0) is None:
        return 1
    return 32


def _together(labels: list[Any]) -> Any:
    if labels[0] is None:
        return None
    return torch.tensor(labels) if isinstance(labels[0], int | float) else labels


def _prepared(items: list[Item], model: Model | None, needs: DataNeeds) -> Iterator[tuple[int, Any, list[Any]]]:
    """Yield each batch's count, inputs and picture sizes. Files of different shapes make separate batches."""
    rows = [item.content for item in items if not isinstance(item.content, Path)]
    if rows:
        if model and model.tokenizer is None:
            yield len(rows), torch.tensor([_numbers(item, model) for item in items]), [()] * len(rows)
        else:
            yield len(rows), reading.text([x if len(x) > 1 else x[0] for x in rows], model), [()] * len(rows)
    elif model and model.preprocess_together:
        inputs = model.preprocess_together([_read(item, reading.upright_rgb) for item in items])
        yield len(items), inputs, reading.picture_sizes(inputs)
    else:
        tensors = [_read(item, lambda path: _tensor(path, model, needs)) for item in items]
        for shape, alike in itertools.groupby(tensors, lambda tensor: tensor.shape):
            batch = torch.stack(list(alike))
            yield len(batch), batch, reading.picture_sizes(batch) if len(shape) == 3 else [()] * len(batch)


def _numbers(item: Item, model: Model) -> list[float]:
    try:
        return [float(cell) for cell in item.content]
    except ValueError:
        raise InputError(
            f"{item.place} holds {one_line(item.source, 60)!r}, which is neither numbers nor a picture's path, and "
            f"{model.name} has no tokenizer. Load it from hf://owner/name, or set model.tokenizer."
        ) from None


def _tensor(path: Path, model: Model | None, needs: DataNeeds) -> torch.Tensor:
    if reading.is_picture(path):
        return reading.pixels(path, model, crop=not needs.whole_pictures)
    return torch.as_tensor(reading.from_file(path))


def _read(item: Item, read: Any) -> Any:
    try:
        return read(item.content)
    except WorkbenchError as error:
        raise InputError(f"{item.place}: {error}") from None
