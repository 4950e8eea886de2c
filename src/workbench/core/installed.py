"""Tell a file of an installed library from one that its user may be editing."""

import csv
import functools
import site
import sysconfig
from contextlib import suppress
from pathlib import Path

PACKAGE = Path(__file__).parents[1]  # all of the workbench
_INSTALLED = tuple(
    f"{folder}/"
    for folder in (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages(), PACKAGE)
)


def is_user_file(file: str) -> bool:
    """Say whether this is Python source that no installer put there."""
    return file.startswith("/") and file.endswith(".py") and not is_installed(file)


@functools.cache
def is_installed(file: str) -> bool:
    """`pip install --target` may use any folder, even the user's own, so its records decide file by file.

    An editable install records only a pointer to its source, which therefore stays the user's.
    """
    if file.startswith(_INSTALLED) or "/site-packages/" in file or "/dist-packages/" in file:
        return True
    for folder in (path := Path(file)).parents:
        with suppress(OSError):
            if str(path.relative_to(folder)) in _recorded(folder, folder.stat().st_mtime_ns):
                return True
    return False


@functools.lru_cache(256)
def _recorded(folder: Path, modified: int) -> set[str]:
    """Return the files that were installed into a folder. A namespace package counts as its `__init__.py`."""
    files: set[str] = set()
    for record in folder.glob("*.dist-info/RECORD"):
        with suppress(OSError, csv.Error), record.open(encoding="utf-8", errors="replace", newline="") as lines:
            files.update(row[0] for row in csv.reader(lines) if row)
    folders = {Path(file).parent for file in files if file.endswith((".py", ".so"))}
    packages = {package for deepest in folders for package in (deepest, *deepest.parents) if package.name}
    return files | {f"{package}/__init__.py" for package in packages}
