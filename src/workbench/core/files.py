"""Paths that users give, for reading and for writing."""

import errno
import glob
import io
import json
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from workbench.core import cache, sources, sweeper
from workbench.core.codes import Code
from workbench.core.errors import WorkbenchError

PathLike = str | os.PathLike[str]
TENSOR_FILES = (".npy", ".npz", ".pt", ".pth", ".safetensors")
PICTURE_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF")  # Pillow also claims .h5 and .pdf
_IN_USE_ON_WINDOWS = (5, 32, 1224)  # access is denied, it is open elsewhere, or it is mapped
_EMBEDDED = '<script type="application/json" id="workbench-data">'


class FilePath(str):
    """The path of an item's file. Only this is ever opened for display, and never a text that reads like a path."""


def existing(given: PathLike) -> Path:
    """Return the path of a folder, or of a file that really has content, and raise for anything else."""
    path = Path(given).expanduser().absolute()
    if not os.path.exists(path):
        raise WorkbenchError(f"There is no file {path}: check its name and its folder.")
    if path.is_file():
        head = first_bytes(path)
        if not head:
            raise WorkbenchError(f"{path} is empty (0 bytes). Save or download it again.")
        if head.startswith(b"version https://git-lfs"):
            raise WorkbenchError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull`.")
    return path


def matching(pattern: str) -> list[str]:
    """Return the files that match a pattern, with call_2 before call_10. If none does, return the pattern itself."""
    found = [] if os.path.exists(pattern) else glob.glob(os.path.expanduser(pattern))
    return sorted(found, key=lambda path: re.sub(r"\d+", lambda digits: digits[0].zfill(20), path)) or [pattern]


def stamp(given: PathLike) -> list[tuple[str, int, int]]:
    """Return a value that changes when the file does, or any file in the folder. It also takes `file.py:name`."""
    text = os.path.abspath(os.path.expanduser(given))
    path = Path(text if os.path.exists(text) or ".py:" not in text else text.rpartition(":")[0])
    found = sorted(path.rglob("*")) if os.fspath(given) and os.path.isdir(path) else [path]
    return [(str(x), x.stat().st_mtime_ns, x.stat().st_size) for x in found if os.path.isfile(x)]


def first_bytes(path: Path, count: int = 4096) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(count)
    except OSError as error:
        raise WorkbenchError(f"Cannot read {path}: {error.strerror}.") from None


@contextmanager
def draft_in(parent: Path | None) -> Iterator[Path]:
    """Yield a hidden folder that is removed even if this process is killed. None means the temporary folder."""
    draft = tempfile.TemporaryDirectory(dir=parent, prefix=".writing-", ignore_cleanup_errors=True)
    path = os.path.abspath(draft.name)
    try:
        with draft:
            if not cache.scratch_root:  # a worker writes only inside folders that its owner removes
                sweeper.watch(path)
            yield Path(path)
    finally:
        if not os.path.exists(path):
            sweeper.forget(path)


@contextmanager
def writing(given: PathLike, made_from: Iterable[str] = ()) -> Iterator[Path]:
    """Yield a place to write a file and its sidecars. They replace what is at `given` once they are complete.

    As with a plain write, a link at `given` is followed, and a file keeps its permissions. A link in the place of a
    sidecar is replaced, since nobody named its target. None of the files `made_from` is ever replaced.
    """
    path = Path(given).expanduser().absolute()
    try:
        target = Path(os.path.realpath(path))
        target.parent.mkdir(parents=True, exist_ok=True)
        name = target.name if target.suffix == path.suffix else path.name  # the suffix may choose the format
        with draft_in(None if _is_special(path) else target.parent) as draft:
            yield draft / name
            places = {x: path if x.name == name else target.parent / x.name for x in draft.iterdir()}
            sources.protect(made_from, places.values())
            for place in places.values():
                if place.exists() and not os.access(place, os.W_OK):
                    raise PermissionError(errno.EACCES, f"{place.name} is read-only")
            for file, place in places.items():
                if place != path and place.is_symlink():
                    file.replace(place)
                else:
                    _replace(place, file)
    except OSError as error:
        message = f"Cannot write {path}: {error.strerror or error}."
        if getattr(error, "winerror", None) in _IN_USE_ON_WINDOWS and path.is_file():
            message += " Windows does not replace a file that a program or a loaded model has open: use another name."
        raise WorkbenchError(message, code=Code.CANNOT_WRITE) from error


def _is_special(path: Path) -> bool:
    """Say whether a path is a device or a pipe, such as /dev/stdout."""
    return path.exists() and not path.is_file()


def _replace(path: Path, new: Path) -> None:
    if path.exists():
        before = path.stat()
        if _is_special(path) or before.st_nlink > 1:  # a file's other names must see the new content too
            _copy_into(path, new)
            return
        if sys.platform != "win32":
            with suppress(PermissionError):
                os.chown(new, before.st_uid, before.st_gid)
        shutil.copymode(path, new)
    new.replace(os.path.realpath(path))


def _copy_into(path: Path, new: Path) -> None:
    """A file first grows to its new size, so that a full disk leaves its content as it was."""
    with new.open("rb") as source, path.open("r+b" if path.is_file() else "wb") as file:
        if path.is_file() and (old_size := path.stat().st_size) < new.stat().st_size:
            try:
                _grow(file.fileno(), old_size, new.stat().st_size)
            except OSError:
                file.truncate(old_size)
                raise
        shutil.copyfileobj(source, file)
        if path.is_file():
            file.truncate()


def _grow(descriptor: int, size: int, new_size: int) -> None:
    """Take the room by writing zeros, since only Linux has a call that reserves it."""
    os.lseek(descriptor, size, os.SEEK_SET)
    while size < new_size:
        size += os.write(descriptor, bytes(min(new_size - size, 2**24)))
    os.lseek(descriptor, 0, os.SEEK_SET)


class _PatientFile(io.FileIO):
    """A file that keeps the error of its first failed write for later, and drops all further writes."""

    error: OSError | None = None

    def write(self, data: Any) -> int:
        view = memoryview(data).cast("B")
        size = len(view)
        try:
            while view and not self.error:
                view = view[super().write(view) :]
        except OSError as error:
            self.error = error
        return size


@contextmanager
def for_torch(path: Path) -> Iterator[io.FileIO]:
    """Open a file for torch's archive writer, which aborts the process if a write fails while it cleans up."""
    with _PatientFile(path, "wb") as file:
        yield file
    if file.error:
        raise file.error


def embedded_json(text: str) -> str:
    """Return JSON as an unseen part of a page, from which `read_json` reads it."""
    inert = text.replace("<", r"\u003c")
    return f"{_EMBEDDED}{inert}</script>"


def _json_in(path: Path) -> Any:
    content = path.read_bytes()
    if content.startswith(b"<!DOCTYPE html"):
        _, found, rest = content.rpartition(_EMBEDDED.encode())
        content = rest.partition(b"</script>")[0] if found else b""
    if not content or (path.suffix.lower() in (".csv", ".md", ".xml") and not content.startswith(b"{")):
        raise WorkbenchError(f"{path} is only for reading, and holds no data to load. Save it again as .json.")
    return json.loads(content)


def format_of(given: PathLike) -> str:
    """Return the format of one of the workbench's own JSON files, and an empty text for any other file."""
    with suppress(ValueError, OSError, AttributeError):
        return str(_json_in(existing(given)).get("format", ""))
    return ""


def read_json(given: PathLike, format_: str, version: int) -> tuple[int, dict[str, Any]]:
    """Read one of the workbench's own JSON files. Return its version, which is at most `version`, and the rest."""
    path = existing(given)
    try:
        data = _json_in(path)
    except (ValueError, OSError) as error:
        raise WorkbenchError(f"{path} is not an {format_} in JSON, or is damaged: {error}") from None
    if not isinstance(data, dict) or data.pop("format", None) != format_ or not isinstance(data.get("version"), int):
        raise WorkbenchError(f"{path} is JSON, but not an {format_}.")
    if (found := data.pop("version")) > version:
        raise WorkbenchError(
            f"{path} has format version {found}, and this workbench reads up to {version}: upgrade it."
        )
    return found, data
