"""ONNX files. They are opened as protobuf, since onnx_ir refuses any that has a map type."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import onnx
import torch
from google.protobuf.message import DecodeError
from onnx import external_data_helper

from workbench.core import cache, trees
from workbench.core.codes import Code, Note
from workbench.core.errors import WorkbenchError, one_line
from workbench.core.file_formats import FileFormat
from workbench.core.files import TENSOR_FILES, existing, first_bytes
from workbench.core.precisions import precision_of
from workbench.core.signature import ANY_SIZE, METADATA_KEY, Signature, Spec
from workbench.loaders import onnx_contents, onnx_draws
from workbench.loaders.generation import settings_beside
from workbench.loaders.identify import is_safetensors
from workbench.loaders.model import FileModel, Model
from workbench.loaders.past_layout import PastLayout

_TORCH_NAMES = {
    "FLOAT": "float32",
    "DOUBLE": "float64",
    "FLOAT8E4M3FN": "float8_e4m3fn",
    "FLOAT8E4M3FNUZ": "float8_e4m3fnuz",
    "FLOAT8E5M2": "float8_e5m2",
    "FLOAT8E5M2FNUZ": "float8_e5m2fnuz",
    "FLOAT8E8M0": "float8_e8m0fnu",
}
_SAME_NAMES = "FLOAT16 BFLOAT16 BOOL INT8 INT16 INT32 INT64 UINT8 UINT16 UINT32 UINT64 COMPLEX64 COMPLEX128"
_TORCH_NAMES |= {name: name.lower() for name in _SAME_NAMES.split()}
TORCH_TYPES: dict[int, torch.dtype] = {
    onnx.TensorProto.DataType.Value(name): getattr(torch, dtype) for name, dtype in _TORCH_NAMES.items()
}
ONNX_TYPES = {dtype: number for number, dtype in TORCH_TYPES.items()}


class OnnxModel(FileModel):
    kind = "onnx"
    description = "an ONNX file"
    stateless = has_editable_graph = is_converted = True
    is_piece = False  # `explain` cut it out of a larger graph
    signature: Signature

    def __init__(self, path: Path, fetch: Callable[[str], object] | None = None) -> None:
        """`fetch` puts a sidecar, given its name, beside the file."""
        super().__init__(path)
        try:
            proto = onnx.load(path, format="protobuf", load_external_data=False)
        except DecodeError:
            raise WorkbenchError(
                f"{path} starts like an ONNX file but is truncated or damaged. Copy it again."
            ) from None
        if not proto.graph.output or not proto.opset_import:
            raise WorkbenchError(
                f"{path} is an incomplete ONNX file, probably truncated: it has no outputs or no opset."
            )
        self.sidecars = _sidecars(proto, path, fetch)
        self.opset = opset_of(proto)
        self.seeded, self._format = bool(_seeds(proto)), onnx_contents.coarsest_format(proto)
        self.has_halves = bool(onnx_contents.half_formats(proto))
        self.dropouts, self.map_outputs = [node.name for node in onnx_contents.active_dropouts(proto)], list[str]()
        self.random_nodes = onnx_draws.random_nodes(proto)
        self.can_fix_draws = bool(self.random_nodes) and onnx_draws.can_be_fixed(proto, self.opset)
        self.has_softmax_between_products = onnx_contents.has_softmax_between_products(proto)
        graph = proto.graph
        weights = {tensor.name for tensor in graph.initializer} | {x.values.name for x in graph.sparse_initializer}
        ports = [value for value in graph.input if value.name not in weights]
        optional = {x.name: self._spec(_unwrapped(x)) for x in ports if x.type.HasField("optional_type")}
        inputs = {value.name: self._spec(value) for value in ports if value.name not in optional}
        if proto.ir_version >= 4:  # From then on, a weight that is also an input is that input's default.
            optional |= {value.name: spec_of(value) for value in graph.input if value.name in weights}
        outputs = {value.name: self._spec(value) for value in graph.output}
        self.input_names, self.output_names = list(inputs), list(outputs)
        names = [value.name for value in ports]
        self.signature = Signature(names, dict(inputs), outputs if len(outputs) > 1 else [*outputs.values()][0])
        for entry in proto.metadata_props:
            if entry.key == METADATA_KEY:
                saved = Signature.from_json(entry.value)
                slots = [leaf for leaf in trees.leaves(saved.outputs).values() if isinstance(leaf, Spec)]
                if inputs.keys() <= saved.specs.keys() and len(slots) == len(outputs):  # The ends are unedited.
                    saved.inputs |= inputs
                    self.signature = saved
        self.names, self.signature.optional = self.signature.names, optional
        self.has_strings = any(spec.text for spec in (*inputs.values(), *optional.values(), *outputs.values()))
        self.class_names, self.missing_text = onnx_contents.class_names(proto), onnx_contents.missing_text(proto)
        self.takes_missing_values = onnx_contents.takes_missing_values(proto)
        self.past = PastLayout.of(self.signature)
        if self.past and not self.past.obstacle:
            self.is_language_file, self.generation = True, settings_beside(path, self.past.vocabulary)

    def takes_as_prompts(self, inputs: Any) -> bool:
        """Named tensors, in memory or in a file, are one call of it."""
        if isinstance(inputs, str | os.PathLike):
            return self.is_language_file and Path(inputs).suffix.lower() not in TENSOR_FILES
        return self.is_language_file and isinstance(inputs, list)

    @classmethod
    def of(cls, proto: onnx.ModelProto) -> "OnnxModel":
        folder = cache.Scratch()
        path = folder.path / "model.onnx"
        onnx.save(proto, path)
        model = cls(path)
        model.name, model.keep_alive = proto.graph.name or path.name, folder
        return model

    def with_maps_as_tables(self) -> "OnnxModel":
        """Converters of classical models end a classifier with a ZipMap, which no other backend has."""
        if not self.obstacle or not (names := onnx_contents.maps_to_tables(proto := self._proto())):
            return self
        model = OnnxModel.of(proto)
        model.name, model.map_outputs, model.class_names = self.name, names, self.class_names
        return model

    def without_dropout(self) -> "OnnxModel":
        if not self.dropouts:
            return self
        for node in onnx_contents.active_dropouts(proto := self._proto()):
            del node.input[1:]
        return OnnxModel.of(proto)

    def with_fixed_draws(self, source: Model) -> "OnnxModel":
        """Return a copy that draws the same numbers as that of any other file built from `source`."""
        onnx_draws.fix(proto := self._proto(), self.opset, by_name=len(source.random_nodes) > 1)
        fixed = OnnxModel.of(proto)
        fixed.name, fixed.signature, fixed.names = self.name, self.signature, self.names
        return fixed

    def small_whole_numbers(self) -> list[int]:
        return onnx_contents.small_whole_numbers(onnx.load(self.path, format="protobuf", load_external_data=False))

    def _proto(self) -> onnx.ModelProto:
        file = self.without_links()  # This keeps the copy's folder alive.
        return onnx.load(file.path, format="protobuf")

    @property
    def holds_halves(self) -> bool:
        """Whether a half type is the coarsest format in the file."""
        return self.has_halves and precision_of(self.holds).half

    def notes(self) -> list[str]:
        notes = super().notes()
        if self.dropouts:
            kept = "ONNX Runtime's optimiser removes it, but another runtime would keep it. Export after model.eval()."
            notes.append(Note(f"{self.name} has a Dropout in train mode. {kept}", Code.TRAIN_MODE))
        if self.fixes_draws:
            same = f"Both sides are judged on the same draws at {one_line(', '.join(self.random_nodes), 200)}."
            own = "The engine that is timed and saved draws its own, and the runtime's generator is not checked."
            notes.append(Note(f"{same} {own}", Code.RANDOM_REFERENCE))
        if self.map_outputs:
            table = (
                f"The ZipMap that gives {', '.join(self.map_outputs)} is left out, and its table is compared instead."
            )
            notes.append(Note(table, Code.CONVERTED_OUTPUT))
        return notes

    def reseeded(self) -> "OnnxModel":
        if not self.seeded or self.fixes_draws:
            return self
        for seed in _seeds(proto := self._proto()):
            field = "i" if seed.type == seed.INT else "f"
            setattr(seed, field, 7 if getattr(seed, field) == 5 else 5)
        return OnnxModel.of(proto)

    def _spec(self, value: onnx.ValueInfoProto) -> Spec:
        kind, tensor = value.type.WhichOneof("value"), value.type.tensor_type
        if kind not in (None, "tensor_type"):
            self.obstacle = (
                f"{value.name!r} is of ONNX's {str(kind).removesuffix('_type')} type; only tensors are compared"
            )
        elif tensor.elem_type not in (*TORCH_TYPES, onnx.TensorProto.STRING, onnx.TensorProto.UNDEFINED):
            name = onnx.TensorProto.DataType.Name(tensor.elem_type).lower()
            self.obstacle = f"{value.name!r} has {name} elements, which torch does not have"
        return spec_of(value)


def _unwrapped(optional: onnx.ValueInfoProto) -> onnx.ValueInfoProto:
    return onnx.helper.make_value_info(optional.name, optional.type.optional_type.elem_type)


def _seeds(proto: onnx.ModelProto) -> list[onnx.AttributeProto]:
    return [attribute for node in proto.graph.node for attribute in node.attribute if attribute.name == "seed"]


def opset_of(proto: onnx.ModelProto) -> int:
    return next((entry.version for entry in proto.opset_import if entry.domain in ("", "ai.onnx")), 1000)


def spec_of(value: onnx.ValueInfoProto) -> Spec:
    tensor = value.type.tensor_type
    sizes = (
        d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else d.dim_param or ANY_SIZE
        for d in tensor.shape.dim
    )
    shape = tuple(sizes) if tensor.HasField("shape") else None
    return Spec(TORCH_TYPES.get(tensor.elem_type), shape, text=tensor.elem_type == onnx.TensorProto.STRING)


def _sidecars(proto: onnx.ModelProto, path: Path, fetch: Callable[[str], object] | None) -> list[str]:
    needed: dict[str, int] = {}
    for tensor in external_data_helper._get_all_tensors(proto):
        if external_data_helper.uses_external_data(tensor):
            info = external_data_helper.ExternalDataInfo(tensor)
            needed[info.location] = max(needed.get(info.location, 0), (info.offset or 0) + (info.length or 0))
    for name, size in needed.items():
        file = path.parent / name
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise WorkbenchError(
                f"{path.name} keeps its weights in {name}, outside its own folder, which ONNX forbids."
            )
        if fetch:
            fetch(name)
        if not file.is_file():
            raise WorkbenchError(f"{path.name} keeps its weights in {name}, which is missing. Put it in {path.parent}.")
        if existing(file).stat().st_size < size:
            raise WorkbenchError(f"{file} is truncated: {path.name} needs {size:,} bytes of it. Copy it again.")
    return list(needed)


def _recognises(path: Path) -> bool:
    head = first_bytes(path)
    return head.startswith(b"\x08") and not is_safetensors(head)  # That byte is protobuf's tag for ir_version.


def _read(path: Path) -> OnnxModel:
    return OnnxModel(path).with_maps_as_tables()


ONNX = FileFormat("ONNX", (".onnx",), _recognises, _read)
