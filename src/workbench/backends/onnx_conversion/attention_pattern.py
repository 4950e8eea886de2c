"""Find attention in an ONNX graph, however it was written: softmax(scale * query @ keys + masks) @ value."""

import math
from dataclasses import dataclass, field

import onnx_ir as ir

SWAP_LAST_TWO = [0, 1, 3, 2]
_ABSORBS_ANY_SCORE = -1e30  # Adding so low a value to a score is the same as putting it in the score's place.
_SDPA = "scaled_dot_product_attention"


@dataclass
class Mask:
    """Either a bias that is added to the scores, or a condition and the two values that it chooses between."""

    values: ir.Value
    biases: tuple[float, float] | None = None  # where the condition is true, and where it is false
    is_torchs: bool = False  # It is the boolean mask of torch's own attention, which gives zeros for a hidden row.


@dataclass
class Attention:
    softmax: ir.Node
    product: ir.Node  # with the values
    query: ir.Value
    key: ir.Value
    key_is_transposed: bool
    scale: float
    masks: list[Mask] = field(default_factory=list)

    @property
    def value(self) -> ir.Value:
        return _input(self.product, 1)


def find(graph: ir.Graph) -> list[Attention]:
    """The graph needs its types and shapes. Attention whose weights are read elsewhere too is left out."""
    found = (around(node) for node in graph if node.op_type == "Softmax" and not node.domain)
    return [x for x in found if x and _fits_the_operator(x)]


def around(softmax: ir.Node) -> Attention | None:
    product = _product_after(softmax)
    if not product or softmax.attributes.get_int("axis") not in (-1, 3):
        return None
    scores, masks, scale = _input(softmax, 0), [], 1.0
    while (node := _only_producer(scores)) and node.op_type != "MatMul":
        if node.op_type == "Cast" and _input(node, 0).dtype and _input(node, 0).dtype.is_floating_point():  # type: ignore[union-attr]
            scores = _input(node, 0)
        elif scaled := _unscaled(scores):
            scores, scale = scaled[0], scale * scaled[1]
        elif scale == 1.0 and (masked := _unmasked(node)):
            scores = masked[0]
            masks.append(masked[1])
        else:
            return None
    if not node:
        return None
    (query, query_scale), (keys, key_scale) = (_unscaled(x) or (x, 1.0) for x in (_input(node, 0), _input(node, 1)))
    key = _before_torchs_transpose(keys)
    return Attention(softmax, product, query, key or keys, not key, scale * query_scale * key_scale, masks)


def _product_after(softmax: ir.Node) -> ir.Node | None:
    """The weights may pass through casts, and through the exporter's replacement of NaN with zero."""
    weights = softmax.outputs[0]
    while not weights.is_graph_output():
        readers = {node.op_type: node for node in weights.consumers() if node.graph is softmax.graph}
        if len(readers) != len(weights.uses()):
            return None
        if readers.keys() == {"MatMul"} and readers["MatMul"].inputs[0] is weights:
            return readers["MatMul"]
        if readers.keys() == {"IsNaN", "Where"} and all(map(_is_from_sdpa, readers.values())):
            weights = readers["Where"].outputs[0]
        elif readers.keys() in ({"Cast"}, {"Identity"}):
            weights = next(iter(readers.values())).outputs[0]
            if not weights.dtype or not weights.dtype.is_floating_point():
                return None
        else:
            return None
    return None


def _unscaled(value: ir.Value) -> tuple[ir.Value, float] | None:
    """Return what was multiplied or divided by a positive constant to give this value, and the factor."""
    node = value.producer()
    if not node or node.op_type not in ("Mul", "Div"):
        return None
    for slot in (1, 0) if node.op_type == "Mul" else (1,):
        if (factor := _number(node.inputs[slot])) is not None and 0 < factor < math.inf:
            return _input(node, 1 - slot), factor if node.op_type == "Mul" else 1 / factor
    return None


def _unmasked(node: ir.Node) -> tuple[ir.Value, Mask] | None:
    """Return the scores that this node masks, and the mask."""
    if node.op_type == "Where":
        for slot in (1, 2):
            if (filling := _number(node.inputs[slot])) is not None and filling <= _ABSORBS_ANY_SCORE:
                return _input(node, 3 - slot), Mask(_input(node, 0), (filling, 0.0) if slot == 1 else (0.0, filling))
    if node.op_type != "Add":
        return None
    slot = 0 if _comes_from_a_product(_input(node, 0)) else 1
    bias = _input(node, 1 - slot)
    choice = bias.producer()
    if choice and choice.op_type == "Where" and _is_from_sdpa(choice) and _number(choice.inputs[1]) == 0:
        return _input(node, slot), Mask(_input(choice, 0), is_torchs=True)
    return _input(node, slot), Mask(bias)


def _comes_from_a_product(value: ir.Value | None) -> bool:
    node = value and _only_producer(value)
    if not node or node.op_type not in ("MatMul", "Add", "Mul", "Div", "Cast", "Where"):
        return False
    return node.op_type == "MatMul" or any(map(_comes_from_a_product, node.inputs))


def _before_torchs_transpose(keys: ir.Value) -> ir.Value | None:
    """The exporter transposes the keys of torch's attention with the batch and the heads folded into one axis."""
    for operator in ("Reshape", "Transpose", "Reshape"):
        node = keys.producer()
        if not node or node.op_type != operator or not _is_from_sdpa(node):
            return None
        keys = _input(node, 0)
    return keys


def _fits_the_operator(found: Attention) -> bool:
    """A product broadcasts its operands, which the fused operator does not. A size may be unknown."""
    operands = found.query, found.key, found.value
    biases = [x.values for x in found.masks if not x.biases and not x.is_torchs]
    if len({x.dtype for x in (*operands, *biases)}) > 1 or found.query.dtype in (None, ir.DataType.DOUBLE):
        return False
    shapes = [x.shape for x in operands if x.shape is not None and len(x.shape) == 4]
    if len(shapes) < len(operands) or any(0 in tuple(shape) for shape in shapes):
        return False
    return all(len({shape[axis] == 1 for shape in shapes}) == 1 for axis in (0, 1))


def _is_from_sdpa(node: ir.Node) -> bool:
    return _SDPA in node.metadata_props.get("pkg.torch.onnx.name_scopes", "").rpartition(",")[2]


def _only_producer(value: ir.Value) -> ir.Node | None:
    """Return the node that makes a value which only one node reads."""
    node = value.producer()
    return node if node and not node.domain and len(value.uses()) == 1 and not value.is_graph_output() else None


def _number(value: ir.Value | None) -> float | None:
    tensor = value and not value.is_graph_input() and ir.convenience.get_const_tensor(value)
    return float(tensor.numpy().reshape(())) if isinstance(tensor, ir.TensorProtocol) and tensor.size == 1 else None


def _input(node: ir.Node, slot: int) -> ir.Value:
    value = node.inputs[slot]
    assert value is not None
    return value
