"""ONNX graphs of any size, as onnx_ir holds them."""

import ast
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from onnx import numpy_helper
from onnx_ir.passes.common import RemoveInitializersFromInputsPass

from workbench.backends.torch_conversion.export import as_unsupported, module_path
from workbench.backends.torch_conversion.stack_traces import without_folders
from workbench.core import privacy
from workbench.core.recipe import ROOT
from workbench.core.signature import METADATA_KEY
from workbench.loaders.onnx_file import OnnxModel

_SINGLE_FILE_LIMIT = 1_900_000_000  # protobuf stops at 2 GiB


def read(file: OnnxModel, *, opset: int = 0, typed: bool = True) -> ir.Model:
    """Read the file at `opset` or a later one, with a type for each tensor and a name for each node.

    Sidecars are mapped, not read.
    """
    file = file.without_links()
    proto = onnx.load(file.path, format="protobuf", load_external_data=False)
    _densify(proto.graph)
    if file.opset < opset:
        proto = _upgraded(proto, file.opset, opset)
    if typed:
        with as_unsupported("ONNX's shape inference"):
            proto = onnx.shape_inference.infer_shapes(proto)
        taken: set[str] = set()
        for node in proto.graph.node:  # saved calibrations hold these names, so they are not left to onnx_ir
            if not node.name or node.name in taken:
                node.name = f"{node.op_type}:{node.output[0]}"
            taken.add(node.name)
    model = ir.serde.deserialize_model(proto)
    ir.external_data.set_base_dir(model.graph, file.path.parent)
    model.meta["file"] = file  # The file may own its temporary folder.
    return RemoveInitializersFromInputsPass()(model).model if file.opset < opset else model


def _upgraded(proto: onnx.ModelProto, old: int, new: int) -> onnx.ModelProto:
    """Before ONNX 1.24, the converter drops the metadata that says which layer and operator a node came from."""
    with as_unsupported(f"ONNX's upgrade from opset {old} to {new}"):
        upgraded = onnx.version_converter.convert_version(proto, new)
    upgraded.ir_version = max(upgraded.ir_version, 7)
    metadata = {tuple(node.output): node.metadata_props for node in proto.graph.node}
    for node in upgraded.graph.node:
        if not node.metadata_props:
            node.metadata_props.extend(metadata.get(tuple(node.output), ()))
    return upgraded


def _densify(graph: onnx.GraphProto) -> None:
    """Make sparse weights dense, since onnx_ir would drop them."""
    while graph.sparse_initializer:
        sparse = graph.sparse_initializer.pop()
        values, indices = map(numpy_helper.to_array, (sparse.values, sparse.indices))
        dense = np.zeros(tuple(sparse.dims), values.dtype)
        dense.flat[indices if indices.ndim == 1 else np.ravel_multi_index(indices.T, dense.shape)] = values
        graph.initializer.append(numpy_helper.from_array(dense, sparse.values.name))


def write(model: ir.Model, path: Path) -> Path:
    """Write the model with its weights in a sidecar, which loads with fewer copies."""
    layout = {"size_threshold_bytes": 1023, "alignment": 64, "align_threshold": 0}
    ir.save(model, path, "protobuf", f"{path.name}.data", convert_attributes=True, **layout)  # type: ignore[arg-type]
    return path


def write_to_ship(model: ir.Model, path: Path) -> None:
    """Write the model as one file if it fits, and without the builder's folders in its stack traces and metadata."""
    for node in (*model.graph.all_nodes(), *(node for x in model.functions.values() for node in x.all_nodes())):
        node.metadata_props.update({key: without_folders(text) for key, text in node.metadata_props.items()})
        node.doc_string = node.doc_string and privacy.without_folders(without_folders(node.doc_string))
    for part in (model, model.graph):  # other exporters name the checkpoint or the training data here
        part.doc_string = part.doc_string and privacy.without_folders(part.doc_string)
        others = {key: text for key, text in part.metadata_props.items() if key != METADATA_KEY}
        part.metadata_props.update({key: privacy.without_folders(text) for key, text in others.items()})
    if sum(x.const_value.nbytes for x in model.graph.initializers.values() if x.const_value) > _SINGLE_FILE_LIMIT:
        write(model, path)
    else:
        ir.save(ir.external_data.load_to_model(model), path, "protobuf")


def nested(node: ir.Node) -> Iterator[ir.Node]:
    """Return the node, and every node in its subgraphs."""
    yield node
    for attribute in node.attributes.values():
        if attribute.type == ir.AttributeType.GRAPH:
            yield from attribute.as_graph().all_nodes()


def reads(node: ir.Node) -> list[ir.Value]:
    """Return the values of its own graph that a node reads, in its subgraphs too."""
    return list(dict.fromkeys(x for inner in nested(node) for x in inner.inputs if x and x.graph is node.graph))


def constants(graph: ir.Graph) -> set[ir.Value]:
    """Return the values that do not depend on the inputs."""
    found = set(graph.initializers.values())
    for node in graph:
        if found.issuperset(reads(node)) and not node.op_type.startswith("Random"):
            found.update(node.outputs)
    return found


def weight(value: ir.Value | None) -> ir.TensorProtocol | None:
    return value.const_value if value and value.is_initializer() else None


def add_weight(graph: ir.Graph, tensor: ir.TensorProtocol, name: str) -> ir.Value:
    value = ir.val(name, const_value=ir.tensor(tensor.numpy().copy(), tensor.dtype, name))
    graph.register_initializer(value)
    return value


def owner(node: ir.Node) -> str | None:
    """Return the path of the torch module that a node was exported from."""
    if (recorded := node.metadata_props.get("pkg.torch.onnx.name_scopes")) is None:
        return None
    scopes = ast.literal_eval(recorded)[:-1]
    return module_path(scopes[-1]) if scopes[1:2] == ["model"] else scopes[-1] if scopes else ""


def layer_names(node: ir.Node) -> tuple[str, ...]:
    """Return the names by which a recipe may choose this node's format: those of `profile` and of `explain`."""
    module = owner(node)
    # A convolution that absorbed its batch norm is filed under the norm, and its weight still under the convolution.
    kernels = [str(x.name).removeprefix("model.") for x in node.inputs[1:2] if x and node.op_type == "Conv"]
    paths = [*(name.removesuffix(".weight") for name in kernels if name.endswith(".weight")), module or ROOT]
    if module is None:
        paths = [module_in(str(node.name))]
    return tuple(dict.fromkeys([*paths, str(node.name)]))


def module_in(name: str) -> str:
    """torch's older exporter writes /layer1/layer1.0/conv1/Conv, and OpenVINO's writes __module.fc/aten::linear."""
    if name.startswith("__module."):
        return name.removeprefix("__module.").partition("/")[0]
    if not name.startswith("/"):
        return name
    path: list[str] = []
    for scope in name.split("/")[1:-1]:
        path[len(path) - bool(path and scope.startswith(f"{path[-1]}.")) :] = [scope]
    return ".".join(path) or ROOT
