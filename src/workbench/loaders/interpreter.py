"""Evaluate a TorchScript graph node by node in an nn.Module, so that `torch.export` can read it.

Sizes stay symbolic because integer arithmetic is done by Python on whatever `Tensor.size` returns.
torch's own converter, `TS2EPConverter`, builds the example's sizes in.
"""

import collections
import operator
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from workbench.core.errors import Unsupported
from workbench.core.torch_compat import pytree
from workbench.loaders import primitives

_SYMBOLS = torch.SymInt, torch.SymFloat


@dataclass
class _Size:
    """An integer that a trace wrapped in a tensor. It stays a number for as long as it only meets its like."""

    value: Any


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
    """This module stands where one of the script's submodules did, so that exported operators carry its path."""

    def forward(self, step: _Step, args: list[Any]) -> Any:
        return _call_operator(step, args)


def _scope_in(parent: nn.Module, name: str) -> nn.Module:
    if name not in dict(parent.named_children()):
        parent.add_module(name, _Scope().eval())
    return parent.get_submodule(name)


class Interpreter(nn.Module):
    def __init__(self, graph: Any, script: Any = None) -> None:
        super().__init__()
        self.training = False
        self.has_self = script is not None
        owners = {next(graph.inputs()).unique(): (script, "")} if self.has_self else {}
        self.program = self._read(graph, owners)
        formals = script.forward.schema.arguments[1:] if self.has_self else []
        self.names = [formal.name for formal in formals]
        self.defaults = {formal.name: formal.default_value for formal in formals if formal.has_default_value()}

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
            elif step.kind == "prim::TupleConstruct":
                step.detail = _tuple_maker(node)
            elif step.kind == "aten::_convolution":  # what a trace records; exporters know only the public one
                step = _Step("aten::convolution", step.inputs[:9], step.outputs, "aten::convolution(Tensor)")
            elif step.kind == "prim::ConstantChunk":
                step.detail = node.i("chunks"), node.i("dim")
            for name in re.findall(r"(\w+)\(\w+\)", node.getModuleHierarchy()):
                if name not in ("SELF", "UNKNOWN_INSTANCE"):
                    step.scope = _scope_in(step.scope or self, name)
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

    def forward(self, *inputs: Any, **named: Any) -> Any:
        inputs += tuple((self.defaults | named)[name] for name in self.names[len(inputs) :])
        flat = pytree.tree_leaves(inputs)
        device = next((x.device for x in flat if isinstance(x, torch.Tensor)), torch.device("cpu"))
        arguments = [None, *inputs] if self.has_self else list(inputs)
        outputs = self._run(self.program, arguments, {}, device)
        return pytree.tree_map(lambda value: _tensor(value, device), outputs[0])

    def _run(self, block: _Block, inputs: list[Any], values: dict[int, Any], device: torch.device) -> list[Any]:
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
        if kind == "prim::TupleConstruct":
            return step.detail(_tensor(arg, device) for arg in args)
        if kind == "prim::ConstantChunk":
            return args[0].chunk(*step.detail)
        if kind == "prim::NumToTensor":
            return _Size(args[0]) if type(args[0]) in (int, torch.SymInt) else _wrap(args[0], device)
        if any(isinstance(arg, _Size) for arg in args):
            numbers = [arg.value if isinstance(arg, _Size) else arg for arg in args]
            if kind in primitives.UNWRAP:
                return numbers[0]
            if kind in primitives.ON_SIZES and all(isinstance(number, int | torch.SymInt) for number in numbers):
                return _Size(primitives.ON_SIZES[kind](*numbers))
            whole = all(isinstance(number, int | torch.SymInt) for number in numbers[:2])
            if kind == "aten::div" and whole and numbers[2:] in (["floor"], ["trunc"]):
                return _Size((operator.floordiv if numbers[2] == "floor" else primitives.truncate)(*numbers[:2]))
            args = [_tensor(arg, device) for arg in args]
            if kind.endswith("_"):  # whoever reads it next must see the change
                values[step.inputs[0]] = args[0]
        if kind in primitives.BY_PYTHON:
            return primitives.BY_PYTHON[kind](*args)
        if kind in primitives.ON_CONTAINERS and isinstance(args[0], list | dict):
            return primitives.ON_CONTAINERS[kind](*args)
        if kind in primitives.ON_NUMBERS and not any(isinstance(arg, torch.Tensor) for arg in args):
            return primitives.ON_NUMBERS[kind](*args)
        if kind in (*primitives.UNWRAP, "aten::Float", "aten::FloatImplicit"):
            return primitives.ON_NUMBERS.get(kind, lambda number: number)(args[0].item())
        if any(isinstance(arg, _SYMBOLS) for arg in args) and "Tensor" not in step.detail:
            return _on_symbols(step, args, device)
        return (step.scope or _call_operator)(step, args)


def _on_symbols(step: _Step, args: list[Any], device: torch.device) -> Any:
    """torch's own operators on numbers would take the example's size, and not even record that they had."""
    from torch.fx.experimental.symbolic_shapes import guard_scalar

    if step.detail.endswith("-> float") and (function := getattr(torch, step.kind.split("::")[1], None)):
        return function(*(torch.scalar_tensor(arg, device=device) for arg in args)).item()
    return _call_operator(step, [guard_scalar(arg) if isinstance(arg, _SYMBOLS) else arg for arg in args])


def _call_operator(step: _Step, args: list[Any]) -> Any:
    if step.detail == "(no schema)":
        raise Unsupported(f"the TorchScript operator {step.kind} cannot be exported")
    namespace, name = step.kind.split("::")
    overload = step.detail.partition("(")[0].partition(".")[2] or "default"
    function = getattr(getattr(getattr(torch.ops, namespace), name), overload)
    positional, named = [], {}
    for formal, value in zip(function._schema.arguments, args, strict=True):
        choices = primitives.ENUMERATIONS.get(str(formal.real_type).removeprefix("Optional[").rstrip("]"))
        value = choices[value] if choices and isinstance(value, int) else value
        if formal.kwarg_only:
            named[formal.name] = value
        else:
            positional.append(value)
    if name.rstrip("_") in ("mul", "div") and overload == "Scalar" and isinstance(args[1], _SYMBOLS):
        function = function.overloadpacket.Tensor  # as Python's `x * size` does; ONNX has only this one for a size
    return function(*positional, **named)


def _tuple_maker(node: Any) -> Callable[[Iterable[Any]], tuple[Any, ...]]:
    """A named tuple's fields are only to be read from the node's text."""
    text, fields = str(node).partition(" : ")[2], []
    if not text.startswith("NamedTuple("):
        return tuple
    depth = 0
    for token in re.findall(r"[()]|\w+(?= : )", text.partition(" = prim::")[0]):
        depth += {"(": 1, ")": -1}.get(token, 0)
        if depth == 1 and token not in "()":
            fields.append(token)
    return collections.namedtuple("Outputs", fields)._make  # type: ignore[attr-defined]


def _ids(values: Any) -> list[int]:
    return [value.unique() for value in values]


def _wrap(number: Any, device: torch.device) -> torch.Tensor:
    dtype = {bool: torch.bool, int: torch.int64, torch.SymInt: torch.int64}.get(type(number), torch.float64)
    return torch.scalar_tensor(number, dtype=dtype, device=device)


def _tensor(value: Any, device: torch.device) -> Any:
    return _wrap(value.value, device) if isinstance(value, _Size) else value
