"""Cast an ONNX graph from fp32 to another float type."""

from collections.abc import Collection, Sequence

import onnx
import onnx_ir as ir
import torch
from onnx_ir.passes.common import RemoveInitializersFromInputsPass, RemoveUnusedNodesPass

from workbench.backends.onnx_conversion import onnx_graph, onnx_types
from workbench.core import trees
from workbench.loaders.onnx_file import ONNX_TYPES

FLOAT = ir.DataType.FLOAT
# Their output takes their input's type, although their schema does not say so. They stay in fp32.
_TYPED_LIKE_THEIR_INPUT = ("RandomNormalLike", "RandomUniformLike", "Bernoulli", "EyeLike")


def cast(model: ir.Model, dtype: torch.dtype, keep: Collection[str] = ()) -> None:
    """Convert the inputs, the weights and each node that can take `dtype`, with casts around the other nodes.

    Arithmetic that only touches sizes and small constants stays in fp32, as Python's would in a torch model.
    """
    graph, target = RemoveInitializersFromInputsPass()(model).model.graph, ir.DataType(ONNX_TYPES[dtype])
    model.ir_version = max(model.ir_version, 4)  # the first in which a weight need not be an input
    floats = {
        x for x in ir.convenience.create_value_mapping(graph, include_subgraphs=False).values() if x.dtype == FLOAT
    }
    data = {x for x in floats if x.is_graph_input() or ((weight := onnx_graph.weight(x)) and weight.size > 4)}
    converted: dict[tuple[ir.Value, ir.DataType], ir.Value] = {}

    def in_type(value: ir.Value, kind: ir.DataType, reader: ir.Node) -> ir.Value:
        if value.dtype != kind and (value, kind) not in converted:
            name = f"{value.name}_as_{kind.name.lower()}"
            if weight := onnx_graph.weight(value):
                rounded = ir.tensor(trees.as_array(trees.as_tensor(weight.numpy()).to(dtype)))
                converted[value, kind] = onnx_graph.add_weight(graph, rounded, name)
            else:
                converted[value, kind] = result = ir.val(name, kind, value.shape)
                graph.insert_before(
                    reader, ir.node("Cast", [value], {"to": kind}, outputs=[result], name=f"cast_{name}")
                )
        return converted.get((value, kind), value)

    for value in floats.intersection(graph.inputs):
        value.type = ir.TensorType(target)
    for node in list(graph):
        touches_data = not data.isdisjoint(onnx_graph.reads(node))
        typed = all(x.dtype for x in (*node.inputs, *node.outputs) if x and x.name)
        slots, results = _convertible(node, target) if touches_data and typed and node.name not in keep else ([], [])
        if not any(node.inputs[slot] in floats for slot in slots):
            slots, results = [], []
        for inner in onnx_graph.nested(node):
            for slot, read in enumerate(inner.inputs):
                if read in floats:
                    inner.replace_input_with(slot, in_type(read, target if slot in slots else FLOAT, node))
        for value in floats.intersection(node.outputs[slot] for slot in results):
            value.type = ir.TensorType(target)
        if touches_data:
            data.update(floats.intersection(node.outputs))
    for name, value in list(graph.initializers.items()):
        if not value.uses() and not value.is_graph_output():
            del graph.initializers[name]


def widen_nodes(model: ir.Model, names: Collection[str]) -> None:
    """Make the given half-precision nodes compute in fp32, and pass fp32 to each other."""
    graph, wide = model.graph, dict[ir.Value, ir.Value]()

    def widened(value: ir.Value, reader: ir.Node) -> ir.Value:
        if value not in wide:
            wide[value] = result = ir.val(f"{value.name}_widened", FLOAT, value.shape)
            graph.insert_before(reader, ir.node("Cast", [value], {"to": FLOAT}, outputs=[result], name=result.name))
        return wide[value]

    for node in [x for x in graph if x.name in names and x.op_type != "Cast" and not onnx_types.subgraphs(x)]:
        halves = {slot: x for slot, x in enumerate(node.inputs) if x and x.dtype in onnx_types.HALVES}
        for slot, value in halves.items():
            node.replace_input_with(slot, widened(value, node))
        for value in [x for x in node.outputs if halves and x.dtype in onnx_types.HALVES]:
            wide[_narrowed(graph, node, value)] = value
    if wide:
        RemoveUnusedNodesPass()(model)


def _narrowed(graph: ir.Graph, node: ir.Node, value: ir.Value) -> ir.Value:
    """Make this output of the node fp32. A cast of it takes over its name, its type and its readers."""
    narrow = ir.val(value.name, value.dtype, value.shape)
    value.replace_all_uses_with(narrow, replace_graph_outputs=True)
    value.name, value.type = f"{value.name}_widened", ir.TensorType(FLOAT)
    cast = ir.node("Cast", [value], {"to": int(narrow.dtype or 0)}, outputs=[narrow], name=f"cast_{narrow.name}")
    graph.insert_after(node, cast)
    return narrow


def _convertible(node: ir.Node, target: ir.DataType) -> tuple[list[int], list[int]]:
    """Return the input slots that can take the target type, and the output slots that then have it."""
    opset = max(node.graph.opset_imports.get(x, 0) for x in ("", "ai.onnx")) if node.graph else 0
    has_subgraph = any(attribute.type == ir.AttributeType.GRAPH for attribute in node.attributes.values())
    if node.domain or has_subgraph or node.op_type in _TYPED_LIKE_THEIR_INPUT or not onnx.defs.has(node.op_type, opset):
        return [], []
    schema, name = onnx.defs.get_schema(node.op_type, opset), f"tensor({target.name.lower()})"
    free = {constraint.type_param_str for constraint in schema.type_constraints if name in constraint.allowed_type_strs}

    def parameter(formals: Sequence[onnx.defs.OpSchema.FormalParameter], slot: int) -> str:
        return formals[min(slot, len(formals) - 1)].type_str

    slots = [slot for slot, x in enumerate(node.inputs) if x and parameter(schema.inputs, slot) in free]
    if node.op_type == "Resize":
        slots = slots[:1]
    bound = {parameter(schema.inputs, slot) for slot in slots}
    return slots, [slot for slot in range(len(node.outputs)) if parameter(schema.outputs, slot) in bound]
