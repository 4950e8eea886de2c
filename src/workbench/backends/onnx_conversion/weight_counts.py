"""How many of an ONNX graph's weights are stored in each format."""

from collections import Counter

import onnx_ir as ir

from workbench.backends.onnx_conversion.onnx_graph import weight

_FORMATS = {"INT8": "int8", "INT4": "int4", "FLOAT4": "int4", "FLOAT8": "fp8"}  # by the start of a type's name
_PRODUCTS = ("Conv", "ConvTranspose", "Gemm", "MatMul", "LSTM", "GRU")
_UNPACKING = ("Cast", "DequantizeLinear", "Mul", "Sub")
_MOVES = ("Gather", "GatherND", "Identity", "Reshape", "Slice", "Split", "Transpose")


def count_weights(graph: ir.Graph) -> Counter[str]:
    """Count the weights of the products, convolutions and lookups; "" is any float. A tied weight counts once."""
    found: dict[ir.Value | None, tuple[str, int]] = {}
    for node in graph.all_nodes():
        if node.op_type == "MatMulNBits":
            bits, rows, columns = (node.attributes.get_int(name, 4) for name in ("bits", "K", "N"))
            found[_stored(node.inputs[1])] = f"int{bits}", rows * columns
        operands = map(_stored, node.inputs) if node.op_type in _PRODUCTS else _tables(node)
        for value in operands:
            if value and value not in found and (tensor := weight(value)) and len(tensor.shape) > 1:
                name = _FORMATS.get(tensor.dtype.name.removeprefix("U")[:6], "")
                is_paired = tensor.dtype == ir.DataType.UINT8 and _holds_pairs(value)
                found[value] = ("int4", 2 * tensor.size) if is_paired else (name, tensor.size)
    counts = Counter[str]()
    for name, count in found.values():
        counts[name] += count
    return counts


def _tables(node: ir.Node) -> list[ir.Value | None]:
    if node.op_type not in ("Gather", "GatherBlockQuantized") or _splits_bytes(node):
        return []
    table = weight(node.inputs[0])
    is_numbers = table is not None and (table.dtype.is_floating_point() or table.dtype.bitwidth <= 8)
    return [node.inputs[0]] if is_numbers else []


def _splits_bytes(node: ir.Node) -> bool:
    """Say whether the node looks up the two halves of each byte."""
    table = weight(node.inputs[0]) if node.op_type == "Gather" else None
    return table is not None and tuple(table.shape) == (256, 2)


def _holds_pairs(value: ir.Value) -> bool:
    """Say whether the readers of these bytes take each for two 4-bit codes."""
    for node in value.consumers():
        if _splits_bytes(node) or (node.op_type == "GatherBlockQuantized" and node.attributes.get_int("bits", 4) == 4):
            return True
        if node.op_type in ("Cast", "Gather") and _holds_pairs(node.outputs[0]):
            return True
    return False


def _stored(value: ir.Value | None) -> ir.Value | None:
    """Return what an operand is made from, before any unpacking. A mixture of experts first picks it from a stack."""
    while value and (source := value.producer()) and source.op_type in _UNPACKING + _MOVES:
        value = source.inputs[1 if _splits_bytes(source) else 0]
    return value
