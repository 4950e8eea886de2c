"""Builds on disk, by content: written atomically, verified when read, bounded in size."""

import contextlib
import functools
import hashlib
import os
import re
import shutil
import sys
import tempfile
import uuid
import weakref
from collections.abc import Callable
from pathlib import Path

import platformdirs
import psutil
import xxhash

from workbench.core import disk_space, sweeper
from workbench.core.environment import gigabytes
from workbench.core.errors import WorkbenchError

_SEAL, _DRAFT = "checksum", "workbench-draft"
scratch_root: str | None = None  # a worker points this at a folder that is removed even if the worker is killed


class Scratch:
    """A temporary folder. Unlike TemporaryDirectory, it may also live as long as its owner, with no warning."""

    def __init__(self) -> None:
        try:
            self.path = Path(tempfile.mkdtemp(prefix="workbench-", dir=scratch_root))
        except OSError as error:
            raise WorkbenchError(f"Cannot make a temporary folder: {error}. Free some space, or set TMPDIR.") from None
        if not scratch_root:
            sweeper.watch(str(self.path))
        self._remove = weakref.finalize(self, _remove_scratch, self.path, os.getpid())

    def __enter__(self) -> Path:
        return self.path

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        try:
            if isinstance(error, Exception):
                with disk_space.naming_a_full_folder():  # while the files that filled it are still there
                    raise error
        finally:
            self._remove()


def _remove_scratch(path: Path, owner: int) -> None:
    if os.getpid() == owner:  # and not a forked child, such as a data loader's
        shutil.rmtree(path, ignore_errors=True)
        if not path.exists():  # on Windows, a file that is still mapped stays until the sweeper takes it
            sweeper.forget(str(path))


def folder() -> Path:
    return Path(os.environ.get("WORKBENCH_CACHE") or platformdirs.user_cache_dir("inference-workbench")).expanduser()


def limit() -> float:
    return gigabytes("WORKBENCH_CACHE_GB", 10e9)


def used() -> int:
    """Return how many bytes the builds take."""
    return sum(map(_size, _entries()))


def _entries() -> list[Path]:
    """List the folders that `fetch` wrote. The cache may be in a place that holds other things too."""
    found = []
    for seal in (folder().absolute() / "builds").glob(f"*/{_SEAL}"):
        with contextlib.suppress(OSError):
            if re.fullmatch(rb"(\S+=[0-9a-f]{32} ?)+", seal.read_bytes()):
                found.append(seal.parent)
    return found


def _size(path: Path) -> int:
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
    """Return the folder of the build `key`. If it is absent or damaged, `make` fills an empty one first."""
    builds = folder().absolute() / "builds"
    if _is_whole(builds / key):
        with contextlib.suppress(OSError):
            os.utime(builds / key)
        return builds / key
    draft = None
    try:
        entry = _fill(draft := _draft_in(builds), key, make)
    except Exception as error:
        if draft and not disk_space.says_no_room(error):
            raise
        why = getattr(error, "strerror", None) or "the disk is full"
        print(f"The build is not kept, since {builds} cannot be written: {why}.", file=sys.stderr)
        spare = _spare(os.getpid()).path
        with disk_space.naming_a_full_folder():
            return spare / key if _is_whole(spare / key) else _fill(_draft_in(spare), key, make)
    _evict(builds, keep=entry)
    return entry


@functools.cache
def _spare(process: int) -> Scratch:
    """Return a folder that holds a process's builds while the cache is read-only or full."""
    return Scratch()


def forget_spare_folder() -> None:
    """A worker's spare folder lies in that of its job, and so does not last until the next."""
    _spare.cache_clear()


def _is_whole(entry: Path) -> bool:
    with contextlib.suppress(OSError):
        return (entry / _SEAL).read_bytes() == _checksum(entry).encode()
    return False


def _draft_in(builds: Path) -> Path:
    builds.mkdir(parents=True, exist_ok=True)
    return Path(tempfile.mkdtemp(prefix=f"{_DRAFT}-{os.getpid()}-", dir=builds))


def _fill(draft: Path, key: str, make: Callable[[Path], object]) -> Path:
    entry = draft.parent / key
    try:
        _discard(entry)
        make(draft)
        (draft / _SEAL).write_text(_checksum(draft), encoding="utf-8")
        try:
            draft.rename(entry)
        except OSError:
            if not _is_whole(entry):  # otherwise another process finished the same build first
                raise
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    return entry


def _discard(entry: Path) -> None:
    """Remove a build wholly or not at all. Windows refuses to rename a folder while one of its files is in use."""
    with contextlib.suppress(OSError):
        shutil.rmtree(entry.rename(entry.with_name(f"{_DRAFT}-{os.getpid()}-{uuid.uuid4().hex}")), ignore_errors=True)


def _evict(builds: Path, keep: Path) -> None:
    """Remove the drafts of dead processes, then the least recently used builds above the limit."""
    for draft in builds.glob(f"{_DRAFT}-*"):
        if (owner := re.match(rf"{_DRAFT}-(\d+)-", draft.name)) and not psutil.pid_exists(int(owner[1])):
            shutil.rmtree(draft, ignore_errors=True)
    entries = []
    for entry in _entries():
        with contextlib.suppress(FileNotFoundError):
            entries.append((entry.stat().st_mtime, _size(entry), entry))
    excess = sum(bytes_ for _, bytes_, _ in entries) - limit()
    for _, bytes_, entry in sorted(entries):
        if excess > 0 and entry != keep:
            _discard(entry)
            excess -= bytes_
