"""Tell a model file's format from its content. Extensions are ambiguous, and loading a file can run code."""

import zipfile
from pathlib import Path

from workbench.core.errors import WorkbenchError
from workbench.core.file_formats import FileFormat, known_formats
from workbench.core.files import first_bytes

_HOW = "Build the model in Python, load the weights into it, and pass the module or `file.py:function`."


def identify(path: Path) -> FileFormat:
    formats = known_formats()
    for known in formats:
        if known.recognises(path):
            return known
    raise _refusal(path, list(dict.fromkeys(known.name for known in formats)))


def archive_members(path: Path) -> dict[str, str]:
    """Map the name of each member, without its top folder, to its full name. It is empty unless the file is a zip."""
    if not first_bytes(path).startswith(b"PK"):
        return {}
    try:
        with zipfile.ZipFile(path) as archive:
            return {name.partition("/")[2] or name: name for name in archive.namelist()}
    except zipfile.BadZipFile:
        raise _damaged_archive(path) from None


def is_safetensors(head: bytes) -> bool:
    return head[8:10] == b'{"'


def _refusal(path: Path, known: list[str]) -> WorkbenchError:
    """Say what a file is, when it is in none of the known formats."""
    head = first_bytes(path)
    if head.startswith(b"PK"):
        return _archive_refusal(path)
    if is_safetensors(head):
        return WorkbenchError(f"{path.name} is a safetensors file: a state dict of weights, with no model. {_HOW}")
    if head.startswith(b"\x80"):
        return _pickled(path, first_bytes(path, 1 << 24))
    if path.suffix == ".py":
        return WorkbenchError(f"Say which function in {path.name} is the model or builds it: {path.name}:function.")
    return WorkbenchError(
        f"{path} is not a model file that the workbench knows: {', '.join(known[:-1])}, or {known[-1]}. "
        f"It starts with {head[:16]!r}."
    )


def _archive_refusal(path: Path) -> WorkbenchError:
    members = archive_members(path)
    if "model.json" in members:
        return WorkbenchError(
            f"{path.name} is TorchScript in a format too old for this torch to load (from torch 1.2 or "
            "earlier). Save it again from its source with a current torch."
        )
    if "data.pkl" not in members:
        return WorkbenchError(f"{path} is a zip archive with no model in it.")
    try:
        with zipfile.ZipFile(path) as archive:
            return _pickled(path, archive.read(members["data.pkl"]))
    except zipfile.BadZipFile:
        return _damaged_archive(path)


def _damaged_archive(path: Path) -> WorkbenchError:
    return WorkbenchError(f"{path} is a truncated or damaged archive. Save or copy it again.")


def _pickled(path: Path, data: bytes) -> WorkbenchError:
    if b"_modules" in data and b"_forward_hooks" in data:
        return WorkbenchError(
            f"{path.name} is a whole pickled module, which needs its original classes and runs code when loaded. "
            "If you trust it, pass `torch.load(path, weights_only=False)`, or save it with torch.export.save."
        )
    return WorkbenchError(f"{path.name} holds a state dict or other saved data, but no model. {_HOW}")
