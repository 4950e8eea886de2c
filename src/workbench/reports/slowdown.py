"""Is a result slower than its baseline, by more than the machine explains? docs/ci.md states the rule."""

import statistics
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from workbench.reports import latency

if TYPE_CHECKING:
    from workbench.reports.result import Result

BUSY = 0.1  # of the time, its threads waited for a core
_UNINTERRUPTED_MS = 1  # most calls that are shorter end within their turn on a core
_DRIFT = 2  # that a shared machine may show, which counts where there is no yardstick


@dataclass
class MachineLoad:
    """Of a timing."""

    yardstick_ms: list[float]  # beside each block of its samples
    waiting: float  # the share of its threads' time in which other programs had their cores
    lockstep: bool  # it has several threads that spin for each other, so one that is held up stalls them all


class SpeedChange(NamedTuple):
    words: str = ""
    fault: str = ""  # if it is a regression
    note: str = ""


def between(before: "Result", after: "Result", max_slowdown: float, *, same_shapes: bool) -> SpeedChange:
    if not (before.latency_ms and after.latency_ms):
        return SpeedChange(note="Speed was not compared for a result that was not timed in both reports.")
    if obstacle := _obstacle(before, after, same_shapes):
        return SpeedChange("not compared", note=f"Speed was not compared, since {obstacle}.")
    raw, limit, note = after.latency_ms / before.latency_ms, 1 + max_slowdown, ""
    if before.conditions and after.conditions:
        old, new = (_in_yardsticks(x.samples_ms, x.conditions) for x in (before, after) if x.conditions)
        limit *= _excused(after, after.conditions)
        if max(before.conditions.waiting, after.conditions.waiting) > BUSY:
            note = "Other programs competed for the cores during a timing, so only a larger slowdown would show."
    else:
        old, new, limit = before.samples_ms, after.samples_ms, _DRIFT * limit
        note = f"A report of format 1 has no yardstick, so a slowdown counts only beyond {limit:.2g}x."
    if raw <= limit or latency.interval(new)[0] <= limit * latency.interval(old)[1]:
        return SpeedChange(f"{raw:.2f}x the time" + ", within the noise" * (raw > 1 + max_slowdown), note=note)
    beside = f", or {statistics.median(new) / statistics.median(old):.2f}x by the yardstick" * (
        new is not after.samples_ms
    )
    times = f"it takes {after.latency_ms:.3g} ms, and took {before.latency_ms:.3g} ms"
    fault = f"is slower: {times}. That is {raw:.2f}x{beside}, where {1 + max_slowdown:.3g}x is allowed"
    return SpeedChange(f"{raw:.2f}x the time", fault, note)


def _obstacle(before: "Result", after: "Result", same_shapes: bool) -> str:
    if before.hardware != after.hardware:
        return f"the hardware differs: {before.hardware} and {after.hardware}"
    if before.threads and after.threads and before.threads != after.threads:
        return f"the threads differ: {before.threads} and {after.threads}"
    if not same_shapes:
        return "the inputs have other shapes"
    if after.conditions and after.conditions.lockstep and after.conditions.waiting > BUSY:
        return f"other programs held up torch's threads during the timing of {after.name}. With threads=1 it can be"
    return ""


def _in_yardsticks(samples: list[float], conditions: MachineLoad) -> list[float]:
    blocks = np.array_split(samples, min(len(samples), len(conditions.yardstick_ms)))
    return [float(np.median(block)) / fixed for block, fixed in zip(blocks, conditions.yardstick_ms, strict=False)]


def _excused(result: "Result", conditions: MachineLoad) -> float:
    """For sharing the cores. Threads lose more than their share, since one that is held up holds unfinished work."""
    if conditions.waiting <= BUSY or (result.threads == 1 and (result.latency_ms or 0) < _UNINTERRUPTED_MS):
        return 1.0
    return (1 - min(conditions.waiting, 0.95)) ** (-1 if result.threads == 1 else -2)
