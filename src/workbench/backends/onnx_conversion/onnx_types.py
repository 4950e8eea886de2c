"""The element type of every tensor in an ONNX graph, also behind operators that only ONNX Runtime knows."""

import functools
from collections.abc import Sequence
from typing import Any

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from workbench.backends.onnx_conversion import onnx_graph
from workbench.loaders.onnx_file import OnnxModel

HALVES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)


def read(file: OnnxModel, *, opset: int = 0) -> ir.Model:
    """Read a file with its functions inlined, a name for each node in its subgraphs too, and its tensors' types."""
    model = onnx_graph.read(file, opset=opset)
    if model.functions:
        InlinePass()(model)
    taken: set[str | None] = set()
    for node in (*model.graph, *(x for x in model.graph.all_nodes() if x.graph is not model.graph)):
        while not node.name or node.name in taken:
            node.name = f"{node.name or node.op_type}:{node.outputs[0].name}"
        taken.add(node.name)
    _infer(model.graph)
    return model


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    return [x.as_graph() for x in node.attributes.values() if x.type == ir.AttributeType.GRAPH]


def _infer(graph: ir.Graph) -> None:
    """Fill in the types that ONNX's shape inference left out. It stops at the first operator that it does not know."""
    for node in graph:
        for inner in subgraphs(node):
            for formal, given in zip(reversed(inner.inputs), reversed(node.inputs), strict=False):
                if given and node.op_type in ("Loop", "Scan"):
                    formal.type = formal.type or given.type
            _infer(inner)
        for slot, value in enumerate(node.outputs):
            if value.name and not value.dtype:
                value.type = _output_type(node, slot)


def _output_type(node: ir.Node, slot: int) -> ir.TypeProtocol | None:
    if node.op_type in ("If", "Loop", "Scan"):
        return subgraphs(node)[0].outputs[slot - len(node.outputs)].type
    if node.op_type == "Constant" and (tensor := ir.convenience.get_const_tensor(node.outputs[0])) is not None:
        return ir.TensorType(tensor.dtype)
    if named := next(filter(None, map(node.attributes.get_int, ("to", "dtype", "output_dtype"))), None):
        return ir.TensorType(ir.DataType(named))
    if node.op_type == "ConstantOfShape":
        filling = node.attributes.get_tensor("value")
        return ir.TensorType(ir.DataType.FLOAT if filling is None else filling.dtype)
    if not (schema := _schemas().get((node.domain, node.op_type))):
        return None
    parameter = _parameter(schema.outputs, slot)
    for index, value in enumerate(node.inputs):
        if value and value.type and _parameter(schema.inputs, index) == parameter:
            return value.type
    allowed = next((x.allowed_type_strs for x in schema.type_constraints if x.type_param_str == parameter), [parameter])
    if len(allowed) == 1 and allowed[0].startswith("tensor("):
        return ir.TensorType(ir.DataType[allowed[0].removeprefix("tensor(").rstrip(")").upper()])
    # The schema leaves the choice to the operator, and those that do so follow their first float operand.
    floats = (x.dtype for x in node.inputs if x and x.dtype in (*HALVES, ir.DataType.FLOAT))
    return next((ir.TensorType(x) for x in floats if x and f"tensor({x.name.lower()})" in allowed), None)


def _parameter(formals: Sequence[Any], slot: int) -> str:
    return formals[min(slot, len(formals) - 1)].typeStr


@functools.cache
def _schemas() -> dict[tuple[str, str], Any]:
    """Return the latest schema of each operator that ONNX Runtime has."""
    from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

    return {(x.domain, x.name): x for x in sorted(get_all_operator_schema(), key=lambda x: x.since_version)}
