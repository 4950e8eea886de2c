"""Mask values such as -1e9, which stand far apart from the rest of an output and so must not set its scale.

A mask is a level of about 1,000 or more that stands far above all other values: 10 times if it is a round number or a
format's limit, and 1,000 times otherwise. At fp16 and bf16, the format's own limit or infinity stands for fp32's limit.
"""

import math

import torch

_SMALLEST, _MOST_LEVELS = 950, 4
_ROUND = (1, 10), (2, 10), (3, 10), (5, 10), (1, 2)  # (k, base): people pick k * base**n, or a format's limit


def find(reference: torch.Tensor) -> torch.Tensor | None:
    """Return where the mask values are, or None if there are none."""
    if not reference.numel() or all(abs(end) < _SMALLEST for end in reference.aminmax()):
        return None
    size = reference.abs().nan_to_num_(0, 0, 0)
    top, cut, typical = float(size.max()), math.inf, True
    for _ in range(_MOST_LEVELS):  # peel one level of values off the top, and look at the gap below it
        if top < _SMALLEST:
            break
        below = float(size.where(size < 0.95 * top, 0).max())
        typical &= any(abs(math.remainder(math.log(top / k, base), 1)) < 0.012 for k, base in _ROUND)
        if top > below * (10 if typical else 1e3) and (typical or below):
            cut = 0.95 * top
        top = below
    if top >= 1e6 and (rest := size.where(size < 1e-4 * top, 0)).count_nonzero() > size.numel() / 4:
        gap = float(size.where(size >= 1e-4 * top, math.inf).min())  # huge values of many sizes, above a real signal
        cut = gap if gap > 1e3 * float(rest.max()) else cut
    if cut < math.inf and not (found := size >= cut).all():  # with no rest, they are the signal
        return found
    return None


def at_the_same_limit(got: torch.Tensor, want: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Put the reference's value in `got` wherever both are at their format's limit, such as `finfo(dtype).min`.

    That includes infinity, which is what fp32's limit rounds to in a 16-bit `dtype`.
    """
    edge = 0.99 * torch.finfo(torch.float32).max
    if dtype.itemsize != 2 or all(abs(end) < edge for end in want.aminmax()):
        return got
    limit = (want.abs() >= edge) & want.isfinite()
    return torch.where(limit & (got * want.sign() >= 0.99 * torch.finfo(dtype).max), want.to(got.dtype), got)
