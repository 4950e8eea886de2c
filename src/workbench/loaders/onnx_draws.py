"""The nodes of an ONNX file that draw random numbers, and a copy of the file that always draws the same ones."""

import zlib
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from workbench.loaders.onnx_contents import active_dropouts

_FIXABLE = ("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Bernoulli")
_DRAWS = 65_521  # They repeat after so many. It is a prime, so that no two rows of a tensor get the same ones.
_RANGE_OPSET, _ALLOW_ZERO_OPSET, _CAST_LIKE_OPSET = 11, 14, 15


def _name(node: onnx.NodeProto) -> str:
    """An unnamed node gets the name that it has in every file that is built from this one."""
    return node.name or f"{node.op_type}:{node.output[0]}"


def _drawing(nodes: Any) -> list[onnx.NodeProto]:
    found = [node for node in nodes if node.op_type in (*_FIXABLE, "Multinomial")]
    inner = (x.g.node for node in nodes for x in node.attribute if x.HasField("g"))
    return found + [node for body in inner for node in _drawing(body)]


def random_nodes(proto: onnx.ModelProto) -> list[str]:
    nodes = [node for holder in (proto.graph, *proto.functions) for node in _drawing(holder.node)]
    return sorted(map(_name, nodes + active_dropouts(proto)))


def can_be_fixed(proto: onnx.ModelProto, opset: int) -> bool:
    """A node in a loop or a function runs many times, and must not draw the same numbers each time."""
    fixable = sorted(_name(node) for node in proto.graph.node if node.op_type in _FIXABLE)
    return bool(fixable) and opset >= _RANGE_OPSET and fixable == random_nodes(proto)


def fix(proto: onnx.ModelProto, opset: int, *, by_name: bool) -> None:
    """Make each random node read from a table. Where there are several, `by_name` gives each a table of its own."""
    types = _element_types(proto) if opset < _CAST_LIKE_OPSET else {}
    nodes = []
    for node in proto.graph.node:
        if node.op_type in _FIXABLE:
            seed = zlib.crc32(_name(node).encode()) if by_name else 0
            nodes += _from_table(node, np.random.default_rng(seed), opset, types)
        else:
            nodes.append(node)
    del proto.graph.node[:]
    proto.graph.node.extend(nodes)


def _element_types(proto: onnx.ModelProto) -> dict[str, int]:
    graph = onnx.shape_inference.infer_shapes(proto).graph
    types = {x.name: x.type.tensor_type.elem_type for x in (*graph.input, *graph.value_info, *graph.output)}
    return types | {x.name: x.data_type for x in graph.initializer}


def _from_table(
    node: onnx.NodeProto, generator: np.random.Generator, opset: int, types: dict[str, int]
) -> list[onnx.NodeProto]:
    """Return nodes that give the same shape, type and distribution as a random node."""
    settings = {x.name: helper.get_attribute_value(x) for x in node.attribute}
    nodes: list[onnx.NodeProto] = []

    def add(operator: str, *inputs: str, **attributes: Any) -> str:
        name = f"{node.output[0]}_fixed_{len(nodes)}"
        nodes.append(helper.make_node(operator, inputs, [name], name, **attributes))
        return name

    def constant(value: Any, dtype: type = np.int64) -> str:
        return add("Constant", value=numpy_helper.from_array(np.asarray(value, dtype)))

    if "Normal" in node.op_type:
        table = settings.get("mean", 0.0) + settings.get("scale", 1.0) * generator.standard_normal(_DRAWS)
    else:
        low, high = settings.get("low", 0.0), settings.get("high", 1.0)
        table = low + (high - low) * generator.random(_DRAWS)
    shape = add("Shape", node.input[0]) if node.input else constant(settings["shape"])
    size = add("Size", node.input[0]) if node.input else constant(np.prod(settings["shape"]))
    places = add("Mod", add("Range", constant(0), size, constant(1)), constant(_DRAWS))
    keeps_zeros = {"allowzero": 1} if opset >= _ALLOW_ZERO_OPSET else {}
    draws = add("Reshape", add("Gather", constant(table, np.float32), places), shape, **keeps_zeros)
    if node.op_type == "Bernoulli":
        draws = add("Less", draws, add("Cast", node.input[0], to=TensorProto.FLOAT))
    if node.input and "dtype" not in settings and opset >= _CAST_LIKE_OPSET:
        add("CastLike", draws, node.input[0])
    else:
        like = types.get(node.input[0]) if node.input else None
        add("Cast", draws, to=settings.get("dtype") or like or TensorProto.FLOAT)
    nodes[-1].name, nodes[-1].output[0] = _name(node), node.output[0]
    return nodes
