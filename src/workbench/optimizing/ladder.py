"""Recipes from bold to safe, each with one more layer in a wider format, and the search for the first that will do."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from workbench.core.recipe import FP32_WITH_OUTPUTS, Recipe
from workbench.optimizing.harms import Harms

HARM_LEFT_AT_8_BITS = 0.01  # of that at 4 bits: the grid is sixteen times as fine, and a whole row shares it
_PREDICTED_STEPS = 3  # After so many builds, the harms have told what they can, and halving takes over.
Excess = Callable[[Recipe], float]  # builds a recipe, and gives the factor by which its noise must still fall


@dataclass(frozen=True)
class Move:
    layer: str
    format: str
    harm: float  # that it removes
    cost: float = 1.0  # in bytes, in milliseconds, or as one more layer


@dataclass(frozen=True)
class Ladder:
    """Rung n is the starting recipe after the first n moves."""

    start: Recipe
    moves: Sequence[Move]
    harms: Harms

    def recipe(self, moves: Sequence[Move]) -> Recipe:
        """A layer's fp32 output is not cast down if it would overflow, or if it feeds another such layer."""
        recipe = self.start.with_layers({move.layer: move.format for move in moves})
        kept = [layer for layer in recipe.layers if recipe.keeps_in_fp32(layer)]
        overflowing, feeds = self.harms.overflowing, self.harms.feeds
        passed_on = [x for x in kept if x in overflowing or feeds.get(x, set()).intersection(kept)]
        return recipe.with_layers(dict.fromkeys(passed_on, FP32_WITH_OUTPUTS))

    def rung(self, count: int) -> Recipe:
        return self.recipe(self.moves[:count])

    def harm_left(self, count: int) -> float:
        return sum(move.harm for move in self.moves[count:])

    def first_within(self, harm: float) -> int:
        return next((count for count in range(len(self.moves)) if self.harm_left(count) <= harm), len(self.moves))

    def climb(self, excess: Excess, negligible_cost: float = 0.0) -> Iterator[int]:
        """Yield ever lower rungs that will do, until the next one down fails or would save a negligible cost."""
        count, failed, passed, top = 0, -1, None, len(self.moves)
        for builds in range(top + 1):
            if (found := excess(self.rung(count))) <= 1:
                passed = count
                yield count
            else:
                failed = count
            highest = top if passed is None else passed - 1
            if highest <= failed:
                return
            if passed is not None and sum(x.cost for x in self.moves[failed + 1 : passed]) <= negligible_cost:
                return
            if builds < _PREDICTED_STEPS and 0 < found < math.inf:
                guess = self.first_within(self.harm_left(count) / found)
            else:
                guess = 2 * failed + 1 if passed is None else (failed + passed) // 2
            count = min(max(guess, failed + 1), highest)

    def thin_out(self, count: int, excess: Excess) -> Iterator[Sequence[Move]]:
        """Yield ever smaller parts of a rung that will do. Errors cancel and conspire, so the order may mislead."""
        moves = list(self.moves[:count])
        for dropped in reversed(self.moves[:count]):
            fewer = [move for move in moves if move is not dropped]
            if fewer and excess(self.recipe(fewer)) <= 1:
                moves = fewer
                yield moves


def by_value(moves: Sequence[Move]) -> list[Move]:
    """Put first the moves that remove the most harm for their cost."""
    return sorted((move for move in moves if move.harm > 0), key=lambda move: -move.harm / max(move.cost, 1e-12))
