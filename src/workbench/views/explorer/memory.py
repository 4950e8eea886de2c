"""What was typed into an Explorer, and what it last showed, kept for when its cell is run again after a restart."""

import contextlib
import hashlib
import json
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

from IPython import get_ipython

from workbench.core import cache, files
from workbench.core.errors import WorkbenchError

_FORMAT, _VERSION = "inference-workbench explorer", 1


def _folder_of_this_cell() -> Path | None:
    """Jupyter names the notebook in the kernel's environment, and the cell in each request."""
    kernel, notebook = getattr(get_ipython(), "kernel", None), os.environ.get("JPY_SESSION_NAME")
    if not (kernel and notebook and (cell := kernel.get_parent().get("metadata", {}).get("cellId"))):
        return None
    key = f"{os.path.abspath(notebook)}\n{cell}".encode(errors="surrogateescape")
    return cache.folder().absolute() / "explorers" / hashlib.sha256(key).hexdigest()[:16]


class CellMemory:
    """`given` describes the cell's arguments, and is None if it names no model. Other arguments start afresh.

    It keeps nothing outside a notebook, or if it is not `wanted`.
    """

    def __init__(self, given: dict[str, Any] | None, *, wanted: bool) -> None:
        self._folder, self._scratch = _folder_of_this_cell() if wanted else None, list[cache.Scratch]()
        self.kept: dict[str, Any] = {"given": given}
        if not self._folder:
            return
        with contextlib.suppress(WorkbenchError):
            _, found = files.read_json(self._folder / "choices.json", _FORMAT, _VERSION)
            if given is None or given == found.get("given"):
                self.kept = found
        for upload in self._folder.glob("upload-*"):
            if upload.name not in str(self.kept.get("boxes")):
                shutil.rmtree(upload, ignore_errors=True)

    def keep(self, **entries: Any) -> None:
        if self._folder and self.kept | entries != self.kept:
            self.kept |= entries
            with contextlib.suppress(WorkbenchError), files.writing(self._folder / "choices.json") as draft:
                draft.write_text(json.dumps({"format": _FORMAT, "version": _VERSION} | self.kept), encoding="utf-8")

    def upload_folder(self) -> Path:
        """Return an empty folder, which lasts for as long as a box names it."""
        if self._folder:
            with contextlib.suppress(OSError):
                self._folder.mkdir(parents=True, exist_ok=True)
                return Path(tempfile.mkdtemp(prefix="upload-", dir=self._folder))
        self._scratch.append(cache.Scratch())
        return self._scratch[-1].path
