"""How much of a timing was spent waiting for a core that other programs held."""

import contextlib
import time
from pathlib import Path

import numpy as np


class WaitingClock:
    """It starts when it is made, and covers all of this process's threads."""

    def __init__(self) -> None:
        self._start = _scheduled()

    def waiting_share(self) -> float:
        ran, waited = _scheduled() - self._start
        return round(max(0.0, float(waited / (ran + waited or 1))), 2)


def own_seconds() -> float:
    """Read a clock that stands still while this thread waits for a core. Only Linux tells of such waits."""
    while True:
        waited, now = _waited_ns(), time.perf_counter()
        if _waited_ns() == waited:  # Otherwise the thread lost its core between the readings.
            return now - waited / 1e9


def _waited_ns() -> int:
    try:
        return int(Path("/proc/thread-self/schedstat").read_bytes().split()[1])
    except OSError:
        return 0


def _scheduled() -> np.ndarray:
    """Return how long this process's threads have run and have waited for a core, or zeros if that is not known."""
    total = np.zeros(2)
    for path in Path("/proc/self/task").glob("*/schedstat"):
        with contextlib.suppress(OSError):
            total += list(map(int, path.read_bytes().split()[:2]))
    return total
