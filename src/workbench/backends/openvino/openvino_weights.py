"""Rounded weights as OpenVINO's compressed constants, and what formats a model's weights have."""

import math
import os
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from workbench.backends.onnx_conversion import onnx_attention, onnx_graph, packing
from workbench.backends.onnx_conversion.rounded_uses import RoundedUses, rounded_uses
from workbench.backends.onnx_conversion.weight_uses import float_model
from workbench.core import cache
from workbench.core.signature import METADATA_KEY
from workbench.loaders.onnx_file import OnnxModel
from workbench.recipes.plan import Plan
from workbench.recipes.weight_formats import Role

_FORMATS = {"u8": "int8", "i8": "int8", "u4": "int4", "i4": "int4", "nf4": "int4", "f4e2m1": "int4"}
_FORMATS |= {"f8e4m3": "fp8", "f8e5m2": "fp8"}
_HALVES = ("f16", "bf16")
_PARTS = ("Slice", "Split", "VariadicSplit")  # attention cuts its query, key and value out of one weight
_WEIGHTED = ("MatMul", "Convolution", "GroupConvolution", "ConvolutionBackpropData", "LSTMSequence", "GRUSequence")


def quantise(plan: Plan, path: Path, openvino: Any) -> None:
    source = float_model(plan)
    for rounded in rounded_uses(plan, source.graph):
        _compress(source.graph, rounded)
    with cache.Scratch() as folder:
        file = OnnxModel(onnx_graph.write(RemoveUnusedNodesPass()(source).model, folder / "model.onnx"))
        if onnx_attention.applies(plan, file):
            onnx_attention.write_fused(file, plan, folder / "fused.onnx")
            file = OnnxModel(folder / "fused.onnx")
        model = openvino.Core().read_model(os.fspath(file.path))
        model.set_rt_info(replace(file.signature, precision=plan.precision).to_json(), METADATA_KEY)
        openvino.save_model(model, os.fspath(path), compress_to_fp16=False)


def _compress(graph: ir.Graph, rounded: RoundedUses) -> None:
    """Write the weight as (codes - zero points) * scales.

    The CPU plugin fuses that pattern into a product or a lookup. For any other node it computes the weight once.
    """
    weight, build = rounded.weight, packing.at_load(graph, rounded)
    rows, groups = weight.scales.shape
    leading = (rows,) if weight.bits == 8 else (rows, groups)
    codes, zero_points = (
        build.in_fp32(build.constant(_integers(x.numpy().reshape(*leading, -1), weight.bits)))
        for x in (weight.codes, weight.zero_points)
    )
    matrix = build.apply("Mul", build.apply("Sub", codes, zero_points), build.scales(rounded, (*leading, 1)))
    if weight.bits == 4:
        matrix = build.apply("Reshape", matrix, build.sizes(*weight.codes.shape))
    for use in rounded.uses:
        if use.role is Role.LINEAR:
            packing.as_matmul(use.node).replace_input_with(1, build.apply("Transpose", matrix, perm=[1, 0]))
        elif use.role is Role.EMBEDDING:
            use.node.replace_input_with(0, matrix)
    packing.read_unpacked(build, [x for x in rounded.uses if x.role not in (Role.LINEAR, Role.EMBEDDING)], matrix)


def _integers(codes: np.ndarray, bits: int) -> np.ndarray | ir.TensorProtocol:
    if bits == 8:
        return codes
    return ir.PackedTensor(packing.two_to_a_byte(codes.ravel()), ir.DataType.UINT4, shape=ir.Shape(codes.shape))


def _weight(node: Any, operand: int = 1) -> Any:
    """Return what a product's operand is made from, before any unpacking."""
    source = node.input_value(operand).get_node()
    while source.get_type_name() in ("Convert", "Multiply", "Subtract", "Reshape", "Transpose", *_PARTS):
        source = source.input_value(0).get_node()
    return source


def _experts(product: Any) -> Any:
    """Return the stack of matrices from which a mixture of experts picks an operand of this product; otherwise None."""
    for source in (_weight(product, 0), _weight(product, 1)):
        if source.get_type_name() in ("Gather", "GatherND"):
            stack = _weight(source, 0)
            if stack.get_type_name() == "Constant" and len(stack.get_output_shape(0)) == 3:
                return stack
    return None


def has_integer_operand(product: Any) -> bool:
    sources = _weight(product, 0), _weight(product, 1)
    return any(
        x.get_type_name() == "FakeQuantize" or x.get_output_element_type(0).get_type_name() in ("u8", "i8")
        for x in sources
    )


def has_half_activations(model: Any) -> bool:
    """Say whether any tensor that depends on the inputs is fp16 or bf16. Compressed weights do not count."""
    varying: set[str] = set()
    for node in model.get_ordered_ops():
        if node.get_type_name() == "Parameter" or any(x.get_node().get_name() in varying for x in node.input_values()):
            varying.add(node.get_name())
            if any(port.get_element_type().get_type_name() in _HALVES for port in node.outputs()):
                return True
    return False


def count_weights(model: Any) -> Counter[str]:
    """Count the weights of the products, convolutions and lookups; "" is any float. A tied weight counts once."""
    nodes = model.get_ops()
    sources = [_experts(node) or _weight(node) for node in nodes if node.get_type_name() in _WEIGHTED]
    sources += [_weight(node, 0) for node in nodes if node.get_type_name() == "Gather" and _reads_a_table(node)]
    counts = Counter[str]()
    for port in {x.get_name(): x.output(0) for x in sources if x.get_type_name() == "Constant"}.values():
        counts[_FORMATS.get(port.get_element_type().get_type_name(), "")] += math.prod(port.get_shape())
    return counts


def _reads_a_table(lookup: Any) -> bool:
    table = lookup.input_value(0)
    return table.get_element_type().is_real() and table.get_partial_shape().rank == 2
