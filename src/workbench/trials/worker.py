"""Run a function in a process of its own, so that a crash, a hang or Cancel costs only that call."""

import contextlib
import getpass
import os
import signal
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, Future, wait
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil
import torch
from filelock import FileLock

from workbench import cache, forkserver, progress
from workbench.errors import one_line
from workbench.inputs import memory
from workbench.patches import library_patches
from workbench.snapshot import Parcel
from workbench.trials.job import Job

_SIGNALS = {
    signal.SIGABRT: "aborted",
    signal.SIGSEGV: "crashed with a segmentation fault",
    signal.SIGFPE: "crashed on arithmetic such as an integer division by zero",
    signal.SIGILL: "used an instruction that this processor lacks",
    signal.SIGKILL: "was killed, most likely for running out of memory",
}


@dataclass
class Task:
    """`function(*arguments)`, ready to travel."""

    parcels: list[Parcel]
    label: str
    device: str
    timeout: float
    imports: Sequence[str] = ()
    nonce: str = field(default_factory=lambda: uuid.uuid4().hex)  # Dask would reuse the result of an equal call

    @classmethod
    def of(cls, function: Callable[..., Any], *arguments: Any, **settings: Any) -> "Task":
        parts = library_patches(), function, *arguments
        return cls([x if isinstance(x, Parcel) else Parcel.of(x) for x in parts], **settings)


@dataclass
class Outcome:
    status: str = ""  # empty if the function returned
    reason: str = ""
    log: str = ""
    crashed: bool = False  # it did not even raise
    parcel: Parcel | None = None
    value: Any = None

    def opened(self) -> "Outcome":
        """Read what the worker left. This waits for the user's process, where the user's classes are."""
        if self.parcel:
            try:
                self.status, content = self.parcel.open(mapped=False)
            except Exception as error:
                self.status, content = "failed", f"the worker's answer cannot be read here: {one_line(error)}"
            self.value, self.reason, self.parcel = (None, content, None) if self.status else (content, "", None)
        return self


def run(task: Task, executor: Executor | None = None) -> Outcome:
    return next(run_all([task], executor))


def run_all(tasks: Sequence[Task], executor: Executor | None = None) -> Iterator[Outcome]:
    """The outcomes in order: one task at a time here, or all at once on an executor."""
    if executor is None:
        for index, task in enumerate(tasks):
            progress.task(task.label, index / len(tasks) if len(tasks) > 1 else None)
            yield _supervise(task).opened()
        return
    futures = []
    try:
        futures += [_submit(executor, task) for task in tasks]
        for index, (task, future) in enumerate(zip(tasks, futures, strict=True)):
            progress.task(task.label, index / len(tasks))
            while not wait([future], timeout=0.1).done and not future.cancelled():
                progress.stop_if_cancelled()
                progress.step("on the executor")
            try:
                outcome = future.result()
            except Exception as error:
                outcome = Outcome("failed", f"the executor lost this trial: {one_line(error)}", crashed=True)
            yield outcome.opened()
    finally:
        for future in futures:
            future.cancel()


def _submit(executor: Executor, task: Task) -> Future[Outcome]:
    """A pool that is shut down, or broken by a lost worker, must not cost the results that are in already."""
    try:
        return executor.submit(_on_this_host, task)
    except Exception as error:
        refused = Future[Outcome]()
        refused.set_exception(error)
        return refused


def _on_this_host(task: Task) -> Outcome:
    """An executor may have several workers for one device; they take turns."""
    device = task.device
    if device != "cpu":
        index, visible = torch.device(device).index or 0, os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
        device = f"cuda-{visible[index] if visible[0] and index < len(visible) else index}"
    with FileLock(Path(tempfile.gettempdir()) / f"workbench-{getpass.getuser()}-{device.replace('/', '-')}.lock"):
        return _supervise(task)


def _supervise(task: Task) -> Outcome:
    with forkserver.reserved() as server, cache.Scratch() as folder:
        job = Job(folder, [parcel.path for parcel in task.parcels])
        ending = _watch(server, job, task)
        if (job.folder / "outcome").exists():
            parcel = Parcel()
            (job.folder / "outcome").rename(parcel.path)
            return Outcome(log=job.log, parcel=parcel)
        where = f" while {job.step}" if job.step else ""
        said = [x for x in job.log.partition("Fatal Python error")[0].splitlines() if "what():" in x or "Assert" in x]
        reason = one_line(": ".join([f"the worker {ending}{where}", *said[-1:]]))
        return Outcome("failed", reason, job.log, crashed=True)


def _watch(server: forkserver.Server, job: Job, task: Task) -> str:
    """Run the job within its time and memory, and say how its worker ended."""
    libraries = sorted({name for parcel in task.parcels for name in parcel.libraries})
    allowed = cache.gigabytes("WORKBENCH_MEMORY_GB", 0.9 * min(psutil.virtual_memory().available, memory.total()))
    family: set[psutil.Process] = set()
    try:
        server.send([*task.imports, *libraries], job)
        while not server.connection.poll(0.1):
            progress.stop_if_cancelled()
            progress.step("starting a worker")
        pid, started, stopped = server.connection.recv(), time.monotonic(), ""
        while not server.connection.poll(0.1):
            progress.stop_if_cancelled()
            progress.step(job.step)
            used = _census(pid, family)
            if time.monotonic() - started > task.timeout:
                stopped = f"timed out after {task.timeout:g} s"
            elif used > allowed:
                stopped = f"ran out of memory (it passed {allowed / 1e9:.1f} GB)"
            if stopped:
                _kill(family)
        code = server.connection.recv()
    except (EOFError, OSError):
        server.stop()
        return "lost its fork server"
    except BaseException:
        server.stop()
        raise
    finally:
        _kill(family)
    if stopped or code >= 0:
        return stopped or f"exited with code {code}"
    return f"{_SIGNALS.get(signal.Signals(-code), 'crashed')} ({signal.Signals(-code).name})"


def _census(pid: int, family: set[psutil.Process]) -> int:
    """Note the worker's descendants, which may have left its process group, and return the memory they hold."""
    used = 0
    with contextlib.suppress(psutil.Error):
        worker = psutil.Process(pid)
        for process in (worker, *worker.children(recursive=True)):
            family.add(process)
            info = process.memory_info()
            used += info.rss - getattr(info, "shared", 0)
    return used


def _kill(family: set[psutil.Process]) -> None:
    for process in family:
        with contextlib.suppress(psutil.Error):
            process.kill()  # psutil makes sure that the id has not been reused
