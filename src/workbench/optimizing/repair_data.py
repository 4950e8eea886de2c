"""Divide the inputs of a repair between its search and its final check."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from workbench.comparison.compare import Comparison
from workbench.diagnosis.case import JudgedTrial
from workbench.optimizing import splits
from workbench.workloads.base import Items
from workbench.workloads.worst_calls import ScoredData, WorstCalls


@dataclass(frozen=True)
class Division:
    case: JudgedTrial  # the unrepaired build, on which the layers are ranked
    search: Comparison
    verdict: Comparison
    batches: tuple[int, ...] | None = None  # those that the final check is on, if not all
    held_out: list[str] = field(default_factory=list)  # what the search does not see, in words

    @classmethod
    def with_nothing_held_out(cls, case: JudgedTrial) -> "Division":
        return cls(case, case.comparison, case.comparison)


def divisions(case: JudgedTrial) -> Iterator[Division]:
    """Yield one that holds inputs out, if there are enough. The last is for when those refute the first answer."""
    if calls := case.calls:
        division = _of_data(case, calls.data) if calls.data else _of_calls(case, calls)
        if division:
            yield division
    yield Division.with_nothing_held_out(case)


def _of_calls(case: JudgedTrial, calls: WorstCalls) -> Division | None:
    """Hold out the last third of the calls. The worst stays in, to show the fault."""
    spare = [index for index in range(len(calls.samples)) if index != case.result.worst_input]
    if not (held_out := spare[len(spare) - math.ceil(len(spare) / 3) :]):
        return None
    search = _on_items(case, _other_batches(case.comparison.workload.item_keys(), held_out))
    return Division(case, search, case.comparison, held_out=[calls.samples[index].label for index in held_out])


def _of_data(case: JudgedTrial, data: ScoredData) -> Division | None:
    """Hold out every other batch, but not the worst. If that would cut through a group, divide by groups."""
    batches, worst = data.judged(case.trial), case.result.worst_batches
    first = batches.index(worst[0]) % 2 if worst else 0
    if not (held_out := tuple(batches[1 - first :: 2])):
        return None
    keys = case.comparison.workload.item_keys()
    searched = _other_batches(keys, held_out)
    seen = {key for number in searched for key in keys[number]}
    if not all(seen.isdisjoint(keys[number]) for number in held_out):
        return _by_groups(case, splits.halves(keys))
    words = [f"{data.count_items(held_out):,} items"]
    return Division(case, _on_items(case, searched), case.comparison, held_out, words)


def _by_groups(case: JudgedTrial, split: splits.Split) -> Division | None:
    if not split.search:
        return None
    whole, search = case.comparison, _on_items(case, split.search)
    [result] = search.run([case.trial])
    verdict = Comparison(whole.setup, whole.workload.without(split.search))
    words = [f"{splits.count(split.verdict):,} items"]
    return Division(JudgedTrial(search, case.trial, result), search, verdict, held_out=words)


def _other_batches(keys: splits.Keys, held_out: Sequence[int]) -> Items:
    return {number: list(range(len(batch))) for number, batch in enumerate(keys) if number not in held_out}


def _on_items(case: JudgedTrial, items: Items) -> Comparison:
    """Return a comparison on these items, which is calibrated as the whole one is."""
    whole = case.comparison
    part = whole.workload.only(items)
    part.calibration = whole.workload.plan(whole.model, case.trial).calibration
    return Comparison(whole.setup, part)
