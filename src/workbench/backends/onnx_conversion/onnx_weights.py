"""8-bit and 4-bit weights for ONNX graphs: the products that get them, and ONNX Runtime's MatMulNBits."""

from collections import Counter
from pathlib import Path

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import LiftConstantsToInitializersPass, RemoveUnusedNodesPass

from workbench.backends.onnx_conversion import onnx_export, onnx_fusion, onnx_graph, onnx_types
from workbench.backends.onnx_conversion.onnx_graph import weight
from workbench.recipes.plan import Plan
from workbench.recipes.weight_formats import Format, Role, WeightLayer, format_for

_DOMAIN = "com.microsoft"
_FORMATS = {"INT8": "int8", "INT4": "int4", "FLOAT4": "int4", "FLOAT8": "fp8"}  # by the start of a type's name
_INT8_ACTIVATIONS = 4  # MatMulNBits' accuracy_level. Without it, the CPU unpacks the weights to floats on every call


def products(plan: Plan) -> tuple[ir.Model, dict[ir.Node, Format]]:
    """Return the fp32 graph, in which each product to quantise is a plain MatMul with a weight of its own."""
    model = onnx_types.read(onnx_export.exported(plan.unconverted()), opset=13)
    graph = LiftConstantsToInitializersPass(size_limit=0)(model).model.graph
    matrices = {node: array for node in graph.all_nodes() if (array := _matrix(node)) is not None}
    tables = {
        x.shape[0] for node in graph if node.op_type == "Gather" and (x := weight(node.inputs[0])) and len(x.shape) == 2
    }
    last, chosen = next(reversed(matrices), None), {}
    for node, matrix in matrices.items():
        role = Role.HEAD if node is last and matrix.shape[1] in tables else Role.LINEAR
        if found := format_for(plan.recipe, WeightLayer(onnx_graph.layer_names(node), role, *matrix.shape[::-1])):
            chosen[_as_matmul(node, matrix)] = found
    return RemoveUnusedNodesPass()(model).model, chosen


def _matrix(node: ir.Node) -> np.ndarray | None:
    """Return a product's weight as [inputs, outputs]. A tied head reads the embedding table through a Transpose."""
    plain = all(node.attributes.get_float(x, 1) == 1 for x in ("alpha", "beta")) and not node.attributes.get_int(
        "transA"
    )
    if node.op_type not in ("MatMul", "Gemm") or not plain or weight(node.inputs[0]):
        return None
    value, flipped = node.inputs[1], bool(node.attributes.get_int("transB"))
    if value and (source := value.producer()) and source.op_type == "Transpose":
        value, flipped = source.inputs[0], flipped ^ (list(source.attributes.get_ints("perm", (1, 0))) == [1, 0])
    if not (tensor := weight(value)) or len(tensor.shape) != 2 or tensor.dtype != ir.DataType.FLOAT:
        return None
    return tensor.numpy().T if flipped else tensor.numpy()


def _as_matmul(node: ir.Node, matrix: np.ndarray) -> ir.Node:
    graph = node.graph
    assert graph is not None
    own = ir.val(name := f"{node.outputs[0].name}_weight", const_value=ir.tensor(matrix, name=name))
    graph.register_initializer(own)
    nodes = [ir.node("MatMul", [node.inputs[0], own], name=node.name, metadata_props=dict(node.metadata_props))]
    if len(node.inputs) > 2 and node.inputs[2]:
        nodes[0].outputs[0].name = f"{node.outputs[0].name}_unbiased"
        nodes += [
            ir.node(
                "Add",
                [nodes[0].outputs[0], node.inputs[2]],
                name=f"{node.name}_bias",
                metadata_props=dict(node.metadata_props),
            )
        ]
    ir.convenience.replace_nodes_and_values(graph, node, [node], nodes, node.outputs, nodes[-1].outputs)
    return nodes[0]


def quantise(plan: Plan, path: Path) -> None:
    from onnxruntime.quantization import matmul_nbits_quantizer as nbits

    model, chosen = products(plan)
    for node, found in chosen.items():
        matrix, name = node.inputs[1].const_value.numpy(), node.outputs[0].name  # type: ignore[union-attr]
        rows, columns = matrix.shape
        group = found.group or next((size for size in (128, 64) if not rows % size), 32)  # The kernel needs a group.
        config = nbits.DefaultWeightOnlyQuantConfig(group, is_symmetric=not found.group, bits=found.bits)
        parts = nbits.DefaultWeightOnlyQuantizer(config).qbits_block_quant(np.ascontiguousarray(matrix))
        named = list(zip(("packed", "scales", "zero_points"), parts, strict=True))[: 3 if found.group else 2]
        node.resize_inputs(1 + len(named))
        for slot, (part, array) in enumerate(named, 1):
            node.replace_input_with(slot, onnx_graph.add_weight(model.graph, ir.tensor(array), f"{name}_{part}"))
        sizes = {"K": rows, "N": columns, "bits": found.bits, "block_size": group, "accuracy_level": _INT8_ACTIVATIONS}
        node.domain, node.op_type = _DOMAIN, "MatMulNBits"
        node.attributes.update({key: ir.AttrInt64(key, value) for key, value in sizes.items()})
    model.opset_imports.setdefault(_DOMAIN, 1)
    if plan.options.get("runtime_optimiser", True):
        onnx_fusion.merge_sibling_products([x for x in chosen if x.graph is model.graph], model.graph)
        onnx_fusion.divide_by_roots(model.graph)
    RemoveUnusedNodesPass()(model)
    onnx_graph.write(model, path)


def count_weights(graph: ir.Graph) -> Counter[str]:
    """Count the weights of the convolutions and matrix products, by format; "" is any float."""
    counts = Counter[str]()
    for node in graph.all_nodes():
        if node.op_type == "MatMulNBits":
            bits, rows, columns = (node.attributes.get_int(name, 4) for name in ("bits", "K", "N"))
            counts[f"int{bits}"] += rows * columns
        elif node.op_type in ("Conv", "ConvTranspose", "Gemm", "MatMul", "LSTM", "GRU"):
            for value in filter(None, node.inputs):
                if (tensor := _stored(value)) and len(tensor.shape) > 1:
                    counts[_FORMATS.get(tensor.dtype.name.removeprefix("U")[:6], "")] += tensor.size
    return counts


def _stored(value: ir.Value | None) -> ir.TensorProtocol | None:
    """Return the weight that an operand is made from, before any unpacking."""
    while value and (source := value.producer()) and source.op_type in ("Transpose", "DequantizeLinear", "Cast"):
        value = source.inputs[0]
    if value and (source := value.producer()) and source.op_type in ("Gather", "GatherND"):
        experts = _stored(source.inputs[0])
        return experts if experts and len(experts.shape) > 2 else None  # a table of vectors is an embedding
    return weight(value)
