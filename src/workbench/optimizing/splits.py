"""Divide a workload's items among the calibration, the search and the verdict."""

import math
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto

from workbench.reports.wording import counted
from workbench.workloads.base import Items


class Use(Enum):
    SEARCH = auto()
    CALIBRATION = auto()
    VERDICT = auto()


_S, _C, _V = Use
Keys = Sequence[Sequence[Hashable]]  # what `Workload.item_keys` gives
# The uses take turns, so that each gets a sample of sorted data too. A task's verdict needs many items. A prompt
# gives the verdict many tokens, and is slow to decode, while a fit needs thousands of tokens.
_TURNS, _TURNS_FOR_PROMPTS = (_S, _V, _V, _V, _C, _V, _S, _V), (_S, _V, _C, _V, _C, _C, _V, _C)
_MOST, _MOST_PROMPTS = {_S: 512, _C: 128}, {_S: 8, _C: 128}
_LARGEST_UNIT = 1 / 6  # of the items; a batch that brings more with it, through its groups, is too coarse to deal out


@dataclass(frozen=True)
class Split:
    search: Items
    calibration: Items
    verdict: Items

    @property
    def used(self) -> Items:
        """All that the verdict leaves out."""
        batches = sorted({*self.search, *self.calibration})
        return {x: sorted([*self.search.get(x, ()), *self.calibration.get(x, ())]) for x in batches}

    def sentence(self, unit: str) -> str:
        if not self.search:
            return f"One {unit} cannot be split, so only presets were tried. Pass more, to choose each layer's format."
        calibration = f", the calibration {count(self.calibration):,}" if self.calibration else ""
        verdict = f"{count(self.verdict):,} others were held out for the verdict"
        return f"The search used {counted(count(self.search), unit)}{calibration}, and {verdict}."


def split(keys: Keys, *, decodes: bool, calibrates: bool) -> Split:
    turns, most = (_TURNS_FOR_PROMPTS, _MOST_PROMPTS) if decodes else (_TURNS, _MOST)
    return _deal(keys, turns, most if calibrates else most | {_C: 0})


def halves(keys: Keys) -> Split:
    return _deal(keys, (_S, _V), {_S: math.inf})


def _deal(keys: Keys, turns: Sequence[Use], most: Mapping[Use, float]) -> Split:
    sizes = Counter(key for batch in keys for key in batch)
    units = _units(keys, sizes, len(turns))
    uses, taken = dict[Hashable, Use](), Counter[Use]()
    for number in _spread(len(units), len(turns)):
        use = turns[number % len(turns)]
        if use is not _V and taken[use] >= most[use]:
            use = _V
        uses |= dict.fromkeys(units[number], use)
        taken[use] += sum(sizes[key] for key in units[number])
    if not taken[_V]:
        uses = dict.fromkeys(uses, _V)

    def items_for(use: Use) -> Items:
        rows = ([row for row, key in enumerate(batch) if uses[key] is use] for batch in keys)
        return {number: chosen for number, chosen in enumerate(rows) if chosen}

    return Split(items_for(_S), items_for(_C), items_for(_V))


def _units(keys: Keys, sizes: Counter[Hashable], fewest: int) -> list[list[Hashable]]:
    """A divided batch has to run for each of its uses, so the keys that a batch is first to hold stay together."""
    units, seen = [], set[Hashable]()
    for batch in keys:
        if new := [key for key in dict.fromkeys(batch) if key not in seen]:
            units.append(new)
            seen.update(new)
    if len(units) >= fewest and all(sum(sizes[key] for key in x) <= _LARGEST_UNIT * sizes.total() for x in units):
        return units
    return [[key] for key in sizes]


def _spread(units: int, period: int) -> list[int]:
    """Order the units so that any first few rounds of turns are spread over all the data, and not only its start."""
    return sorted(range(units), key=lambda number: f"{number // period:032b}"[::-1])


def count(items: Items) -> int:
    return sum(map(len, items.values()))
