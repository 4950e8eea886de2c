"""Run a function in a process of its own, so that a crash, a hang or Cancel costs only that call."""

import contextlib
import getpass
import os
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, Future, wait
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import psutil
import torch
from filelock import FileLock

from workbench.core import cache, disk_space, memory, progress, system
from workbench.core.codes import Code
from workbench.core.environment import gigabytes
from workbench.core.errors import WorkbenchError, one_line
from workbench.core.fingerprint import is_user_module
from workbench.core.patches import library_patches
from workbench.core.snapshot import Snapshot
from workbench.core.torch_errors import code_in, last_words
from workbench.workers import forkserver
from workbench.workers.children import Order
from workbench.workers.worker import NO_ROOM, Job, Outcome


@dataclass
class Task:
    """The call `function(*arguments)`, frozen for another process."""

    snapshots: list[Snapshot]
    label: str
    device: str
    timeout: float
    imports: Sequence[str] = ()
    per_step: bool = False  # the time-out starts again at each step, so that it bounds a hang and not the data
    threads: int | None = None  # by default, as many as torch has where the task is run
    measures: bool = True  # it measures time or memory, so nothing else may start on its device
    after_builds: bool = False  # it reads what `ahead.building` puts in the cache
    meanwhile: Sequence[str] = ()  # imports of later tasks, for the server to do while this one runs
    nonce: str = field(default_factory=lambda: uuid.uuid4().hex)  # Dask would reuse the result of an equal call

    @classmethod
    def of(cls, function: Callable[..., Any], *arguments: Any, **settings: Any) -> "Task":
        parts = library_patches(), function, *arguments
        if not is_user_module(home := getattr(function, "func", function).__module__):
            settings["imports"] = [home, *settings.get("imports", ())]
        return cls([x if isinstance(x, Snapshot) else Snapshot.of(x) for x in parts], **settings)

    @property
    def all_imports(self) -> list[str]:
        return [*self.imports, *sorted({name for snapshot in self.snapshots for name in snapshot.libraries})]

    def job_in(self, folder: Path) -> Job:
        return Job(folder, [snapshot.path for snapshot in self.snapshots], self.threads or torch.get_num_threads())


@dataclass
class _Ending:
    """How a worker ended. `outcome` has the log, and `snapshot` has the rest if the worker came to write one."""

    outcome: Outcome
    snapshot: Snapshot | None = None

    def opened(self) -> Outcome:
        """Read the outcome. Only the user's process can, since the user's classes are there."""
        if not self.snapshot:
            return self.outcome
        try:
            written = self.snapshot.open(mapped=False)
        except Exception as error:
            written = Outcome(WorkbenchError, f"the worker's answer cannot be read here: {one_line(error)}", Code.ERROR)
        return replace(written, log=self.outcome.log, call=self.outcome.call)


def run(task: Task, executor: Executor | None = None) -> Outcome:
    return next(run_all([task], executor))


def run_all(tasks: Sequence[Task], executor: Executor | None = None) -> Iterator[Outcome]:
    """Yield the outcomes in order. The tasks run one at a time here, or all at once on an executor."""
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
                ending = future.result()
            except Exception as error:
                reason = f"the executor lost this trial: {one_line(error)}"
                ending = _Ending(Outcome(WorkbenchError, reason, Code.CRASHED, crashed=True))
            yield ending.opened()
    finally:
        for future in futures:
            future.cancel()


def _submit(executor: Executor, task: Task) -> Future[_Ending]:
    """A pool that is shut down, or broken by a lost worker, must not cost the results that are in already."""
    try:
        return executor.submit(_on_this_host, task)
    except Exception as error:
        refused = Future[_Ending]()
        refused.set_exception(error)
        return refused


def _on_this_host(task: Task) -> _Ending:
    """Run a task on an executor's host. Several workers for one device take turns."""
    device = task.device
    if device != "cpu":
        index, visible = torch.device(device).index or 0, os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
        device = f"cuda-{visible[index] if visible[0] and index < len(visible) else index}"
    with FileLock(Path(tempfile.gettempdir()) / f"workbench-{getpass.getuser()}-{device.replace('/', '-')}.lock"):
        return _supervise(task)


def _supervise(task: Task) -> _Ending:
    with forkserver.reserved() as server, cache.Scratch() as folder:
        job = task.job_in(folder)
        (how, code), (call, step) = _watch(server, job, task), job.step
        if (job.folder / "outcome").exists():
            snapshot = Snapshot()
            snapshot.path.rmdir()  # Windows does not rename onto an empty folder
            (job.folder / "outcome").rename(snapshot.path)
            return _Ending(Outcome(log=job.log, call=call), snapshot)
        if code == Code.TEMPORARY_FOLDER_FULL or (code != Code.TIMED_OUT and disk_space.temporary_folder_is_full()):
            return _Ending(replace(Outcome.of(disk_space.full_folder_error()), log=job.log))
        said = last_words(job.log)
        ending = f"the worker {how} while {step}" if step else f"the worker {how}"
        reason = one_line(": ".join([ending, *said]))
        code = code or code_in("".join(said)) or Code.CRASHED
        return _Ending(Outcome(WorkbenchError, reason, code, log=job.log, crashed=True, call=call))


def _watch(server: forkserver.Server, job: Job, task: Task) -> tuple[str, str]:
    """Run the job within its time and memory. Return how its worker ended, and the code for that if it has one."""
    allowed = gigabytes("WORKBENCH_MEMORY_GB", 0.9 * min(psutil.virtual_memory().available, memory.total()))
    family: set[psutil.Process] = set()
    last_step, staying = "", None
    try:
        server.send(Order(task.all_imports, (), task.device, job, task.measures, task.after_builds, task.meanwhile))
        while not server.connection.poll(0.1):
            progress.stop_if_cancelled()
            progress.step("starting a worker")
        pid, started, stopped = server.connection.recv(), time.monotonic(), None
        while not server.connection.poll(0.1):
            progress.stop_if_cancelled()
            progress.step(step := job.step[1])
            if task.per_step and step != last_step:
                last_step, started = step, time.monotonic()
            used = _track_descendants(pid, family)
            if time.monotonic() - started > task.timeout:
                stopped = f"timed out after {task.timeout:g} s", Code.TIMED_OUT
            elif used > allowed:
                stopped = f"ran out of memory (it passed {allowed / 1e9:.1f} GB)", Code.OUT_OF_MEMORY
            if stopped:
                _kill(family)
        if (exit_code := server.connection.recv()) is None:
            staying = pid
    except (EOFError, OSError):
        server.stop()
        return "lost its server", ""
    except BaseException:
        server.stop()
        raise
    finally:
        _kill({x for x in family if x.pid != staying})
    if exit_code == NO_ROOM:
        return "ran out of disk space", Code.TEMPORARY_FOLDER_FULL
    return stopped or (system.describe_exit(exit_code or 0), Code.OUT_OF_MEMORY if system.was_killed(exit_code) else "")


def _track_descendants(pid: int, family: set[psutil.Process]) -> int:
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
