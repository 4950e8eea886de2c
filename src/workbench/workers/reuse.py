"""Let a spawned worker run one job after another, as long as no job can affect the next.

What every job changes is put back. After anything else that lasts, the worker exits, and its server starts a new one.
"""

import contextlib
import os
import random
import sys
import tempfile
import warnings
from collections.abc import Iterator

import cloudpickle.cloudpickle
import numpy as np
import psutil
import torch
import tqdm

from workbench.core import cache, fingerprint, memory, patches, system, torch_compat
from workbench.core.errors import WorkbenchError
from workbench.workers.child import send_output_to
from workbench.workers.namespaces import Namespaces
from workbench.workers.worker import Job

_MOST_GROWTH = 0.5e9  # bytes that earlier jobs may hold; they count against a later job's limit
_namespaces = Namespaces()
_growth = 0
tqdm.tqdm.monitor_interval = 0  # or a library's first progress bar would leave a thread behind


def run(job: Job) -> None:
    """Run the job. Return only if this process is fit for another."""
    _namespaces.record()
    before, threads, held = _settings(), set(sys._current_frames()), memory.in_use()
    try:
        with _put_back():
            failure = job.run()
        doubt = next(_doubts(before, threads, held), "") if failure is not WorkbenchError else "its failure"
    except Exception as error:
        doubt = repr(error)
    if doubt:
        try:
            print(f"This worker runs no further job, since that might be affected by {doubt}.", flush=True)
        finally:
            os._exit(0)
    send_output_to(os.devnull)
    system.leave_working_folder()


@contextlib.contextmanager
def _put_back() -> Iterator[None]:
    environment, temporary, threads = dict(os.environ), tempfile.tempdir, torch.get_num_threads()
    of_python, of_numpy = random.getstate(), np.random.get_state()
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings():  # each job's log gets its own warnings
        yield
    random.setstate(of_python)
    np.random.set_state(of_numpy)
    os.environ.clear()
    os.environ.update(environment)
    tempfile.tempdir, cache.scratch_root = temporary, None
    cache.forget_spare_folder()
    torch.set_num_threads(threads)
    # cloudpickle would fill the same class again, which would keep the attributes that it has since lost.
    cloudpickle.cloudpickle._DYNAMIC_CLASS_TRACKER_BY_ID.clear()
    cloudpickle.cloudpickle._DYNAMIC_CLASS_TRACKER_BY_CLASS.clear()
    torch_compat.forget_traced_code()
    memory.give_back_freed()


def _settings() -> dict[str, object]:
    process = psutil.Process()
    return torch_compat.global_settings() | {
        "numpy's errors": np.geterr(),
        "denormals": sys.float_info.min / 2 > 0,
        "the recursion limit": sys.getrecursionlimit(),
        "tracing": (sys.gettrace(), sys.getprofile()),
        "the streams": (sys.stdout, sys.stderr, sys.stdout.closed, sys.stderr.closed),
        "the cores": (process.nice(), hasattr(process, "cpu_affinity") and process.cpu_affinity()),
        "the user's modules": [name for name, x in fingerprint.user_modules() if vars(x).get("__file__")],
    }


def _doubts(before: dict[str, object], threads: set[int], held: int) -> Iterator[str]:
    """Yield what the job has left behind."""
    global _growth
    yield from (name for name, value in _settings().items() if value != before.get(name, value))
    if patches.any_applied():
        yield "the user's patches"
    if sys._current_frames().keys() - threads:
        yield "a thread"
    if psutil.Process().children():
        yield "a process"
    _growth += memory.in_use() - held
    if _growth > _MOST_GROWTH:
        yield "memory"
    yield from _namespaces.changes()
