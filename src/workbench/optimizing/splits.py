"""Divide a workload's items among the calibration, the search and the verdict."""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from enum import Enum, auto

from workbench.reports.wording import counted
from workbench.workloads.base import Items


class Use(Enum):
    SEARCH = auto()
    CALIBRATION = auto()
    VERDICT = auto()


_S, _C, _V = Use
# The uses take turns, so that each gets a sample of sorted data too. A task's verdict needs many items. A prompt
# gives the verdict many tokens, and is slow to decode, while a fit needs thousands of tokens.
_TURNS, _TURNS_FOR_PROMPTS = (_S, _V, _V, _V, _C, _V, _S, _V), (_S, _V, _C, _V, _C, _C, _V, _C)
_MOST, _MOST_PROMPTS = {_S: 512, _C: 128}, {_S: 8, _C: 128}
_LEAST_DISTINCT = 0.9  # With more repeated items or groups than this leaves, whole batches cannot be kept apart.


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
        calibration = f", the calibration {_count(self.calibration):,}" if self.calibration else ""
        verdict = f"{_count(self.verdict):,} others were held out for the verdict"
        return f"The search used {counted(_count(self.search), unit)}{calibration}, and {verdict}."


def split(keys: Sequence[Sequence[Hashable]], *, decodes: bool, calibrates: bool) -> Split:
    """`keys` is what `Workload.item_keys` gives. Whole batches stay together if there are enough of them."""
    turns, most = (_TURNS_FOR_PROMPTS, _MOST_PROMPTS) if decodes else (_TURNS, _MOST)
    sizes = Counter(key for batch in keys for key in batch)
    by_batch = len(keys) >= len(turns) and len(sizes) >= _LEAST_DISTINCT * sizes.total()
    units = keys if by_batch else [[key] for key in sizes]
    uses, taken = dict[Hashable, Use](), Counter[Use]()
    for number in _spread(len(units), len(turns)):
        use = turns[number % len(turns)]
        if use is not _V and (taken[use] >= most[use] or (use is _C and not calibrates)):
            use = _V
        for key in (key for key in units[number] if key not in uses):
            uses[key] = use
            taken[use] += sizes[key]
    if not taken[_V]:
        uses = dict.fromkeys(uses, _V)

    def items_for(use: Use) -> Items:
        rows = ([row for row, key in enumerate(batch) if uses[key] is use] for batch in keys)
        return {number: chosen for number, chosen in enumerate(rows) if chosen}

    return Split(items_for(_S), items_for(_C), items_for(_V))


def _spread(count: int, period: int) -> list[int]:
    """Order the units so that any first few rounds of turns are spread over all the data, and not only its start."""
    return sorted(range(count), key=lambda number: f"{number // period:032b}"[::-1])


def _count(items: Items) -> int:
    return sum(map(len, items.values()))
