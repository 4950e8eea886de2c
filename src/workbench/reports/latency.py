"""Statistics of timing samples: how sure a median is, and when two are a tie."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

BLOCKS = 10
BUSY = 0.1  # The CPU is busy if a timing's threads waited for a core for more than this share of the time.
_KEPT_IN_BLOCK = 25  # odd, so that a block's median is among them
_TIGHT = 0.04  # the interval's width, as a share of the median
_TIE = 1.03  # closer than this is a tie, however tight the intervals
_RIVAL = 1.25  # a machine drifts by about this much between one trial and the next
_TRIMMED = 0.2  # the share of the ratios that is left out at each end
_STANDARD_ERRORS = 3.5  # The interval is looked at after every round, so it is wider than one for a single look.
FEWEST_ROUNDS = 12


@dataclass
class MachineLoad:
    """What else the machine was doing during a timing."""

    waiting: float  # the share of the time in which the threads waited for a core
    lockstep: bool  # Several threads spin for each other, so one that is held up stalls them all.
    yardstick_ms: list[float] = field(default_factory=list)  # what a report of format 2 stored; nothing measures it


@dataclass
class Turns:
    """An engine's times from the rounds in which it took turns with its baseline, or with its successor."""

    pairing: str  # the two engines share it
    rounds_ms: list[float]


def paired_ratio(before: Sequence[float], after: Sequence[float]) -> tuple[float, float, float]:
    """Return the ratio of the later times to the earlier ones, round by round, and the two ends of its interval.

    It is the trimmed mean of the ratios' logarithms, with Tukey and McLaughlin's standard error.
    """
    logs = np.sort(np.log(np.divide(after, before)))
    cut = int(_TRIMMED * len(logs))
    kept = logs[cut : len(logs) - cut]
    middle = float(kept.mean())
    if len(logs) < FEWEST_ROUNDS:
        return math.exp(middle), 0.0, math.inf
    error = float(logs.clip(kept[0], kept[-1]).std(ddof=1)) * math.sqrt(len(logs)) / len(kept)
    reach = _STANDARD_ERRORS * error * (1 + 4 / len(kept))  # close to Student's correction for few rounds
    return math.exp(middle), math.exp(middle - reach), math.exp(middle + reach)


def interval(samples: Sequence[float]) -> tuple[float, float]:
    """Return about a 98% interval for the median, taken over blocks since neighbouring calls share their noise."""
    medians = sorted(float(np.median(block)) for block in np.array_split(samples, min(BLOCKS, len(samples))))
    return (medians[1], medians[-2]) if len(medians) == BLOCKS else (medians[0], medians[-1])


def is_tight(samples: Sequence[float], width: float = _TIGHT) -> bool:
    low, high = interval(samples)
    return high - low <= width * statistics.median(samples)


def tied(fastest: Sequence[float], other: Sequence[float]) -> bool:
    return interval(other)[0] <= interval(fastest)[1] or statistics.median(other) <= _TIE * statistics.median(fastest)


def rivals(ranked: Sequence[Sequence[float]]) -> list[int]:
    """Given timings with the fastest first, return the positions of up to three that could be the fastest."""
    reach = max(_RIVAL * statistics.median(ranked[0]), interval(ranked[0])[1])
    return [index for index, samples in enumerate(ranked) if interval(samples)[0] <= reach][:3]


def thinned(samples: Sequence[float]) -> list[float]:
    """Keep few enough samples to save. Each block keeps samples of evenly spaced ranks, to four digits."""
    kept = list(samples)
    if len(samples) > BLOCKS * _KEPT_IN_BLOCK:
        ranks = (np.arange(_KEPT_IN_BLOCK) + 0.5) / _KEPT_IN_BLOCK
        blocks = np.array_split(samples, BLOCKS)
        kept = [x for block in blocks for x in block[np.sort(block.argsort()[(ranks * len(block)).astype(int)])]]
    return [float(f"{sample:.4g}") for sample in kept]
