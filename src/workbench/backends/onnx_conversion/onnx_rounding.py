"""An ONNX graph that computes in fp32, and rounds each result to the half type that the original stores it in.

That is how a GPU runs a half-precision file, since its kernels accumulate in fp32.
"""

import re

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveInitializersFromInputsPass

from workbench.backends.onnx_conversion import onnx_graph, onnx_types
from workbench.backends.onnx_conversion.onnx_types import HALVES, subgraphs
from workbench.core import cache
from workbench.core.errors import Unsupported
from workbench.loaders.onnx_file import OnnxModel

FLOAT = ir.DataType.FLOAT
Types = dict[ir.Value, ir.DataType]
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype", "precision")
_COPIES = (
    "Concat",
    "Constant",
    "Expand",
    "Flatten",
    "Gather",
    "Identity",
    "Reshape",
    "Slice",
    "Split",
    "Squeeze",
    "Tile",
    "Transpose",
    "Unsqueeze",
)
_STATISTICS = ("Pow", "ReduceMean", "Add", "Sqrt", "Reciprocal")
_LIBRARY_NORM = re.compile(r"'(transformers|torch\.nn)\.[\w.]*(RMSNorm|T5LayerNorm)'")
_LARGEST_SETTING = 4  # a constant with more elements is a weight


def _values(graph: ir.Graph) -> list[ir.Value]:
    graphs = graph, *graph.subgraphs()
    made = (value for node in graph.all_nodes() for value in node.outputs if value.name)
    return list(dict.fromkeys([*(x for one in graphs for x in (*one.inputs, *one.initializers.values())), *made]))


def declared_halves(graph: ir.Graph) -> Types:
    """Return the tensors that the graph declares in a half type."""
    return {value: value.dtype for value in _values(graph) if value.dtype and value.dtype in HALVES}


def floats_as(graph: ir.Graph, half: ir.DataType) -> Types:
    """Return the tensors that a runtime stores in `half` when it is told to run this graph in that type.

    Arithmetic on sizes and small constants stays in fp32, and so do the statistics of a library's normalisation layer.
    """
    floats = [value for value in _values(graph) if value.dtype == FLOAT]
    data = {x for x in floats if not x.producer() and not x.is_initializer()}
    data |= {x for x in floats if (held := _constant(x)) is not None and held.size > _LARGEST_SETTING}
    sizes = {x for node in graph.all_nodes() if node.op_type in ("Shape", "Size") for x in node.outputs}
    data |= {x for x in graph.inputs if not x.is_initializer()}
    settings: set[ir.Value] = set()
    for node in graph.all_nodes():
        if subgraphs(node) or (not data.isdisjoint(node.inputs) and sizes.isdisjoint(node.outputs)):
            data.update(node.outputs)
            settings.update(x for x in node.inputs if x and _constant(x) is not None and node.op_type != "Resize")
    exact = {x for node in filter(_is_in_a_norm, graph.all_nodes()) for x in node.outputs}
    rounded = (data | settings) - exact
    return {value: half for value in floats if value in rounded} | declared_halves(graph)


def _is_in_a_norm(node: ir.Node) -> bool:
    """A library's norm computes in fp32 by its own code, and OpenVINO fuses it into a kernel that does so too."""
    classes = node.metadata_props.get("pkg.torch.onnx.class_hierarchy", "")
    return node.op_type in _STATISTICS and bool(_LIBRARY_NORM.search(classes))


def _constant(value: ir.Value) -> ir.TensorProtocol | None:
    return ir.convenience.get_const_tensor(value)


def require_types(graph: ir.Graph) -> None:
    for node in graph.all_nodes():
        if any(value.uses() and not value.dtype for value in node.outputs if value.name):
            raise Unsupported(f"the type of what {node.name} ({node.op_type}) returns is not known")


def widen(model: ir.Model) -> None:
    """Turn every half tensor into an fp32 one, the graph's inputs and outputs too."""
    for value in declared_halves(model.graph):
        value.type = _in_fp32(value.type)
        if (held := onnx_graph.weight(value)) is not None:
            value.const_value = _widened(held)
    for node in model.graph.all_nodes():
        for name, attribute in list(node.attributes.items()):
            if attribute.type == ir.AttributeType.TENSOR and attribute.as_tensor().dtype in HALVES:
                node.attributes[name] = ir.AttrTensor(name, _widened(attribute.as_tensor()))
            elif attribute.type == ir.AttributeType.INT and name in _TYPE_ATTRIBUTES and attribute.value in HALVES:
                node.attributes[name] = ir.AttrInt64(name, FLOAT)


def _in_fp32(kind: ir.TypeProtocol | None) -> ir.TypeProtocol:
    if isinstance(kind, ir.SequenceType | ir.OptionalType):
        return type(kind)(_in_fp32(kind.elem_type))
    return ir.TensorType(FLOAT)


def _widened(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    return ir.tensor(tensor.numpy().astype(np.float32), name=tensor.name)


def round_through(model: ir.Model, types: Types) -> None:
    """Compute in fp32, and round each of these tensors to its type. The inputs and outputs keep their own types.

    ONNX Runtime keeps a pair of casts that loses digits, as long as no node between them lacks a kernel.
    """
    graph = RemoveInitializersFromInputsPass()(model).model.graph
    model.ir_version = max(model.ir_version, 4)  # the first in which a weight need not be an input
    inputs, outputs = ([x.dtype for x in side] for side in (graph.inputs, graph.outputs))
    names = [value.name for value in graph.outputs]
    for value in (x for x in types if x.dtype == FLOAT):
        _round_constant(value, types[value])
    results = [x for x in types if isinstance(x.type, ir.TensorType) and not _is_rounded(x, types)]
    widen(model)
    for value in results:
        _insert_casts(value, types[value], FLOAT)
    for value, own in zip(graph.inputs, inputs, strict=True):
        if own and own in HALVES:
            _insert_casts(value, FLOAT)
            value.type = ir.TensorType(own)
    for slot, (name, own) in enumerate(zip(names, outputs, strict=True)):
        value = graph.outputs[slot]
        if own and own in HALVES and value.dtype != own:
            graph.append(cast := _cast(value, own))
            graph.outputs[slot] = cast.outputs[0]
        if graph.outputs[slot].name != name:
            _take_name(graph.outputs[slot], name)


def in_fp32(file: OnnxModel) -> OnnxModel:
    """Return a temporary copy in which every node computes in fp32. Its inputs and outputs keep their types."""
    return rounded_file(onnx_types.read(file), {})


def rounded_file(model: ir.Model, types: Types) -> OnnxModel:
    """Apply `round_through` to the model, and write it to a temporary file."""
    round_through(model, types)
    folder = cache.Scratch()
    file = OnnxModel(onnx_graph.write(model, folder.path / "rounded.onnx"))
    file.keep_alive = folder
    return file


def _is_rounded(value: ir.Value, types: Types) -> bool:
    """Say whether the tensor can hold only numbers of its half type already, as a constant and a copy do."""
    if node := value.producer():
        return node.op_type in _COPIES and all(x in types for x in node.inputs if x and x.dtype == value.dtype)
    return value.is_initializer() or value.dtype in HALVES


def _round_constant(value: ir.Value, half: ir.DataType) -> None:
    """Runtimes clip a constant that is too large for the type, such as a mask's."""
    if (held := _constant(value)) is None:
        return
    array = held.numpy()
    clipped = np.where(np.isfinite(array), array.clip(half.min, half.max), array)
    rounded = ir.tensor(clipped.astype(half.numpy()).astype(np.float32), name=value.name)
    if node := value.producer():
        node.attributes.clear()
        node.attributes["value"] = ir.AttrTensor("value", rounded)
    else:
        value.const_value = rounded


def _cast(value: ir.Value, kind: ir.DataType) -> ir.Node:
    result = ir.val(f"{value.name}_through_{kind.name.lower()}", kind, value.shape)
    return ir.node("Cast", [value], {"to": kind}, outputs=[result], name=result.name)


def _insert_casts(value: ir.Value, *kinds: ir.DataType) -> None:
    """Make everything that reads `value` get it through these casts."""
    graph, uses, casts = value.graph, list(value.uses()), list[ir.Node]()
    assert graph is not None
    for kind in kinds:
        casts.append(_cast(casts[-1].outputs[0] if casts else value, kind))
    for reader, slot in uses:
        reader.replace_input_with(slot, casts[-1].outputs[0])
    if producer := value.producer():
        graph.insert_after(producer, casts)
        graph.outputs[:] = [casts[-1].outputs[0] if x is value else x for x in graph.outputs]
    elif len(graph):
        graph.insert_before(graph[0], casts)


def _take_name(value: ir.Value, name: str | None) -> None:
    """Give `value` the name of the tensor that `value` is a cast of."""
    source: ir.Value | None = value
    while source and source.name != name and (cast := source.producer()):
        source = cast.inputs[0]
    assert source
    source.name, value.name = f"{name}_in_fp32", name
