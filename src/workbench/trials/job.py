"""What a worker process does: take on its owner's settings, call a function, and leave the outcome in a folder."""

import contextlib
import faulthandler
import gc
import os
import re
import resource
import sys
import traceback
from dataclasses import dataclass, field
from pathlib import Path

import torch

from workbench import cache, patches, progress, snapshot
from workbench.errors import Unavailable, Unsupported, WorkbenchError, one_line


@dataclass
class Job:
    folder: Path  # the worker leaves `step`, `log` and `outcome` here
    parcels: list[Path]  # the owner's patches to libraries, a function, and then its arguments
    environment: dict[str, str] = field(default_factory=lambda: dict(os.environ))
    directory: str = field(default_factory=os.getcwd)
    threads: int = field(default_factory=torch.get_num_threads)

    def __call__(self) -> None:
        self._settle_in()
        try:
            with progress.watching(progress.Watcher(self._show)):
                changes, function, *arguments = map(snapshot.read, self.parcels)
                patches.apply(changes)
                snapshot.write(("", function(*arguments)), self.folder / "draft")
        except BaseException as error:
            traceback.print_exc()
            snapshot.write(classify(error), self.folder / "draft")
        (self.folder / "draft").rename(self.folder / "outcome")
        gc.collect()  # runtimes remove their temporary files in destructors
        sys.stdout.flush()
        os._exit(0)  # without waiting for threads that a model left running

    def _settle_in(self) -> None:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with contextlib.suppress(OSError):
            Path("/proc/self/oom_score_adj").write_text("1000")  # if memory runs out, Linux takes this, not the kernel
        log = os.open(self.folder / "log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        for descriptor, stream in ((1, sys.stdout), (2, sys.stderr)):
            os.dup2(log, descriptor)
            stream.reconfigure(line_buffering=True, encoding="utf-8", errors="replace")  # type: ignore[union-attr]
        faulthandler.enable()
        os.environ.clear()
        os.environ.update(self.environment)
        os.chdir(self.directory)
        torch.set_num_threads(self.threads)
        cache.scratch_root = str(self.folder)

    def _show(self, text: str, _: float) -> None:
        with (self.folder / "step").open("a", encoding="utf-8", errors="replace") as steps:
            print(text, file=steps)

    def _read(self, name: str) -> str:
        return (self.folder / name).read_text("utf-8", errors="replace") if (self.folder / name).exists() else ""

    @property
    def step(self) -> str:
        """What the worker last said it was doing."""
        return self._read("step").rstrip("\n").rpartition("\n")[2]

    @property
    def log(self) -> str:
        return self._read("log")


def classify(error: BaseException) -> tuple[str, str]:
    """The status and the reason that an exception stands for."""
    reason = one_line(error)
    if isinstance(error, Unavailable):
        return "unavailable", reason
    if isinstance(error, MemoryError) or re.search("allocate memory|CUDA out of memory", str(error)):
        return "failed", f"ran out of memory: {reason}"
    no_kernel = "not implemented for '" in str(error) and not isinstance(error, WorkbenchError)
    return "unsupported" if no_kernel or isinstance(error, Unsupported) else "failed", reason
