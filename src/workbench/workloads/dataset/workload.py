"""Batches that are scored one by one in the worker. A few of them are the samples that the build sees."""

import copy
from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, Self

from workbench.backends.engines.engine import Engine
from workbench.core.codes import Code, Note
from workbench.core.disk_list import DiskList
from workbench.core.errors import WorkbenchError
from workbench.core.signature import Inputs
from workbench.core.tasks import DataNeeds
from workbench.inputs import held_out
from workbench.inputs.arguments import Sample
from workbench.inputs.datasets.base import Dataset
from workbench.inputs.datasets.recording import Recording, preparer_for, record
from workbench.judging.tasks.choice import criterion_for
from workbench.judging.tasks.criterion import Criterion
from workbench.judging.verdict import Evidence, present
from workbench.loaders.model import Model
from workbench.recipes.calibration import resolve
from workbench.reports.result import Result
from workbench.workloads.base import AsPublished, Description, Items
from workbench.workloads.dataset.evaluation import Evaluation, Scores
from workbench.workloads.dataset.figures import with_scores
from workbench.workloads.dataset.reference import run_on_data
from workbench.workloads.setup import Setup, check_reference
from workbench.workloads.tensors.calls import call, outputs_of
from workbench.workloads.tensors.judge import Outputs
from workbench.workloads.tensors.reference import run_reference
from workbench.workloads.tensors.workload import NEEDS_A_TASK, TensorWorkload
from workbench.workloads.trial import Trial
from workbench.workloads.worst_calls import WorstCalls


@dataclass
class DatasetWorkload(TensorWorkload):
    """Plain inputs with a task are a dataset too, whose batches are the samples. It does not `stream` then."""

    recording: Recording = field(default_factory=Recording)
    evaluation: Evaluation | None = None  # once the reference has been through the data
    criterion: Criterion | None = None  # without one, the numeric test decides on every batch
    dataset: Dataset | None = None  # only the user's process has it
    searched_batches: frozenset[int] = frozenset()  # a search has seen all their items, so they need not run
    filled_up: dict[str, int] = field(default_factory=dict)  # for a sample that repeats its items, how many it has

    @classmethod
    def of(cls, setup: Setup, inputs: Any) -> Self:
        workload = super().of(setup, inputs)
        workload._choose_task(setup, setup.settings.task)
        return workload

    @classmethod
    def of_dataset(cls, setup: Setup, dataset: Dataset) -> Self:
        workload, settings, model, other = cls._without_inputs(setup), setup.settings, setup.model, setup.other
        workload.dataset, workload.streams = dataset, True
        task: Any = settings.task
        if task is None and (brought := model.task or setup.original.task):
            task = criterion_for(brought).task_for(dataset)
        if task is not None:
            workload._choose_task(setup, task)
        elif settings.max_drop is not None:
            raise WorkbenchError(NEEDS_A_TASK)
        if settings.more_inputs or settings.expected is not None:
            raise WorkbenchError("more_inputs and expected go with plain inputs, and not with a dataset.")
        criterion = workload.criterion
        with dataset.advising():
            recording = record(dataset, model, criterion.needs if criterion else DataNeeds(), other)
        workload.recording = recording
        workload.samples, workload.notes = recording.examples, list(recording.notes)
        if criterion:
            criterion.class_names = dataset.class_names(workload.preparer(setup))
        workload.calibration = resolve(settings.calibration, model, other)
        return workload

    def _choose_task(self, setup: Setup, task: Any) -> None:
        self.criterion = criterion_for(task)
        self.criterion.focus = self.focus
        self.criterion.class_names = setup.model.class_names or setup.original.class_names
        self.criterion.follow(self.preparer(setup))

    def describe(self) -> Description:
        task = self.criterion.name if self.criterion else None
        return replace(super().describe(), items_fingerprint=self.recording.items_fingerprint or None, task=task)

    def _fingerprint(self) -> str | None:
        return self.recording.fingerprint if self.streams else super()._fingerprint()

    def preparer(self, setup: Setup) -> Model:
        return preparer_for(self.dataset, setup.model, setup.other)

    def in_batches_of(self, size: int) -> tuple[Any, list[Any], list[str]]:
        if self.dataset is None:
            return super().in_batches_of(size)
        resized = copy.copy(self.dataset)
        resized.batch_size = size
        return resized, [], []

    def item_keys(self) -> list[Sequence[Hashable]]:
        return self.recording.item_keys() if self.streams else super().item_keys()

    def _inputs_of(self, items: Items) -> list[Inputs]:
        if not self.streams:
            return super()._inputs_of(items)
        return [held_out.filled_with(self.recording.batches[number].inputs, rows) for number, rows in items.items()]

    def only(self, items: Items) -> Self:
        """A stream's samples stay, so that the builds are the same. They are not scored."""
        if self.streams:
            return replace(self, recording=self.recording.only(items), notes=[])
        counts = {self.samples[number].label: len(rows) for number, rows in items.items() if self.expected is None}
        return replace(super().only(items), filled_up=counts)

    def without(self, items: Items) -> Self:
        whole = (number for number, rows in items.items() if self.streams and len(rows) == self.count_items([number]))
        return replace(super().without(items), searched_batches=frozenset(whole))

    def reference(self, setup: Setup) -> None:
        with self.dataset.advising() if self.dataset is not None else nullcontext():
            super().reference(setup)
        assert self.numeric and self.runs
        reference, noise = self.numeric.reference, dict[str, float]()
        if not self.streams:
            self.recording = Recording.of_samples(self.samples, self.filled_up)
        elif not self.criterion and self.recording.batches[0].labels is not None:
            self.notes.append(Note("The labels are not used, since no task is named: pass task=.", Code.NO_TASK))
        if reference.unusable:
            return
        for path, level in (item for levels in reference.noise for item in levels.items()):
            noise[path] = max(level, noise.get(path, 0.0))
        if self.criterion:
            self.criterion.learn(reference.outputs)
        rules = self.criterion, setup.settings.max_drop, self.limits, self.focus
        self.evaluation = Evaluation(self.recording.batches, *rules, noise, self.numeric.external)
        self.evaluation.groups, self.evaluation.skipped = self.recording.groups, self.searched_batches
        if not self.streams:
            self.evaluation.record_reference(lambda index, _: reference.outputs[index])
            return
        outcome = self.runs.run(run_on_data, self.samples, self.evaluation, setup.other is not None)
        check_reference(outcome)
        self.evaluation.expected, reference.blank = outcome.value or (DiskList(), "")

    def for_workers(self) -> Self:
        recording = replace(self.recording, sources=[], groups=[], examples=[])
        return replace(super().for_workers(), recording=recording, dataset=None)

    def set_aside(self, trial: Trial) -> list[int]:
        """Return the batches that this trial calibrates on, and so is not judged on."""
        needs_batches = self.streams and self.calibration is None and trial.built_with.needs_calibration
        return self.recording.calibration_batches if needs_batches else []

    def judged(self, trial: Trial) -> list[int]:
        batches = range(len(self.recording.counts)) if trial.batches is None else trial.batches
        return sorted({*batches} - {*self.set_aside(trial)} - self.searched_batches)

    def count_items(self, batches: Sequence[int]) -> int:
        return sum(self.recording.counts[index] for index in batches)

    def calibration_for(self, trial: Trial) -> Any:
        return self.recording.inputs_of(self.set_aside(trial)) or super().calibration_for(trial)

    def run(self, engine: Engine, trial: Trial, built: Callable[[], None] = lambda: None) -> Outputs:
        outputs = super().run(engine, trial, built)
        return replace(outputs, scores=self.scores(engine, trial, outputs.first) if self.evaluation else None)

    def scores(self, engine: Engine, trial: Trial, on_samples: list[Any]) -> Scores:
        """Score the trial's batches. The engine has just given `on_samples` for the samples."""
        assert self.evaluation

        def outputs(index: int, sample: Sample) -> Any:
            return call(engine, sample) if self.streams else on_samples[index]

        batches, seen = self.judged(trial), self.calibrated_on(trial)
        return self.evaluation.score(None if trial.equals_reference else outputs, trial.precision, batches, seen)

    def judge(self, trial: Trial, observed: Outputs, as_published: AsPublished | None = None) -> Evidence:
        """The scores on all the data decide. The samples give the outputs to show, and the check once warm."""
        judge = self.judge_of(trial)
        on_samples = judge.evidence(observed, trial.precision)
        if not self.evaluation:
            return on_samples
        calibrated_on = 0 if self.searched else observed.scores.calibrated_on + self.count_items(self.set_aside(trial))
        evidence = with_scores(on_samples, observed.scores, self.evaluation, self.recording, trial, calibrated_on)
        faults = (*evidence.faults, *present(judge.change_when_warm(observed, trial.precision)))
        doubts = (*present(judge.reference.blank), *evidence.doubts)
        return self._pointing_to_explain(replace(evidence, faults=faults, doubts=doubts))

    @property
    def has_metric(self) -> bool:
        return bool(self.evaluation and self.evaluation.criterion)

    def with_changes(self, **changes: Any) -> Self:
        return replace(self, **changes)

    def differs(self, engine: Engine, trial: Trial) -> bool:
        assert self.evaluation
        return bool(self.evaluation.evidence(self.scores(engine, trial, outputs_of(engine, self.samples))).faults)

    def worst_calls(self, setup: Setup, trial: Trial, result: Result) -> WorstCalls:
        """A search needs every activation, so of a stream it gets only the batch that lost most."""
        found = super().worst_calls(setup, trial, result)
        found = replace(found, data=self.for_workers() if self.evaluation else None)
        if not self.streams or not result.worst_batches:
            return found
        assert self.runs
        batch = self.recording.batches[found.failing]
        samples = [Sample(batch.name, batch.inputs, table=batch.table)]
        if trial.stateful:  # State shows only after an earlier call.
            earlier = self.recording.batches[max(found.failing - 1, 0)]
            samples.insert(0, Sample(f"the call before {batch.name}", earlier.inputs, table=earlier.table))
        if (outcome := self.runs.run(run_reference, samples)).failure:
            raise WorkbenchError(f"The reference failed on {batch.name}: {outcome.reason}")
        judge = replace(found.judge, samples=samples, reference=outcome.value)
        return replace(found, judge=judge, failing=len(samples) - 1, samples=samples)
