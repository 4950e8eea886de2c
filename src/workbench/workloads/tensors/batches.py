"""The same inputs in batches of another size."""

from typing import Any

import torch

from workbench.core import memory, trees
from workbench.core.errors import InputError
from workbench.core.signature import Inputs
from workbench.core.strings import Strings

_MOST_CALLS = 8  # for each of the user's own
_COPIES, _INDEX_BYTES = 3, 16  # that `_rows` holds at once: of each item, and of its row number
REPEATED = "Where a batch is larger than the inputs, their items are repeated, with float values shrunk by up to 10%."


def items_in(inputs: Any) -> int:
    return next((len(x) for x in trees.arrays(trees.from_numpy(inputs)).values() if x.ndim), 1)


def in_batches(inputs: Inputs, size: int) -> list[Inputs]:
    """The batch is the first axis. A tensor with another first size could be indices into it, so it is refused."""
    count, tensors = items_in(inputs), trees.arrays(inputs)
    for path, tensor in tensors.items():
        if tensor.ndim and len(tensor) not in (count, 1):
            raise InputError(
                f"the inputs share no first axis: it is {count} in the first, and {len(tensor)} in {path}."
            )
    if not count or not any(tensor.ndim for tensor in tensors.values()):
        raise InputError("the inputs have no items to repeat.")
    item_bytes = sum(x.numel() * x.itemsize for x in trees.tensors(inputs).values() if x.shape[:1] == (count,)) // count
    memory.require((_COPIES * item_bytes + _INDEX_BYTES) * size, f"A batch of {size:,}")
    starts = range(0, min(count, size * _MOST_CALLS), size)
    batched = {path for path, x in tensors.items() if x.shape[:1] == (count,)}

    def batch_from(start: int) -> Inputs:
        return trees.map_leaves(lambda path, x: _rows(path, x, start, size) if path in batched else x, inputs)

    return list(map(batch_from, starts))


def _rows(path: str, tensor: torch.Tensor | Strings, start: int, size: int) -> torch.Tensor | Strings:
    """Repeats are made unlike each other, or an engine that mixed up the items of a batch would agree."""
    if isinstance(tensor, Strings):
        return tensor[torch.arange(start, start + size) % len(tensor)]
    rows = tensor[torch.arange(start, start + size, device=tensor.device) % len(tensor)]
    if rows.is_floating_point() and "mask" not in path and not torch.equal(rows, rows.round()):
        shrunk = 1 - 0.1 * torch.rand(rows[len(tensor) :].shape, generator=torch.Generator().manual_seed(0))
        rows[len(tensor) :] *= shrunk.to(rows)
    return rows
