"""A long-lived process that has the heavy imports done, and forks one worker for each job.

loky starts it, because multiprocessing would re-run a script that has no `__main__` guard. It never computes
anything and never touches CUDA, since neither a thread pool nor a CUDA context survives a fork. This module does
not import torch, so that the server and its owner can do that at the same time.
"""

import contextlib
import gc
import importlib
import multiprocessing
import os
import re
import threading
from collections.abc import Iterator, Sequence
from dataclasses import replace
from multiprocessing.connection import Connection

from loky.backend import get_context

from workbench.core import progress
from workbench.workers.children import Children, Order

# Libraries read these when they are imported, so a change needs a new server.
_READ_ONCE = re.compile("(OMP|MKL|KMP|OPENBLAS|ATEN|ONEDNN|ORT|LD|CUDA|NVIDIA|PYTORCH)_|TORCH|CXX")
# Where there is a GPU, only these are imported before a fork: others, such as transformers, start CUDA.
_NEVER_START_CUDA = ("torch", "workbench", "torchvision", "timm", "onnxruntime")


class Server:
    """Its `connection` answers a job with the worker's process id, and later with its exit code."""

    def __init__(self, settings: dict[str, str]) -> None:
        context, self.settings = get_context("loky"), settings
        self.connection, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs,), daemon=True)
        current = multiprocessing.current_process()
        daemon, current.daemon = current.daemon, False  # Dask's workers are daemons, which may not have children
        try:
            self.process.start()
        finally:
            current.daemon = daemon
        theirs.close()

    def send(self, order: Order) -> None:
        def split(names: Sequence[str]) -> tuple[list[str], list[str]]:
            risky = [name for name in names if name.partition(".")[0] not in _NEVER_START_CUDA]
            risky = risky if risky and importlib.import_module("torch").cuda.is_available() else []
            return [name for name in names if name not in risky], risky

        imports, own = split(order.imports)
        self.connection.send(replace(order, imports=imports, own_imports=own, meanwhile=split(order.meanwhile)[0]))

    def stop(self) -> None:
        """This ends its worker too."""
        self.connection.close()
        self.process.terminate()
        self.process.join()


_current: Server | None = None
_turn = threading.Lock()


def _forget() -> None:
    global _current, _turn
    _current, _turn = None, threading.Lock()


os.register_at_fork(after_in_child=_forget)


def _running() -> Server:
    global _current
    settings = {name: value for name, value in os.environ.items() if _READ_ONCE.match(name)}
    settings.pop("TORCHINDUCTOR_CACHE_DIR", None)  # torch sets this itself, and reads it each time
    if _current is None or _current.settings != settings or not _current.process.is_alive():
        if _current:
            _current.stop()
        _current = Server(settings)
    return _current


@contextlib.contextmanager
def reserved() -> Iterator[Server]:
    """The server, for one job at a time."""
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
    """One without a job. It is only ever a head start, so it is dropped if the server is busy."""
    if _turn.acquire(blocking=False):
        try:
            with contextlib.suppress(OSError):  # the first job will meet the same error, and report it
                _running().send(order)
        finally:
            _turn.release()


def _serve(connection: Connection) -> None:
    os.setsid()  # out of reach of the kernel's Ctrl-C
    for descriptor in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
    multiprocessing.current_process().daemon = False
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # so that a library that looks for a GPU does not start CUDA
    gc.disable()  # collections during the imports would only slow them down
    importlib.import_module("torch").set_num_threads(1)
    with contextlib.suppress(EOFError, BrokenPipeError, SystemExit):
        Children(connection).serve()
    os._exit(0)  # it holds nothing that needs closing, and its owner is waiting
