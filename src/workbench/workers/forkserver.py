"""A long-lived process that starts the workers. It forks them where that is safe, and spawns them elsewhere.

It is a plain subprocess: multiprocessing would re-run a script that has no `__main__` guard, wait for it without limit
at exit, and start helpers that hold the owner's output open. It never computes anything and never touches CUDA, since
neither a thread pool nor a CUDA context survives a fork. This module does not import torch, so that the server and its
owner can do that at the same time.
"""

import contextlib
import gc
import importlib
import os
import re
import subprocess
import sys
import threading
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import replace

import psutil

from workbench.core import progress, sweeper, system
from workbench.core.errors import WorkbenchError
from workbench.workers import spawning
from workbench.workers.child import Pipe
from workbench.workers.children import Children, Order

# Libraries read these when they are imported, so a change needs a new server.
_READ_ONCE = re.compile("(OMP|MKL|KMP|OPENBLAS|ATEN|ONEDNN|ORT|LD|CUDA|NVIDIA|PYTORCH)_|TORCH|CXX")
# Where there is a GPU, only these are imported before a fork: others, such as transformers, start CUDA.
_NEVER_START_CUDA = ("torch", "workbench", "torchvision", "timm", "onnxruntime")
_GRACE_S = 2
_START = """sys.path[:], sys.argv[:], method = connection.recv()
from workbench.workers import forkserver
forkserver.serve(connection, method)
"""


def start_method() -> str:
    """Return "fork" or "spawn". On macOS, the system libraries that torch loads do not survive a fork."""
    possible = ["fork", "spawn"] if sys.platform == "linux" and hasattr(os, "fork") else ["spawn"]
    if (chosen := os.environ.get("WORKBENCH_START") or possible[0]) not in possible:
        raise WorkbenchError(f"WORKBENCH_START must be {' or '.join(possible)} on this system, not {chosen!r}.")
    return chosen


class Server:
    """The server's process. Its `connection` answers a job with the worker's id, and later with its exit code."""

    def __init__(self, method: str, settings: dict[str, str]) -> None:
        self.method, self.settings = method, settings
        self.process, self.connection = system.start_connected(_START)
        sweeper.watch(self.process.pid)
        self.stop = weakref.finalize(self, _stop, self.process, self.connection)  # also at exit
        self.connection.send((Order().path, sys.argv, method))

    def send(self, order: Order) -> None:
        if self.method == "spawn":
            self.connection.send(spawning.sealed(order))
            return

        def split(names: Sequence[str]) -> tuple[list[str], list[str]]:
            risky = [name for name in names if name.partition(".")[0] not in _NEVER_START_CUDA]
            risky = risky if risky and importlib.import_module("torch").cuda.is_available() else []
            return [name for name in names if name not in risky], risky

        imports, own = split(order.imports)
        self.connection.send(replace(order, imports=imports, own_imports=own, meanwhile=split(order.meanwhile)[0]))


def _stop(server: subprocess.Popen[bytes], connection: Pipe) -> None:
    """End the server and its workers within a bounded time, whatever it is doing."""
    connection.close()
    if server.poll() is None:
        server.terminate()
        try:
            server.wait(_GRACE_S)
        except subprocess.TimeoutExpired:  # C++ code does not run Python's signal handlers
            _kill_with_descendants(server)
    sweeper.forget(server.pid)


def _kill_with_descendants(server: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(psutil.Error):
        for process in psutil.Process(server.pid).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                process.kill()
    server.kill()
    with contextlib.suppress(subprocess.TimeoutExpired):
        server.wait(_GRACE_S)


_current: Server | None = None
_turn = threading.Lock()


def _forget() -> None:
    global _current, _turn
    if _current:
        _current.stop.detach()
        _current.connection.close()
    _current, _turn = None, threading.Lock()


system.after_fork(_forget)


def _running() -> Server:
    global _current
    method = start_method()
    settings = {name: value for name, value in os.environ.items() if _READ_ONCE.match(name)}
    settings.pop("TORCHINDUCTOR_CACHE_DIR", None)  # torch sets this itself, and reads it each time
    if (
        _current is None
        or (_current.method, _current.settings) != (method, settings)
        or _current.process.poll() is not None
        or not _current.stop.alive
    ):
        if _current:
            _current.stop()
        _current = Server(method, settings)
    return _current


@contextlib.contextmanager
def reserved() -> Iterator[Server]:
    """Yield the server, to one job at a time."""
    while not _turn.acquire(timeout=0.1):
        progress.stop_if_cancelled()
        progress.step("waiting for another trial")
    try:
        progress.stop_if_cancelled()
        yield _running()
    finally:
        _turn.release()


def get_ready(*imports: str) -> None:
    """Have the server do its imports now, while this process is busy with its own."""
    tell(Order(imports))


def tell(order: Order) -> None:
    """Send an order that has no job. It is only ever a head start, so it is dropped if the server is busy."""
    if _turn.acquire(blocking=False):
        try:
            with contextlib.suppress(OSError):  # the first job will meet the same error, and report it
                _running().send(order)
        finally:
            _turn.release()


def serve(connection: Pipe, method: str) -> None:
    """Run the server, in its own process."""
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # so that a library that looks for a GPU does not start CUDA
    if method == "spawn":
        return spawning.SpawnedChildren(connection).serve()
    gc.disable()  # collections during the imports would only slow them down
    importlib.import_module("torch").set_num_threads(1)
    Children(connection).serve()
