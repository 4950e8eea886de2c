"""Import the user's modules from their source, since Python's bytecode cache misses an edit within the same second."""

import contextlib
import importlib
import sys
import types
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path

from workbench.core.installed import is_user_file


class SourceLoader(SourceFileLoader):
    """A loader that neither reads nor writes bytecode."""

    def get_code(self, fullname: str) -> types.CodeType:
        return self.source_to_code(self.get_data(self.path), self.path)


def neighbour(name: str, folder: Path) -> ModuleSpec | None:
    """Find the top-level module or regular package of this name in the folder."""
    spec = PathFinder.find_spec(name, [str(folder)])
    return spec if spec and spec.origin else None


class _Finder:
    def __init__(self, folder: Path | None) -> None:
        self.folder = folder

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path)
        if not spec or not is_user_file(spec.origin or ""):
            return spec
        if self.folder and path is None:
            spec = neighbour(name, self.folder) or spec
        if spec.origin and type(spec.loader) is SourceFileLoader:
            spec.loader = SourceLoader(name, spec.origin)
        return spec


@contextlib.contextmanager
def from_source(folder: Path | None = None) -> Iterator[None]:
    """A module in `folder` goes before the user's others of that name, but never before a library."""
    finder = _Finder(folder)
    sys.meta_path.insert(sys.meta_path.index(PathFinder), finder)
    try:
        if folder:
            importlib.invalidate_caches()
        yield
    finally:
        sys.meta_path.remove(finder)
