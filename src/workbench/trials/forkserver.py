"""A long-lived process that has the heavy imports done, and forks one worker for each job.

loky starts it, because multiprocessing would re-run a script that has no `__main__` guard. It never computes
anything and never touches CUDA, since neither a thread pool nor a CUDA context survives a fork.
"""

import contextlib
import faulthandler
import gc
import importlib
import multiprocessing
import os
import pkgutil
import re
import resource
import signal
import sys
import traceback
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from pathlib import Path

from workbench import cache, progress
from workbench.errors import Unavailable, Unsupported, WorkbenchError, one_line


@dataclass
class Job:
    folder: Path  # the worker leaves `step`, `log` and `outcome` here
    parcels: list[Path]  # a function, and then its arguments
    imports: list[str]
    environment: dict[str, str]
    directory: str
    search_path: list[str]
    threads: int


def serve(connection: Connection) -> None:
    """Answer each job with its worker's process id, and later with its exit code."""
    os.setsid()  # out of reach of the kernel's Ctrl-C
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    for descriptor in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
    multiprocessing.current_process().daemon = False
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # so that a library that looks for a GPU does not start CUDA
    gc.disable()  # collections during the imports would only slow them down
    importlib.import_module("torch").set_num_threads(1)
    importlib.import_module("workbench.trials.trial")
    imported: set[str] = set()
    with contextlib.suppress(EOFError, BrokenPipeError):
        while True:
            job: Job = connection.recv()
            sys.path[:] = job.search_path
            for name in (name for name in job.imports if name not in imported):
                imported.add(name)
                with contextlib.suppress(Exception):  # the worker will meet the same error, and report it
                    found = pkgutil.resolve_name(name)
                    if ":" in name:
                        found()
            gc.freeze()
            worker = multiprocessing.get_context("fork").Process(target=_work, args=(job, connection))
            worker.start()
            try:
                connection.send(worker.pid)
                while worker.exitcode is None and connection not in wait([worker.sentinel, connection], timeout=0.1):
                    pass
            finally:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(worker.pid or 0, signal.SIGKILL)
                worker.kill()
                worker.join()
            connection.send(worker.exitcode)


def _work(job: Job, connection: Connection) -> None:
    import torch

    from workbench import snapshot

    gc.enable()
    os.setsid()
    connection.close()
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")  # if memory runs out, Linux takes this, not the kernel
    log = os.open(job.folder / "log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    for descriptor, stream in ((1, sys.stdout), (2, sys.stderr)):
        os.dup2(log, descriptor)
        stream.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    faulthandler.enable()
    os.environ.clear()
    os.environ.update(job.environment)
    os.chdir(job.directory)
    torch.set_num_threads(job.threads)
    cache.scratch_root = str(job.folder)

    def show(text: str, _: float) -> None:
        with (job.folder / "step").open("a") as steps:
            print(text, file=steps)

    try:
        with progress.watching(progress.Watcher(show)):
            function, *arguments = map(snapshot.read, job.parcels)
            snapshot.write(("", function(*arguments)), job.folder / "draft")
    except BaseException as error:
        traceback.print_exc()
        snapshot.write(classify(error), job.folder / "draft")
    (job.folder / "draft").rename(job.folder / "outcome")
    gc.collect()  # runtimes remove their temporary files in destructors
    sys.stdout.flush()
    os._exit(0)  # without waiting for threads that a model left running


def classify(error: BaseException) -> tuple[str, str]:
    """The status and the reason that an exception stands for."""
    reason = one_line(error)
    if isinstance(error, Unavailable):
        return "unavailable", reason
    if isinstance(error, MemoryError) or re.search("allocate memory|CUDA out of memory", str(error)):
        return "failed", f"ran out of memory: {reason}"
    no_kernel = "not implemented for '" in str(error) and not isinstance(error, WorkbenchError)
    return "unsupported" if no_kernel or isinstance(error, Unsupported) else "failed", reason
