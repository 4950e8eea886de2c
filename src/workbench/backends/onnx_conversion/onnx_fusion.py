"""Fewer kernels for a graph with quantised weights, whose decoding step is hundreds of very short ones."""

from collections import defaultdict
from typing import Any

import numpy as np
import onnx_ir as ir

from workbench.backends.onnx_conversion import onnx_graph


def merge_sibling_products(products: list[ir.Node], graph: ir.Graph) -> None:
    """MatMulNBits nodes with one input, such as a query, a key and a value, become one node and a Split."""
    siblings = defaultdict(list)
    for node in products:
        form = tuple((name, x.value) for name, x in sorted(node.attributes.items()) if name != "N")
        siblings[node.inputs[0], len(node.inputs), form].append(node)
    for first, *others in (nodes for nodes in siblings.values() if len(nodes) > 1):
        nodes, stem = [first, *others], f"{first.outputs[0].name}_merged"
        sizes = [x.attributes.get_int("N", 0) for x in nodes]
        weights = []
        for slot in range(1, len(first.inputs)):  # each is laid out by output
            joined = np.concatenate([x.inputs[slot].const_value.numpy() for x in nodes])  # type: ignore[union-attr]
            weights.append(onnx_graph.add_weight(graph, ir.tensor(joined), f"{stem}_{slot}"))
        attributes: dict[str, Any] = {**first.attributes, "N": sum(sizes)}
        name = "+".join(str(x.name) for x in nodes)
        product = ir.node(first.op_type, [first.inputs[0], *weights], attributes, domain=first.domain, name=name)
        product.outputs[0].name = stem
        widths = onnx_graph.add_weight(graph, ir.tensor(np.array(sizes, np.int64)), f"{stem}_widths")
        split = ir.node("Split", [product.outputs[0], widths], {"axis": -1}, num_outputs=len(nodes))
        split.name = f"{first.name}_split"
        outputs = [x.outputs[0] for x in nodes]
        ir.convenience.replace_nodes_and_values(graph, first, nodes, [product, split], outputs, split.outputs)


def divide_by_roots(graph: ir.Graph) -> None:
    """torch exports rsqrt as a Sqrt and a Reciprocal. ONNX Runtime fuses an RMS norm only if it divides."""
    for node in (x for x in graph if x.op_type == "Mul"):
        inverse = node.inputs[1] and node.inputs[1].producer()
        root = inverse.inputs[0] if inverse and inverse.op_type == "Reciprocal" else None
        if root and (source := root.producer()) and source.op_type == "Sqrt":
            node.op_type = "Div"
            node.replace_input_with(1, root)
