"""Have `file.py:name` run the user's modules as they are on disk, although Python imports each only once.

A package is imported again if it, a file that it read, or a package that it imports has changed. One that the user
imported themselves is put back afterwards, so that their own objects keep their classes.
"""

import contextlib
import os
import sys
import threading
import traceback
import types
import weakref
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import psutil

from workbench.core import files, source_imports
from workbench.core.fingerprint import user_modules
from workbench.loaders import source_reads
from workbench.loaders.source_reads import Stamps

Package = dict[str, types.ModuleType]  # a top-level module with its submodules, by name
_CLOCK_S = 2  # how far off a process's start time may be
_read_by: weakref.WeakKeyDictionary[types.ModuleType, Stamps] = weakref.WeakKeyDictionary()
_added_folders: list[str] = []
_turn = threading.RLock()


@contextlib.contextmanager
def as_on_disk(path: Path, name: str) -> Iterator[Stamps]:
    """Prepare to run the file `path` as the module `name`. Afterwards, the set holds every file that went into that."""
    with _turn:
        _add_to_path(str(path.parent))
        outdated, stamps = _outdated(path.parent), source_reads.named_checkpoints(str(path))
        for module in (module for package in outdated.values() for module in package):
            del sys.modules[module]
        earlier = set(sys.modules)
        try:
            with source_imports.from_source(path.parent), source_reads.recorded() as reads:
                try:
                    yield stamps
                finally:  # what was imported before an error stays imported
                    stamps |= reads.of(name) | _remember(path, reads, earlier)
        finally:
            for top, package in outdated.items():
                if top not in sys.modules or not _imported_here(package[top]):
                    _put_back(top, package)


def _add_to_path(folder: str) -> None:
    """A model may also import its neighbours while it runs. They go before those of models that were loaded earlier."""
    if folder in sys.path and folder not in _added_folders:
        return
    _added_folders[:] = dict.fromkeys([folder, *_added_folders])
    sys.path[:] = [entry for entry in sys.path if entry not in _added_folders] + _added_folders


def _packages() -> dict[str, Package]:
    found: dict[str, Package] = defaultdict(dict)
    for name, module in user_modules():
        found[name.partition(".")[0]][name] = module
    return {top: package for top, package in found.items() if top in package and top != "__main__"}


def _sources(package: Package) -> list[str]:
    return [file for module in package.values() if isinstance(file := vars(module).get("__file__"), str)]


def _imports(package: Package) -> set[str]:
    return {name for file in _sources(package) for name in source_reads.imported_packages(file)}


def _imported_here(module: types.ModuleType) -> bool:
    return isinstance(vars(module).get("__loader__"), source_imports.SourceLoader)


def _own_files(module: types.ModuleType) -> Stamps:
    """Return the module's source file and the checkpoints that it names, as they are now."""
    file = vars(module).get("__file__")
    return {*files.stamp(file), *source_reads.named_checkpoints(file)} if isinstance(file, str) else set()


def _has_changed(module: types.ModuleType) -> bool:
    if any(files.stamp(stamp[0]) != [stamp] for stamp in _read_by.get(module, ())):
        return True
    if _imported_here(module) and module in _read_by:
        return False
    # Nothing says when the user imported it, so any change in the life of this process counts.
    started = psutil.Process().create_time() - _CLOCK_S
    return any(max(os.path.getctime(file), os.path.getmtime(file)) > started for file, _, _ in _own_files(module))


def _is_another_folders(module: types.ModuleType, folder: Path) -> bool:
    spec, file = source_imports.neighbour(module.__name__, folder), vars(module).get("__file__")
    return bool(spec and spec.origin and file and os.path.realpath(spec.origin) != os.path.realpath(file))


def _outdated(folder: Path) -> dict[str, Package]:
    packages = _packages()
    changed = {top for top, x in packages.items() if any(map(_has_changed, x.values()))}
    changed |= {top for top, x in packages.items() if _is_another_folders(x[top], folder)}
    while importers := {top for top, x in packages.items() if top not in changed and _imports(x) & changed}:
        changed |= importers
    return {top: packages[top] for top in changed}


def _remember(path: Path, reads: source_reads.Reads, earlier: set[str]) -> Stamps:
    """Note what each module that the file leads to has read, and return all of it."""
    packages, stamps = _packages(), Stamps()
    new = {top for top, package in packages.items() if package.keys() - earlier}
    callers = {frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None)}  # Callers read nothing.
    reached, seen = source_reads.imported_packages(str(path)) | new, set[str]()
    while unseen := reached - seen:
        seen |= unseen
        for top in unseen:
            if top not in packages:  # a library, or a neighbour that is imported only when the model runs
                spec = source_imports.neighbour(top, path.parent)
                stamps.update(files.stamp(spec.origin) if spec and spec.origin else ())
                continue
            reached |= _imports(packages[top])
            for name, module in packages[top].items():
                _read_by.setdefault(module, _own_files(module)).update(reads.of(name) if name not in callers else ())
                stamps |= _read_by[module]
    return stamps


def _put_back(top: str, package: Package) -> None:
    for name in _packages().get(top, ()):
        del sys.modules[name]
    sys.modules.update(package)
