"""The formats of model files. Each backend brings its own, and the package's `__init__` says where to find them."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from workbench.core.errors import WorkbenchError

# The suffixes of other tools' formats.
_FOREIGN = {".ort", ".engine", ".plan", ".trt", ".tflite", ".pte", ".mlmodel", ".mlpackage", ".safetensors"}


@dataclass(frozen=True)
class FileFormat:
    name: str  # as a message names it
    suffixes: tuple[str, ...]  # the usual one first
    recognises: Callable[[Path], bool]  # by the file's content, without running any of it
    read: Callable[[Path], Any]  # returns a Model

    def check_name(self, path: Path) -> None:
        """Refuse a name that would pass the file off as another format. A neutral suffix, such as .bin, will do."""
        taken = {suffix for known in known_formats() for suffix in known.suffixes} | _FOREIGN
        if path.suffix.lower() in taken.difference(self.suffixes):
            raise WorkbenchError(
                f"This engine is saved as {self.name}, which {path.name} would pass off as another format. "
                f"Give a name that ends in {self.suffixes[0]}, or build it on a backend that has that format."
            )


_sources: list[Callable[[], list[FileFormat]]] = []


def add_source(source: Callable[[], list[FileFormat]]) -> None:
    """Name a function that lists formats. It is not called until a file is read or saved."""
    _sources.append(source)


def known_formats() -> list[FileFormat]:
    """Return the formats in the order in which they are tried on a file."""
    return [known for source in _sources for known in source()]
