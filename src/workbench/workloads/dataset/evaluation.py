"""Score an engine on all the data, batch by batch, and say what the scores show."""

import math
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from workbench.core import progress, trees
from workbench.core.codes import Code, Note
from workbench.core.disk_list import DiskList
from workbench.core.errors import WorkbenchError
from workbench.core.precisions import precision_of
from workbench.inputs.arguments import Sample
from workbench.inputs.datasets.base import Batch
from workbench.judging import evidence, intervals, numeric
from workbench.judging.focus import Focus
from workbench.judging.tasks.criterion import Criterion, Row
from workbench.judging.verdict import Evidence, present
from workbench.reports.metric import Metric
from workbench.reports.result import Figures

_MOST_KEPT = 25_000  # values of the reference's outputs for each item, beyond which a task keeps a sample of them
_CLASSES_NAMED = 3
Call = Callable[[int, Sample], Any]  # a batch's number and inputs -> its outputs, on the CPU


class _Expected(NamedTuple):
    """What the reference gave for one batch."""

    outputs: Any
    is_thinned: bool
    answers: list[Any]
    scores: dict[int, Any]  # by position in the batch, for the items that the reference has an answer for
    has_nan: bool
    shows_rounding: bool


@dataclass
class Scores:
    items: list[int] = field(default_factory=list)  # their numbers in the dataset
    batches: list[int] = field(default_factory=list)  # the batch of each
    ours: list[Any] = field(default_factory=list)
    theirs: list[Any] = field(default_factory=list)
    deviations: list[numeric.Deviation] = field(default_factory=list)  # of the numeric test; `index` is the batch
    is_thinned: bool = False  # some of those are on a sample of the outputs
    unreadable: str = ""  # why the task could not read the outputs
    exact: bool = True  # every output matches the reference's to fp32's rounding
    unanswered: int = 0  # items that were left out, because the reference is NaN there
    calibrated_on: int = 0  # items that were left out, because the build was calibrated on them


@dataclass
class Evaluation:
    batches: DiskList
    criterion: Criterion | None  # without one, the numeric test decides, on every batch
    max_drop: float | None
    limits: numeric.Limits
    focus: Focus
    noise: dict[str, float]
    pair_in_order: bool
    expected: DiskList = field(default_factory=DiskList)
    groups: list[Any] = field(default_factory=list)  # of each item in the dataset, if they have groups
    skipped: frozenset[int] = frozenset()  # batches that are never scored, so the reference need not run them

    @property
    def numbers_decide(self) -> bool:
        return self.criterion is None or self.limits != numeric.Limits()

    def record_reference(self, call: Call) -> None:
        """Fill `expected`."""
        for index, batch in self._counting(range(len(self.batches))):
            if index in self.skipped:
                self.expected.append(_Expected(None, False, [], {}, False, False))
                continue
            outputs = call(index, Sample(batch.name, batch.inputs, table=batch.table))
            focus = self.focus.on(batch.inputs)
            answers = self._answers(outputs, batch)
            blank = evidence.items_without_an_answer(outputs, batch.count, focus)
            answered = [row for row in range(batch.count) if not blank[row]]
            scores = dict(zip(answered, self._scores(answers, answers, batch, answered), strict=True))
            size = sum(x.numel() for x in trees.tensors(outputs).values())
            if thin := not self.numbers_decide and size > _MOST_KEPT * batch.count:
                outputs = evidence.thinned(outputs, _MOST_KEPT, focus)
            has_nan, graded = bool(evidence.outputs_with_nan(outputs, focus)), evidence.shows_rounding(outputs, focus)
            self.expected.append(_Expected(outputs, thin, answers, scores, has_nan, graded))

    def score(
        self, call: Call | None, precision: str, chosen: Iterable[int] | None = None, seen: frozenset[int] = frozenset()
    ) -> Scores:
        """Score the `chosen` batches, by default all. Without a `call`, they are the reference's own scores.

        `seen` holds the digests of the items that the build was calibrated on, which are left out.
        """
        found, target = Scores(), precision_of(precision)
        for index, batch in self._counting(range(len(self.batches)) if chosen is None else chosen):
            expected: _Expected = self.expected[index]
            focus = replace(self.focus, calibrated_on=seen).on(batch.inputs)
            unseen = focus.unseen if len(focus.unseen) >= batch.count else [all(focus.unseen)] * batch.count
            rows = [row for row in expected.scores if unseen[row]]
            found.unanswered += batch.count - len(expected.scores)
            found.calibrated_on += len(expected.scores) - len(rows)
            found.items += [batch.first + row for row in rows]
            found.batches += [index] * len(rows)
            found.theirs += [expected.scores[row] for row in rows]
            if call is None:
                found.ours += [expected.scores[row] for row in rows]
                continue
            outputs = call(index, Sample(batch.name, batch.inputs))
            kept = evidence.thinned(outputs, _MOST_KEPT, focus) if expected.is_thinned else outputs
            one = self._deviation(kept, expected, precision, focus)
            found.deviations.append(replace(one, index=index, reason=one.reason and f"on {batch.name}, {one.reason}"))
            found.is_thinned |= expected.is_thinned
            try:
                answers = self._answers(outputs, batch)
                found.ours += self._scores(answers, expected.answers, batch, rows)
            except WorkbenchError as error:  # the same task could read the reference's
                return replace(found, unreadable=f"on {batch.name}: {error}")
            could_show = expected.shows_rounding or not target.reduced
            found.exact = found.exact and could_show and self._is_exact(kept, answers, expected, focus)
        return found

    def evidence(self, scores: Scores) -> Evidence:
        """Say what the scores show. Its figures are the metrics and the classes that lost."""
        if scores.unreadable:
            return Evidence(faults=(Note(scores.unreadable, Code.MISMATCHED_OUTPUTS),))
        figures, blind_spot = Figures(), ""
        if self.criterion and scores.items:
            groups = intervals.numbered([self.groups[item] for item in scores.items]) if self.groups else None
            first, *others = self.criterion.estimates(scores.ours, scores.theirs, groups)
            usual = self.criterion.default_drop(first.metric.name, scores.theirs)
            budget = usual if self.max_drop is None else self.max_drop
            deciding = first.finished(exact=scores.exact, max_drop=budget)
            if blind_spot := self.criterion.blind_spot(scores.theirs):
                deciding = _where_numbers_decide(deciding, scores.exact)
            figures.metrics = {x.name: x for x in (deciding, *(one.finished(exact=scores.exact) for one in others))}
            figures.class_losses = self.criterion.class_losses(scores.ours, scores.theirs)
        return Evidence(
            faults=present(self._fault(scores, figures, blind_spot)),
            doubts=present(self._doubt(scores, figures.metric, blind_spot)),
            notes=present(blind_spot and Note(f"The numeric test decides, since {blind_spot}.", Code.NO_EVIDENCE)),
            figures=figures,
        )

    def reference_on_all(self) -> float:
        """Return the reference's own value of the deciding metric, on every item that it has an answer for."""
        assert self.criterion
        scores = [score for index in range(len(self.expected)) for score in self.expected[index].scores.values()]
        return self.criterion.estimates(scores, scores, None)[0].metric.reference

    def _fault(self, scores: Scores, figures: Figures, blind_spot: str) -> Note | None:
        """Return the reason why the build differs, if it does."""
        if not_finite := [one for one in scores.deviations if one.code == Code.NOT_FINITE]:
            return _numeric_fault(not_finite, len(scores.deviations))
        if self.criterion and (metric := figures.metric):
            budget = metric.max_drop or 0.0
            # Where the metric is mostly noise, only a drop that its whole interval confirms counts.
            if not (metric.interval[0] if blind_spot else metric.drop) <= budget + 1e-12:
                reason = f"{metric}, where {100 * budget:g}% is allowed, on {metric.items:,} items"
                if figures.class_losses:
                    reason += f". Classes that lost most: {_class_list(figures.class_losses)}"
                return Note(reason, Code.METRIC_DROP)
            if not blind_spot and (lost := evidence.lost_classes(figures.class_losses, budget)):
                reason = f"{metric.name} is within its budget, but a class is lost: {_class_list(lost)}"
                return Note(reason, Code.LOST_CLASS)
            if reason := self.criterion.fault(scores.ours, scores.theirs, budget):
                return Note(reason, Code.OUT_OF_TOLERANCE)
        failing = [one for one in scores.deviations if one.reason]
        if failing and (self.numbers_decide or blind_spot or not figures.metrics):
            return _numeric_fault(failing, len(scores.deviations))
        return None

    def _doubt(self, scores: Scores, metric: Metric | None, blind_spot: str) -> Note | None:
        """Return the reason why the data cannot show that the build agrees, if it cannot."""
        if scores.calibrated_on and not scores.items:
            return evidence.NOT_HELD_OUT
        if not self.criterion:
            return None
        if not metric:
            return Note("the reference is NaN on every item. Pass real inputs", Code.NO_EVIDENCE)
        why = self.criterion.no_evidence(scores.theirs)
        if not why and not blind_spot and not metric.as_score(metric.reference):
            why = f"the reference's {metric.name} is zero"
        if why:
            advice = "so any backend would meet the budget. Pass real inputs, and check their labels"
            return Note(f"{why}, {advice}", Code.NO_EVIDENCE)
        return None if metric.has_evidence else Note(evidence.too_few_items(metric), Code.TOO_FEW_ITEMS)

    def _deviation(self, outputs: Any, expected: _Expected, precision: str, focus: Focus) -> numeric.Deviation:
        pairing: dict[str, Any] = {"pair_in_order": self.pair_in_order, "focus": focus}
        found = numeric.judge(outputs, expected.outputs, precision, self.limits, self.noise, **pairing)
        # A detector's outputs may have another shape than the reference's, which must not hide their NaN.
        if found.code == Code.MISMATCHED_OUTPUTS and not expected.has_nan:
            for path in evidence.outputs_with_nan(outputs, focus)[:1]:
                return numeric.Deviation(f"{path} has NaN, and the reference has none", math.inf, code=Code.NOT_FINITE)
        return found

    def _is_exact(self, outputs: Any, answers: list[Any], expected: _Expected, focus: Focus) -> bool:
        if self.criterion is None or all(map(self.criterion.is_identical, answers, expected.answers)):
            return True
        pairing: dict[str, Any] = {"pair_in_order": self.pair_in_order, "focus": focus}
        found = numeric.judge(outputs, expected.outputs, "fp32", evidence.FP32_ROUNDING, self.noise, **pairing)
        return not found.reason

    def _answers(self, outputs: Any, batch: Batch) -> list[Any]:
        if not self.criterion:
            return []
        answers = list(self.criterion.answers(outputs, batch))
        filled_up = any(x.shape[:1] == (len(answers),) for x in trees.arrays(batch.inputs).values())
        if len(answers) < batch.count or (len(answers) > batch.count and not filled_up):
            raise self.criterion.cannot_read(outputs, f"an answer for each of the {batch.count} items of a batch")
        return answers[: batch.count]

    def _scores(self, answers: list[Any], expected: list[Any], batch: Batch, rows: list[int]) -> list[Any]:
        if not self.criterion:
            return [None] * len(rows)
        labels = [None] * batch.count if batch.labels is None else list(batch.labels)
        return [self.criterion.score(answers[row], expected[row], labels[row], batch.first + row) for row in rows]

    def _counting(self, chosen: Iterable[int]) -> Iterator[tuple[int, Batch]]:
        last: Batch = self.batches[-1]
        total, shown = last.first + last.count, 0.0
        for index in chosen:
            batch: Batch = self.batches[index]
            if time.monotonic() - shown > 0.2:
                progress.step(f"scoring item {batch.first + 1:,} of {total:,}")
                shown = time.monotonic()
            yield index, batch


def _where_numbers_decide(metric: Metric, exact: bool) -> Metric:
    """A small sample can look constant or random by luck, so the numeric test decides only on enough items."""
    needed = 0 if exact else intervals.fewest_items(metric.max_drop or 0.0)
    if metric.items >= needed:
        return replace(metric, has_evidence=True, items_needed=None, decides=False)
    return replace(metric, has_evidence=False, items_needed=intervals.rounded_up(needed), decides=False)


def _numeric_fault(failing: list[numeric.Deviation], batches: int) -> Note:
    worst = numeric.worst(failing)
    if len(failing) == 1:
        return Note(worst.reason, worst.code)
    return Note(f"{worst.reason}. {len(failing):,} of {batches:,} batches differ", worst.code)


def _class_list(rows: list[Row]) -> str:
    return ", ".join(
        f"{row['name']} ({row['reference']:.0%} to {row['value']:.0%} of {row['items']:,})"
        for row in rows[:_CLASSES_NAMED]
    )
