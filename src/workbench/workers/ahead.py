"""Head starts for trials on a GPU, whose host has cores to spare. No result depends on them."""

import contextlib
import faulthandler
import functools
from collections.abc import Iterator, Sequence

from workbench.core import cache
from workbench.workers import forkserver
from workbench.workers.children import Order
from workbench.workers.supervisor import Task
from workbench.workers.worker import Job


def stand_by(count: int, device: str, imports: Sequence[str]) -> None:
    """Have so many workers start CUDA now, all at once, which each would otherwise do in its turn."""
    forkserver.tell(Order(imports, device=device, spares=count))


@contextlib.contextmanager
def building(tasks: Sequence[Task], on_device: Sequence[Task] = ()) -> Iterator[None]:
    """Run tasks that only fill the cache, in the background. The trial that needs a build reports any failure."""
    if not (both := [*tasks, *on_device]):
        yield
        return
    with contextlib.ExitStack() as folders:
        jobs = [functools.partial(_within, x.timeout, x.job_in(folders.enter_context(cache.Scratch()))) for x in both]
        imports = [name for task in both for name in task.all_imports]
        forkserver.tell(Order(imports, builds=jobs[: len(tasks)], device_builds=jobs[len(tasks) :]))
        try:
            yield
        finally:
            forkserver.tell(Order(builds=[]))


def _within(seconds: float, job: Job) -> None:
    faulthandler.dump_traceback_later(min(seconds, 1e6), exit=True)
    job()
