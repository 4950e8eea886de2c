"""Read, write and look into ONNX graphs of any size."""

import ast
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx
from onnx import external_data_helper

from workbench.backends.export import declining, module_path
from workbench.backends.stack_traces import without_folders
from workbench.loaders.onnx_file import opset_of
from workbench.signature import METADATA_KEY, Signature

_SINGLE_FILE_LIMIT = 1_900_000_000  # protobuf stops at 2 GiB


def read(path: Path, *, opset: int = 0, typed: bool = True) -> onnx.ModelProto:
    """The model with its weights, at least at `opset`, with a type for each tensor and a name for each node."""
    model = onnx.load(path, format="protobuf", load_external_data=False)
    if opset_of(model) < opset:
        with declining(f"ONNX's upgrade from opset {opset_of(model)} to {opset}"):
            model = onnx.version_converter.convert_version(model, opset)
        model.ir_version = max(model.ir_version, 7)
        weights = {tensor.name for tensor in model.graph.initializer}
        replace(model.graph.input, [value for value in model.graph.input if value.name not in weights])
    if typed:  # before the weights are in, because inference serialises the model
        with declining("ONNX's shape inference"):
            model = onnx.shape_inference.infer_shapes(model)
        taken: set[str] = set()
        for node in model.graph.node:
            if not node.name or node.name in taken:
                node.name = f"{node.op_type}:{node.output[0]}"
            taken.add(node.name)
    for tensor in external_data_helper._get_all_tensors(model):
        if external_data_helper.uses_external_data(tensor):  # onnx's own loader refuses the hub's symbolic links
            info = external_data_helper.ExternalDataInfo(tensor)
            with (path.parent / info.location).open("rb") as file:
                file.seek(info.offset or 0)
                tensor.raw_data = file.read(info.length or -1)
            tensor.ClearField("external_data")
            tensor.ClearField("data_location")
    return model


def write(model: onnx.ModelProto, path: Path, *, single_file: bool = False) -> Path:
    """Weights go to a sidecar, which loads with fewer copies. They are moved out of `model`."""
    weights = sum(
        tensor.ByteSize() if tensor.dims and not tensor.HasField("raw_data") else len(tensor.raw_data)
        for tensor in model.graph.initializer
    )
    if not single_file or weights > _SINGLE_FILE_LIMIT:
        with path.with_name(f"{path.name}.data").open("wb") as file:
            for tensor in model.graph.initializer:
                if len(data := tensor.raw_data) >= 1024:
                    external_data_helper.set_external_data(tensor, f"{path.name}.data", file.tell(), len(data))
                    file.write(data + bytes(-len(data) % 64))
                    tensor.ClearField("raw_data")
    path.write_bytes(model.SerializeToString())
    return path


def replace(field: Any, items: list[Any]) -> None:
    """Replace the content of a repeated protobuf field."""
    copies = [type(item)() for item in items]
    for copy, item in zip(copies, items, strict=True):
        copy.CopyFrom(item)
    del field[:]
    field.extend(copies)


def set_signature(model: onnx.ModelProto, signature: Signature) -> None:
    others = {entry.key: entry.value for entry in model.metadata_props}
    onnx.helper.set_model_props(model, others | {METADATA_KEY: signature.to_json()})


def shorten_stack_traces(model: onnx.ModelProto) -> None:
    outermost = (node for holder in (model.graph, *model.functions) for node in holder.node)
    for entry in (entry for node in outermost for inner in nested(node) for entry in inner.metadata_props):
        entry.value = without_folders(entry.value)


def values(graph: onnx.GraphProto) -> dict[str, onnx.ValueInfoProto]:
    known = {x.name: onnx.helper.make_tensor_value_info(x.name, x.data_type, x.dims) for x in graph.initializer}
    return {value.name: value for value in (*graph.value_info, *graph.output, *graph.input)} | known


def element_types(graph: onnx.GraphProto) -> dict[str, int]:
    return {name: kind for name, value in values(graph).items() if (kind := value.type.tensor_type.elem_type)}


def nested(node: onnx.NodeProto) -> Iterator[onnx.NodeProto]:
    """The node, and every node in its subgraphs."""
    yield node
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield from nested(inner)


def reads(node: onnx.NodeProto) -> list[str]:
    """The names that a node reads, its subgraphs included."""
    return list(dict.fromkeys(name for inner in nested(node) for name in inner.input if name))


def constants(graph: onnx.GraphProto) -> set[str]:
    """The tensors that do not depend on the inputs."""
    found = {tensor.name for tensor in graph.initializer}
    for node in graph.node:
        if all(name in found for name in reads(node)) and not node.op_type.startswith("Random"):
            found.update(node.output)
    return found


def expose(model: onnx.ModelProto, names: list[str]) -> None:
    """Make these the model's outputs."""
    known = values(model.graph)
    replace(model.graph.output, [known.get(name, onnx.ValueInfoProto(name=name)) for name in names])


def owner(node: onnx.NodeProto) -> str | None:
    """The path of the torch module that a node was exported from."""
    for entry in node.metadata_props:
        if entry.key == "pkg.torch.onnx.name_scopes":
            scopes = ast.literal_eval(entry.value)[:-1]
            return module_path(scopes[-1]) if scopes[1:2] == ["model"] else scopes[-1] if scopes else ""
    return None
