"""Statistics of timing samples: how sure a median is, and when two are a tie."""

import statistics
from collections.abc import Sequence

import numpy as np

BLOCKS = 10
_KEPT_IN_BLOCK = 25  # odd, so that a block's median is among them
_TIGHT = 0.04  # the interval's width, as a share of the median
_TIE = 1.03  # closer than this is a tie, however tight the intervals
_RIVAL = 1.25  # a machine drifts by about this much between one trial and the next


def interval(samples: Sequence[float]) -> tuple[float, float]:
    """About a 98% interval for the median. Neighbouring calls share their noise, so it is taken over blocks."""
    medians = sorted(float(np.median(block)) for block in np.array_split(samples, min(BLOCKS, len(samples))))
    return (medians[1], medians[-2]) if len(medians) == BLOCKS else (medians[0], medians[-1])


def is_tight(samples: Sequence[float], width: float = _TIGHT) -> bool:
    low, high = interval(samples)
    return high - low <= width * statistics.median(samples)


def tied(fastest: Sequence[float], other: Sequence[float]) -> bool:
    return interval(other)[0] <= interval(fastest)[1] or statistics.median(other) <= _TIE * statistics.median(fastest)


def rivals(ranked: Sequence[Sequence[float]]) -> list[int]:
    """Of timings with the fastest first, up to three that could still be the fastest, and should take turns."""
    reach = max(_RIVAL * statistics.median(ranked[0]), interval(ranked[0])[1])
    return [index for index, samples in enumerate(ranked) if interval(samples)[0] <= reach][:3]


def thinned(samples: Sequence[float]) -> list[float]:
    """Few enough to save: each block keeps samples of evenly spaced ranks, in their order, to four digits."""
    kept = list(samples)
    if len(samples) > BLOCKS * _KEPT_IN_BLOCK:
        ranks = (np.arange(_KEPT_IN_BLOCK) + 0.5) / _KEPT_IN_BLOCK
        blocks = np.array_split(samples, BLOCKS)
        kept = [x for block in blocks for x in block[np.sort(block.argsort()[(ranks * len(block)).astype(int)])]]
    return [float(f"{sample:.4g}") for sample in kept]
