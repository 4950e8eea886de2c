"""Decompose an exported program for ONNX by tracing each distinct call once.

torch traces the whole graph twice more to decompose it, and runs it once more to promote its types. Without mutation,
what a call becomes depends only on its operator, its constants and the layouts of its tensors. So the blocks of a deep
model share a few small traces, which are copied for each call with that call's own module path and source line.
"""

import copy
import operator
import re
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import fx
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensorMode, dispatch_functionalize
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.node import map_arg

_aten = torch.ops.aten
_SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)
_ASSERTIONS = ("aten::_assert", "aten::sym_constrain_range")  # ONNX has none
_ORIGIN = ("nn_module_stack", "stack_trace", "source_fn_stack", "torch_fn", "custom")
_FEWEST_CALLS, _MOST_DISTINCT = 100, 0.5


class NeedsWholeTrace(Exception):
    """What a call becomes depends on the calls around it."""


def is_repetitive(program: torch.export.ExportedProgram) -> bool:
    """Say whether enough of its calls are alike, since a trace of each distinct one has a cost of its own."""
    calls = [_key(node.target, (node.args, node.kwargs)) for node in program.graph.nodes if node.op == "call_function"]
    return len(calls) >= _FEWEST_CALLS and len(set(calls)) <= _MOST_DISTINCT * len(calls)


def decomposed(
    program: torch.export.ExportedProgram, table: dict[Any, Any], finish: Callable[[fx.GraphModule], None]
) -> torch.export.ExportedProgram:
    """Return a copy whose graph has been through the decompositions in `table`. `finish` edits each small trace."""
    copier = _Copier(table, finish)
    inputs = [copier.add_input(node) for node in program.graph.find_nodes(op="placeholder", sort=True)]
    outputs = list(copier.add_graph(program.graph_module, inputs))
    if len({x for x in outputs if isinstance(x, fx.Node) and x.op != "placeholder"}) < len(outputs):
        raise NeedsWholeTrace("an output is an input, a constant or another output")
    copier.graph.output(tuple(outputs))
    for node in reversed(copier.graph.nodes):
        if node.op == "call_function" and not node.users:
            copier.graph.erase_node(node)
    result = copy.copy(program)
    signature = copy.deepcopy(program.graph_signature)
    for spec, node in zip(signature.output_specs, outputs, strict=True):
        spec.arg.name = node.name
    vars(result).update(_graph_module=fx.GraphModule(torch.nn.Module(), copier.graph), _graph_signature=signature)
    return result


class _Copier:
    def __init__(self, table: dict[Any, Any], finish: Callable[[fx.GraphModule], None]) -> None:
        self.graph, self._table, self._finish = fx.Graph(), table, finish
        self._traces: dict[Hashable, fx.Graph] = {}
        self._sizes: dict[Hashable, fx.Node] = {}  # the node that computes each symbolic expression

    def add_input(self, node: fx.Node) -> fx.Node:
        if type(node.meta.get("val")) is not FakeTensor:
            raise NeedsWholeTrace(f"{node.name} is not a plain tensor")
        added = self.graph.node_copy(node)
        added.name = node.name
        return added

    def add_graph(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Any:
        """Add all that the module computes from these inputs, and return its outputs."""
        found: dict[fx.Node, Any] = dict(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True))
        for node in module.graph.nodes:
            args, kwargs = map_arg((node.args, node.kwargs), found.__getitem__)
            if node.op == "output":
                return args[0]
            if node.op == "get_attr":
                found[node] = module.get_submodule(node.target)
            elif node.op != "placeholder":
                found[node] = self._add_call(node, args, kwargs)

    def _add_call(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        target: Any = _aten.detach.default if node.target is _aten.detach_.default else node.target
        if node.meta.get("unbacked_bindings"):
            raise NeedsWholeTrace(f"the size of {node.name} depends on the data")
        if target is operator.getitem:
            return args[0][args[1]]
        if target is torch.ops.higher_order.wrap_with_set_grad_enabled:
            return self.add_graph(args[1], args[2:])
        if target is torch.ops.higher_order.wrap_with_autocast and not args[2]:  # a region with autocast off
            return self.add_graph(args[4], args[5:])
        if isinstance(node.meta.get("val"), _SYMBOLS):
            return self._add_node(node, args, kwargs, node)
        if not hasattr(target, "overloadpacket") or _mutates(target):
            raise NeedsWholeTrace(f"{target} changes a tensor, or holds a graph of its own")
        if target.name().startswith(_ASSERTIONS):
            return None
        operands: list[fx.Node] = []
        map_arg((args, kwargs), lambda operand: operands.append(operand))
        if (key := _key(target, (args, kwargs))) not in self._traces:
            self._traces[key] = self._trace(target, (args, kwargs), operands)
        return self._add_trace(self._traces[key], operands, node)

    def _trace(self, target: Any, arguments: Any, operands: list[fx.Node]) -> fx.Graph:
        def call(*values: Any) -> Any:
            rest = iter(values)
            args, kwargs = map_arg(arguments, lambda _: next(rest))
            return target(*args, **kwargs)

        with self.graph.find_nodes(op="placeholder")[0].meta["val"].fake_mode:
            values = [_stand_in(operand.meta["val"]) for operand in operands]
            functional = dispatch_functionalize(call, FunctionalTensorMode(export=True))
            traced = make_fx(functional, self._table)(*values)
        if traced.graph.find_nodes(op="get_attr"):
            raise NeedsWholeTrace(f"{target} makes a constant")
        if any(_mutates(node.target) for node in traced.graph.nodes):
            raise NeedsWholeTrace(f"{target} changes a tensor, as a batch norm does in training")
        self._finish(traced)
        return traced.graph

    def _add_trace(self, trace: fx.Graph, operands: list[fx.Node], origin: fx.Node) -> Any:
        found = dict(zip(trace.find_nodes(op="placeholder"), operands, strict=True))
        for node in trace.nodes:
            if node.op == "call_function":
                found[node] = self._add_node(node, *map_arg((node.args, node.kwargs), found.__getitem__), origin)
        return map_arg(trace.output_node().args[0], found.__getitem__)

    def _add_node(self, like: fx.Node, args: Any, kwargs: Any, origin: fx.Node) -> fx.Node:
        value = like.meta.get("val")
        size = _layout(value) if isinstance(value, _SYMBOLS) else None
        if size in self._sizes:
            return self._sizes[size]
        added = self.graph.create_node("call_function", like.target, args, kwargs, re.sub(r"_\d+$", "", like.name))
        added.meta = {"val": value} | {name: origin.meta[name] for name in _ORIGIN if name in origin.meta}
        if size:
            self._sizes[size] = added
        return added


def _mutates(target: Any) -> bool:
    """An operator whose name ends in _functional stands for one that mutates."""
    if not hasattr(target, "overloadpacket"):
        return False
    schema = vars(target)["_schema"]
    return schema.is_mutable or schema.name.endswith("_functional")


def _key(target: Any, arguments: Any) -> Hashable:
    def part(value: Any) -> Hashable:
        return _layout(value.meta.get("val")) if isinstance(value, fx.Node) else repr(value)  # 1, 1.0 and True differ

    def frozen(value: Any) -> Hashable:
        if isinstance(value, dict):
            return dict, frozen(list(value.items()))
        return tuple(map(frozen, value)) if isinstance(value, list | tuple) else part(value)

    return target, frozen(arguments)


def _layout(value: Any) -> Any:
    """Return all that a trace can know of a value."""
    if isinstance(value, torch.Tensor):
        return value.dtype, value.device, _layout([value.shape, value.stride(), value.storage_offset()])
    if isinstance(value, list | tuple):
        return tuple(map(_layout, value))
    return (type(value), value.node.expr) if isinstance(value, _SYMBOLS) else value


def _stand_in(value: Any) -> Any:
    """A trace tells tensors apart by their identity, and the copies of one call share their value."""
    return value.detach() if isinstance(value, torch.Tensor) else value
