"""Exporters record where each operator was called. A saved file keeps the line, but not the builder's folders."""

import re
import zipfile
from pathlib import Path
from typing import BinaryIO

from workbench.core.fingerprint import PACKAGE


def without_folders(trace: str) -> str:
    """A library's file is named from its package on, and the user's by its name alone."""

    def shorten(found: re.Match[str]) -> str:
        path = Path(found[1])
        if not path.is_absolute():
            return found[0]
        if path.is_relative_to(PACKAGE):
            return f'File "{path.relative_to(PACKAGE.parent).as_posix()}"'
        _, installed, inside = path.as_posix().rpartition("-packages/")
        return f'File "{inside if installed else path.name}"'

    return re.sub(r'File "([^"]*)"', shorten, trace)


def copy_without_debug_records(archive: Path | BinaryIO, path: Path) -> None:
    """Copy a TorchScript archive. Its debug records hold the paths of the code that was traced or scripted."""
    with zipfile.ZipFile(archive) as built, zipfile.ZipFile(path, "w") as saved:
        for member in (x for x in built.infolist() if not x.filename.endswith(".debug_pkl")):
            saved.writestr(member, built.read(member))
