"""Cast an ONNX graph from fp32 to another float type."""

from collections.abc import Collection, Sequence

import onnx
import torch
from onnx import TensorProto, helper, numpy_helper

from workbench import trees
from workbench.backends import onnx_graph
from workbench.loaders.onnx_file import ONNX_TYPES, opset_of

FLOAT = TensorProto.FLOAT


def cast(model: onnx.ModelProto, dtype: torch.dtype, keep: Collection[str] = ()) -> None:
    """Convert the inputs, the weights and each node that can take `dtype`, with casts around the other nodes.

    Arithmetic that only touches sizes and small constants stays in fp32, as Python's would in a torch model.
    """
    graph, target = model.graph, ONNX_TYPES[dtype]
    types = onnx_graph.element_types(graph)
    weights = {tensor.name: tensor for tensor in graph.initializer}
    floats = {name for name, kind in types.items() if kind == FLOAT}
    inputs = [value for value in graph.input if value.name in floats - weights.keys()]
    data = {value.name for value in inputs} | {
        x for x in floats & weights.keys() if torch.Size(weights[x].dims).numel() > 4
    }
    nodes: list[onnx.NodeProto] = []
    converted: dict[tuple[str, int], str] = {}

    def version(name: str, kind: int) -> str:
        if types[name] != kind and (name, kind) not in converted:
            converted[name, kind] = new = f"{name}_as_{TensorProto.DataType.Name(kind).lower()}"
            if name in weights:
                values = trees.as_tensor(numpy_helper.to_array(weights[name])).to(dtype)
                graph.initializer.append(numpy_helper.from_array(trees.as_array(values), new))
            else:
                nodes.append(helper.make_node("Cast", [name], [new], name=f"cast_{new}", to=kind))
        return converted.get((name, kind), name)

    for value in inputs:
        types[value.name] = value.type.tensor_type.elem_type = target
    for node in graph.node:
        touches_data = any(name in data for name in onnx_graph.reads(node))
        known = all(name in types for name in (*node.input, *node.output) if name)
        slots, results = (
            _convertible(node, model, target) if touches_data and known and node.name not in keep else ([], [])
        )
        if not any(node.input[slot] in floats for slot in slots):
            slots, results = [], []
        for inner in onnx_graph.nested(node):
            for slot, name in enumerate(inner.input):
                if name in floats:
                    inner.input[slot] = version(name, target if slot in slots else FLOAT)
        types |= {node.output[slot]: target for slot in results if node.output[slot] in floats}
        if touches_data:
            data.update(floats.intersection(node.output))
        nodes.append(node)
    for value in graph.output:
        if value.name in floats:
            value.type.tensor_type.elem_type = types[value.name]
    onnx_graph.replace(graph.node, nodes)
    used = {name for node in graph.node for name in onnx_graph.reads(node)} | {value.name for value in graph.output}
    for index in reversed(range(len(graph.initializer))):
        if graph.initializer[index].name not in used:
            del graph.initializer[index]
    onnx_graph.replace(graph.input, [value for value in graph.input if value.name not in weights])
    model.ir_version = max(model.ir_version, 4)  # the first in which a weight need not be an input
    del graph.value_info[:]


def _convertible(node: onnx.NodeProto, model: onnx.ModelProto, target: int) -> tuple[list[int], list[int]]:
    """The input slots that can take the target type, and the output slots that then have it."""
    if node.domain not in ("", "ai.onnx") or any(attribute.HasField("g") for attribute in node.attribute):
        return [], []
    if not onnx.defs.has(node.op_type, opset_of(model)):  # the runtime will name the operator
        return [], []
    schema = onnx.defs.get_schema(node.op_type, opset_of(model))
    name = f"tensor({TensorProto.DataType.Name(target).lower()})"
    free = {constraint.type_param_str for constraint in schema.type_constraints if name in constraint.allowed_type_strs}

    def parameter(formals: Sequence[onnx.defs.OpSchema.FormalParameter], slot: int) -> str:
        return formals[min(slot, len(formals) - 1)].type_str

    slots = [slot for slot, x in enumerate(node.input) if x and parameter(schema.inputs, slot) in free]
    if node.op_type == "Resize":
        slots = slots[:1]
    bound = {parameter(schema.inputs, slot) for slot in slots}
    return slots, [slot for slot in range(len(node.output)) if parameter(schema.outputs, slot) in bound]
