"""Is a result slower than its baseline, by more than the machine explains? docs/reference/gate.md states the rule."""

import statistics
from typing import NamedTuple

import numpy as np

from workbench.reports import latency
from workbench.reports.latency import BUSY, MachineLoad
from workbench.reports.result import Result
from workbench.reports.wording import figure

_UNINTERRUPTED_MS = 1  # most calls that are shorter end within their turn on a core
_DRIFT = 2  # A shared machine's speed varies by this factor, which is allowed where it was not measured.


class SpeedChange(NamedTuple):
    words: str = ""
    fault: str = ""  # if it is a regression
    note: str = ""


def between(before: Result, after: Result, max_slowdown: float, *, same_shapes: bool) -> SpeedChange:
    if not (before.latency_ms and after.latency_ms):
        return SpeedChange(note="Speed was not compared for a result that was not timed in both reports.")
    if obstacle := _obstacle(before, after, same_shapes):
        return SpeedChange("not compared", note=f"Speed was not compared, since {obstacle}.")
    raw, limit, note = after.latency_ms / before.latency_ms, 1 + max_slowdown, ""
    if before.conditions and after.conditions:
        old, new = (_relative_to_benchmark(x.samples_ms, x.conditions) for x in (before, after) if x.conditions)
        limit *= _allowance_for_load(after, after.conditions)
        if max(before.conditions.waiting, after.conditions.waiting) > BUSY:
            note = "The CPU was busy with other programs during a timing, so only a larger slowdown would show."
    else:
        old, new, limit = before.samples_ms, after.samples_ms, _DRIFT * limit
        note = f"A report of format 1 lacks the machine's speed, so a slowdown counts only beyond {limit:.2g}x."
    if raw <= limit or latency.interval(new)[0] <= limit * latency.interval(old)[1]:
        noise = ", within the noise" if raw > 1 + max_slowdown else ""
        return SpeedChange(f"{raw:.2f}x the time{noise}", note=note)
    beside = ""
    if before.conditions and after.conditions:
        beside = f", or {statistics.median(new) / statistics.median(old):.2f}x after allowing for the machine's speed"
    times = f"it takes {figure(after.latency_ms)} ms, and took {figure(before.latency_ms)} ms"
    fault = f"is slower: {times}. That is {raw:.2f}x{beside}, where {1 + max_slowdown:.3g}x is allowed"
    return SpeedChange(f"{raw:.2f}x the time", fault, note)


def _obstacle(before: Result, after: Result, same_shapes: bool) -> str:
    if before.hardware != after.hardware:
        return f"the hardware differs: {before.hardware} and {after.hardware}"
    if before.threads and after.threads and before.threads != after.threads:
        return f"the threads differ: {before.threads} and {after.threads}"
    if not same_shapes:
        return "the inputs have other shapes"
    if after.conditions and after.conditions.lockstep and after.conditions.waiting > BUSY:
        return f"other programs held up torch's threads while {after.name} was timed. Use threads=1 on a busy CPU"
    return ""


def _relative_to_benchmark(samples: list[float], conditions: MachineLoad) -> list[float]:
    blocks = np.array_split(samples, min(len(samples), len(conditions.yardstick_ms)))
    return [float(np.median(block)) / fixed for block, fixed in zip(blocks, conditions.yardstick_ms, strict=False)]


def _allowance_for_load(result: Result, conditions: MachineLoad) -> float:
    """Return the slowdown that a busy CPU explains. Several threads lose more, since they wait for each other."""
    if conditions.waiting <= BUSY or (result.threads == 1 and (result.latency_ms or 0) < _UNINTERRUPTED_MS):
        return 1.0
    return (1 - min(conditions.waiting, 0.95)) ** (-1 if result.threads == 1 else -2)
