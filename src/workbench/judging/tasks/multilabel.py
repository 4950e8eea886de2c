"""Any number of classes for each item."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from workbench.core.errors import InputError
from workbench.core.tasks import DataNeeds
from workbench.inputs.datasets.base import Batch
from workbench.judging import intervals
from workbench.judging.tasks import sets
from workbench.judging.tasks.criterion import Criterion, Row, Scores, binary_threshold

_ABOVE_CHANCE = 0.1  # the share of the way from chance to a perfect F1 that the reference must go


class _Answer(NamedTuple):
    chosen: frozenset[int]
    classes: int
    label: frozenset[int] | None = None


class Multilabel(Criterion):
    name = "multilabel"
    architectures = "For(Sequence|Image|Audio)Classification"
    needs = DataNeeds(labels="sets", padding_token=True)
    has_class_scores = False
    unlabelled_drops = {"same_answer": 0.03}
    _threshold = 0.0

    @classmethod
    def is_task_of(cls, config: Mapping[str, Any]) -> bool:
        return super().is_task_of(config) and config.get("problem_type") == "multi_label_classification"

    def _scores(self, outputs: Any) -> torch.Tensor:
        return self.the_output(
            outputs, ".*(logit|prob|score).*", lambda x: x.ndim == 2, "one output of [batch, classes]"
        )

    def learn(self, reference_outputs: list[Any]) -> None:
        self._threshold = binary_threshold([self._scores(outputs) for outputs in reference_outputs])

    def answers(self, outputs: Any, batch: Batch) -> Sequence[_Answer]:
        chosen = self._scores(outputs) > self._threshold
        return [_Answer(frozenset(row.nonzero().flatten().tolist()), len(row)) for row in chosen]

    def score(self, answer: _Answer, reference: _Answer, label: Any, item: int) -> _Answer:
        """A label is a 0 or 1 for each class, or the numbers of the item's classes."""
        if label is None:
            return answer
        given = label if isinstance(label, frozenset) else torch.as_tensor(label).flatten().tolist()
        if isinstance(given, list) and len(given) == reference.classes and set(given) <= {0, 1}:
            given = [number for number, is_set in enumerate(given) if is_set]
        elif len(set(given)) < len(given) or not set(given) <= set(range(reference.classes)):
            raise InputError(
                f"Item {item} has the label {list(given)}, but it needs a 0 or 1 for each of the model's "
                f"{reference.classes} classes, or their numbers from 0."
            )
        return answer._replace(label=frozenset(map(int, given)))

    def estimates(self, ours: Scores, theirs: Scores, groups: intervals.Groups) -> list[intervals.Estimate]:
        same = [got.chosen == want.chosen for got, want in zip(ours, theirs, strict=True)]
        found = [intervals.of_means("same_answer", same, [1] * len(same), groups)]
        if theirs[0].label is None:
            return found
        now, before = (sets.counts((x.chosen for x in side), _truths(theirs)) for side in (ours, theirs))
        return [intervals.of_f1("f1", now, before, groups), *found]

    def changes(self, ours: Scores, theirs: Scores) -> dict[int, Row]:
        rows = {}
        for index, (got, want, truth) in enumerate(zip(ours, theirs, _truths(theirs), strict=True)):
            if got.chosen != want.chosen:
                row: Row = {} if want.label is None else {"label": self._names(truth)}
                row |= {"reference": self._names(want.chosen), "answer": self._names(got.chosen)}
                rows[index] = row | {"loss": sets.wrong_things(got.chosen, want.chosen, truth)}
        return rows

    def _names(self, classes: frozenset[int]) -> str:
        return ", ".join(map(self.class_name, sorted(classes))) or "none"

    def class_losses(self, ours: Scores, theirs: Scores) -> list[Row]:
        truths = _truths(theirs)

        def right(side: Scores) -> list[str]:
            return [self.class_name(n) for x, truth in zip(side, truths, strict=True) for n in x.chosen & truth]

        return sets.recall_losses([self.class_name(n) for truth in truths for n in truth], right(theirs), right(ours))

    def blind_spot(self, theirs: Scores) -> str:
        if len({x.chosen for x in theirs}) == 1:
            return "the reference gives every item the same classes"
        if theirs[0].label is None:
            return "" if 2 * sum(bool(x.chosen) for x in theirs) >= len(theirs) else "most items get no class at all"
        found = torch.tensor([n for x in theirs for n in x.chosen]).long().bincount(minlength=theirs[0].classes)
        true = torch.tensor([n for x in theirs for n in x.label]).long().bincount(minlength=theirs[0].classes)
        right, by_chance = sum(len(x.chosen & x.label) for x in theirs), float(found @ true) / len(theirs)
        if right - by_chance <= _ABOVE_CHANCE * (float((found + true).sum()) / 2 - by_chance):
            return "the reference does no better than chance on these labels"
        return ""


def _truths(theirs: Scores) -> list[frozenset[int]]:
    return [x.chosen if x.label is None else x.label for x in theirs]
