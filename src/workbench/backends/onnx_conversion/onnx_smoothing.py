"""SmoothQuant for ONNX graphs. It adds float nodes around the matrix products, before those are quantised."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from workbench.backends.decoding.decoding_step import as_step_call
from workbench.backends.onnx_conversion import onnx_activations, onnx_graph
from workbench.recipes import calibration, smoothing
from workbench.recipes.plan import Plan

_SMALLEST_ROW = 1e-20  # so that a row of zeros is not divided by zero
_AXES_AS_AN_INPUT = 18  # the opset from which ReduceMax takes them so
Twins = dict[Any, ir.Value]


def smooth(model: ir.Model, nodes: Iterable[ir.Node], plan: Plan, watched: ir.Model, twins: Twins) -> None:
    """Change the matrix products among these nodes. Those inside an If or a Loop cannot be watched, and stay.

    `watched` is the same graph at the shapes of the calibration, and `twins` gives its value for each activation.
    """
    batches = calibration.batches_for(plan)
    # Products with one input, such as a query, a key and a value, share its scaling and so its rounding.
    readers = defaultdict(list)
    for node in nodes:
        is_product = node.op_type in ("MatMul", "Gemm") and not node.attributes.get_int("transA")
        if is_product and node.graph is model.graph and node.inputs[0] in twins:
            readers[node.inputs[0]].append(node)
    if not readers:
        return
    peaks = smoothing.Peaks()
    with onnx_activations.watching(watched, list({twins[x] for x in readers}), plan.unconverted(device="cpu")) as run:
        run((as_step_call(plan, batch) for batch in batches) if plan.part_of else batches, peaks.add)
    found = [(products, peaks[str(twins[value].name)]) for value, products in readers.items()]
    for products, activation_peaks in found:
        _smooth_input(model.graph, products, activation_peaks, by_token=not plan.target.calibrated)
    RemoveUnusedNodesPass()(model)


def _smooth_input(graph: ir.Graph, products: list[ir.Node], peaks: np.ndarray, *, by_token: bool) -> None:
    """`by_token` also divides each row of the input by its largest value, and multiplies the output by it again.

    ONNX's dynamic int8 has one scale for a whole tensor, and there a few tokens are far larger than the others.
    """
    matrices = [_matrix(node) for node in products]
    weight_peaks = np.max([np.abs(matrix).max(1) for matrix in matrices], 0)
    divisors = smoothing.divisors(peaks, weight_peaks)
    before = _Nodes(graph, products[0], "smoothing")
    given = before.add("Mul", products[0].inputs[0], before.constant(1 / divisors))
    sizes = None
    if by_token:
        sizes = _row_sizes(before, given)
        given = before.add("Div", given, sizes)
    graph.insert_before(products[0], before.made)
    for node, matrix in zip(products, matrices, strict=True):
        scaled = matrix * divisors[:, None]
        stored = ir.tensor(scaled.T if node.attributes.get_int("transB") else scaled)
        node.replace_input_with(0, given)
        node.replace_input_with(1, onnx_graph.add_weight(graph, stored, f"{node.outputs[0].name}_smoothed"))
        if sizes is not None:
            _restore_sizes(graph, node, sizes)


class _Nodes:
    """New nodes in fp32, which belong to a product's layer."""

    def __init__(self, graph: ir.Graph, product: ir.Node, purpose: str) -> None:
        self.graph, self._product, self._stem = graph, product, f"{product.outputs[0].name}_{purpose}"
        self.made: list[ir.Node] = []

    def add(self, kind: str, *inputs: ir.Value | None, name: str | None = None, **attributes: Any) -> ir.Value:
        own = f"{self._stem}_{len(self.made)}"
        node = ir.node(kind, inputs, attributes, name=name or own, metadata_props=dict(self._product.metadata_props))
        node.outputs[0].name, node.outputs[0].dtype = own, ir.DataType.FLOAT
        self.made.append(node)
        return node.outputs[0]

    def constant(self, array: np.ndarray) -> ir.Value:
        """Return a weight for the next node."""
        return onnx_graph.add_weight(self.graph, ir.tensor(array), f"{self._stem}_{len(self.made)}_constant")


def _matrix(product: ir.Node) -> np.ndarray:
    """Return the weight as [inputs, outputs]."""
    tensor = onnx_graph.weight(product.inputs[1])
    assert tensor is not None
    return tensor.numpy().T if product.attributes.get_int("transB") else tensor.numpy()


def _row_sizes(nodes: _Nodes, given: ir.Value) -> ir.Value:
    magnitudes = nodes.add("Abs", given)
    if nodes.graph.opset_imports[""] >= _AXES_AS_AN_INPUT:
        largest = nodes.add("ReduceMax", magnitudes, nodes.constant(np.array([-1], np.int64)))
    else:
        largest = nodes.add("ReduceMax", magnitudes, axes=[-1])
    return nodes.add("Max", largest, nodes.constant(np.array(_SMALLEST_ROW, np.float32)))


def _restore_sizes(graph: ir.Graph, product: ir.Node, sizes: ir.Value) -> None:
    """Multiply the product's rows by their sizes again. A Gemm's bias comes after that."""
    nodes = _Nodes(graph, product, "by_token")
    plain = nodes.add(product.op_type, *product.inputs[:2], name=product.name, **product.attributes)
    output = nodes.add("Mul", plain, sizes)
    if len(product.inputs) > 2 and product.inputs[2]:
        output = nodes.add("Add", output, product.inputs[2])
    ir.convenience.replace_nodes_and_values(graph, product, [product], nodes.made, product.outputs, [output])
