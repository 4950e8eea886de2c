"""The server where workers cannot be forked. It never imports torch, and keeps one worker warm from job to job."""

import functools
import gc
import importlib
import os
import pickle
from collections.abc import Iterable, Sequence
from dataclasses import replace

from workbench.core import system
from workbench.workers.child import Child, Pipe, Work, spawn
from workbench.workers.children import SHARED_FACTS, Children, Order, import_all

_REUSE = "workbench.workers.reuse"


def sealed(order: Order) -> Order:
    """Return the order with its work pickled, since the server would have to import torch to read that."""

    def seal(builds: Sequence[Work]) -> list[Work]:
        return [functools.partial(_build, pickle.dumps(build)) for build in builds]

    return replace(
        order,
        job=order.job and functools.partial(_run, pickle.dumps(order.job), order.device),
        builds=order.builds and seal(order.builds),
        device_builds=seal(order.device_builds),
        meanwhile=(),  # the one process that could import these is running the job
    )


def _build(build: bytes) -> None:
    pickle.loads(build)()


def _run(job: bytes, device: str) -> None:
    if device != "cpu":  # A GPU's errors and memory last as long as the process does.
        pickle.loads(job)()
    importlib.import_module(_REUSE).run(pickle.loads(job))


def _prepare(imports: Sequence[str], then: Work | None = None) -> None:
    gc.disable()  # collections during the imports would only slow them down
    import_all([_REUSE, *imports, SHARED_FACTS])
    gc.freeze()
    gc.enable()
    if then:
        then()


class SpawnedChildren(Children):
    def __init__(self, owner: Pipe) -> None:
        super().__init__(owner)
        system.leave_working_folder()
        self._latest: list[str] = []  # A new process imports only these, since all so far would take much longer.
        self._warm: Child | None = None

    def _all(self) -> list[Child]:
        return [*super()._all(), *filter(None, [self._warm])]

    def _import(self, names: Iterable[str]) -> None:
        self._latest = list(dict.fromkeys(names)) or self._latest
        if self._warm and (new := [name for name in self._latest if name not in self._imported]):
            self._imported.update(new)
            self._warm.send(functools.partial(_prepare, new))
        elif self._latest and not self._warm:
            self._warm_up()

    def _start(self, first: Work | None) -> Child:
        os.environ["PYTHONSAFEPATH"] = "1"  # so that no file in the working folder stands in for a library
        return spawn(functools.partial(_prepare, self._latest, first))

    def _preloaded(self) -> set[str]:
        return set(self._latest)

    def _warm_up(self) -> Child:
        self._warm, self._imported = self._start(None), set(self._latest)
        return self._warm

    def _worker(self) -> Child:
        """Wait for the imports, which do not count against a job's time."""
        if self._warm:
            self._warm.send(functools.partial(import_all, ()))  # its answer shows that it is still alive
            self._wait_for([self._warm])
            if self._warm.is_done():
                return self._warm
            self._warm.end()
        self._wait_for([worker := self._warm_up()])
        return worker

    def _release(self, worker: Child) -> int | None:
        if worker is self._warm and worker.is_done():
            return None
        exit_code = worker.end()
        if worker is self._warm:
            self._warm_up()
        return exit_code
