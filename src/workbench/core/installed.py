"""Tell a file of an installed library from one that its user may be editing."""

import csv
import functools
import os
import site
import sysconfig
from contextlib import suppress
from pathlib import Path

PACKAGE = Path(__file__).parents[1]  # all of the workbench
_INSTALLED = tuple(
    os.path.normcase(f"{folder}{os.sep}")
    for folder in (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages(), PACKAGE)
)


def is_user_file(file: str) -> bool:
    """Say whether this is Python source that no installer put there."""
    return os.path.isabs(file) and os.path.normcase(file).endswith(".py") and not is_installed(file)


@functools.cache
def is_installed(file: str) -> bool:
    """`pip install --target` may use any folder, even the user's own, so its records decide file by file.

    An editable install records only a pointer to its source, which therefore stays the user's.
    """
    path = Path(file)
    if os.path.normcase(file).startswith(_INSTALLED) or {"site-packages", "dist-packages"} & {*path.parts}:
        return True
    for folder in path.parents:
        with suppress(OSError):
            if path.relative_to(folder).as_posix() in _recorded(folder, folder.stat().st_mtime_ns):
                return True
    return False


@functools.lru_cache(256)
def _recorded(folder: Path, modified: int) -> set[str]:
    """Return the files that were installed into a folder. A namespace package counts as its `__init__.py`."""
    files: set[str] = set()
    for record in folder.glob("*.dist-info/RECORD"):
        with suppress(OSError, csv.Error), record.open(encoding="utf-8", errors="replace", newline="") as lines:
            files.update(row[0] for row in csv.reader(lines) if row)
    folders = {Path(file).parent for file in files if file.endswith((".py", ".so", ".pyd"))}
    packages = {package for deepest in folders for package in (deepest, *deepest.parents) if package.name}
    return files | {f"{package.as_posix()}/__init__.py" for package in packages}
