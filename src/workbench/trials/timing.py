"""Latency, measured until its interval is tight or the budget is spent."""

import contextlib
import gc
import os
import platform
import re
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch

_BLOCKS = 10
_TIGHT = 0.04  # the interval's width, as a share of the median
_TIE = 1.03  # closer than this is a tie, however tight the intervals
_RIVAL = 1.25  # a machine drifts by about this much between one trial and the next
_BUDGET_S, _BURST_S, _MOST_IN_BURST = 1.5, 0.025, 100


def interval(samples: Sequence[float]) -> tuple[float, float]:
    """About a 98% interval for the median. Neighbouring calls share their noise, so it is taken over blocks."""
    medians = sorted(float(np.median(block)) for block in np.array_split(samples, min(_BLOCKS, len(samples))))
    return (medians[1], medians[-2]) if len(medians) == _BLOCKS else (medians[0], medians[-1])


def is_tight(samples: Sequence[float], width: float = _TIGHT) -> bool:
    low, high = interval(samples)
    return high - low <= width * statistics.median(samples)


def tied(fastest: Sequence[float], other: Sequence[float]) -> bool:
    return interval(other)[0] <= interval(fastest)[1] or statistics.median(other) <= _TIE * statistics.median(fastest)


def rivals(ranked: Sequence[Sequence[float]]) -> list[int]:
    """Of timings with the fastest first, up to three that could still be the fastest, and should take turns."""
    reach = max(_RIVAL * statistics.median(ranked[0]), interval(ranked[0])[1])
    return [index for index, samples in enumerate(ranked) if interval(samples)[0] <= reach][:3]


def measure(calls: Sequence[Callable[[], object]], device: str) -> list[list[float]]:
    """Milliseconds for each call. Several calls take turns in short bursts, so that they meet the same noise."""
    finish = (lambda: None) if device == "cpu" else (lambda: torch.cuda.synchronize(device))

    def burst(call: Callable[[], object], seconds: float) -> list[float]:
        samples: list[float] = []
        finish()
        end = time.perf_counter() + seconds
        while not samples or (time.perf_counter() < end and len(samples) < _MOST_IN_BURST):
            start = time.perf_counter()
            call()
            finish()
            samples.append((time.perf_counter() - start) * 1e3)
        return samples

    # Until it has freed one large block, glibc returns memory to the system after every call and faults it in again.
    # A process that has served a model for a while is past that, and a fresh worker is not.
    torch.empty(30_000_000, dtype=torch.uint8)
    for call in calls:
        if burst(call, 0.1)[-1] < 300:  # warm-up
            burst(call, 0)
            burst(call, 0)
    gc.collect()
    results: list[list[float]] = [[] for _ in calls]
    end, rounds = time.perf_counter() + _BUDGET_S * len(calls), 0
    while rounds < 3 or time.perf_counter() < end and not (rounds >= _BLOCKS and all(map(is_tight, results))):
        for call, samples in zip(calls, results, strict=True):
            if len(calls) > 1:
                _wait_for_idle_threads()
                burst(call, _BURST_S)  # the caches still hold the previous model
            samples += burst(call, _BURST_S)
        rounds += 1
        if len(results[0]) >= 5000:
            break
    return results


def _wait_for_idle_threads() -> None:
    """ONNX Runtime's threads spin for 40 ms after a call, which can double the latency of whatever runs next."""
    for _ in range(20):
        before = time.process_time()
        time.sleep(0.02)
        if time.process_time() - before < 0.005:
            return


def hardware(device: str) -> str:
    if device != "cpu":
        return torch.cuda.get_device_name(device)
    name = platform.processor() or platform.machine()
    with contextlib.suppress(OSError, IndexError):
        name = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return f"{name} ({torch.backends.cpu.get_cpu_capability()}, {cores} {'core' if cores == 1 else 'cores'})"
