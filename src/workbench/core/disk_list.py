"""A sequence that is kept on disk, so that memory does not grow with it."""

import os
import pickle
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import cloudpickle

from workbench.core import cache
from workbench.core.errors import WorkbenchError


class DiskList:
    """A list in a file, which goes along in a snapshot. Its tensors must be on the CPU, and own their memory."""

    def __init__(self) -> None:
        self._folder = cache.Scratch()
        self.path, self.offsets = self._folder.path / "spool", list[int]()
        self.path.touch()

    @classmethod
    def from_file(cls, path: Path, offsets: list[int]) -> "DiskList":
        spool = cls()
        spool.path.unlink()
        os.link(path, spool.path)
        spool.offsets = offsets
        return spool

    def append(self, value: Any) -> None:
        try:
            with self.path.open("ab") as file:
                start = file.tell()
                cloudpickle.dump(value, file)
        except OSError as error:
            raise WorkbenchError(
                f"The prepared data does not fit in {self.path.parent.parent}: {error.strerror}. "
                "Set TMPDIR to a larger disk, or take fewer items with limit=."
            ) from error
        self.offsets.append(start)

    def __len__(self) -> int:
        return len(self.offsets)

    def __getitem__(self, index: int) -> Any:
        with self.path.open("rb") as file:
            file.seek(self.offsets[index])
            return pickle.load(file)

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))
