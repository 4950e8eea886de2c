"""Ragged lists of ids, in the form that `nn.EmbeddingBag` reads."""

import operator
from collections.abc import Iterable

import torch

from workbench.core import memory
from workbench.core.errors import InputError


def bags(lists: Iterable[Iterable[int]]) -> tuple[torch.Tensor, torch.Tensor]:
    """Turn `[[3], [], [0, 2]]` into the indices `[3, 0, 2]` and the offset at which each bag starts, `[0, 1, 1]`."""
    indices: list[int] = []
    offsets = []
    for number, bag in enumerate(lists):
        offsets.append(len(indices))
        try:
            indices.extend(map(operator.index, bag))
        except TypeError:
            raise InputError(f"Bag {number} must be a list of whole numbers, not {bag!r}.") from None
    if indices and min(indices) < 0:
        raise InputError(f"Ids count from 0, but a bag holds {min(indices)}.")
    return torch.tensor(indices, dtype=torch.int64), torch.tensor(offsets, dtype=torch.int64)


def random_bags(
    count: int, rows: int, *, lengths: tuple[int, int] = (0, 4), seed: int = 0
) -> tuple[torch.Tensor, torch.Tensor]:
    """Draw the indices and offsets of `count` bags of ids below `rows`. `lengths` includes both of its ends."""
    if count < 0 or rows < 1 or not 0 <= lengths[0] <= lengths[1]:
        raise InputError(f"Cannot draw {count} bags with lengths {lengths} from {rows} rows.")
    memory.require(8 * count * (lengths[1] + 1), f"{count:,} bags")
    generator = torch.Generator().manual_seed(seed)
    sizes = torch.randint(lengths[0], lengths[1] + 1, (count,), generator=generator)
    return torch.randint(rows, (int(sizes.sum()),), generator=generator), sizes.cumsum(0) - sizes
