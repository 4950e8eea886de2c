"""The rule by which held-out data accepts builds, so that asking it about several cannot let a bad one through.

A build is accepted if it agrees, and the data rules out twice its budget. Builds are tested in a sequence that the
held-out data did not choose. In such a sequence a bad build gets through only if the first bad one does, so an
acceptance costs nothing. A refusal ends the sequence, and there is one more, which needs stronger evidence.
"""

from dataclasses import dataclass

import numpy as np

from workbench.judging.intervals import SEARCH_FACTOR
from workbench.optimizing.losses import deciding_metric
from workbench.reports.result import Result

_CHANCES = (0.03, 0.012)  # of accepting a bad build, in each sequence; their sum stays under 5%
_MOST_CHECKS = 10  # The numeric test is no sample of items, so only this ends its refusals.


@dataclass
class HeldOutChecks:
    made: int = 0
    refusals: int = 0

    @property
    def are_open(self) -> bool:
        return self.refusals < len(_CHANCES) and self.made < _MOST_CHECKS

    def would_accept(self, result: Result) -> bool:
        return self.are_open and result.status == "agrees" and chance_if_bad(result) <= _CHANCES[self.refusals]

    def accept(self, result: Result) -> bool:
        """Decide on a result from the held-out data, and count the question."""
        is_accepted = self.would_accept(result)
        self.made += 1
        if not is_accepted and deciding_metric(result):
            self.refusals += 1
        return is_accepted


def chance_if_bad(result: Result) -> float:
    """Return how likely so small a loss would be, if the true one were twice the budget."""
    from scipy.special import ndtr, stdtr

    if not (metric := deciding_metric(result)):
        return 0.0
    if not metric.is_distance:
        return metric.chance_if_bad or 0.0
    margin, error = SEARCH_FACTOR * (metric.max_drop or 0.0) - metric.drop, (metric.interval[1] - metric.drop) / 1.96
    chance = float(ndtr(-margin / error)) if error else 0.0
    rows = [x.kl for x in result.decoding.continuations if x.kl] if result.decoding else []
    if len(rows) < 2:
        return chance
    # The tokens of one prompt go wrong together, so the prompts are the independent units.
    excesses = np.array([sum(row) - metric.drop * len(row) for row in rows])
    error = float(excesses.std(ddof=1)) * len(rows) ** 0.5 / sum(map(len, rows))
    return max(chance, float(stdtr(len(rows) - 1, -margin / error))) if error else chance
