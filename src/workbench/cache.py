"""Builds on disk, by content: written atomically, verified when read, bounded in size."""

import contextlib
import hashlib
import os
import shutil
import tempfile
import weakref
from collections.abc import Callable
from pathlib import Path

import platformdirs
import psutil
import xxhash

from workbench.errors import WorkbenchError

_SEAL = "checksum"
scratch_root: str | None = None  # a worker points this at a folder that is removed even if the worker is killed


class Scratch:
    """A temporary folder. Unlike TemporaryDirectory, it may also live as long as its owner, with no warning."""

    def __init__(self) -> None:
        self.path = Path(tempfile.mkdtemp(prefix="workbench-", dir=scratch_root))
        self._remove = weakref.finalize(self, shutil.rmtree, self.path, ignore_errors=True)

    def __enter__(self) -> Path:
        return self.path

    def __exit__(self, *_: object) -> None:
        self._remove()


def folder() -> Path:
    return Path(os.environ.get("WORKBENCH_CACHE") or platformdirs.user_cache_dir("inference-workbench")).expanduser()


def gigabytes(variable: str, default: float) -> float:
    """A number of bytes, from an environment variable that counts gigabytes."""
    try:
        return float(os.environ[variable]) * 1e9 if os.environ.get(variable) else default
    except ValueError:
        raise WorkbenchError(f"{variable} must be a number of gigabytes, not {os.environ[variable]!r}.") from None


def limit() -> float:
    return gigabytes("WORKBENCH_CACHE_GB", 10e9)


def size(path: Path) -> int:
    total = 0
    for file in path.rglob("*"):
        with contextlib.suppress(FileNotFoundError):  # another process may be evicting
            total += file.stat().st_size
    return total


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()  # type: ignore[arg-type]


def _checksum(entry: Path) -> str:
    return " ".join(f"{file.name}={file_digest(file)}" for file in sorted(entry.iterdir()) if file.name != _SEAL)


def fetch(key: str, make: Callable[[Path], object]) -> Path:
    """The folder of the build named `key`. If it is absent or damaged, `make` fills an empty one first."""
    builds = folder().absolute() / "builds"
    entry = builds / key
    with contextlib.suppress(OSError):
        if (entry / _SEAL).read_bytes() == _checksum(entry).encode():
            with contextlib.suppress(PermissionError):
                entry.touch()
            return entry
    try:
        builds.mkdir(parents=True, exist_ok=True)
        draft = Path(tempfile.mkdtemp(prefix=f"draft-{os.getpid()}-", dir=builds))
    except OSError as error:
        raise WorkbenchError(
            f"Cannot write the build cache ({error}). Set WORKBENCH_CACHE to another folder."
        ) from None
    try:
        shutil.rmtree(entry, ignore_errors=True)
        make(draft)
        (draft / _SEAL).write_text(_checksum(draft))
        try:
            draft.rename(entry)
        except OSError:
            if not entry.exists():  # otherwise another process finished the same build first
                raise
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    _evict(builds, keep=entry)
    return entry


def _evict(builds: Path, keep: Path) -> None:
    """Remove the drafts of dead processes, then the least recently used builds above the limit."""
    entries = []
    for entry in builds.iterdir():
        if not entry.name.startswith("draft-"):
            with contextlib.suppress(FileNotFoundError):
                entries.append((entry.stat().st_mtime, size(entry), entry))
        elif not psutil.pid_exists(int(entry.name.split("-")[1])):
            shutil.rmtree(entry, ignore_errors=True)
    excess = sum(bytes_ for _, bytes_, _ in entries) - limit()
    for _, bytes_, entry in sorted(entries):
        if excess > 0 and entry != keep:
            shutil.rmtree(entry, ignore_errors=True)
            excess -= bytes_
