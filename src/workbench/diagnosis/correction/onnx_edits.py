"""Take the last steps off an ONNX file, or put steps that are written in torch around it. Its ends keep their names."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.passes.common import NameFixPass, RemoveUnusedNodesPass

from workbench.backends.onnx_conversion import onnx_graph
from workbench.backends.torch_conversion import export
from workbench.core import cache
from workbench.core.errors import Unsupported
from workbench.core.progress import captured
from workbench.loaders.onnx_file import ONNX_TYPES, OnnxModel

_OLDEST_EXPORTED_OPSET = 18


@dataclass(frozen=True)
class Example:
    """The tensors of one call."""

    given: dict[str, torch.Tensor]
    prepared: dict[str, torch.Tensor]  # what the file takes
    outputs: list[torch.Tensor]  # what the file gives


def cut(file: OnnxModel, cuts: dict[int, str]) -> OnnxModel:
    """Give the outputs at these positions the values of these earlier tensors."""
    model = onnx_graph.read(file)
    values = ir.convenience.create_value_mapping(model.graph)
    for position, name in cuts.items():
        _replace_output(model.graph, position, values[name])
    return _as_file(model)


def surround(
    file: OnnxModel, example: Example, before: Callable[..., Any] | None, after: Callable[..., Any] | None
) -> OnnxModel:
    opset = max(file.opset, _OLDEST_EXPORTED_OPSET)
    model = onnx_graph.read(file, opset=opset)
    graph, names, count = model.graph, list(example.given), len(example.outputs)
    ports = {str(port.name): port for port in graph.inputs}
    if not ports.keys() >= set(names) or count != len(graph.outputs):
        raise Unsupported(f"Steps can only be put around tensors, and {file.name} also takes or gives other values.")
    inner = outer = [ports[name] for name in names]
    if before:
        outer = [_new_input(graph, ports[x], example.given[x], example.prepared[x]) for x in names]

        def prepare(*tensors: torch.Tensor) -> list[torch.Tensor]:
            return list(before(dict(zip(names, tensors, strict=True))).values())

        for port, value in zip(inner, _insert(graph, prepare, [*example.given.values()], outer, opset), strict=True):
            port.replace_all_uses_with(value, replace_graph_outputs=True)
    if after:

        def finish(*tensors: torch.Tensor) -> list[torch.Tensor]:
            return after(list(tensors[:count]), dict(zip(names, tensors[count:], strict=True)))

        tensors, feeds = [*example.outputs, *example.given.values()], [*graph.outputs, *outer]
        for position, value in enumerate(_insert(graph, finish, tensors, feeds, opset)):
            _replace_output(graph, position, value)
    model.ir_version = max(model.ir_version, 8)  # the oldest that has this opset
    return _as_file(model)


def _new_input(graph: ir.Graph, old: ir.Value, given: torch.Tensor, prepared: torch.Tensor) -> ir.Value:
    """Put a new input in the place of `old`. If the steps rearrange it, its sizes are left open."""
    shape = old.shape if given.shape == prepared.shape else ir.Shape([None] * given.ndim)
    new = ir.Value(name=old.name, shape=shape, type=ir.TensorType(ir.DataType(ONNX_TYPES[given.dtype])))
    graph.inputs[list(graph.inputs).index(old)] = new
    return new


def _replace_output(graph: ir.Graph, position: int, value: ir.Value) -> None:
    old = graph.outputs[position]
    graph.append(copy := ir.node("Identity", [value]))
    [new] = copy.outputs
    name, old.name = old.name, f"{old.name}_uncorrected"
    new.name, new.type = name, value.type
    new.shape = None if value.shape is None else value.shape.copy()
    graph.outputs[position] = new


class _Function(torch.nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.training, self.function = False, function

    def forward(self, tensors: list[torch.Tensor]) -> Any:
        return self.function(*(x.clone() for x in tensors))  # The user's steps may write to them.


def _insert(
    graph: ir.Graph, function: Callable[..., Any], example: list[torch.Tensor], feeds: Sequence[ir.Value], opset: int
) -> list[ir.Value]:
    """Export a function for tensors of any size, add its nodes to the graph, and return its outputs."""
    sizes = [dict.fromkeys(range(x.ndim), torch.export.Dim.AUTO) for x in example]
    with captured(), export.as_unsupported("The ONNX exporter"):
        arguments = ([x.clone() for x in example],)
        program = torch.onnx.export(
            _Function(function), arguments, dynamic_shapes=(sizes,), opset_version=opset, verbose=False
        )
    assert program is not None
    piece = program.model.graph
    for port, feed in zip(piece.inputs, feeds, strict=True):
        port.replace_all_uses_with(feed)
    fed = dict(zip(piece.inputs, feeds, strict=True))
    outputs, weights, nodes = [fed.get(x, x) for x in piece.outputs], list(piece.initializers.values()), list(piece)
    piece.outputs.clear()
    piece.initializers.clear()
    piece.remove(nodes)
    prefix = f"{function.__name__}_{len(graph)}/"
    for value in (*weights, *(x for node in nodes for x in node.outputs)):
        value.name = f"{prefix}{value.name}"
        if value.const_value is None:  # The exporter's names for sizes mean nothing in this file.
            value.shape = None if value.shape is None else ir.Shape([None] * len(value.shape))
    for node in nodes:
        node.name = f"{prefix}{node.name}"
        node.metadata_props.clear()  # They name folders of this machine.
    for weight in weights:
        graph.register_initializer(weight)
    graph.extend(nodes)
    return outputs


def _as_file(model: ir.Model) -> OnnxModel:
    model.graph.sort()
    RemoveUnusedNodesPass()(model)
    NameFixPass()(model)
    folder = cache.Scratch()
    file = OnnxModel(onnx_graph.write(model, folder.path / "model.onnx"))
    file.keep_alive = folder
    return file
