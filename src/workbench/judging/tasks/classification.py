"""One class for each item."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from workbench.core.errors import InputError
from workbench.core.tasks import DataNeeds
from workbench.inputs.datasets.base import Batch
from workbench.judging import intervals
from workbench.judging.tasks.criterion import Criterion, Row, Scores, binary_threshold


class _Answer(NamedTuple):
    top: int  # -1 where the scores are NaN
    lead: float  # over the runner-up
    classes: int  # 0 if the model gives only the class
    label: int | None = None


class Classification(Criterion):
    name = "classification"
    architectures = "For(Sequence|Image|Audio)Classification"
    needs = DataNeeds(labels="classes", padding_token=True)
    unlabelled_drops = {"same_answer": 0.03}
    _threshold = 0.0

    @classmethod
    def is_task_of(cls, config: Mapping[str, Any]) -> bool:
        if "pretrained_cfg" in config:  # a timm model
            return bool(config.get("num_classes"))
        gives_one_score = set(map(int, config.get("id2label") or {})) == {0}
        picks_one_class = config.get("problem_type") in (None, "single_label_classification")
        return super().is_task_of(config) and picks_one_class and not gives_one_score

    def _scores(self, outputs: Any) -> torch.Tensor:
        def fits(x: torch.Tensor) -> bool:
            return x.ndim > 0 and sum(size > 1 for size in x.shape[1:]) <= 1

        scores = self.the_output(outputs, ".*(logit|prob|score).*", fits, "one output of [batch, classes]")
        return scores.reshape(len(scores), -1)

    def learn(self, reference_outputs: list[Any]) -> None:
        self._threshold = binary_threshold([self._scores(outputs) for outputs in reference_outputs])

    def answers(self, outputs: Any, batch: Batch) -> Sequence[_Answer]:
        scores = self._scores(outputs)
        if scores.shape[1] == 1 and not scores.is_floating_point():
            return [_Answer(int(number), 0.0, 0) for number in scores]
        scores = scores.double()
        if scores.shape[1] == 1:
            scores = torch.cat([torch.full_like(scores, self._threshold), scores], 1)
        top = scores.argmax(1).masked_fill(scores.isnan().any(1), -1)
        lead = scores.topk(2).values.diff().neg().flatten().nan_to_num(0, 0, 0)
        return [_Answer(*pair, scores.shape[1]) for pair in zip(top.tolist(), lead.tolist(), strict=True)]

    def score(self, answer: _Answer, reference: _Answer, label: Any, item: int) -> _Answer:
        if label is None:
            return answer
        given = torch.as_tensor(label).flatten().double()
        one_hot = len(given) == reference.classes and sorted(given.tolist())[-2:] == [0, 1]
        number = float(given.argmax() if one_hot else given[0] if len(given) == 1 else torch.nan)
        if not number.is_integer() or not 0 <= number < (reference.classes or float("inf")):
            classes = f"the model's classes are 0 to {reference.classes - 1}" if reference.classes else "it is no class"
            raise InputError(f"Item {item} has the label {torch.as_tensor(label).tolist()}, but {classes}.")
        return answer._replace(label=int(number))

    def estimates(self, ours: Scores, theirs: Scores, groups: intervals.Groups) -> list[intervals.Estimate]:
        same = [got.top == want.top for got, want in zip(ours, theirs, strict=True)]
        found = [intervals.of_means("same_answer", same, [1] * len(same), groups)]
        if theirs[0].label is None:
            return found
        now, before = ([x.top == x.label for x in side] for side in (ours, theirs))
        return [intervals.of_means("accuracy", now, before, groups), *found]

    def changes(self, ours: Scores, theirs: Scores) -> dict[int, Row]:
        """A right answer that went wrong is worst, and among those, one that the reference was sure of."""
        rows = {}
        for index, (got, want) in enumerate(zip(ours, theirs, strict=True)):
            if got.top != want.top:
                row: Row = {} if want.label is None else {"label": self.class_name(want.label)}
                lost = 1 if want.label is None else (want.top == want.label) - (got.top == want.label)
                row |= {"reference": self.class_name(want.top), "answer": self.class_name(got.top)}
                rows[index] = row | {"loss": round(lost + 0.5 * want.lead / (1 + want.lead), 4)}
        return rows

    def class_losses(self, ours: Scores, theirs: Scores) -> list[Row]:
        truths = [want.top if want.label is None else want.label for want in theirs]
        items = Counter(truths)
        now, before = (Counter(y for x, y in zip(side, truths, strict=True) if x.top == y) for side in (ours, theirs))
        return [
            {
                "name": self.class_name(x),
                "items": items[x],
                "reference": before[x] / items[x],
                "value": now[x] / items[x],
            }
            for x, _ in (before - now).most_common()
        ]

    def remark(self, ours: Scores, theirs: Scores) -> str:
        gained = Counter(got.top for got, want in zip(ours, theirs, strict=True) if got.top != want.top)
        for number, count in gained.most_common(1):
            if count > max(2, gained.total() / 2) and theirs[0].classes != 2:
                return f"{count:,} of the {gained.total():,} changed answers are now {self.class_name(number)}."
        labels = Counter(want.label for want in theirs)
        if None not in labels and len(labels) > 1 and sum(x.top == x.label for x in theirs) <= max(labels.values()):
            return "The reference does no better than always giving one class. Are the labels numbered as the model's?"
        return ""

    def blind_spot(self, theirs: Scores) -> str:
        if len({want.top for want in theirs}) == 1:
            return "the reference gives every item the same class"
        if theirs[0].label is None:
            return ""
        if len({want.label for want in theirs}) == 1:
            return "every item has the same label"
        return "the reference does no better than chance on these labels" if _is_at_chance(theirs) else ""


def _is_at_chance(answers: Scores) -> bool:
    """Test Cohen's kappa between the answers and the labels: it is small, and within three standard errors of zero."""
    count = len(answers)
    given, true = Counter(x.top for x in answers), Counter(x.label for x in answers)
    shares = [(given[number] / count, true[number] / count) for number in given]
    by_chance = sum(a * b for a, b in shares)
    variance = (by_chance + by_chance**2 - sum(a * b * (a + b) for a, b in shares)) / count
    excess = sum(x.top == x.label for x in answers) / count - by_chance
    return excess <= min(3 * math.sqrt(max(variance, 0)), 0.3 * (1 - by_chance))
