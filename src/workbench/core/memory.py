"""Refuse a request that cannot fit, before anything is allocated."""

import contextlib
from pathlib import Path

import psutil

from workbench.core.errors import InputError


def total() -> int:
    """The machine's memory, or the container's if that is less."""
    with contextlib.suppress(OSError, ValueError):
        return min(int(Path("/sys/fs/cgroup/memory.max").read_text()), psutil.virtual_memory().total)
    return psutil.virtual_memory().total


def require(bytes_: float, what: str) -> None:
    if bytes_ > total():
        raise InputError(
            f"{what} would need {bytes_ / 1e9:,.1f} GB of memory; this machine has {total() / 1e9:.1f} GB."
        )
