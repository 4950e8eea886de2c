"""OpenVINO's IR: an .xml file, with its weights in a .bin file beside it."""

import functools
from collections import defaultdict
from pathlib import Path
from xml.etree import ElementTree

from workbench.core.errors import WorkbenchError
from workbench.core.file_formats import FileFormat
from workbench.core.files import first_bytes
from workbench.core.signature import METADATA_KEY, Signature
from workbench.loaders.model import FileModel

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
    """Return the types of one graph's constants, inputs and conversions.

    Bytes count only if they are scaled, which a mask is not.
    """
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


def _recognises(path: Path) -> bool:
    head = first_bytes(path)
    return head.startswith(b"<?xml") and b"<net " in head


OPENVINO = FileFormat("OpenVINO IR (with a .bin beside it)", (".xml",), _recognises, OpenVinoModel)
