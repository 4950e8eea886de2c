"""The names of devices, and the hardware behind them."""

import contextlib
import functools
import numbers
import os
import platform
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch

from workbench.core.errors import Unavailable, WorkbenchError, unknown

_MOST_THREADS = 1024


def device_name(given: str | torch.device | None) -> str:
    if given is None:
        return "cuda" if torch.cuda.is_available() else "cpu"
    kind, _, index = str(given).strip().lower().partition(":")
    if kind not in ("cpu", "cuda") or (index and not index.isdigit()):
        raise unknown("device", given, ["cpu", "cuda", "cuda:N"])
    return f"cuda:{index}" if kind == "cuda" and index else kind


def require_device(device: str) -> None:
    if device == "cpu":
        return
    if not torch.cuda.is_available():
        raise Unavailable(
            "There is no CUDA device here: install an NVIDIA driver and a CUDA build of torch, or use device='cpu'."
        )
    if (torch.device(device).index or 0) >= (count := torch.cuda.device_count()):
        raise Unavailable(f"There is no {device} here: the CUDA devices are numbered 0 to {count - 1}.")


def thread_count(given: Any) -> int | None:
    if given is not None and not (isinstance(given, numbers.Integral) and 0 < int(given) <= _MOST_THREADS):
        raise WorkbenchError(f"threads is a whole number from 1 to {_MOST_THREADS}, not {given!r}.")
    return None if given is None else int(given)


def cores() -> int:
    """Return how many cores this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@functools.cache
def _processor() -> str:
    with contextlib.suppress(OSError, IndexError, subprocess.CalledProcessError):
        if sys.platform == "darwin":  # where Python calls every processor "arm"
            return subprocess.check_output(["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"]).decode().strip()
        return re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text("utf-8"))[0]
    return platform.processor() or platform.machine()


def hardware(device: str) -> str:
    if device != "cpu":
        return torch.cuda.get_device_name(device)
    count = f"{cores()} cores" if cores() > 1 else "1 core"
    return f"{_processor()} ({torch.backends.cpu.get_cpu_capability()}, {count})"
