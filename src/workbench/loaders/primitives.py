"""TorchScript's operators on numbers, sizes and containers, as Python does them."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch

# TorchScript passes these enumerations as integers.
_DTYPE_NAMES = "uint8 int8 int16 int32 int64 float16 float32 float64 complex32 complex64 complex128 bool qint8 quint8"
_DTYPES = [getattr(torch, name) for name in [*_DTYPE_NAMES.split(), "qint32", "bfloat16"]]
ENUMERATIONS: dict[str, list[Any]] = {
    "ScalarType": _DTYPES,
    "Layout": [torch.strided, torch.sparse_coo],
    "MemoryFormat": [torch.contiguous_format, torch.preserve_format, torch.channels_last, torch.channels_last_3d],
}


def truncate(a: Any, b: Any) -> Any:
    return torch.sym_int(a / b)


def _raise(message: str, *_: Any) -> None:
    raise RuntimeError(message)


_SAME_NAMES = ["add", "sub", "mul", "neg", "pow", "abs", "eq", "ne", "lt", "le", "gt", "ge", "floordiv"]
ON_NUMBERS: dict[str, Callable[..., Any]] = {f"aten::{name}": getattr(operator, name) for name in _SAME_NAMES} | {
    "aten::div": operator.truediv,
    "aten::remainder": operator.mod,
    "aten::__round_to_zero_floordiv": truncate,
    "aten::__and__": operator.and_,
    "aten::__or__": operator.or_,
    "aten::__not__": torch.sym_not,
    "aten::floor": math.floor,
    "aten::ceil": math.ceil,
    "aten::sqrt": torch.sym_sqrt,  # type: ignore[attr-defined]
    "aten::Int": torch.sym_int,
    "aten::Float": torch.sym_float,
    "prim::abs": abs,
    "prim::max": lambda *items: functools.reduce(torch.sym_max, items if len(items) > 1 else items[0]),
    "prim::min": lambda *items: functools.reduce(torch.sym_min, items if len(items) > 1 else items[0]),
}
ON_SIZES: dict[str, Callable[..., Any]] = {
    "aten::add": lambda a, b, alpha: a + alpha * b,
    "aten::sub": lambda a, b, alpha: a - alpha * b,
    "aten::rsub": lambda a, b, alpha: b - alpha * a,
    "aten::mul": operator.mul,
    "aten::neg": operator.neg,
    "aten::remainder": operator.mod,
    "aten::floor_divide": operator.floordiv,
}
UNWRAP = ("aten::Int", "aten::IntImplicit", "aten::ScalarImplicit", "aten::item")
BY_PYTHON: dict[str, Callable[..., Any]] = {
    "prim::ListConstruct": lambda *items: list(items),
    "prim::DictConstruct": lambda *items: dict(zip(items[::2], items[1::2], strict=True)),
    "prim::ListUnpack": lambda items: items,
    "prim::TupleUnpack": lambda items: items,
    "prim::TupleIndex": operator.getitem,
    "prim::unchecked_cast": lambda value: value,
    "prim::Uninitialized": lambda: None,
    "prim::RaiseException": _raise,
    "prim::dtype": lambda tensor: _DTYPES.index(tensor.dtype),
    "prim::device": lambda tensor: tensor.device,
    "prim::data": lambda tensor: tensor.detach(),
    "aten::size": lambda tensor, *dim: tensor.size(*dim) if dim else list(tensor.shape),
    "aten::numel": lambda tensor: tensor.numel(),
    "aten::dim": lambda tensor: tensor.dim(),
    "aten::len": lambda items: items.shape[0] if isinstance(items, torch.Tensor) else len(items),
    "aten::list": list,
    "aten::append": lambda items, item: items.append(item) or items,
    "aten::__getitem__": operator.getitem,
    "aten::_set_item": lambda items, key, item: operator.setitem(items, key, item) or items,
    "aten::items": lambda items: list(items.items()),
    "aten::__contains__": operator.contains,
    "aten::dict": dict,
    "aten::__is__": operator.is_,
    "aten::__isnot__": operator.is_not,
    "aten::__range_length": lambda low, high, step: len(range(low, high, step)),
    "aten::format": lambda text, *items: text,
    "aten::warn": lambda *_: None,
}
ON_CONTAINERS: dict[str, Callable[..., Any]] = {
    "aten::keys": list,
    "aten::values": lambda items: list(items.values()),
    "aten::get": dict.get,
    "aten::update": dict.update,
    "aten::slice": lambda items, start, end, step: items[start:end:step],
    "aten::add": operator.add,
    "aten::add_": operator.iadd,
    "aten::extend": list.extend,
    "aten::insert": list.insert,
    "aten::pop": lambda items, *key: items.pop(*key),
    "aten::reverse": list.reverse,
}
