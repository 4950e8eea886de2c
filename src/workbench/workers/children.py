"""The fork server's own side: its imports, its workers, and those that it starts ahead of time."""

import contextlib
import gc
import importlib
import multiprocessing
import os
import pkgutil
import signal
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, wait

_IDLE_S = 60  # after so long without an order, spare workers give their GPU memory back
_CONTEXT_BYTES, _SHARE_OF_GPU = 0.7e9, 0.1  # about what one spare holds, and the most that all may hold
Work = Callable[[], None]


@dataclass
class Order:
    """A request to the fork server. Each of its imports is a module, or a `module:function` to call."""

    imports: Sequence[str] = ()  # the server imports these itself
    own_imports: Sequence[str] = ()  # these are left to a worker, since they may start CUDA
    device: str = "cpu"
    job: Work | None = None
    measures: bool = False  # the job needs the device to itself
    after_builds: bool = False  # the job needs what `builds` put in the cache
    meanwhile: Sequence[str] = ()  # the server imports these while the job runs
    spares: int | None = None  # how many workers are to stand by with CUDA started; None leaves them
    builds: Sequence[Work] | None = None  # these run in the background, in place of any earlier ones
    device_builds: Sequence[Work] = ()  # likewise, but they use the device, so a job that measures waits for them
    path: list[str] = field(default_factory=lambda: list(sys.path))


class _Child:
    """A forked process that runs `prepare`, reports that it is ready, and then runs the one job that it is sent."""

    def __init__(self, inherited: list[Connection], prepare: Work = lambda: None) -> None:
        self.pipe, theirs = multiprocessing.Pipe()
        self.serves: tuple[str, set[str]] = "", set()  # a device, and imports

        def work() -> None:
            gc.enable()
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            os.setsid()
            for connection in (*inherited, self.pipe):
                connection.close()
            prepare()
            theirs.send(True)
            sys.path[:], job = theirs.recv()
            job()

        gc.freeze()
        self.process = multiprocessing.get_context("fork").Process(target=work)
        self.process.start()
        theirs.close()

    def kill(self) -> None:
        assert self.process.pid
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.kill()

    def end(self) -> int | None:
        self.kill()
        self.process.join()
        return self.process.exitcode


class Children:
    def __init__(self, owner: Connection) -> None:
        self._owner, self._imported = owner, set[str]()
        self._spares: list[_Child] = []
        self._builders: list[_Child] = []
        self._device_builders: list[_Child] = []
        self._working: list[_Child] = []
        self._spares_can_start = True

    def serve(self) -> None:
        """Carry out orders until the owner hangs up or stops this process."""
        signal.signal(signal.SIGTERM, lambda *_: self._exit())
        try:
            while True:
                if not self._owner.poll(_IDLE_S):
                    _end_all(self._spares)
                self._carry_out(self._owner.recv())
        finally:
            self._exit()

    def _exit(self) -> None:
        """End the process at once. An import or a finaliser that the signal interrupts might swallow SystemExit."""
        try:
            for child in (*self._working, *self._spares, *self._builders, *self._device_builders):
                child.kill()
        finally:
            os._exit(0)

    def _carry_out(self, order: Order) -> None:
        sys.path[:] = order.path
        self._import(order.imports)
        if order.builds is not None:
            for group, jobs in ((self._builders, order.builds), (self._device_builders, order.device_builds)):
                _end_all(group)
                group += [self._fork(job) for job in jobs]
        if order.spares is not None:
            self._keep_spares(order.spares, order)
        if order.job:
            self._owner.send(self._run(order))

    def _import(self, names: Iterable[str]) -> None:
        if new := [name for name in names if name not in self._imported]:
            self._imported.update(new)
            for name in (*new, "workbench.workers.worker:work_out_shared_facts"):
                _import(name)

    def _fork(self, prepare: Work = lambda: None) -> _Child:
        return _Child([self._owner, *(x.pipe for x in self._spares + self._builders + self._device_builders)], prepare)

    def _spares_for(self, order: Order) -> list[_Child]:
        """Return the spares that have the order's libraries, which would take longer to import than CUDA to start."""
        needed = {x for x in (*order.imports, *order.own_imports) if ":" in x or not x.startswith("workbench")}
        return [
            x for x in self._spares if x.serves[0] == order.device and needed <= x.serves[1] and x.process.is_alive()
        ]

    def _keep_spares(self, count: int, order: Order) -> None:
        kept = self._spares_for(order)[:count]
        _end_all([x for x in self._spares if x not in kept])
        self._spares = kept
        for number in range(len(kept), count if self._spares_can_start else 0):
            self._spares.append(self._fork(lambda number=number: _start_cuda(order, number)))  # type: ignore[misc]
            self._spares[-1].serves = order.device, {*self._imported, *sys.modules, *order.own_imports}

    def _wait_for(self, children: list[_Child]) -> None:
        """Wait until each child has prepared or has ended."""
        for child in children:
            if self._owner in wait([child.pipe, self._owner]):
                raise EOFError

    def _run(self, order: Order) -> int | None:
        """Run the order's job, and return the worker's exit code."""
        if order.after_builds:
            self._wait_for(self._builders)
        if order.measures:
            self._wait_for(self._device_builders)
            _end_all(self._device_builders)
        self._wait_for(self._spares if order.measures else self._spares_for(order)[:1])
        if any(x.process.exitcode for x in self._spares):  # as when a GPU allows only one process
            self._spares_can_start = False
            _end_all(self._spares)
        worker = next(iter(self._spares_for(order)), None) or self._fork()
        self._spares, self._working = [x for x in self._spares if x is not worker], [worker]
        with contextlib.suppress(OSError):  # its exit code will tell
            worker.pipe.send((order.path, order.job))
        self._owner.send(worker.process.pid)
        self._import(order.meanwhile)
        while worker.process.exitcode is None and self._owner not in wait([worker.process.sentinel, self._owner], 0.1):
            pass
        return self._working.pop().end()


def _end_all(children: list[_Child]) -> None:
    for child in children:
        child.process.kill()
    while children:
        children.pop().end()


def _import(name: str) -> None:
    with contextlib.suppress(Exception):  # the worker will meet the same error, and report it
        found = pkgutil.resolve_name(name)
        if ":" in name:
            found()


def _start_cuda(order: Order, number: int) -> None:
    """Create the CUDA context and start cuBLAS, which take most of a small trial's time."""
    torch = importlib.import_module("torch")
    if (number + 1) * _CONTEXT_BYTES > _SHARE_OF_GPU * torch.cuda.get_device_properties(order.device).total_memory:
        os._exit(0)
    ones = torch.ones(8, 8, device=order.device)
    torch.addmm(ones[0], ones, ones).cpu()
    for name in order.own_imports:
        _import(name)
