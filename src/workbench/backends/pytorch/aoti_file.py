"""AOTInductor's package and bare library, which are engines already."""

import json
import mmap
import platform
import re
import struct
import zipfile
from dataclasses import replace
from pathlib import Path

import torch

from workbench.core.errors import WorkbenchError
from workbench.core.file_formats import FileFormat
from workbench.core.files import first_bytes
from workbench.core.signature import ANY_SIZE, METADATA_KEY, Signature, Spec
from workbench.loaders.identify import archive_members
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
    """Return the input types that a package's generated C++ checks for; a package states them nowhere else."""
    hints: dict[str, Spec | None] = {}
    for index, body in re.findall(r"void check_input_(\d+)\((.*?)\n}", source, flags=re.DOTALL):
        dtype = re.search(r"expected_dtype = aoti_torch_dtype_(\w+)", body)
        fixed = {int(axis): int(size) for size, axis in re.findall(r"if \((\d+) != \w+_size\[(\d+)]", body)}
        rank = 1 + max(map(int, re.findall(r"_(?:size|stride)\[(\d+)]", body)), default=-1)
        shape = tuple(fixed.get(axis, ANY_SIZE) for axis in range(rank))
        hints[f"input_{index}"] = dtype and Spec(getattr(torch, dtype[1]), shape)
    return hints


def _is_library(path: Path) -> bool:
    return first_bytes(path).startswith(b"\x7fELF")


def _recognises(path: Path) -> bool:
    return _is_library(path) or any("aotinductor/" in x and x.endswith(".so") for x in archive_members(path))


def _read(path: Path) -> AotiModel:
    return AotiModel(path, bare=_is_library(path))


AOTI = FileFormat("an AOTInductor package or library", (".pt2", ".so", ".pt", ".pth"), _recognises, _read)
AOTI_LIBRARY = replace(AOTI, name="a bare AOTInductor library", suffixes=(".so",))
