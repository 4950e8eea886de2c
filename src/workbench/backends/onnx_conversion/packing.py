"""What ONNX Runtime's and OpenVINO's packers share: rounded weights as an ONNX graph's constants."""

from typing import Any

import ml_dtypes
import numpy as np
import onnx_ir as ir

from workbench.backends.onnx_conversion.rounded_uses import RoundedUses
from workbench.backends.onnx_conversion.weight_uses import WeightUse


class Builder:
    """A builder adds constants to a graph, and a run of nodes: in front of `reader`, or else at the graph's start.

    Their names start with `stem`. If that starts with a node's name, a profile counts them for that node's layer.
    """

    def __init__(self, graph: ir.Graph, stem: str, reader: ir.Node | None = None) -> None:
        self._graph, self._stem, self._reader = graph, stem, reader
        self._count = 0
        self.nodes: list[ir.Node] = []  # those that it has added

    def _next_name(self) -> str:
        self._count += 1
        return f"{self._stem}{self._count}"

    def constant(self, held: np.ndarray | ir.TensorProtocol) -> ir.Value:
        tensor = ir.tensor(np.ascontiguousarray(held)) if isinstance(held, np.ndarray) else held
        tensor.name = self._next_name()
        value = ir.val(tensor.name, tensor.dtype, tensor.shape.numpy(), const_value=tensor)
        self._graph.register_initializer(value)
        return value

    def sizes(self, *sizes: int) -> ir.Value:
        return self.constant(np.array(sizes, np.int64))

    def apply(self, operator: str, *inputs: ir.Value | None, **attributes: Any) -> ir.Value:
        name = self._next_name()
        node = ir.node(operator, inputs, attributes, outputs=[ir.val(name)], name=name)
        if self.nodes:
            self.nodes[-1].append(node)
        else:
            (self._reader or self._graph[0]).prepend(node)
        self.nodes.append(node)
        return node.outputs[0]

    def in_fp32(self, value: ir.Value) -> ir.Value:
        return self.apply("Cast", value, to=ir.DataType.FLOAT)

    def scales(self, rounded: RoundedUses, shape: tuple[int, ...]) -> ir.Value:
        """Store the scales in bf16, which holds them exactly, and return them in fp32 and in this shape."""
        scales = self.in_fp32(self.constant(rounded.weight.scales.numpy().astype(ml_dtypes.bfloat16).reshape(shape)))
        if rounded.row_factors is None:
            return scales
        return self.apply("Mul", scales, self.constant(rounded.row_factors.reshape(-1, *[1] * (len(shape) - 1))))


def at_load(graph: ir.Graph, rounded: RoundedUses) -> Builder:
    """Return a builder for what depends on no input. A runtime computes that once, when it loads the file."""
    first = rounded.uses[0]
    return Builder(graph, f"{first.node.name}_weight{first.slot}_part")


def two_to_a_byte(codes: np.ndarray) -> np.ndarray:
    """Pack 4-bit codes along the last axis, the first of each pair in the low bits."""
    if codes.shape[-1] % 2:
        codes = np.concatenate([codes, np.zeros_like(codes[..., :1])], -1)
    return codes[..., ::2] | (codes[..., 1::2] << 4)


def as_matmul(node: ir.Node) -> ir.Node:
    """Return a product as a plain MatMul, with any bias added after it. The caller gives it its weight."""
    if node.op_type == "MatMul":
        return node
    assert node.graph is not None
    nodes = [ir.node("MatMul", node.inputs[:2], name=node.name, metadata_props=dict(node.metadata_props))]
    if len(node.inputs) > 2 and (bias := node.inputs[2]):
        (product := nodes[0].outputs[0]).name = f"{node.outputs[0].name}_unbiased"
        nodes.append(
            ir.node("Add", [product, bias], name=f"{node.name}_bias", metadata_props=dict(node.metadata_props))
        )
    replace_nodes(node, [node], nodes, nodes[-1])
    return nodes[0]


def replace_nodes(place: ir.Node, old: list[ir.Node], new: list[ir.Node], last: ir.Node) -> None:
    """Put the new nodes at `place`. The outputs of `last` take over from those of the old nodes."""
    assert place.graph is not None
    ir.convenience.replace_nodes_and_values(place.graph, place, old, new, [x.outputs[0] for x in old], last.outputs)


def read_unpacked(builder: Builder, uses: list[WeightUse], matrix: ir.Value) -> None:
    """Make these nodes read `matrix` in the shape of their own weight. It takes the name, which tells the layer."""
    shaped: dict[ir.Value, ir.Value] = {}
    for use in uses:
        assert use.stored.const_value is not None
        if use.stored not in shaped:
            shaped[use.stored] = builder.apply("Reshape", matrix, builder.sizes(*use.stored.const_value.shape.numpy()))
        use.node.replace_input_with(use.slot, shaped[use.stored])
    for stored, value in shaped.items():
        if not stored.uses() and not stored.is_graph_output() and stored.graph is value.graph:
            assert stored.graph is not None
            value.name = stored.graph.initializers.pop(str(stored.name)).name
