"""Refuse a request that cannot fit, before anything is allocated."""

import contextlib
from pathlib import Path

import psutil

from workbench.core.environment import gigabytes
from workbench.core.errors import InputError


def total() -> int:
    """Return the machine's memory, or the container's if that is less."""
    with contextlib.suppress(OSError, ValueError):
        return min(int(Path("/sys/fs/cgroup/memory.max").read_text()), psutil.virtual_memory().total)
    return psutil.virtual_memory().total


def require(bytes_: float, what: str) -> None:
    limit = min(total(), gigabytes("WORKBENCH_MEMORY_GB", total()))
    if bytes_ > limit:
        needed = f"{bytes_ / 1e9:,.2f} GB" if bytes_ < 1e18 else "over a billion GB"
        holder = "this machine has" if limit > 0.999 * total() else "WORKBENCH_MEMORY_GB allows"
        raise InputError(f"{what} would need {needed} of memory; {holder} {limit / 1e9:.2f} GB.")
