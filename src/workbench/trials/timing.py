"""Latency, measured until its interval is tight or the budget is spent."""

import gc
import time
from collections.abc import Callable, Sequence

import torch

from workbench.reports.latency import BLOCKS, is_tight

_BUDGET_S, _BURST_S, _MOST_IN_BURST = 1.5, 0.025, 100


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
    while rounds < 3 or time.perf_counter() < end and not (rounds >= BLOCKS and all(map(is_tight, results))):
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
