"""A time limit that stops work as Cancel does, even in the middle of a build."""

import math
import threading
import time
from collections.abc import Callable

from workbench.core import progress
from workbench.core.errors import Cancelled, WorkbenchError


class _CancelledOrLate(threading.Event):
    def __init__(self, cancel: threading.Event, end: float) -> None:
        super().__init__()
        self._cancel, self._end = cancel, end

    def is_set(self) -> bool:
        return self._cancel.is_set() or time.monotonic() > self._end


class Clock:
    def __init__(self, time_limit: float) -> None:
        if isinstance(time_limit, bool) or not isinstance(time_limit, int | float) or not time_limit > 0:
            raise WorkbenchError(f"time_limit is a positive number of seconds, not {time_limit!r}.")
        self.limit, self._start = time_limit, time.monotonic()
        self.ran_out = False  # some work was stopped

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._start

    @property
    def left(self) -> float:
        return self.limit - self.elapsed

    def run(self, work: Callable[[], object], share: float = 1.0, headline: Callable[[], str] = str) -> None:
        """Do the work until it ends, or has used this share of the time that is left. Cancel still raises.

        The progress bar shows the `headline` before each step.
        """
        outer, left = progress.current(), self.left
        end = time.monotonic() + share * left if left > 0 else -math.inf

        def show(text: str, _: float) -> None:
            outer.show("; ".join(filter(None, [headline(), text])), min(1.0, self.elapsed / self.limit))

        try:
            with progress.watching(progress.Watcher(show, _CancelledOrLate(outer.cancel, end))):
                progress.stop_if_cancelled()
                work()
        except Cancelled:
            if outer.cancel.is_set():
                raise
            self.ran_out = True
