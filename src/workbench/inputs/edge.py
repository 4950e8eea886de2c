"""Variations of an example input that tend to break exported and low-precision models."""

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from workbench.core import memory, trees
from workbench.core.errors import InputError
from workbench.inputs import table_edges
from workbench.inputs.reading import from_file


class EdgeCase:
    """Inputs with a `label` that says which kind of edge case they are."""

    label: str


class _Positional(EdgeCase, tuple):  # type: ignore[type-arg]
    pass


class _Named(EdgeCase, dict):  # type: ignore[type-arg]
    pass


def edge_cases(inputs: Any, *, sizes: Mapping[Any, Any] | None = None) -> list[Any]:
    """Make `more_inputs`: a second call, zeros, large and tiny values, ties, padded masks, flags and sizes.

    `sizes` maps a dimension to the sizes to try, as in `{"batch": [1, 7]}`. A dimension is "batch" (axis 0),
    "sequence" (1), "height" (-2), "width" (-1), an axis number, or `(input name, axis)`.
    A DataFrame also gets missing values and unseen categories.
    """
    if isinstance(inputs, str | os.PathLike):
        inputs = from_file(inputs)
    if trees.is_table(inputs):
        return _of_table(inputs, sizes or {})
    inputs = trees.from_numpy(inputs if isinstance(inputs, Mapping | tuple) else (inputs,))
    original = trees.tensors(inputs)
    flags = [path for path, tensor in original.items() if _is_flag(path, tensor)]
    data = {path: tensor for path, tensor in original.items() if path not in flags}
    masks = {path for path, tensor in data.items() if _is_mask(path, tensor)}
    values = {path for path, tensor in data.items() if tensor.is_floating_point()} - masks

    def changes() -> Iterator[tuple[str, Any, Callable[[torch.Tensor], torch.Tensor]]]:
        yield "a second call", original, lambda x: x
        yield "zeros", values, torch.zeros_like
        yield "large magnitudes", values, lambda x: x * 1e3
        yield "tiny magnitudes", values, lambda x: x * 1e-4
        yield "ties", values, _tied
        yield "padded masks", masks, _padded
        for path in flags:
            yield f"the flag {path} switched", [path], lambda x: (x == 0).to(x.dtype)
        for dimension, wanted in (sizes or {}).items():
            paths, axis = _dimension(dimension, data)
            for size in wanted if isinstance(wanted, Sequence) else [wanted]:
                yield f"size {size} along {dimension}", paths, lambda x, axis=axis, size=size: _resized(x, axis, size)  # type: ignore[misc]

    cases = []
    for label, paths, change in changes():
        if paths:
            tree = trees.with_tensors(inputs, [change(x) if path in paths else x for path, x in original.items()])
            cases.append(_labelled(trees.map_tensors(trees.clone, tree), label))
    return cases


def _labelled(inputs: Any, label: str) -> EdgeCase:
    case = (_Named if isinstance(inputs, Mapping) else _Positional)(inputs)
    case.label = label
    return case


def _of_table(frame: Any, sizes: Mapping[Any, Any]) -> list[Any]:
    cases = [_labelled((changed,), label) for label, changed in table_edges.variations(frame)]
    for dimension, wanted in sizes.items():
        if dimension not in ("batch", 0):
            raise InputError(f"A table has no dimension {dimension!r}. Use 'batch' for its rows.")
        for size in wanted if isinstance(wanted, Sequence) else [wanted]:
            rows = _resized(torch.arange(len(frame)), 0, size).numpy()
            cases.append(_labelled((frame.iloc[rows],), f"size {size} along {dimension}"))
    return cases


def with_missing_values(inputs: Mapping[str, Any]) -> EdgeCase | None:
    """Return the inputs with NaN in every float column, for a model that is made to take that."""

    def with_gaps(x: torch.Tensor) -> torch.Tensor:
        if not x.is_floating_point() or x.ndim not in (1, 2) or not x.numel():
            return x
        gaps = torch.from_numpy(table_edges.gaps(len(x), x.numel() // len(x)))
        return x.masked_fill(gaps.view(x.shape).to(x.device), torch.nan)

    changed = trees.map_tensors(with_gaps, dict(inputs))
    has_gaps = any(x.isnan().any() for x in trees.tensors(changed).values())
    return _labelled(changed, "missing values") if has_gaps else None


def _is_flag(path: str, tensor: torch.Tensor) -> bool:
    """A flag is one boolean, or one number that is 0 or 1 and has a name such as `use_cache`."""
    if tensor.numel() != 1 or "mask" in path.lower():
        return False
    is_named_so = re.search(r"(^|[._])(use|is|has|do|enable|flag)($|_)", path.lower())
    return tensor.dtype == torch.bool or (bool(is_named_so) and tensor.item() in (0, 1))


def _is_mask(path: str, tensor: torch.Tensor) -> bool:
    if "mask" in path.lower() or tensor.dtype == torch.bool:
        return tensor.ndim > 0
    if tensor.is_floating_point() or tensor.ndim != 2 or "type" in path:
        return False
    return bool(((tensor == 0) | (tensor == 1)).all() & tensor.any())


def _tied(tensor: torch.Tensor) -> torch.Tensor:
    """Reduce a tensor to three values and identical neighbouring rows, so that ties survive a linear layer."""
    coarse = tensor.sign() * (tensor.abs() > tensor.abs().nanmean() / 2) * tensor.abs().nanmean()
    for axis in range(tensor.ndim - 1):
        coarse = coarse.index_select(axis, torch.arange(tensor.shape[axis], device=tensor.device) // 2 * 2)
    return coarse


def _padded(mask: torch.Tensor) -> torch.Tensor:
    mask = mask.clone()
    mask[..., (mask.shape[-1] + 1) // 2 :] = 0
    return mask


def _dimension(dimension: Any, tensors: dict[str, torch.Tensor]) -> tuple[list[str], int]:
    """Return the inputs that have the first one's size along a dimension, and that dimension's axis."""
    if isinstance(dimension, tuple):
        name, axis = str(dimension[0]), dimension[1]
    else:
        axis = {"batch": 0, "sequence": 1, "seq": 1, "length": 1, "height": -2, "width": -1}.get(dimension, dimension)
        name = next((path for path, x in tensors.items() if isinstance(axis, int) and -x.ndim <= axis < x.ndim), "")
    if name not in tensors or not -tensors[name].ndim <= axis < tensors[name].ndim:
        raise InputError(
            f"No input has the dimension {dimension!r}. Use 'batch', 'sequence', 'height', 'width', an axis number, "
            f"or (input, axis) with one of the inputs {', '.join(tensors)}."
        )
    size = tensors[name].shape[axis]
    return [path for path, x in tensors.items() if -x.ndim <= axis < x.ndim and x.shape[axis] == size], axis


def _resized(tensor: torch.Tensor, axis: int, size: int) -> torch.Tensor:
    if not isinstance(size, int) or size < 0 or tensor.shape[axis] == 0:
        raise InputError(f"Cannot resize an input of shape {list(tensor.shape)} to {size!r} along axis {axis}.")
    memory.require(tensor.numel() * tensor.itemsize / tensor.shape[axis] * size, f"An input of size {size:,}")
    return tensor.index_select(axis, torch.arange(size, device=tensor.device) % tensor.shape[axis])
