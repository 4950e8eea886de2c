"""Is a result slower than its baseline? The answer is yes, no, or that the timings cannot tell.

docs/reference/gate.md states the rule.
"""

import math
from typing import NamedTuple

from workbench.reports import latency
from workbench.reports.latency import BUSY, Turns
from workbench.reports.result import Result
from workbench.reports.wording import counted, figure

COULD_NOT_TELL = "could not tell"
_UNINTERRUPTED_MS = 1  # most calls that are shorter end within their turn on a core
_DRIFT = 2  # A shared machine's speed varies by this factor from one run to another.
_TIME_IN_TURNS = "Give the earlier bundle or model as the baseline, so that the two are timed in turns"


class SpeedChange(NamedTuple):
    words: str = ""
    fault: str = ""  # if it is a regression
    doubt: str = ""  # if it may be one, and the timings cannot tell
    note: str = ""


def were_timed_in_turns(before: Result, after: Result) -> bool:
    return bool(before.turns and after.turns and before.turns.pairing == after.turns.pairing)


def between(before: Result, after: Result, max_slowdown: float, *, same_shapes: bool) -> SpeedChange:
    if not (before.latency_ms and after.latency_ms):
        return SpeedChange(note="Speed was not compared for a result that was not timed in both reports.")
    if (before.samples_ms, before.hardware) == (after.samples_ms, after.hardware):
        return SpeedChange("the same timing")
    if math.isinf(max_slowdown):
        return SpeedChange(f"{after.latency_ms / before.latency_ms:.2f}x the time")
    if obstacle := _obstacle(before, after, same_shapes):
        return SpeedChange(COULD_NOT_TELL, doubt=f"Speed was not compared, since {obstacle}")
    if before.turns and after.turns and were_timed_in_turns(before, after):
        return _in_turns(before.turns, after.turns, 1 + max_slowdown)
    return _in_separate_runs(before, after, 1 + max_slowdown)


def _obstacle(before: Result, after: Result, same_shapes: bool) -> str:
    if before.hardware != after.hardware:
        return f"the hardware differs: {before.hardware} and {after.hardware}. {_TIME_IN_TURNS}"
    if before.threads and after.threads and before.threads != after.threads:
        return f"the threads differ: {before.threads} and {after.threads}. Use the baseline's number"
    if not same_shapes:
        return "the inputs have other shapes. Give both versions the same inputs"
    return ""


def _in_turns(before: Turns, after: Turns, limit: float) -> SpeedChange:
    ratio, low, high = latency.paired_ratio(before.rounds_ms, after.rounds_ms)
    words, rounds = f"{ratio:.2f}x the time", counted(len(after.rounds_ms), "round")
    if high <= limit:
        return SpeedChange(words)
    spread = f" ({low:.2f}x to {high:.2f}x)" if low else ""
    found = f"takes {words}{spread} in {rounds} of turns with its baseline, where {limit:.3g}x is allowed"
    if low > limit:
        return SpeedChange(words, fault=f"is slower: it {found}")
    remedy = "Raise WORKBENCH_GATE_S to time them for longer, or use a quieter machine"
    return SpeedChange(f"{words}, {COULD_NOT_TELL}", doubt=f"It {found}. {remedy}")


def _in_separate_runs(before: Result, after: Result, limit: float) -> SpeedChange:
    """Nothing shows how the machine's own speed changed between the runs, so only a large slowdown is certain."""
    old_ms, new_ms = before.latency_ms or 1, after.latency_ms or 1
    (old_low, old_high), (new_low, new_high) = (latency.interval(x.samples_ms) for x in (before, after))
    words = f"{new_ms / old_ms:.2f}x the time"
    if new_high * _allowance_for_load(before) <= limit * old_low:
        return SpeedChange(words)
    found = f"takes {figure(new_ms)} ms, and took {figure(old_ms)} ms. That is {words}, where {limit:.3g}x is allowed"
    if new_low > limit * _DRIFT * _allowance_for_load(after) * old_high:
        return SpeedChange(words, fault=f"is slower: it {found}")
    if any(_allowance_for_load(x) > 1 for x in (before, after)):
        why = "the CPU was busy with other programs during a timing"
    elif new_low > limit * old_high:
        why = "a machine's own speed can change as much between two runs"
    else:
        why = "the timings are too noisy to settle it"
    return SpeedChange(f"{words}, {COULD_NOT_TELL}", doubt=f"It {found}, but {why}. {_TIME_IN_TURNS}")


def _allowance_for_load(result: Result) -> float:
    """Return the slowdown that a busy CPU explains. Several threads lose more, since they wait for each other."""
    load = result.conditions
    if not load or load.waiting <= BUSY or (result.threads == 1 and (result.latency_ms or 0) < _UNINTERRUPTED_MS):
        return 1.0
    if load.lockstep:
        return math.inf
    return (1 - min(load.waiting, 0.95)) ** (-1 if result.threads == 1 else -2)
