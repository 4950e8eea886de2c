"""Fixed work that is timed in turns with an engine, to tell a slower engine from a slower machine.

Saved baselines hold its times, so the work must never change.
"""

import contextlib
import statistics
import time
from pathlib import Path

import numpy as np

from workbench.reports.latency import BLOCKS, MachineLoad, is_tight

_STEADY = 0.05  # the width of its own interval


class BaselineBenchmark:
    """It does arithmetic, Python and memory traffic on one thread, since a second pool would disturb the engine's."""

    def __init__(self, *, lockstep: bool) -> None:
        tiles, row = np.full((24, 48, 48), 0.5, np.float32), np.ones(200_000, np.float32)
        products, sums = np.empty_like(tiles), np.empty_like(row)
        self._work = [
            lambda: np.matmul(tiles, tiles, out=products),
            lambda: sum(range(4000)),
            lambda: np.add(row, row, out=sums),
        ]
        self._beside_each_sample: list[float] = []
        self._lockstep, self._start = lockstep, _scheduled()

    def take_turn(self, samples: int) -> None:
        """Run the benchmark once, after a burst of so many calls."""
        times = []
        for work in self._work:
            marks = [time.perf_counter()]
            for _ in range(3):
                work()
                marks.append(time.perf_counter())
            times.append(statistics.median(np.diff(marks)))
        self._beside_each_sample += [1e3 * statistics.geometric_mean(times)] * samples

    @property
    def is_steady(self) -> bool:
        """Whether its own time is steady. If not, a tight timing of the engine may only have caught a slow spell."""
        return is_tight(self._beside_each_sample, _STEADY)

    def conditions(self, samples: list[float]) -> MachineLoad:
        """Return a benchmark time for each block of samples, with each call held against the turn that followed it."""
        blocks = np.array_split(np.array([samples, self._beside_each_sample]), min(BLOCKS, len(samples)), 1)
        times = [float(f"{np.median(ours) / np.median(ours / fixed):.4g}") for ours, fixed in blocks]
        ran, waited = _scheduled() - self._start
        return MachineLoad(times, round(max(0.0, float(waited / (ran + waited or 1))), 2), self._lockstep)


def _scheduled() -> np.ndarray:
    """Return how long this process's threads have run and have waited for a core, or zeros if that is not known."""
    total = np.zeros(2)
    for path in Path("/proc/self/task").glob("*/schedstat"):
        with contextlib.suppress(OSError):
            total += list(map(int, path.read_text().split()[:2]))
    return total
