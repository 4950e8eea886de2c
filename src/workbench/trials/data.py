"""What a comparison runs on: the inputs as the user gave them, their task, and what its scores say of a result."""

import functools
from collections import Counter
from typing import Any

from workbench.core.codes import Code, Note
from workbench.core.errors import InputError, WorkbenchError
from workbench.core.fingerprint import known_fingerprint
from workbench.inputs.arguments import Sample, in_either_layout, samples
from workbench.inputs.datasets import as_dataset
from workbench.inputs.datasets.recording import Recording, preparer_for, record
from workbench.judging import verdict
from workbench.judging.focus import Focus
from workbench.judging.tasks import criterion_for
from workbench.judging.tasks.criterion import Criterion
from workbench.loaders.model import Model
from workbench.reports.result import Result
from workbench.trials.evaluation import Scores
from workbench.trials.settings import Settings
from workbench.trials.workload import Trial, Workload

_CLASSES_KEPT = 20


class Data:
    def __init__(self, model: Model, other: Model | None, inputs: Any, settings: Settings) -> None:
        names = [settings.outputs] if isinstance(settings.outputs, str | int) else settings.outputs or ()
        self.focus, self.notes = Focus(tuple(map(str, names))), list[str]()
        self.samples = [Sample("inputs", {})]
        self.recording: Recording | None = None
        self.criterion: Criterion | None = None
        self.streams = False
        self.misfit = False  # the inputs suit the reference, and the model wants their channels elsewhere
        if model.obstacle:
            return
        dataset = as_dataset(inputs, for_a_task=settings.task is not None)
        task = settings.task if settings.task is not None or dataset is None else model.task or (other and other.task)
        if task is not None:
            self.criterion = criterion_for(task)
            self.criterion.focus = self.focus
            self.criterion.class_names = model.class_names or (other.class_names if other else [])
            self.criterion.follow(preparer_for(dataset, model, other))
        elif settings.max_drop is not None:
            raise WorkbenchError("max_drop is a budget for a task's metric. Name the task too, with task=.")
        if dataset is None:
            self._take_plain_inputs(model, other, inputs, settings)
            return
        if settings.more_inputs or settings.expected is not None:
            raise WorkbenchError("more_inputs and expected go with plain inputs, and not with a dataset.")
        self.streams = True
        self.recording = record(dataset, model, self.criterion.name if self.criterion else None, other)
        self.samples, self.notes = self.recording.examples, self.recording.notes
        if self.criterion:
            self.criterion.class_names = dataset.class_names(preparer_for(dataset, model, other))
        elif self.recording.batches[0].labels is not None:
            self.notes.append(Note("The labels are not used, since no task is named: pass task=.", Code.NO_TASK))

    def _take_plain_inputs(self, model: Model, other: Model | None, inputs: Any, settings: Settings) -> None:
        if inputs is None and other and model.example is None and not model.signature and not model.hints:
            [drawn], self.notes = samples(other, None, ())
            inputs = tuple(drawn.inputs.values())
        more_inputs = settings.more_inputs
        try:
            self.samples, notes = samples(model, inputs, more_inputs)
        except InputError:
            if not other or not (relaxed := in_either_layout(model, inputs)):
                raise
            self.misfit, (self.samples, notes) = True, samples(relaxed, inputs, more_inputs)
        self.notes += notes

    def without(self, rejected: dict[str, str]) -> None:
        """Drop the edge cases that the reference does not take. For a task, the other samples are then the data."""
        self.fingerprint  # noqa: B018  (it is of the inputs as they were given)
        self.samples = [sample for sample in self.samples if sample.label not in rejected]
        if self.criterion and not self.streams:
            self.recording = Recording.of_samples(self.samples)

    @functools.cached_property
    def fingerprint(self) -> str | None:
        if self.streams and self.recording:
            return self.recording.fingerprint
        return known_fingerprint([sample.inputs for sample in self.samples])

    def conclude(self, result: Result, scores: Scores, workload: Workload, trial: Trial) -> None:
        """Put the verdict on all the data in place of the numeric one on the examples."""
        evaluation = workload.evaluation
        assert evaluation and self.recording
        on_examples = verdict.Verdict(result.reason if result.status == "differs" else "", code=result.code)
        numbers = verdict.worst([on_examples, *scores.verdicts])
        decision = evaluation.decide(scores)
        result.status, result.reason, result.code = decision.status, decision.reason, decision.code
        result.metrics = {metric.name: metric for metric in decision.metrics}
        result.class_losses = decision.class_losses[:_CLASSES_KEPT]
        if scores.verdicts and not scores.is_thinned:
            for name in ("max_error", "relative_error", "sqnr_db", "cosine", "top1_changed"):
                setattr(result, name, getattr(numbers, name))
        if self.criterion:  # the task knows what an answer is
            same = result.metrics.get("same_answer")
            result.top1_changed = round(same.drop * same.items) if same else None
        result._worst_batches = [x.index for x in sorted(scores.verdicts, key=lambda x: -x.severity) if x.reason]
        calibrated_on = scores.calibrated_on + sum(self.recording.counts[index] for index in workload.set_aside(trial))
        result.notes += decision.notes + _notes_on_items_left_out(scores, calibrated_on)
        if not self.criterion or not result.metric:
            return
        if calibrated_on:
            result.metric.reference_on_all = evaluation.reference_on_all()
        self._describe_changes(result, scores, self.criterion)
        if result.status != "differs" and numbers.reason and not trial.target.reduced:
            text = f"It meets the metric, but fails the numeric test by more than rounding explains: {numbers.reason}."
            result.notes.append(Note(text, Code.NUMERIC_FAULT))

    def _describe_changes(self, result: Result, scores: Scores, criterion: Criterion) -> None:
        assert self.recording
        rows = sorted(criterion.changes(scores.ours, scores.theirs).items(), key=lambda pair: -pair[1]["loss"])
        result.changed_items = [
            {"item": scores.items[position], "input": self.recording.sources[scores.items[position]]} | row
            for position, row in rows
        ]
        harm = Counter[int]()
        for position, row in rows:
            harm[scores.batches[position]] += max(row["loss"], 0)
        if result.code != Code.NOT_FINITE:
            result._worst_batches = [batch for batch, _ in harm.most_common()] or result._worst_batches
        remark = criterion.remark(scores.ours, scores.theirs)
        if remark and result.code == Code.METRIC_DROP:
            result.reason += f". {remark.rstrip('.')}"
        elif remark:
            result.notes.append(Note(remark, Code.TASK_REMARK))


def _notes_on_items_left_out(scores: Scores, calibrated_on: int) -> list[str]:
    notes: list[str] = []
    if calibrated_on and scores.items:
        text = f"It was calibrated on {calibrated_on:,} of the items, and judged on the other {len(scores.items):,}."
        notes.append(Note(text, Code.CALIBRATION))
    if scores.unanswered and scores.items:
        text = f"The reference is NaN on {scores.unanswered:,} of the items, so those were left out."
        notes.append(Note(text, Code.NO_EVIDENCE))
    return notes
