"""Tell a model file's format from its content. Extensions are ambiguous, and loading a file can run code."""

import re
import zipfile
from pathlib import Path

from workbench.core.errors import WorkbenchError
from workbench.core.files import first_bytes

_HOW = "Build the model in Python, load the weights into it, and pass the module or `file.py:function`."
_IR = re.compile(r"\ufeff?(\s*#.*\n)*\s*graph\s*\(")


def is_ir(text: str) -> bool:
    return bool(_IR.match(text))


def identify(path: Path) -> str:
    head = first_bytes(path)
    if head.startswith(b"PK"):
        return _identify_archive(path)
    if head.startswith(b"\x7fELF"):
        return "library"
    if is_ir(head.decode(errors="replace")):
        return "ir"
    if head.startswith(b"<?xml") and b"<net " in head:
        return "openvino"
    if head[8:10] == b'{"':
        raise WorkbenchError(f"{path.name} is a safetensors file: a state dict of weights, with no model. {_HOW}")
    if head.startswith(b"\x80"):
        raise _pickled(path, first_bytes(path, 1 << 24))
    if head.startswith(b"\x08"):  # protobuf's tag for ir_version
        return "onnx"
    if path.suffix == ".py":
        raise WorkbenchError(f"Say which function in {path.name} is the model or builds it: {path.name}:function.")
    raise WorkbenchError(
        f"{path} is not a model file that the workbench knows: ONNX, TorchScript, IR text, an exported program, "
        f"an AOTInductor package or library, or OpenVINO IR. It starts with {head[:16]!r}."
    )


def _identify_archive(path: Path) -> str:
    try:
        with zipfile.ZipFile(path) as archive:
            members = {name.partition("/")[2] or name: name for name in archive.namelist()}
            if any("aotinductor/" in name and name.endswith(".so") for name in members):
                return "package"
            if "constants.pkl" in members:
                return "torchscript"
            if any(re.fullmatch(r"models/.*\.json|serialized_exported_program\.json", name) for name in members):
                return "exported"
            if "model.json" in members:
                raise WorkbenchError(
                    f"{path.name} is TorchScript in a format too old for this torch to load (from torch 1.2 or "
                    "earlier). Save it again from its source with a current torch."
                )
            if "data.pkl" in members:
                raise _pickled(path, archive.read(members["data.pkl"]))
    except zipfile.BadZipFile:
        raise WorkbenchError(f"{path} is a truncated or damaged archive. Save or copy it again.") from None
    raise WorkbenchError(f"{path} is a zip archive with no model in it.")


def _pickled(path: Path, data: bytes) -> WorkbenchError:
    if b"_modules" in data and b"_forward_hooks" in data:
        return WorkbenchError(
            f"{path.name} is a whole pickled module, which needs its original classes and runs code when loaded. "
            "If you trust it, pass `torch.load(path, weights_only=False)`, or save it with torch.export.save."
        )
    return WorkbenchError(f"{path.name} holds a state dict or other saved data, but no model. {_HOW}")
