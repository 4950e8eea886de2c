"""Keep the items that a build is calibrated on apart from the items that it is judged on."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
import xxhash

from workbench.core import trees
from workbench.core.signature import Inputs

_HOLD_OUT_EVERY = 4


def batch_size(inputs: Inputs) -> int:
    """Return the first size of all the tensors. A call whose tensors share none is one item."""
    sizes = {len(x) if x.layout == torch.strided else 1 for x in trees.tensors(inputs).values() if x.ndim}
    return max(1, sizes.pop()) if len(sizes) == 1 else 1


def item_digests(inputs: Inputs) -> list[int]:
    """Return a digest of each item, which stays the same in any batch and with any padding."""
    count, tensors = batch_size(inputs), trees.tensors(inputs)
    masks = [x.cpu() != 0 for path, x in tensors.items() if path.endswith("attention_mask") and x.ndim == 2]
    digests = [xxhash.xxh3_64() for _ in range(count)]
    for tensor in tensors.values():
        tensor = tensor.detach().cpu().to_dense()
        rows: Iterable[torch.Tensor]
        rows = tensor.reshape(count, -1) if tensor.ndim and tensor.numel() else tensor.flatten().expand(count, -1)
        if masks and tensor.shape[:2] == masks[0].shape and len(tensor) == count:
            rows = [row[mask] for row, mask in zip(tensor, masks[0], strict=True)]
        for digest, row in zip(digests, rows, strict=True):
            digest.update(row.flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy())
    return [digest.intdigest() for digest in digests]


def digests_of(calls: Iterable[Inputs]) -> frozenset[int]:
    return frozenset(digest for inputs in calls for digest in item_digests(inputs))


def unseen_items(inputs: Inputs, seen: frozenset[int]) -> list[bool]:
    """Say for each item of a call whether its digest is new."""
    return [digest not in seen for digest in item_digests(inputs)]


def filled_with(inputs: Inputs, rows: Sequence[int]) -> Inputs:
    """Return a call of the same shape, which a file may have fixed, with these rows first and then over again."""
    count = batch_size(inputs)
    if count == 1 or len(rows) == count:
        return inputs
    repeated = torch.tensor(rows)[torch.arange(count) % len(rows)]
    return trees.map_arrays(lambda x: x[repeated] if x.shape[:1] == (count,) else x, inputs)


def table_filled_with(table: Any, rows: Sequence[int]) -> Any:
    """Do the same for the user's own DataFrame or array, if there is one."""
    if table is None:
        return None
    return getattr(table, "iloc", table)[[rows[index % len(rows)] for index in range(len(table))]]


class PartOfTheInputs(list[Inputs]):
    """A calibration for want of a better one. It may have few items, so its ranges need headroom."""


def part_for_calibration(calls: list[Inputs]) -> PartOfTheInputs:
    """Leave a quarter of the items out, so that a build that is calibrated on the rest can be judged on them.

    A batch keeps its shape, which a file may have fixed: each item that is left out gives way to its neighbour.
    """
    singles = [inputs for inputs in calls if batch_size(inputs) == 1]
    held_out = {id(singles[index]) for index in held_out_positions(len(singles))}
    return PartOfTheInputs(_without_held_out_rows(inputs) for inputs in calls if id(inputs) not in held_out)


def held_out_positions(count: int) -> range:
    """Count back from the last, and never take the first, so that one item always remains."""
    return range(count - 1, 0, -_HOLD_OUT_EVERY)


def _without_held_out_rows(inputs: Inputs) -> Inputs:
    count = batch_size(inputs)
    if count == 1:
        return inputs
    rows = torch.arange(count)
    rows[list(held_out_positions(count))] -= 1
    return trees.map_tensors(lambda tensor: tensor[rows.to(tensor.device)] if tensor.ndim else tensor, inputs)
