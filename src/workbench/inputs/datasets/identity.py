"""A fingerprint of the items of some data, by which the gate knows it again.

It is the same in any order, at any batch size, with any padding and under any argument names. Texts and files count as
they were given, so it is also the same with another tokenizer or other preprocessing.
"""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash
from torch.utils import data as torch_data

from workbench.core import trees
from workbench.core.cache import file_digest
from workbench.inputs.datasets.base import Batch, Dataset
from workbench.inputs.datasets.items import Item, ItemDataset
from workbench.inputs.datasets.rows import FrameRow


class ItemsFingerprint:
    """A fingerprint that is built from the batches of one pass, as the dataset gives them."""

    def __init__(self, data: Dataset | None = None) -> None:
        self._listed = _listed_items(data)
        self._needs_batches = not isinstance(data, ItemDataset)
        self._digests: list[bytes] = []

    def add(self, batch: Batch) -> None:
        if not self._needs_batches:
            return
        inputs, labels = _by_item(batch.inputs, batch.count), _by_item(batch.labels, batch.count)
        for index in range(batch.count):
            parts = _without_masked_positions({path: column[index] for path, column in inputs.items()})
            arguments = sorted(filter(None, map(_content, map(_without_zero_padding, parts))))
            self._digests.append(_digest([arguments, [_content(column[index]) for column in labels.values()]]))

    def finish(self) -> str:
        if self._listed and (not self._needs_batches or len(self._listed) == len(self._digests)):
            return of_items(self._listed)
        return _in_any_order(self._digests)


def of_items(items: Iterable[Item]) -> str:
    """Return the fingerprint of texts, prompts, rows or files, with their labels as they are written."""
    return _in_any_order(_digest([_content(item.content), _content(item.label)]) for item in items)


def _in_any_order(digests: Iterable[bytes]) -> str:
    return xxhash.xxh3_128_hexdigest(b"".join(sorted(digests)))


def _digest(parts: list[Any]) -> bytes:
    return xxhash.xxh3_128_digest(ascii(parts).encode())


def _listed_items(data: Dataset | None) -> list[Item]:
    if isinstance(data, ItemDataset):
        return data.items
    source = getattr(data, "source", None)
    return _files_of(source.dataset if isinstance(source, torch_data.DataLoader) else source)


def _files_of(source: Any) -> list[Item]:
    """Return the items of a dataset that lists its files and classes as torchvision's ImageFolder does."""
    if isinstance(source, torch_data.Subset):
        items = _files_of(source.dataset)
        return [items[index] for index in source.indices] if items else []
    try:
        items = [Item(Path(file), source.classes[number], "") for file, number in source.samples]
    except (AttributeError, TypeError, ValueError, LookupError):
        return []
    return items if all(item.content.is_file() for item in items) else []


def _by_item(value: Any, count: int, path: str = "") -> dict[str, Any]:
    """Return the parts of a batch that have an entry for each item, by their paths."""
    if isinstance(value, list) and len(value) == count and not _holds_batches(value, count):
        return {path: value}
    if isinstance(value, torch.Tensor | np.ndarray):
        return {path: _as_array(value)} if value.shape[:1] == (count,) else {}
    if isinstance(value, list | tuple):
        value = dict(enumerate(value))
    elif not isinstance(value, Mapping):
        value = trees.fields(value) if trees.is_record(value) else {}
    return {name: x for key, part in value.items() for name, x in _by_item(part, count, f"{path}.{key}").items()}


def _holds_batches(parts: list[Any], count: int) -> bool:
    """Say whether a list that is as long as the batch holds several arguments. A list of pictures does not."""
    return all(isinstance(x, torch.Tensor) and x.ndim != 3 and x.shape[:1] == (count,) for x in parts) and count > 1


def _as_array(value: Any) -> np.ndarray:
    """Convert to one type for all floats and one for all wide integers, since a loader may give any of them."""
    array = trees.as_array(value.to_dense()) if isinstance(value, torch.Tensor) else np.asarray(value)
    if array.dtype.kind in "fV":
        return array.astype(np.float32, copy=False)
    return array.astype(np.int64, copy=False) if array.dtype.kind in "bi" else array


def _without_masked_positions(parts: dict[str, Any]) -> list[Any]:
    """Drop the positions that an item's mask marks as padding from each of its arguments."""
    rows = {path.lower(): x for path, x in parts.items() if isinstance(x, np.ndarray) and x.ndim == 1}
    masks = {path: x == 1 for path, x in rows.items() if len(parts) > 1 and ((x == 0) | (x == 1)).all()}
    # torch's own padding masks mark the padding, where an attention mask marks the tokens.
    masks = {path: ~x if "padding" in path else x for path, x in masks.items()}
    if not masks:
        return list(parts.values())
    mask = masks[max(masks, key=lambda path: ("mask" in path, masks[path].sum()))]
    if not mask.any() or np.count_nonzero(np.diff(mask)) > 1:  # padding lies at one end
        return list(parts.values())
    return [x[mask] if isinstance(x, np.ndarray) and x.shape[:1] == mask.shape else x for x in parts.values()]


def _without_zero_padding(part: Any) -> Any:
    """Drop the zeros at the end of each axis, and for ids at the start too. Return None if all are zero."""
    if not isinstance(part, np.ndarray) or part.dtype.kind not in "fiu" or not part.ndim:
        return part
    are_ids = part.dtype.kind == "i"
    if part.size and part.flat[-1] and (part.flat[0] or not are_ids):
        return part
    if not (filled := part != 0).any():
        return None
    axes = range(part.ndim)
    spans = [np.flatnonzero(filled.any(tuple(other for other in axes if other != axis))) for axis in axes]
    return part[tuple(slice(span[0] if are_ids else 0, span[-1] + 1) for span in spans)]


def _content(value: Any) -> str:
    """Return a text that is equal for equal content. A file counts by its bytes, wherever it lies."""
    if value is None:
        return ""
    if isinstance(value, Path):
        return file_digest(value)
    if isinstance(value, str):
        return ascii(str(value))
    if isinstance(value, FrameRow):
        return str(value.digest)
    if isinstance(value, Mapping):
        return ascii(sorted((str(name), _content(part)) for name, part in value.items()))
    if isinstance(value, list | tuple):
        return _content(value[0]) if len(value) == 1 else ascii([_content(part) for part in value])
    array = _as_array(value)
    if array.dtype.hasobject:
        return _content(array.tolist()) if array.ndim else type(value).__name__
    return f"{array.shape} {xxhash.xxh3_128_hexdigest(array.tobytes())}"
