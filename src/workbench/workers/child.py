"""One worker process, as its server sees it, and the two ways to start one."""

import contextlib
import gc
import importlib
import multiprocessing
import os
import signal
import sys
from collections.abc import Callable, Sequence
from typing import Any

from workbench.workers.process_group import ProcessGroup, lead_new_group

Work = Callable[[], None]
Pipe = Any  # an end of a `multiprocessing.Pipe`, whose class is another on Windows


class Child:
    """A process that does the work that it is sent, in order, and reports each piece that it survives."""

    def __init__(self, process: Any, pipe: Pipe, theirs: Pipe) -> None:
        process.start()
        theirs.close()
        self.process, self.pipe = process, pipe
        self.serves: tuple[str, set[str]] = "", set()  # a device, and imports
        self._group, self._unanswered = ProcessGroup(process.pid), 1

    def send(self, work: Work) -> None:
        self._unanswered += 1
        with contextlib.suppress(OSError):  # its exit code will tell
            self.pipe.send((sys.path, work))

    def is_done(self) -> bool:
        """Say whether it has reported all of its work."""
        with contextlib.suppress(EOFError, OSError):
            while self._unanswered and self.pipe.poll():
                self.pipe.recv()
                self._unanswered -= 1
        return not self._unanswered

    def kill(self) -> None:
        self._group.kill(leader_too=self.process.exitcode is None)

    def end(self) -> int:
        self.kill()
        self.process.join()
        self.pipe.close()
        return self.process.exitcode


def fork(first: Work, inherited: Sequence[Pipe]) -> Child:
    """Start a copy of this process, which has its imports."""
    ours, theirs = multiprocessing.Pipe()

    def start() -> None:
        gc.enable()
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        for pipe in (*inherited, ours):
            pipe.close()
        _work(first, theirs)

    gc.freeze()
    context: Any = multiprocessing.get_context("fork")
    return Child(context.Process(target=start), ours, theirs)


def spawn(first: Work) -> Child:
    """Start a new interpreter. loky does not run the main module again, and copes with Windows' virtual environments.

    Its helper processes hold their parent's output open, so only the server may call this, and never its owner.
    """
    ours, theirs = multiprocessing.Pipe()
    context = importlib.import_module("loky.backend").get_context("loky")
    return Child(context.Process(target=_start_spawned, args=(first, theirs)), ours, theirs)


def _start_spawned(first: Work, pipe: Pipe) -> None:
    multiprocessing.set_start_method("spawn", force=True)  # for the processes that a model or a library starts
    send_output_to(os.devnull)
    # On Windows the streams were the console's, which cannot write to a job's log.
    sys.stdout, sys.stderr = (open(x, "w", encoding="utf-8", closefd=False) for x in (1, 2))  # noqa: SIM115
    try:
        _work(first, pipe)
    finally:
        os._exit(1)  # without waiting for any thread


def _work(work: Work, pipe: Pipe) -> None:
    lead_new_group()
    while True:
        work()
        pipe.send(True)
        sys.path[:], work = pipe.recv()


def send_output_to(path: str | os.PathLike[str]) -> None:
    """Append all that this process prints to a file, whether it comes from Python or from C++."""
    with open(path, "ab") as file:
        for descriptor in (1, 2):
            os.dup2(file.fileno(), descriptor)
