"""The server's own side: its imports, its workers, and those that it starts ahead of time."""

import contextlib
import functools
import importlib
import os
import pkgutil
import signal
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from multiprocessing.connection import wait

from workbench.workers.child import Child, Pipe, Work, fork

_IDLE_S = 60  # after so long without an order, spare workers give their GPU memory back
_DYING_S = 0.5  # the longest that the server waits at its exit for a killed worker
_CONTEXT_BYTES, _SHARE_OF_GPU = 0.7e9, 0.1  # about what one spare holds, and the most that all may hold
SHARED_FACTS = "workbench.workers.worker:work_out_shared_facts"


@dataclass
class Order:
    """A request to the server. Each of its imports is a module, or a `module:function` to call."""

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
    path: list[str] = field(default_factory=lambda: [os.path.abspath(x) for x in sys.path])


class Children:
    """A server that does the imports itself, and forks a worker for each job."""

    def __init__(self, owner: Pipe) -> None:
        self._owner, self._imported = owner, set[str]()
        self._spares: list[Child] = []
        self._builders: list[Child] = []
        self._device_builders: list[Child] = []
        self._working: list[Child] = []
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
            for child in self._all():
                child.kill()
            for child in self._all():  # A large process takes a moment to die, and holds its files until then.
                child.process.join(_DYING_S)
        finally:
            os._exit(0)

    def _all(self) -> list[Child]:
        return [*self._working, *self._spares, *self._builders, *self._device_builders]

    def _carry_out(self, order: Order) -> None:
        sys.path[:] = order.path
        self._import(order.imports)
        if order.builds is not None:
            for group, jobs in ((self._builders, order.builds), (self._device_builders, order.device_builds)):
                _end_all(group)
                group += [self._start(job) for job in jobs]
        if order.spares is not None:
            self._keep_spares(order.spares, order)
        if order.job:
            self._owner.send(self._run(order, order.job))

    def _import(self, names: Iterable[str]) -> None:
        if new := [name for name in names if name not in self._imported]:
            self._imported.update(new)
            import_all([*new, SHARED_FACTS])

    def _start(self, first: Work) -> Child:
        """Start a child that has the server's imports."""
        return fork(first, [self._owner, *(x.pipe for x in self._all())])

    def _preloaded(self) -> set[str]:
        """Return the imports that a child starts with."""
        return {*self._imported, *sys.modules}

    def _worker(self) -> Child:
        """Return a child that can start on a job at once."""
        return self._start(lambda: None)

    def _release(self, worker: Child) -> int | None:
        """Deal with a worker whose job is over, and return its exit code."""
        return worker.end()

    def _spares_for(self, order: Order) -> list[Child]:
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
            self._spares.append(self._start(functools.partial(_start_cuda, order.device, order.own_imports, number)))
            self._spares[-1].serves = order.device, {*self._preloaded(), *order.own_imports}

    def _wait_for(self, children: list[Child]) -> None:
        """Wait until each child has prepared or has ended."""
        for child in children:
            while not self._is_over(child):
                if self._owner.poll():
                    raise EOFError

    def _is_over(self, child: Child) -> bool:
        """Wait a moment for the child to finish its work or to end, and say whether it has."""
        if not child.is_done() and child.pipe in wait([child.pipe, self._owner], 0.1) and not child.is_done():
            wait([child.process.sentinel], 0.01)  # its pipe has closed, so it is about to end
        return child.is_done() or child.process.exitcode is not None

    def _run(self, order: Order, job: Work) -> int | None:
        """Run the order's job. Return the worker's exit code, or None if it stays for another job."""
        if order.after_builds:
            self._wait_for(self._builders)
        if order.measures:
            self._wait_for(self._device_builders)
            _end_all(self._device_builders)
        self._wait_for(self._spares if order.measures else self._spares_for(order)[:1])
        if any(x.process.exitcode for x in self._spares):  # as when a GPU allows only one process
            self._spares_can_start = False
            _end_all(self._spares)
        worker = next(iter(self._spares_for(order)), None) or self._worker()
        self._spares, self._working = [x for x in self._spares if x is not worker], [worker]
        worker.send(job)
        self._owner.send(worker.process.pid)
        self._import(order.meanwhile)
        self._wait_for([worker])
        exit_code = self._release(worker)
        self._working = []
        return exit_code


def _end_all(children: list[Child]) -> None:
    for child in children:
        child.kill()
    while children:
        children.pop().end()


def import_all(names: Iterable[str]) -> None:
    for name in names:
        with contextlib.suppress(Exception):  # the job will meet the same error, and report it
            found = pkgutil.resolve_name(name)
            if ":" in name:
                found()


def _start_cuda(device: str, imports: Sequence[str], number: int) -> None:
    """Create the CUDA context and start cuBLAS, which take most of a small trial's time."""
    torch = importlib.import_module("torch")
    if (number + 1) * _CONTEXT_BYTES > _SHARE_OF_GPU * torch.cuda.get_device_properties(device).total_memory:
        os._exit(0)
    ones = torch.ones(8, 8, device=device)
    torch.addmm(ones[0], ones, ones).cpu()
    import_all(imports)
