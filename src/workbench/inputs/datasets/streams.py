"""A DataLoader, or anything else that gives batches each time it is iterated over."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils import data as torch_data

from workbench.core import trees
from workbench.core.errors import InputError
from workbench.core.tasks import DataNeeds
from workbench.inputs.datasets.base import Batch, Dataset, fixed_batch_size
from workbench.inputs.datasets.labels import Classes
from workbench.loaders.model import Model


class StreamDataset(Dataset):
    def __init__(self, source: Any, label: Any, group: str | None = None) -> None:
        super().__init__(f"the {type(source).__name__}")
        self.source, self._label_keys = source, ("labels", "label") if label is None else (label,)
        self._group_key, self.has_queries = group, group is not None

    def batches(self, model: Model | None, needs: DataNeeds) -> Iterator[Batch]:
        source, seen = self.source, 0
        if isinstance(source, torch_data.Dataset):
            source = torch_data.DataLoader(source, self.batch_size or fixed_batch_size(model) or 32)
        elif self.batch_size:
            raise InputError(f"batch_size cannot change {self.name}, which comes in batches already.")
        classes = Classes(model.class_names if model else [])
        for given in source:
            given, groups = self._without_groups(given)
            inputs, labels = self._split(given, model)
            count, labels = count_items(inputs), list(labels) if isinstance(labels, tuple) else labels
            if labels is not None and _length(labels) != count:
                raise InputError(
                    f"The batch of {self.name} from item {seen} on has {count} items, but not one label for each. "
                    "Give batches of (inputs, labels)."
                )
            if groups is not None and len(groups) != count:
                raise InputError(f"The batch of {self.name} from item {seen} on has no group for each of its items.")
            if labels is not None and isinstance(labels[0], str) and model and needs.labels == "classes":
                places = [f"Item {seen + index}" for index in range(count)]
                counted = not classes.has_numerals  # one batch cannot tell, and a class number would be no text
                labels = torch.tensor(classes.numbers(list(labels), places, counted=counted, classes_only=True))
            if self.limit and seen + count > self.limit:
                inputs, labels = (_first(part, count, self.limit - seen) for part in (inputs, labels))
                count = self.limit - seen
            texts = inputs if isinstance(inputs, list) and isinstance(inputs[0], str) else [""] * count
            yield Batch(inputs, labels, count, texts, groups=groups and groups[:count])
            if (seen := seen + count) == self.limit:
                return

    def _without_groups(self, batch: Any) -> tuple[Any, list[Any] | None]:
        if (key := self._group_key) is None:
            return batch, None
        if not isinstance(batch, Mapping) or key not in batch:
            raise InputError(f"With group={key!r}, each batch of {self.name} must be a dict that has this key.")
        return {name: x for name, x in batch.items() if name != key}, np.asarray(batch[key]).ravel().tolist()

    def _split(self, batch: Any, model: Model | None) -> tuple[Any, Any]:
        """Split a batch into its inputs and its labels. The last part is the labels, unless the model needs it."""
        needed = _arguments_needed(model)
        if isinstance(batch, Mapping):
            labels = next((batch[key] for key in self._label_keys if key in batch), None)
            inputs = {key: value for key, value in batch.items() if key not in self._label_keys}
            known = {key: value for key, value in inputs.items() if not model or key in model.names}
            return known or _as_arguments(list(inputs.values()), needed), labels
        if not isinstance(batch, list | tuple) or isinstance(batch[0], str):
            return _as_arguments([batch], needed), None
        nested = len(batch) == 2 and isinstance(batch[0], Mapping | list | tuple)
        if len(batch) > needed or nested:
            return _as_arguments(list(batch[:-1]), needed), batch[-1]
        return _as_arguments(list(batch), needed), None


def _arguments_needed(model: Model | None) -> int:
    if model is None:
        return 1
    if model.signature:
        return max(1, len({path.partition(".")[0] for path in model.signature.specs}))
    return max(1, len([name for name in model.names if name not in model.defaults]))


def _as_arguments(parts: list[Any], needed: int) -> Any:
    """A DataLoader turns tuples into lists, so the model decides whether a sequence is one argument or several."""
    if len(parts) > 1:
        return tuple(parts)
    if not isinstance(parts[0], list | tuple):
        return parts[0]
    first = parts[0][0]
    pictures = isinstance(first, torch.Tensor) and first.ndim == 3 and len(first) in (1, 3) and needed == 1
    return list(parts[0]) if isinstance(first, str) or pictures else tuple(parts[0])


def count_items(inputs: Any) -> int:
    """Return the length of a list of texts or pictures, or else of the first axis of the first tensor."""
    first = next(iter(inputs.values())) if isinstance(inputs, Mapping) else inputs
    first = first[0] if isinstance(first, tuple) else first
    if isinstance(first, list):
        return len(first)
    for tensor in trees.arrays(trees.from_numpy(first)).values():
        if tensor.ndim:
            return len(tensor)
    raise InputError("The inputs need a first axis that counts their items.")


def _length(labels: Any) -> int | None:
    return len(labels) if isinstance(labels, list) or getattr(labels, "shape", ()) != () else None


def _first(part: Any, count: int, kept: int) -> Any:
    if isinstance(part, list) and len(part) == count:
        return part[:kept]
    return trees.map_leaves(lambda _, x: x[:kept] if np.shape(x)[:1] == (count,) else x, part)
