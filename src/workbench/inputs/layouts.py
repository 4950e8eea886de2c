"""Strided views over a caller's buffer. None of them copies."""

import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from workbench.core import trees
from workbench.core.errors import InputError


def strided(
    buffer: Any, shape: Sequence[int], *, order: str = "F", strides: Sequence[int] | None = None, offset: int = 0
) -> torch.Tensor:
    """View `buffer` as `shape`: column-major ("F"), row-major ("C"), or with `strides`, counted in elements."""
    flat, shape = _flat(buffer), _whole_numbers(shape, "shape")
    if order not in ("F", "C"):
        raise InputError(f"order is 'F' (column-major) or 'C' (row-major), not {order!r}.")
    if strides is None:
        strides = _running_products(shape) if order == "F" else _running_products(shape[::-1])[::-1]
    strides, (offset,) = _whole_numbers(strides, "strides"), _whole_numbers([offset], "offset")
    if len(strides) != len(shape):
        raise InputError(f"The shape {shape} has {len(shape)} dimensions, but there are {len(strides)} strides.")
    last = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    if math.prod(shape) and offset + last >= len(flat):
        raise InputError(
            f"A view of shape {shape} with strides {strides} overruns its buffer: "
            f"it needs {offset + last + 1} elements, and the buffer has {len(flat)}."
        )
    return flat.as_strided(shape, strides, int(flat.storage_offset()) + offset)


def columns(buffer: Any, shape: Sequence[int], *, align: int = 128, offset: int = 0) -> torch.Tensor:
    """View `buffer` as a structure of arrays: each column of `shape[0]` rows is padded to `align` bytes."""
    flat, shape = _flat(buffer), _whole_numbers(shape, "shape")
    if align <= 0 or align % flat.itemsize:
        raise InputError(f"align must be a positive multiple of the element size, {flat.itemsize} bytes, not {align}.")
    block = align // flat.itemsize
    padded = [math.ceil(rows / block) * block for rows in shape[:1]]
    return strided(flat, shape, strides=_running_products((*padded, *shape[1:])), offset=offset)


def _running_products(shape: Sequence[int]) -> list[int]:
    return list(itertools.accumulate(shape, operator.mul, initial=1))[:-1]


def _whole_numbers(values: Sequence[int], name: str) -> tuple[int, ...]:
    if not all(isinstance(value, int | np.integer) and value >= 0 for value in values):
        raise InputError(f"{name} must hold whole numbers from 0 up, not {tuple(values)}.")
    return tuple(map(int, values))


def _flat(buffer: Any) -> torch.Tensor:
    if not isinstance(buffer, torch.Tensor):
        try:
            array = buffer if isinstance(buffer, np.ndarray) else np.asarray(memoryview(buffer))
        except TypeError:
            raise InputError(f"A {type(buffer).__name__} has no memory to share. Use a tensor or an array.") from None
        buffer = trees.as_tensor(array)
        if array.size and buffer.data_ptr() != array.ctypes.data:
            raise InputError("torch cannot share this array: it is read-only, reversed or byte-swapped. Pass a copy.")
    in_memory_order = buffer.permute(sorted(range(buffer.ndim), key=lambda axis: -buffer.stride(axis)))
    if not in_memory_order.is_contiguous():
        raise InputError("The buffer has gaps. Pass the whole buffer, and describe the gaps with strides.")
    return in_memory_order.view(-1)
