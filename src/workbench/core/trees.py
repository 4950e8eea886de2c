"""Nested values, addressed by paths such as `batch.images.0`, and the tensors in them.

torch's pytree walks the containers. Dataclasses and other plain objects are opened too, so that no tensor
inside one goes unchecked.
"""

import copy
import copyreg
import dataclasses
import enum
import re
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import ml_dtypes
import numpy as np
import torch

from workbench.core.errors import Unsupported
from workbench.core.precisions import dtype_name
from workbench.core.strings import Strings, holds_strings
from workbench.core.torch_compat import pytree


class Leaf:
    """The base class of objects that the functions here must not open."""


def is_table(value: object) -> bool:
    """Say whether this is a pandas DataFrame, without importing pandas."""
    return hasattr(type(value), "iloc") and hasattr(type(value), "columns")


def is_record(value: object) -> bool:
    if isinstance(value, Strings) or hasattr(type(value), "iloc"):
        return False
    if isinstance(value, Leaf | torch.Tensor | np.ndarray | enum.Enum | torch.SymInt | torch.SymFloat | torch.SymBool):
        return False
    return not callable(value) and (dataclasses.is_dataclass(value) or bool(fields(value)))


def fields(record: Any) -> dict[str, Any]:
    if dataclasses.is_dataclass(record):
        return {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}
    # A class with slots that defines its own equality, such as a path, is a value.
    slots = copyreg._slotnames(type(record)) if type(record).__eq__ is object.__eq__ else ()  # type: ignore[attr-defined]
    return {name: getattr(record, name) for name in slots if hasattr(record, name)} | getattr(record, "__dict__", {})


def map_leaves(function: Callable[[str, Any], Any], tree: Any, prefix: str = "") -> Any:
    """Return the same nesting, with `function(path, leaf)` in place of each leaf."""

    def visit(keys: tuple[Any, ...], leaf: Any) -> Any:
        names = [str(getattr(key, key.__match_args__[0])) for key in keys]
        path = ".".join([prefix, *names] if prefix else names)
        if isinstance(leaf, Mapping):
            return map_leaves(function, dict(leaf), path)
        if isinstance(leaf, list | tuple | deque):
            return map_leaves(function, tuple(leaf), path)
        if not is_record(leaf):
            return function(path, leaf)
        record = copy.copy(leaf)
        for name, value in map_leaves(function, fields(leaf), path).items():
            object.__setattr__(record, name, value)
        return record

    if isinstance(tree, torch.Tensor | Leaf):
        return function(prefix, tree)
    return pytree.tree_map_with_path(visit, tree, is_leaf=lambda node: not isinstance(node, dict | list | tuple))


def map_tensors(function: Callable[[torch.Tensor], Any], tree: Any) -> Any:
    return map_leaves(lambda _, leaf: function(leaf) if isinstance(leaf, torch.Tensor) else leaf, tree)


def leaves(tree: Any, prefix: str = "") -> dict[str, Any]:
    found: dict[str, Any] = {}

    def collect(path: str, leaf: Any) -> Any:
        while path in found:  # the keys 1 and "1"
            path += "'"
        return found.setdefault(path, leaf)

    map_leaves(collect, tree, prefix)
    return found


def tensors(tree: Any, prefix: str = "") -> dict[str, torch.Tensor]:
    return {path: leaf for path, leaf in leaves(tree, prefix).items() if isinstance(leaf, torch.Tensor)}


def arrays(tree: Any, prefix: str = "") -> dict[str, Any]:
    """Return the tensors and the arrays of strings."""
    return {path: leaf for path, leaf in leaves(tree, prefix).items() if isinstance(leaf, torch.Tensor | Strings)}


def map_arrays(function: Callable[[Any], Any], tree: Any) -> Any:
    return map_leaves(lambda _, leaf: function(leaf) if isinstance(leaf, torch.Tensor | Strings) else leaf, tree)


def with_tensors(tree: Any, replacements: Iterable[Any]) -> Any:
    """Return the same nesting, with its tensors replaced in order."""
    supply = iter(replacements)
    return map_tensors(lambda _: next(supply), tree)


def clone(tensor: torch.Tensor, device: str | torch.device | None = None) -> torch.Tensor:
    """Copy a tensor with the same strides, gaps included. `Tensor.clone` would close the gaps."""
    tensor = tensor.detach()
    if tensor.layout != torch.strided or tensor.is_contiguous() or tensor.numel() == 0:
        return tensor.to(device, copy=True)
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.as_strided((span,), (1,)).to(device, copy=True).as_strided(tensor.shape, tensor.stride())


def to_host(tree: Any) -> Any:
    """Return a copy on the CPU, which is safe from whatever the model or the engine does next."""
    return map_tensors(lambda tensor: tensor.detach().to("cpu", copy=True), from_numpy(tree))


def cast(tree: Any, dtype: torch.dtype) -> Any:
    return map_tensors(lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor, tree)


def as_tensor(array: Any) -> torch.Tensor:
    """Turn an array into a tensor, over the same memory wherever torch can describe it."""
    array = np.asarray(array)
    dtype = getattr(torch, array.dtype.name, None)
    if not isinstance(dtype, torch.dtype) or re.fullmatch("u?int[124]", array.dtype.name):
        raise Unsupported(f"torch has no element type for {array.dtype} data")
    if not (array.flags.writeable and array.dtype.isnative) or any(s < 0 or s % array.itemsize for s in array.strides):
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    if hasattr(ml_dtypes, array.dtype.name):
        return torch.from_numpy(array.view(f"i{array.itemsize}")).view(dtype)
    return torch.from_numpy(array.view(array.dtype.str))  # NumPy has two uint64 types, and torch knows one


def as_array(tensor: torch.Tensor) -> np.ndarray:
    tensor = tensor.detach().cpu()
    if special := getattr(ml_dtypes, dtype_name(tensor.dtype), None):
        return tensor.view(getattr(torch, f"int{8 * tensor.itemsize}")).numpy().view(special)
    return tensor.numpy()


def from_numpy(tree: Any) -> Any:
    def convert(_: str, leaf: Any) -> Any:
        if not isinstance(leaf, np.ndarray | np.generic):
            return leaf
        return Strings(leaf) if holds_strings(leaf) else as_tensor(leaf)

    return map_leaves(convert, tree)
