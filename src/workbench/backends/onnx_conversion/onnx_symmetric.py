"""The int8 file that TensorRT's documentation asks for, under the name of explicit quantisation.

- Every tensor is signed, with a zero point of 0. Activations have one scale, and weights one for each output channel.
- A QuantizeLinear and a DequantizeLinear stand before each layer with weights, and none after it.
- The skip connection of a residual block is quantised too, so that its addition can fuse with the convolution.
- Biases stay in fp32.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from workbench.backends.onnx_conversion import onnx_graph
from workbench.backends.onnx_conversion.packing import Builder

_LEVELS = 127
_WEIGHTED = ("Conv", "Gemm", "MatMul")


def quantise(model: ir.Model, nodes: Sequence[ir.Node], ranges: Mapping[ir.Value, Sequence[float]]) -> None:
    """`nodes` are in the graph's order, and `ranges` covers the activations that they read."""
    rounded: dict[ir.Value, ir.Value] = {}
    slots = [(node, _quantised_slot(node)) for node in nodes]
    for node, slot in ((node, slot) for node, slot in slots if slot is not None):
        build = Builder(model.graph, f"{node.name}_int8_", node)
        if (given := node.inputs[slot]) in ranges:
            assert given is not None
            if given not in rounded:
                grid = _grid(build, np.array(max(map(abs, ranges[given])), np.float32))
                rounded[given] = build.apply("DequantizeLinear", build.apply("QuantizeLinear", given, *grid), *grid)
            node.replace_input_with(slot, rounded[given])
        if node.op_type in _WEIGHTED:
            node.replace_input_with(1, _rounded_weight(build, node))
    RemoveUnusedNodesPass()(model)


def share_in_int8(graph: ir.Graph) -> float:
    """Return the share of the convolutions and matrix products whose two operands are both rounded to int8."""
    products = [node for node in graph.all_nodes() if node.op_type in _WEIGHTED]
    rounded = [all(_made_by(x) == "DequantizeLinear" for x in node.inputs[:2]) for node in products]
    return sum(rounded) / max(1, len(rounded))


def _quantised_slot(node: ir.Node) -> int | None:
    if node.op_type in _WEIGHTED:
        return 0
    if node.op_type == "Add":
        return 1 if _made_by(node.inputs[0]) == "Conv" else 0 if _made_by(node.inputs[1]) == "Conv" else None
    return None


def _made_by(value: ir.Value | None) -> str:
    node = value and value.producer()
    return node.op_type if node else ""


def _rounded_weight(build: Builder, node: ir.Node) -> ir.Value:
    stored = onnx_graph.weight(node.inputs[1])
    assert stored is not None
    weight, axis = stored.numpy(), 0 if node.op_type == "Conv" or node.attributes.get_int("transB") else 1
    largest = np.abs(weight).max(tuple(x for x in range(weight.ndim) if x != axis), keepdims=True)
    codes = build.constant((weight / _scales(largest)).round().astype(np.int8))
    return build.apply("DequantizeLinear", codes, *_grid(build, largest.ravel()), axis=axis)


def _grid(build: Builder, largest: np.ndarray) -> tuple[ir.Value, ir.Value]:
    """Return the scales and the zero points."""
    return build.constant(ir.tensor(_scales(largest))), build.constant(ir.tensor(np.zeros_like(largest, np.int8)))


def _scales(largest: np.ndarray) -> np.ndarray:
    """TensorRT refuses a scale of zero."""
    scales = largest / np.float32(_LEVELS)
    return np.where(scales >= np.finfo(np.float32).tiny, scales, np.float32(1))
