"""What another tool has put into an ONNX file: lower precisions, layers in train mode, and classical models' parts."""

import re
from collections.abc import Container, Iterator

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

_QUANTISED = re.compile("[qQ]uantize|Integer|^QLinear|^QGemm|^QAttention|^QOrdered|NBits|Bnb4")
_HALVES = {TensorProto.BFLOAT16: "bf16", TensorProto.FLOAT16: "fp16"}
_FOUR_BITS = re.compile("U?INT[24]$|FLOAT4")
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype")
_UNPACKING = (
    "Cast",
    "Sub",
    "Add",
    "Mul",
    "Reshape",
    "Transpose",
    "Concat",
    "Flatten",
    "Gather",
    "Slice",
    "Split",
    "Unsqueeze",
)


def _graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for attribute in (x for node in graph.node for x in node.attribute if x.HasField("g")):
        yield from _graphs(attribute.g)


def _nodes(proto: onnx.ModelProto) -> list[onnx.NodeProto]:
    return [node for holder in (*_graphs(proto.graph), *proto.functions) for node in holder.node]


def _attribute(node: onnx.NodeProto, name: str) -> onnx.AttributeProto:
    return next((x for x in node.attribute if x.name == name), onnx.AttributeProto())


def _constants(proto: onnx.ModelProto) -> dict[str, TensorProto]:
    constants = {weight.name: weight for graph in _graphs(proto.graph) for weight in graph.initializer}
    return constants | {x.output[0]: _attribute(x, "value").t for x in _nodes(proto) if x.op_type == "Constant"}


def _element_types(proto: onnx.ModelProto, ignored: Container[str] = ()) -> set[int]:
    """Return the element types that the file's inputs, constants and casts bring in.

    Every other tensor takes its type from one of these.
    """
    attributes = [x for node in _nodes(proto) for x in node.attribute]
    types = {x.data_type for graph in _graphs(proto.graph) for x in graph.initializer if x.name not in ignored}
    types |= {value.type.tensor_type.elem_type for value in (*proto.graph.input, *proto.graph.output)}
    return types | {x.t.data_type for x in attributes} | {x.i for x in attributes if x.name in _TYPE_ATTRIBUTES}


def half_formats(proto: onnx.ModelProto) -> list[str]:
    """A file of packed weights may store their scales in 16 bits. It does not compute in that type."""
    nodes = _nodes(proto)
    only_cast = {x.input[0] for x in nodes if x.op_type == "Cast"}
    only_cast -= {name for x in nodes if x.op_type != "Cast" for name in x.input}
    types = _element_types(proto, ignored=only_cast if _packed_widths(proto) else ())
    return [name for kind, name in _HALVES.items() if kind in types]


def coarsest_format(proto: onnx.ModelProto) -> str:
    """Return the coarsest format of the weights and the arithmetic, as the name of a precision."""
    nodes, constants = _nodes(proto), _constants(proto)
    types = {TensorProto.DataType.Name(x) for x in _element_types(proto) if x in TensorProto.DataType.values()}
    packed = _packed_widths(proto)
    if min(packed, default=8) < 8 or any(map(_FOUR_BITS.match, types)):
        return "int4_weights"
    if any(name.startswith("FLOAT8") for name in types):
        return "fp8"
    if any(_QUANTISED.search(node.op_type) and not _packed_bits(node, constants) for node in nodes):
        return "int8"
    if packed:
        return "int8_weights"
    return next(iter(half_formats(proto)), "fp32")


def _packed_widths(proto: onnx.ModelProto) -> set[int]:
    nodes, constants = _nodes(proto), _constants(proto)
    return {_packed_bits(node, constants) for node in nodes} - {0} | _bits_unpacked_by_plain_nodes(nodes, constants)


def _packed_bits(node: onnx.NodeProto, constants: dict[str, TensorProto]) -> int:
    """Return the bits of each weight that the node unpacks, or 0.

    Narrower element types than a byte count as 8 here.
    """
    if node.op_type in ("MatMulBnb4", "MatMulFpQ4"):
        return 4
    if node.op_type in ("MatMulNBits", "GatherBlockQuantized", "QMoE"):
        return _attribute(node, "bits").i or _attribute(node, "expert_weight_bits").i or 4
    return 8 if node.op_type == "DequantizeLinear" and node.input[0] in constants else 0


def _bits_unpacked_by_plain_nodes(nodes: list[onnx.NodeProto], constants: dict[str, TensorProto]) -> set[int]:
    """Return the bits of the weights that are stored as bytes, and scaled by a plain Mul for a product or a lookup.

    Bytes that index a table of 256 pairs hold two codes each.
    """
    bits = {name: 8 for name, x in constants.items() if x.data_type in (x.INT8, x.UINT8) and len(x.dims) > 1}
    fixed, looked_up, scaled, found = set(constants), set[str](), set[str](), set[int]()
    for node in nodes:
        inputs, packed = set(filter(None, node.input)), [bits[x] for x in node.input if x in bits]
        if node.op_type in ("MatMul", "Gemm", "Conv", "ConvTranspose"):
            found.update(bits[x] for x in inputs & scaled)
        if node.op_type not in _UNPACKING:
            continue
        if inputs <= fixed:
            fixed.update(node.output)
        elif inputs <= fixed | looked_up or (node.op_type == "Gather" and node.input[0] in fixed):
            looked_up.update(node.output)
        else:
            continue
        if packed:
            is_paired = node.op_type == "Gather" and list(constants.get(node.input[0], TensorProto()).dims) == [256, 2]
            bits |= dict.fromkeys(node.output, 4 if is_paired else min(packed))
            if node.op_type == "Mul" or inputs & scaled:
                scaled.update(node.output)
            if node.op_type == "Mul" and inputs <= looked_up:  # Each row that was looked up has a scale of its own.
                found.update(packed)
    return found


def active_dropouts(proto: onnx.ModelProto) -> list[onnx.NodeProto]:
    """Return the Dropout nodes whose `training_mode` is a constant that is true."""
    nodes, constants = _nodes(proto), _constants(proto)
    true = {name for name, x in constants.items() if x.data_type == x.BOOL and any(x.raw_data or x.int32_data)}
    return [node for node in nodes if node.op_type == "Dropout" and true.intersection(node.input[2:])]


def small_whole_numbers(proto: onnx.ModelProto) -> list[int]:
    """Return the integers in the file's small constants, where a size that tracing froze would be.

    Scalars come first.
    """
    tensors = [_attribute(node, "value").t for node in proto.graph.node if node.op_type == "Constant"]
    inline = (
        x for x in (*tensors, *proto.graph.initializer) if x.data_type in (x.INT64, x.FLOAT) and not x.external_data
    )
    arrays = sorted((numpy_helper.to_array(x) for x in inline if np.prod(x.dims) <= 6), key=np.size)
    return list(dict.fromkeys(int(x) for array in arrays for x in array.flat if 0 < x <= 4096 and x == int(x)))


def class_names(proto: onnx.ModelProto) -> list[str]:
    """Return the classes of a classical model, in the order of its scores. A ZipMap's table is sorted."""
    labelled = [
        (node.op_type == "ZipMap", [*x.ints, *x.strings])
        for node in proto.graph.node
        for x in node.attribute
        if x.name.startswith("classlabels_") and (x.ints or x.strings)
    ]
    maps = [sorted(labels) for is_map, labels in labelled if is_map]
    found = maps or [labels for _, labels in labelled]
    if len(found) != 1:  # An ensemble's members may each have their own.
        return []
    return [label.decode(errors="replace") if isinstance(label, bytes) else str(label) for label in found[0]]


def takes_missing_values(proto: onnx.ModelProto) -> bool:
    """Say whether the file has trees or an imputer, which are made to be given NaN."""
    return any(node.op_type.startswith(("TreeEnsemble", "Imputer")) for node in _nodes(proto))


def missing_text(proto: onnx.ModelProto) -> str:
    """Return the string that stands for a missing value. A converter writes such a category as Python prints it."""
    encoders = [node for node in _nodes(proto) if node.op_type in ("OneHotEncoder", "LabelEncoder", "CategoryMapper")]
    known = {text for node in encoders for attribute in node.attribute for text in attribute.strings}
    return next((text for text in ("nan", "<NA>", "None") if text.encode() in known), "")


def maps_to_tables(proto: onnx.ModelProto) -> list[str]:
    """Make each ZipMap output give its table instead, with the classes in sorted order. Returns their names."""
    outputs, changed = {value.name: value for value in proto.graph.output}, []
    for node in proto.graph.node:
        if node.op_type == "ZipMap" and (name := node.output[0]) in outputs:
            keys = [*_attribute(node, "classlabels_int64s").ints, *_attribute(node, "classlabels_strings").strings]
            proto.graph.initializer.append(numpy_helper.from_array(np.argsort(keys), f"{name}_columns"))
            node.CopyFrom(helper.make_node("Gather", [node.input[0], f"{name}_columns"], [name], node.name, axis=-1))
            outputs[name].CopyFrom(helper.make_tensor_value_info(name, TensorProto.FLOAT, None))
            changed.append(name)
    if changed and not any(entry.domain in ("", "ai.onnx") for entry in proto.opset_import):
        proto.opset_import.append(helper.make_opsetid("", 13))
    if changed:
        proto.ir_version = max(proto.ir_version, 4)  # before that, weights had to be inputs too
    return changed


def has_softmax_between_products(proto: onnx.ModelProto) -> bool:
    """Say whether the main graph may hold attention. A classifier's softmax has no product after it."""
    operators = " ".join(node.op_type for node in proto.graph.node if node.op_type in ("MatMul", "Softmax"))
    return "MatMul Softmax MatMul" in operators
