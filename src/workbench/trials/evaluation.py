"""Score an engine on all the data, batch by batch, and decide from the scores."""

import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from workbench.core import progress, trees
from workbench.core.codes import Code
from workbench.core.errors import WorkbenchError
from workbench.core.spool import Spool
from workbench.inputs.arguments import Sample
from workbench.inputs.datasets.base import Batch
from workbench.judging import verdict
from workbench.judging.focus import Focus
from workbench.judging.tasks.criterion import Criterion
from workbench.reports.metric import Metric

_MOST_KEPT = 100_000  # bytes of outputs for each item, beyond which a task keeps only its answers
Call = Callable[[int, Sample], Any]  # a batch's number and inputs -> its outputs, on the CPU


class _Expected(NamedTuple):
    """The reference on one batch."""

    outputs: Any  # None if they are not kept
    answers: list[Any]
    scores: list[Any]


@dataclass
class Scores:
    items: list[int] = field(default_factory=list)  # their numbers in the dataset
    batches: list[int] = field(default_factory=list)  # the batch of each
    ours: list[Any] = field(default_factory=list)
    theirs: list[Any] = field(default_factory=list)
    verdicts: list[verdict.Verdict] = field(default_factory=list)  # of the numeric test; `index` is the batch
    unreadable: str = ""  # why the task could not read the outputs


@dataclass
class Decision:
    reason: str = ""  # empty if it agrees
    code: str = ""
    metrics: list[Metric] = field(default_factory=list)  # the first decided


@dataclass
class Evaluation:
    batches: Spool
    criterion: Criterion | None  # without one, the numeric test decides, on every batch
    max_drop: float | None
    limits: verdict.Limits
    focus: Focus
    noise: dict[str, float]
    pair_in_order: bool
    expected: Spool = field(default_factory=Spool)

    @property
    def numbers_decide(self) -> bool:
        return self.criterion is None or self.limits != verdict.Limits()

    def record_reference(self, call: Call) -> None:
        """Fill `expected`."""
        for index, batch in self._counting(range(len(self.batches))):
            outputs = call(index, Sample(batch.name, batch.inputs))
            answers = self._answers(outputs, batch)
            size = sum(x.numel() * x.itemsize for x in trees.tensors(outputs).values())
            kept = outputs if self.numbers_decide or size <= _MOST_KEPT * batch.count else None
            self.expected.append(_Expected(kept, answers, self._scores(answers, answers, batch)))

    def score(self, call: Call | None, precision: str, chosen: Iterable[int] | None = None) -> Scores:
        """Without a `call`, for the reference itself. `chosen` are batches, and by default all."""
        found = Scores()
        for index, batch in self._counting(range(len(self.batches)) if chosen is None else chosen):
            expected: _Expected = self.expected[index]
            found.items += range(batch.first, batch.first + batch.count)
            found.batches += [index] * batch.count
            found.theirs += expected.scores
            if call is None:
                found.ours += expected.scores
                continue
            outputs = call(index, Sample(batch.name, batch.inputs))
            if expected.outputs is not None:
                pairing: dict[str, Any] = {"pair_in_order": self.pair_in_order, "focus": self.focus.on(batch.inputs)}
                one = verdict.judge(outputs, expected.outputs, precision, self.limits, self.noise, **pairing)
                found.verdicts.append(replace(one, index=index, reason=one.reason and f"on {batch.name}, {one.reason}"))
            try:
                found.ours += self._scores(self._answers(outputs, batch), expected.answers, batch)
            except WorkbenchError as error:  # the same task could read the reference's
                return replace(found, unreadable=f"on {batch.name}: {error}")
        return found

    def decide(self, scores: Scores, *, is_reference: bool = False) -> Decision:
        if scores.unreadable:
            return Decision(scores.unreadable, Code.MISMATCHED_OUTPUTS)
        decision = Decision()
        if self.criterion:
            first, *others = self.criterion.estimates(scores.ours, scores.theirs)
            budget = self.criterion.default_drop(first.metric.name) if self.max_drop is None else self.max_drop
            metric = first.finished(exact=is_reference, max_drop=budget)
            decision.metrics = [metric, *(estimate.finished(exact=is_reference) for estimate in others)]
            if not metric.drop <= budget + 1e-12:
                decision.reason = f"{metric}, where {100 * budget:g}% is allowed, on {metric.items:,} items"
                decision.code = Code.METRIC_DROP
        if self.numbers_decide and not decision.reason and (worst := verdict.worst(scores.verdicts)).reason:
            failing = sum(bool(one.reason) for one in scores.verdicts)
            decision.reason = worst.reason + f". {failing:,} of {len(scores.verdicts):,} batches differ" * (failing > 1)
            decision.code = worst.code
        return decision

    def _answers(self, outputs: Any, batch: Batch) -> list[Any]:
        if not self.criterion:
            return []
        answers = list(self.criterion.answers(outputs, batch))
        filled_up = any(x.shape[:1] == (len(answers),) for x in trees.tensors(batch.inputs).values())
        if len(answers) < batch.count or (len(answers) > batch.count and not filled_up):
            raise self.criterion.cannot_read(outputs, f"an answer for each of the {batch.count} items of a batch")
        return answers[: batch.count]

    def _scores(self, answers: list[Any], expected: list[Any], batch: Batch) -> list[Any]:
        if not self.criterion:
            return []
        labels = [None] * batch.count if batch.labels is None else batch.labels
        return list(map(self.criterion.score, answers, expected, labels, range(batch.first, batch.first + batch.count)))

    def _counting(self, chosen: Iterable[int]) -> Iterator[tuple[int, Batch]]:
        last: Batch = self.batches[-1]
        total, shown = last.first + last.count, 0.0
        for index in chosen:
            batch: Batch = self.batches[index]
            if time.monotonic() - shown > 0.2:
                progress.step(f"scoring item {batch.first + 1:,} of {total:,}")
                shown = time.monotonic()
            yield index, batch
