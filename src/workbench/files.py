"""Paths that users give, for reading and for writing."""

import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from workbench.errors import WorkbenchError

PathLike = str | os.PathLike[str]


def existing(given: PathLike) -> Path:
    """The path of a folder, or of a file that really has content."""
    path = Path(given).expanduser().absolute()
    if not os.path.exists(path):
        raise WorkbenchError(f"There is no file {path}.")
    if path.is_file():
        head = first_bytes(path)
        if not head:
            raise WorkbenchError(f"{path} is empty (0 bytes). Save or download it again.")
        if head.startswith(b"version https://git-lfs"):
            raise WorkbenchError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull`.")
    return path


def first_bytes(path: Path, count: int = 4096) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(count)
    except OSError as error:
        raise WorkbenchError(f"Cannot read {path}: {error.strerror}.") from None


@contextmanager
def writing(given: PathLike) -> Iterator[Path]:
    """A place to write a file and its sidecars; they replace what is at `given` only once they are complete."""
    path = Path(given).expanduser().absolute()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=".writing-") as draft:
            yield Path(draft) / path.name
            for file in Path(draft).iterdir():
                file.replace(path.parent / file.name)
    except OSError as error:
        raise WorkbenchError(f"Cannot write {path}: {error.strerror or error}.") from error


def read_json(given: PathLike, format_: str, version: int) -> dict[str, Any]:
    """The content of one of the workbench's own JSON files, less its format and version."""
    path = existing(given)
    try:
        data = json.loads(path.read_bytes())
    except (ValueError, OSError) as error:
        raise WorkbenchError(f"{path} is not an {format_} in JSON, or is damaged: {error}") from None
    if not isinstance(data, dict) or data.pop("format", None) != format_ or not isinstance(data.get("version"), int):
        raise WorkbenchError(f"{path} is JSON, but not an {format_}.")
    if (found := data.pop("version")) > version:
        raise WorkbenchError(
            f"{path} has format version {found}, and this workbench reads up to {version}: upgrade it."
        )
    return data
