"""Measure memory, and refuse a request that cannot fit before anything is allocated."""

import contextlib
import ctypes
import sys
import threading
from pathlib import Path

import psutil

from workbench.core.environment import gigabytes
from workbench.core.errors import InputError


def total() -> int:
    """Return the machine's memory, or the container's if that is less."""
    with contextlib.suppress(OSError, ValueError):
        return min(int(Path("/sys/fs/cgroup/memory.max").read_bytes()), psutil.virtual_memory().total)
    return psutil.virtual_memory().total


def in_use() -> int:
    return psutil.Process().memory_info().rss


def _highest_ever() -> int:
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


class Peak:
    """The most memory that this process has held since the start of a `with` block, beyond what it held before.

    The system keeps only the highest level ever. Below the level of earlier work, a thread samples during the block.
    """

    def __enter__(self) -> "Peak":
        self._start = self._highest = in_use()
        self._earlier, self._over = _highest_ever(), threading.Event()
        self._sampler = threading.Thread(target=self._sample, daemon=True)
        self._sampler.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._over.set()
        self._sampler.join()

    def _sample(self) -> None:
        while _highest_ever() <= self._earlier and not self._over.wait(0.002):
            self._highest = max(self._highest, in_use())

    @property
    def bytes(self) -> int:
        highest = _highest_ever() if _highest_ever() > self._earlier else max(self._highest, in_use())
        return max(0, highest - self._start)


def give_back_freed() -> None:
    """glibc keeps freed memory, which would hide the next job's use of it. Other allocators cannot be asked."""
    if sys.platform == "linux":
        with contextlib.suppress(AttributeError):
            ctypes.CDLL(None).malloc_trim(0)


def require(bytes_: float, what: str) -> None:
    limit = min(total(), gigabytes("WORKBENCH_MEMORY_GB", total()))
    if bytes_ > limit:
        needed = f"{bytes_ / 1e9:,.2f} GB" if bytes_ < 1e18 else "over a billion GB"
        holder = "this machine has" if limit > 0.999 * total() else "WORKBENCH_MEMORY_GB allows"
        raise InputError(f"{what} would need {needed} of memory; {holder} {limit / 1e9:.2f} GB.")
