"""Files that are engines already: AOTInductor's package and bare library, and OpenVINO's IR."""

import functools
import json
import mmap
import platform
import re
import struct
import zipfile
from collections import defaultdict
from pathlib import Path
from xml.etree import ElementTree

import torch

from workbench.core.errors import WorkbenchError
from workbench.core.signature import ANY_SIZE, METADATA_KEY, Signature, Spec
from workbench.loaders.model import FileModel

TRAILER = b"\0" + METADATA_KEY.encode() + b"\0"  # precedes the signature at the end of a bare library


class AotiModel(FileModel):
    kind = "aoti"
    description = "an AOTInductor package"
    shows_layers = converts_float64 = False

    def __init__(self, path: Path, *, bare: bool) -> None:
        super().__init__(path)
        self.bare = bare
        self.metadata = metadata = self._read_library() if bare else self._read_package()
        self.device = metadata["AOTI_DEVICE_KEY"]
        if METADATA_KEY in metadata:
            self.signature = Signature.from_json(metadata[METADATA_KEY])
            self.names = self.signature.names
        else:
            self.variadic = "input"
        if self.device != "cpu" and not (self.device == "cuda" and torch.cuda.is_available()):
            raise WorkbenchError(f"{path.name} was compiled for {self.device}, and there is no such device here.")
        machine, needs = metadata.get("AOTI_MACHINE", platform.machine()), metadata.get("AOTI_CPU_ISA", "")
        lacks_avx512 = (
            self.device == "cpu" and "AVX512" in needs and torch.backends.cpu.get_cpu_capability() != "AVX512"
        )
        if machine != platform.machine() or lacks_avx512:
            raise WorkbenchError(
                f"{path.name} was compiled for another processor ({machine} {needs}). Compile it here."
            )

    @property
    def takes_nested_arguments(self) -> bool:
        return self.signature is None

    def _read_package(self) -> dict[str, str]:
        with zipfile.ZipFile(self.path) as package:
            members = package.namelist()
            for source in (name for name in members if name.endswith("wrapper.cpp")):
                self.hints = _checked_inputs(package.read(source).decode())
            found = sorted(
                (name for name in members if name.endswith("metadata.json")), key=lambda x: "wrapper" not in x
            )
            if not found:
                raise WorkbenchError(f"{self.path.name} is an incomplete AOTInductor package: it has no metadata.")
            return json.loads(package.read(found[0]))

    def _read_library(self) -> dict[str, str]:
        with self.path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            # The ELF section table comes last. Loading a file that ends before it kills the process with SIGBUS.
            table, entry_size, entries = struct.unpack_from("<Q10xHH", data[:64].ljust(64, b"\xff"), 40)
            if table + entry_size * entries > len(data):
                raise WorkbenchError(f"{self.path} is a truncated library. Copy it again.")
            if data.find(b"AOTInductorModelContainerRun") < 0:
                raise WorkbenchError(f"{self.path} is a library or program, but not one made by AOTInductor.")
            if (start := data.rfind(TRAILER)) >= 0:
                return json.loads(data[start + len(TRAILER) :])
            return {"AOTI_DEVICE_KEY": "cuda" if data.find(b"aoti_torch_create_cuda_stream_guard") >= 0 else "cpu"}


def _checked_inputs(source: str) -> dict[str, Spec | None]:
    """The input types that a package's generated C++ checks for; a package states them nowhere else."""
    hints: dict[str, Spec | None] = {}
    for index, body in re.findall(r"void check_input_(\d+)\((.*?)\n}", source, flags=re.DOTALL):
        dtype = re.search(r"expected_dtype = aoti_torch_dtype_(\w+)", body)
        fixed = {int(axis): int(size) for size, axis in re.findall(r"if \((\d+) != \w+_size\[(\d+)]", body)}
        rank = 1 + max(map(int, re.findall(r"_(?:size|stride)\[(\d+)]", body)), default=-1)
        shape = tuple(fixed.get(axis, ANY_SIZE) for axis in range(rank))
        hints[f"input_{index}"] = dtype and Spec(getattr(torch, dtype[1]), shape)
    return hints


# The element types of each precision, the coarsest first.
_OPENVINO_FORMATS = {
    "int4_weights": {"i4", "u4", "nf4", "f4e2m1", "u2", "u3"},
    "fp8": {"f8e4m3", "f8e5m2"},
    "int8": {"FakeQuantize"},
    "int8_weights": {"i8", "u8"},
    "bf16": {"bf16"},
    "fp16": {"f16"},
}


def _number_types(graph: ElementTree.Element) -> set[str]:
    """Of one graph's constants, inputs and conversions. Bytes count only if they are scaled, which a mask is not."""
    layers = {layer.get("id"): layer for layer in graph.iterfind("layers/layer")}
    sources = defaultdict(list)
    for edge in graph.iterfind("edges/edge"):
        if edge.get("from-layer") in layers:
            sources[edge.get("to-layer")].append(edge.get("from-layer"))

    def named_by(key: str | None) -> set[str]:
        names = "element_type", "destination_type"
        return {x.attrib[name] for x in layers[key].iterfind("data") for name in names if name in x.attrib}

    @functools.cache
    def made_from(key: str | None) -> set[str]:
        kind = layers[key].get("type")
        if kind in ("Convert", "Subtract", "Multiply", "Reshape"):
            return {name for source in sources[key] for name in made_from(source)}
        return named_by(key) if kind == "Const" else {"activations"}

    types = {name for key in layers for name in named_by(key)} - _OPENVINO_FORMATS["int8_weights"]
    for key, layer in layers.items():
        if layer.get("type") == "FakeQuantize":
            types.add("FakeQuantize")
        elif layer.get("type") == "Multiply" and "activations" not in (operands := made_from(key)):
            types |= operands
    return types


class OpenVinoModel(FileModel):
    kind = "openvino"
    description = "an OpenVINO IR file"
    is_converted = True

    def __init__(self, path: Path) -> None:
        path = path if path.with_suffix(".bin").exists() else path.resolve()  # a link's weights lie with its target
        super().__init__(path)
        self.device, self.sidecars = "cpu", [path.with_suffix(".bin").name]
        if not path.with_suffix(".bin").is_file():
            raise WorkbenchError(f"{path.name} keeps its weights in {self.sidecars[0]}, which is missing.")
        try:
            network = ElementTree.parse(path)
        except ElementTree.ParseError as error:
            raise WorkbenchError(f"{path} is truncated or damaged: {error}.") from None
        self.declares_state = network.find(".//layer[@type='ReadValue']") is not None
        types = {name for graph in network.iterfind(".//layers/..") for name in _number_types(graph)}
        self._format = next((name for name, kinds in _OPENVINO_FORMATS.items() if kinds & types), self._format)
        if (saved := network.find(f"rt_info/{METADATA_KEY}")) is None:
            self.variadic = "input"
        else:
            self.signature = Signature.from_json(saved.attrib["value"])
            self.names = self.signature.names
