"""Find out which files the user's code reads, and which modules and checkpoints its source names."""

import ast
import contextlib
import functools
import inspect
import os
import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from workbench.core import files
from workbench.core.installed import is_installed

Stamps = set[tuple[str, int, int]]  # as `files.stamp` gives them
_CHECKPOINTS = (".pt", ".pth", ".pt2", ".ckpt", ".bin", ".safetensors", ".onnx", ".npy", ".npz", ".h5", ".pkl")
_NOT_DATA = ("/proc/", "/sys/", "/dev/")


@dataclass
class Reads:
    """The files that were read, as they were at that time, under the name of each module on the call stack.

    They include the source of the modules that it imports, however it names them.
    """

    by_module: dict[str, Stamps] = field(default_factory=lambda: defaultdict(set))
    written: set[str] = field(default_factory=set)

    def note(self, file: str) -> None:
        if file.startswith(_NOT_DATA) or file.endswith(".pyc") or not os.path.isfile(file) or is_installed(file):
            return
        stamp, frame = files.stamp(file), inspect.currentframe()
        while frame:
            self.by_module[frame.f_globals.get("__name__", "")].update(stamp)
            frame = frame.f_back

    def of(self, module: str) -> Stamps:
        """Return what was read, without the files that the code wrote itself, such as logs and downloads."""
        return {stamp for stamp in self.by_module[module] if stamp[0] not in self.written}


_recording: list[Reads] = []


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if _recording and event == "open" and isinstance(arguments[0], str | bytes | os.PathLike):
        with contextlib.suppress(OSError, ValueError):  # the call itself will say what is wrong
            file = os.path.abspath(os.fsdecode(arguments[0]))
            for reads in _recording:
                if arguments[2] & (os.O_WRONLY | os.O_RDWR):
                    reads.written.add(file)
                else:
                    reads.note(file)


@functools.cache
def _listen() -> None:
    sys.addaudithook(_audit)  # An audit hook cannot be removed.


@contextlib.contextmanager
def recorded() -> Iterator[Reads]:
    """Python reports each file that it opens. safetensors opens its own, but then has torch map it."""
    reads, map_file = Reads(), torch.UntypedStorage.from_file

    def noting(filename: Any, *arguments: Any, **keywords: Any) -> Any:
        reads.note(os.path.abspath(filename))
        return map_file(filename, *arguments, **keywords)

    _listen()
    _recording.append(reads)
    try:
        with mock.patch.object(torch.UntypedStorage, "from_file", staticmethod(noting)):
            yield reads
    finally:
        _recording[:] = [x for x in _recording if x is not reads]


def imported_packages(file: str) -> set[str]:
    """Return the top-level names that a source file imports anywhere, also inside functions."""
    return _names(file, *files.stamp(file))[0]


def named_checkpoints(file: str) -> Stamps:
    """Return the checkpoints that a source file names.

    C++ code such as `torch.jit.load` reads a file without Python's help.
    """
    names, folders = _names(file, *files.stamp(file))[1], (Path.cwd(), Path(file).parent)
    paths = (folder / os.path.expanduser(name) for name in names for folder in folders)
    return {stamp for path in paths if os.path.isfile(path) for stamp in files.stamp(path)}


@functools.lru_cache(4096)
def _names(file: str, *stamp: object) -> tuple[set[str], set[str]]:
    imports, checkpoints = set[str](), set[str]()
    with contextlib.suppress(OSError, SyntaxError, ValueError):  # importing it will say what is wrong
        for node in ast.walk(ast.parse(Path(file).read_bytes())):
            match node:
                case ast.Import(names=names):
                    imports.update(alias.name for alias in names)
                case ast.ImportFrom(module=str(name), level=0):
                    imports.add(name)
                case ast.Constant(value=str(text)) if text.endswith(_CHECKPOINTS):
                    checkpoints.add(text)
    return {name.partition(".")[0] for name in imports}, checkpoints
