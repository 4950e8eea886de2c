"""What a worker process does: take on its owner's settings, call a function, and leave the outcome in a folder."""

import contextlib
import errno
import faulthandler
import gc
import getpass
import os
import re
import sys
import tempfile
import traceback
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from workbench.core import (
    cache,
    disk_space,
    environment,
    fingerprint,
    patches,
    progress,
    snapshot,
    source_imports,
    system,
)
from workbench.core.codes import Code
from workbench.core.errors import Unavailable, Unsupported, WorkbenchError, one_line
from workbench.core.torch_errors import error_code
from workbench.workers.child import send_output_to

NO_ROOM = errno.ENOSPC  # the exit code of a worker that has no room to write down its outcome


@dataclass
class Outcome:
    failure: type[WorkbenchError] | None = None  # `Unavailable`, `Unsupported` or their base; None if it returned
    reason: str = ""
    code: str = ""
    value: Any = None
    log: str = ""
    crashed: bool = False  # it did not even raise
    call: int = 0  # the index of the inputs that were running when it failed

    @classmethod
    def of(cls, error: BaseException) -> "Outcome":
        reason, code = one_line(error), error_code(error)
        if isinstance(error, Unavailable):
            return cls(Unavailable, reason, Code.UNAVAILABLE)
        if code == Code.OUT_OF_MEMORY:
            return cls(WorkbenchError, f"ran out of memory: {reason}", code)
        if isinstance(error, Unsupported) or (code == Code.NO_KERNEL and not isinstance(error, WorkbenchError)):
            return cls(Unsupported, reason, code or Code.UNSUPPORTED)
        return cls(WorkbenchError, reason, code or Code.ERROR)

    @property
    def error(self) -> WorkbenchError | None:
        return self.failure(self.reason, code=self.code) if self.failure else None

    def raise_any_error(self) -> None:
        if error := self.error:
            raise error


def work_out_shared_facts() -> None:
    """Fill some caches after the imports, so that the jobs need not each do so."""
    environment.versions()
    fingerprint.own_source()
    list(fingerprint.user_modules())


@dataclass
class Job:
    folder: Path  # the worker leaves `step`, `log` and `outcome` here
    snapshots: list[Path]  # the owner's patches to libraries, a function, and then its arguments
    threads: int
    environment: dict[str, str] = field(default_factory=lambda: dict(os.environ))
    directory: str = field(default_factory=os.getcwd)

    def __call__(self) -> None:
        self.run()
        os._exit(0)  # without waiting for threads that a model left running

    def run(self) -> type[WorkbenchError] | None:
        """Leave the outcome in the folder, and return the kind of its failure."""
        self._take_on_settings()
        failure = None
        try:
            self._call()
        except BaseException as error:
            if disk_space.blames_temporary_folder(error):
                os._exit(NO_ROOM)
            traceback.print_exc()
            snapshot.write(Outcome.of(error), self.folder / "draft")
            failure = Outcome.of(error).failure
        (self.folder / "draft").rename(self.folder / "outcome")
        gc.collect()  # runtimes remove their temporary files in destructors
        sys.stdout.flush()
        return failure

    def _call(self) -> None:
        with progress.watching(progress.Watcher(self._show)), source_imports.from_source():
            changes, function, *arguments = map(snapshot.read, self.snapshots)
            patches.apply(changes)
            snapshot.write(Outcome(value=function(*arguments)), self.folder / "draft")

    def _take_on_settings(self) -> None:
        system.make_expendable()
        send_output_to(self.folder / "log")
        for stream in (sys.stdout, sys.stderr):
            stream.reconfigure(line_buffering=True, encoding="utf-8", errors="replace")  # type: ignore[union-attr]
        faulthandler.enable()
        (self.folder / "draft").mkdir()
        os.environ.clear()
        os.environ.update(self.environment)
        os.chdir(self.directory)
        torch.set_num_threads(self.threads)
        # A model's hooks keep the numbers that another process gave them, and a new hook must not take one of those.
        RemovableHandle.next_id = max(RemovableHandle.next_id, os.getpid() << 32)
        self._confine_temporary_files()

    def _confine_temporary_files(self) -> None:
        """Libraries copy the model too, and a worker that is killed cannot clean up. Inductor's cache must last."""
        with contextlib.suppress(KeyError, OSError):  # a user may have no name, or no right to make links
            lasting = self.folder.parent / f"torchinductor_{getpass.getuser()}"
            os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(lasting))
            lasting.mkdir(exist_ok=True)
            (self.folder / lasting.name).symlink_to(lasting)  # its precompiled headers ignore that variable
        cache.scratch_root = tempfile.tempdir = str(self.folder)
        os.environ.update(dict.fromkeys(("TMPDIR", "TEMP", "TMP"), str(self.folder)))

    def _show(self, text: str, _: float) -> None:
        with (self.folder / "step").open("a", encoding="utf-8", errors="replace") as steps:
            print(progress.current().call, text, file=steps)

    def _read(self, name: str) -> str:
        return (self.folder / name).read_text("utf-8", errors="replace") if (self.folder / name).exists() else ""

    @property
    def step(self) -> tuple[int, str]:
        """The index of the inputs that the worker is running, and what it last said it was doing."""
        last = re.findall(r"(?m)^(\d+) (.*)\n", self._read("step"))[-1:] or [(0, "")]
        return int(last[0][0]), last[0][1]

    @property
    def log(self) -> str:
        return self._read("log")
