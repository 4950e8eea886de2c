"""Latency, measured until its interval is tight or the budget is spent.

After a warm-up, samples are taken until a 98% interval for the median is within 4% of it, or for 1.5 s (0.6 s on a
GPU). The interval comes from ten block medians, because neighbouring calls share their noise. A wide one earns a note.
"""

import gc
import time
from collections.abc import Callable, Sequence

import torch

from workbench.core import environment
from workbench.reports.latency import BLOCKS, is_tight

_BUDGET_S, _BRIEF_S, _BURST_S, _MOST_IN_BURST = 1.5, 0.15, 0.025, 100
_ENOUGH_ON_GPU = 0.4  # of the budget: what noise is left there is the host's, and more samples hardly narrow it
_LONG_CALL_S = 0.1  # Such a call spends a negligible share of its time on filling the processor's caches.
Call = Callable[[], object]


def burst(call: Call, device: str, seconds: float, most: int = _MOST_IN_BURST) -> list[float]:
    """Return the milliseconds of each call in so many seconds. There is at least one call."""
    finish = (lambda: None) if device == "cpu" else (lambda: torch.cuda.synchronize(device))
    samples: list[float] = []
    finish()
    end = time.perf_counter() + seconds
    while not samples or (time.perf_counter() < end and len(samples) < most):
        start = time.perf_counter()
        call()
        finish()
        samples.append((time.perf_counter() - start) * 1e3)
    return samples


def turn(call: Call, device: str, seconds: float, most: int = _MOST_IN_BURST) -> list[float]:
    """Run a burst that follows another engine's."""
    wait_for_idle_threads()
    cold = burst(call, device, _BURST_S)  # the caches still hold the previous model
    if cold[0] > 1e3 * max(seconds, _LONG_CALL_S):
        return cold
    return burst(call, device, seconds, most)


def warm_up(call: Call, device: str, seconds: float = 0.1) -> None:
    # Until it has freed one large block, glibc returns memory to the system after every call and faults it in again.
    # A process that has served a model for a while is past that, and a fresh worker is not.
    torch.empty(30_000_000, dtype=torch.uint8)
    if burst(call, device, seconds)[-1] < 3e3 * seconds:
        burst(call, device, 0)
        burst(call, device, 0)


def measure(calls: Sequence[Call], device: str, *, briefly: bool = False) -> list[list[float]]:
    """Return each call's milliseconds. Several calls take turns in short bursts, so that they meet the same noise."""
    for call in calls:
        warm_up(call, device, 0.02 if briefly else 0.1)
    gc.collect()
    results: list[list[float]] = [[] for _ in calls]
    budget = _BRIEF_S if briefly else environment.number("WORKBENCH_TIMING_S", "seconds", _BUDGET_S)
    start, rounds = time.perf_counter(), 0

    def is_done() -> bool:
        each = (time.perf_counter() - start) / len(calls)
        if rounds >= BLOCKS and device != "cpu" and each > _ENOUGH_ON_GPU * budget:
            return True
        if rounds >= BLOCKS and all(map(is_tight, results)):
            return True
        return rounds >= 3 and each >= budget

    while not is_done():
        for call, samples in zip(calls, results, strict=True):
            samples += (turn if len(calls) > 1 else burst)(call, device, _BURST_S)
        rounds += 1
        if len(results[0]) >= 5000:
            break
    return results


def wait_for_idle_threads() -> None:
    """ONNX Runtime's threads spin for 40 ms after a call, which can double the latency of whatever runs next."""
    for _ in range(20):
        before = time.process_time()
        time.sleep(0.02)
        if time.process_time() - before < 0.005:
            return
