"""Evaluate a TorchScript graph node by node in an nn.Module, so that `torch.export` can read it.

Sizes stay symbolic because integer arithmetic is done by Python on whatever `Tensor.size` returns.
torch's own converter, `TS2EPConverter`, builds the example's sizes in.
"""

import functools
import math
import operator
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from workbench.errors import Unsupported

# TorchScript passes these enumerations as integers.
_DTYPE_NAMES = "uint8 int8 int16 int32 int64 float16 float32 float64 complex32 complex64 complex128 bool qint8 quint8"
_DTYPES = [getattr(torch, name) for name in [*_DTYPE_NAMES.split(), "qint32", "bfloat16"]]
_ENUMERATIONS: dict[str, list[Any]] = {
    "ScalarType": _DTYPES,
    "Layout": [torch.strided, torch.sparse_coo],
    "MemoryFormat": [torch.contiguous_format, torch.preserve_format, torch.channels_last, torch.channels_last_3d],
}


@dataclass
class _Size:
    """An integer that a trace wrapped in a tensor. It stays a number for as long as it only meets its like."""

    value: Any


def _truncate(a: Any, b: Any) -> Any:
    return torch.sym_int(a / b)


def _raise(message: str, *_: Any) -> None:
    raise RuntimeError(message)


_SAME_NAMES = ["add", "sub", "mul", "neg", "pow", "abs", "eq", "ne", "lt", "le", "gt", "ge", "floordiv"]
_ON_NUMBERS: dict[str, Callable[..., Any]] = {f"aten::{name}": getattr(operator, name) for name in _SAME_NAMES} | {
    "aten::div": operator.truediv,
    "aten::remainder": operator.mod,
    "aten::__round_to_zero_floordiv": _truncate,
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
_ON_SIZES: dict[str, Callable[..., Any]] = {
    "aten::add": lambda a, b, alpha: a + alpha * b,
    "aten::sub": lambda a, b, alpha: a - alpha * b,
    "aten::rsub": lambda a, b, alpha: b - alpha * a,
    "aten::mul": operator.mul,
    "aten::neg": operator.neg,
    "aten::remainder": operator.mod,
    "aten::floor_divide": operator.floordiv,
}
_UNWRAP = ("aten::Int", "aten::IntImplicit", "aten::ScalarImplicit", "aten::item")
_BY_PYTHON: dict[str, Callable[..., Any]] = {
    "prim::ListConstruct": lambda *items: list(items),
    "prim::TupleConstruct": lambda *items: items,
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
    "aten::__is__": operator.is_,
    "aten::__isnot__": operator.is_not,
    "aten::__range_length": lambda low, high, step: len(range(low, high, step)),
    "aten::format": lambda text, *items: text,
    "aten::warn": lambda *_: None,
}
_ON_LISTS: dict[str, Callable[..., Any]] = {
    "aten::slice": lambda items, start, end, step: items[start:end:step],
    "aten::add": operator.add,
    "aten::add_": operator.iadd,
    "aten::extend": list.extend,
    "aten::insert": list.insert,
    "aten::pop": list.pop,
    "aten::reverse": list.reverse,
}


@dataclass
class _Step:
    kind: str
    inputs: list[int]
    outputs: list[int]
    detail: Any = None  # a constant, a tensor's name or an operator's schema
    blocks: tuple["_Block", ...] = ()
    scope: nn.Module | None = None


@dataclass
class _Block:
    inputs: list[int]
    steps: list[_Step]
    outputs: list[int]


class _Scope(nn.Module):
    """Stands where one of the script's submodules did, so that exported operators carry its path."""

    def forward(self, step: _Step, args: list[Any]) -> Any:
        return _call_operator(step, args)


class Interpreter(nn.Module):
    def __init__(self, graph: Any, script: Any = None) -> None:
        super().__init__()
        self.training = False
        self.has_self = script is not None
        owners = {next(graph.inputs()).unique(): (script, "")} if self.has_self else {}
        self.program = self._read(graph, owners)

    def _read(self, block: Any, owners: dict[int, tuple[Any, str]]) -> _Block:
        steps = []
        for node in block.nodes():
            step = _Step(node.kind(), _ids(node.inputs()), _ids(node.outputs()), node.schema())
            if step.kind == "prim::GetAttr":
                owner, path = owners[step.inputs[0]]
                value, path = getattr(owner, node.s("name")), path + node.s("name")
                if isinstance(value, torch.jit.ScriptModule):
                    owners[step.outputs[0]] = value, path + "_"
                    continue
                step = self._constant(step, value, path)
            elif step.kind == "prim::Constant":
                step = self._constant(step, node.output().toIValue(), f"constant_{len(self._buffers)}")
            elif step.kind == "prim::ConstantChunk":
                step.detail = node.i("chunks"), node.i("dim")
            for name in re.findall(r"(\w+)\(\w+\)", node.getModuleHierarchy()):
                if name not in ("SELF", "UNKNOWN_INSTANCE"):
                    step.scope = (step.scope or self)._modules.setdefault(name, _Scope().eval())
            step.blocks = tuple(self._read(inner, owners) for inner in node.blocks())
            steps.append(step)
        return _Block(_ids(block.inputs()), steps, _ids(block.outputs()))

    def _constant(self, step: _Step, value: Any, name: str) -> _Step:
        if not isinstance(value, torch.Tensor):
            return _Step("constant", [], step.outputs, value)
        if step.kind == "prim::Constant" and value.ndim == 0 and value.dtype == torch.int64:
            return _Step("constant", [], step.outputs, _Size(int(value)))
        tied = (known for known, buffer in self.named_buffers() if buffer.is_set_to(value))
        name = next(tied, f"{name}_{len(self._buffers)}")
        self.register_buffer(name, value.detach())
        return _Step("tensor", [], step.outputs, name)

    def forward(self, *inputs: Any) -> Any:
        flat = torch.utils._pytree.tree_leaves(inputs)
        device = next((x.device for x in flat if isinstance(x, torch.Tensor)), torch.device("cpu"))
        outputs = self._run(self.program, [None] * self.has_self + list(inputs), {}, device)
        return torch.utils._pytree.tree_map(lambda value: _tensor(value, device), outputs[0])

    def _run(self, block: _Block, inputs: list[Any], values: dict[int, Any], device: torch.device) -> list[Any]:
        if len(inputs) != len(block.inputs):
            raise Unsupported("TorchScript's default arguments are not read: pass every argument")
        values.update(zip(block.inputs, inputs, strict=True))
        for step in block.steps:
            result = self._evaluate(step, [values.get(index) for index in step.inputs], values, device)
            several = len(step.outputs) != 1 or step.blocks or step.kind.endswith(("Unpack", "Chunk"))
            values.update(zip(step.outputs, (result or ()) if several else [result], strict=False))
        return [values[index] for index in block.outputs]

    def _evaluate(self, step: _Step, args: list[Any], values: dict[int, Any], device: torch.device) -> Any:
        kind = step.kind
        if kind == "constant":
            value = step.detail
            return device if isinstance(value, torch.device) else list(value) if isinstance(value, list) else value
        if kind == "tensor":
            return getattr(self, step.detail)
        if kind == "prim::If":
            return self._run(step.blocks[0 if args[0] else 1], [], values, device)
        if kind == "prim::Loop":
            trips, going, *carried = args
            for index in range(trips):
                if not going:
                    break
                going, *carried = self._run(step.blocks[0], [index, *carried], values, device)
            return carried
        if kind == "prim::ConstantChunk":
            return args[0].chunk(*step.detail)
        if kind == "prim::NumToTensor":
            return _Size(args[0]) if type(args[0]) in (int, torch.SymInt) else _wrap(args[0], device)
        if any(isinstance(arg, _Size) for arg in args):
            numbers = [arg.value if isinstance(arg, _Size) else arg for arg in args]
            if kind in _UNWRAP:
                return numbers[0]
            if kind in _ON_SIZES and all(isinstance(number, int | torch.SymInt) for number in numbers):
                return _Size(_ON_SIZES[kind](*numbers))
            whole = all(isinstance(number, int | torch.SymInt) for number in numbers[:2])
            if kind == "aten::div" and whole and numbers[2:] in (["floor"], ["trunc"]):
                return _Size((operator.floordiv if numbers[2] == "floor" else _truncate)(*numbers[:2]))
            args = [_tensor(arg, device) for arg in args]
        if kind in _BY_PYTHON:
            return _BY_PYTHON[kind](*args)
        if kind in _ON_LISTS and isinstance(args[0], list):
            return _ON_LISTS[kind](*args)
        if kind in _ON_NUMBERS and not any(isinstance(arg, torch.Tensor) for arg in args):
            return _ON_NUMBERS[kind](*args)
        if kind in (*_UNWRAP, "aten::Float", "aten::FloatImplicit"):
            return _ON_NUMBERS.get(kind, lambda number: number)(args[0].item())
        return (step.scope or _call_operator)(step, args)


def _call_operator(step: _Step, args: list[Any]) -> Any:
    if step.detail == "(no schema)":
        raise Unsupported(f"the TorchScript operator {step.kind} cannot be exported")
    namespace, name = step.kind.split("::")
    overload = step.detail.partition("(")[0].partition(".")[2] or "default"
    function = getattr(getattr(getattr(torch.ops, namespace), name), overload)
    positional, named = [], {}
    for formal, value in zip(function._schema.arguments, args, strict=True):
        choices = _ENUMERATIONS.get(str(formal.real_type).removeprefix("Optional[").rstrip("]"))
        value = choices[value] if choices and isinstance(value, int) else value
        if formal.kwarg_only:
            named[formal.name] = value
        else:
            positional.append(value)
    return function(*positional, **named)


def _ids(values: Any) -> list[int]:
    return [value.unique() for value in values]


def _wrap(number: Any, device: torch.device) -> torch.Tensor:
    dtype = {bool: torch.bool, int: torch.int64, torch.SymInt: torch.int64}.get(type(number), torch.float64)
    return torch.scalar_tensor(number, dtype=dtype, device=device)


def _tensor(value: Any, device: torch.device) -> Any:
    return _wrap(value.value, device) if isinstance(value, _Size) else value
