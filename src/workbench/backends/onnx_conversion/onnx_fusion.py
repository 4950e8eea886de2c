"""Fewer kernels for a graph with quantised weights, whose decoding step is hundreds of very short ones."""

from collections import defaultdict
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from workbench.backends.onnx_conversion import onnx_graph, packing
from workbench.backends.onnx_conversion.rounded_uses import RoundedUses
from workbench.backends.onnx_conversion.weight_uses import WeightUse
from workbench.recipes.rounding import RoundedWeight
from workbench.recipes.weight_formats import Role


def merge_sibling_products(weights: list[RoundedUses], graph: ir.Graph) -> list[RoundedUses]:
    """Products with one input and one format, such as a query, a key and a value, become one product and a Split.

    A weight that several nodes read is left alone, since it would be stored again for each.
    """
    siblings: dict[Any, list[RoundedUses]] = defaultdict(list)
    for rounded in weights:
        use, *others = rounded.uses
        can_merge = use.role is Role.LINEAR and use.node.graph is graph and not others and rounded.row_factors is None
        siblings[(use.node.inputs[0], rounded.weight.bits, rounded.weight.group) if can_merge else use].append(rounded)
    order = {node: index for index, node in enumerate(graph)}
    return [
        _merged(sorted(parts, key=lambda x: order[x.uses[0].node]), graph) if len(parts) > 1 else parts[0]
        for parts in siblings.values()
    ]


def _merged(parts: list[RoundedUses], graph: ir.Graph) -> RoundedUses:
    nodes = [packing.as_matmul(x.uses[0].node) for x in parts]
    first, stem = nodes[0], f"{nodes[0].outputs[0].name}_merged"
    product = ir.node("MatMul", first.inputs, outputs=[ir.val(stem)], name="+".join(str(x.name) for x in nodes))
    sizes = np.array([len(x.weight.codes) for x in parts], np.int64)
    widths = onnx_graph.add_weight(graph, ir.tensor(sizes), f"{stem}_widths")
    split = ir.node("Split", [product.outputs[0], widths], {"axis": -1}, num_outputs=len(nodes))
    split.name = f"{first.name}_split"
    packing.replace_nodes(first, nodes, [product, split], split)
    joined = {name: torch.cat([getattr(x.weight, name) for x in parts]) for name in ("codes", "scales", "zero_points")}
    use = WeightUse(product, 1, parts[0].uses[0].stored, Role.LINEAR)
    return RoundedUses([use], RoundedWeight(**joined, bits=parts[0].weight.bits))


def divide_by_roots(graph: ir.Graph) -> None:
    """torch exports rsqrt as a Sqrt and a Reciprocal. ONNX Runtime fuses an RMS norm only if it divides."""
    for node in (x for x in graph if x.op_type == "Mul"):
        inverse = node.inputs[1] and node.inputs[1].producer()
        root = inverse.inputs[0] if inverse and inverse.op_type == "Reciprocal" else None
        if root and (source := root.producer()) and source.op_type == "Sqrt":
            node.op_type = "Div"
            node.replace_input_with(1, root)
