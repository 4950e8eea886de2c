"""The formats that engines are saved in, and the file names that would pass one off as another."""

from dataclasses import dataclass
from pathlib import Path

from workbench.core.errors import WorkbenchError


@dataclass(frozen=True)
class FileFormat:
    name: str
    suffixes: tuple[str, ...]  # the usual one first

    def check_name(self, path: Path) -> None:
        """A suffix that names no format, such as .bin, will do."""
        if path.suffix.lower() in _TAKEN.difference(self.suffixes):
            raise WorkbenchError(
                f"This engine is saved as {self.name}, which {path.name} would pass off as another format. "
                f"Give a name that ends in {self.suffixes[0]}, or build it on a backend that has that format."
            )


# torch gives each of its three suffixes to several formats.
EXPORTED = FileFormat("an exported program", (".pt2", ".pt", ".pth"))
TORCHSCRIPT = FileFormat("TorchScript", (".pt", ".pth", ".pt2", ".ts", ".torchscript"))
AOTI = FileFormat("an AOTInductor package or library", (".pt2", ".so", ".pt", ".pth"))
AOTI_LIBRARY = FileFormat("a bare AOTInductor library", (".so",))
ONNX = FileFormat("ONNX", (".onnx",))
OPENVINO = FileFormat("OpenVINO IR, with a .bin beside it", (".xml",))

_TAKEN = {suffix for x in (EXPORTED, TORCHSCRIPT, AOTI, ONNX, OPENVINO) for suffix in x.suffixes}
_TAKEN |= {".ort", ".engine", ".plan", ".trt", ".tflite", ".pte", ".mlmodel", ".mlpackage", ".gguf", ".safetensors"}
