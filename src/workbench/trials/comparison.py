"""A comparison of forward passes: on plain inputs, or on a dataset."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from workbench.backends import registry
from workbench.convert.calibration import resolve
from workbench.core import trees
from workbench.core.codes import Code, Note, code_of
from workbench.core.errors import InputError, WorkbenchError, one_line
from workbench.core.precisions import precision_of
from workbench.core.spool import Spool
from workbench.inputs.arguments import Sample, as_list, described, for_other_model
from workbench.inputs.datasets.base import Dataset
from workbench.inputs.datasets.recording import preparer_for
from workbench.judging.evidence import NOT_HELD_OUT
from workbench.judging.verdict import Limits
from workbench.loaders.model import Model
from workbench.reports.result import Result
from workbench.trials.base_comparison import BaseComparison
from workbench.trials.data import Data
from workbench.trials.evaluation import Evaluation
from workbench.trials.judge import Judge
from workbench.trials.reference import UNCHECKED_STATE, Reference, keeps_state, run_on_data, run_reference
from workbench.trials.settings import Settings
from workbench.trials.trial import Run, run_trial
from workbench.trials.workload import Trial, Workload
from workbench.workers import supervisor
from workbench.workers.worker import Outcome


class Comparison(BaseComparison):
    def __init__(self, model: Any, inputs: Any, settings: Settings) -> None:
        super().__init__(model, settings)
        if settings.max_kl is not None:
            raise WorkbenchError("max_kl is for decoding: pass wb.inputs.prompts(texts, model) as the inputs.")
        reference, expected = settings.reference, settings.expected
        self.limits = Limits(settings.tolerance, settings.atol, settings.min_sqnr_db, settings.accept)
        self.data = Data(self.model, self.other, inputs, settings)
        self.notes += self.data.notes
        self._dataset = inputs if isinstance(inputs, Dataset) else None
        self.streams = self.data.streams
        self.runtime_refuses = False  # inputs that fit the file and have expected outputs, even with no optimisation
        self._reference_device = self.device
        if self.model.obstacle:
            return
        self.notes += [
            Note(f"About the reference: {x}", code_of(x)) for x in (self.other.notes() if self.other else ())
        ]
        if precision_of(self.model.holds).reduced and reference is None and expected is None:
            advice = (
                f"This {self.model.holds} file is its own reference. Pass reference= to hold it to its source model."
            )
            self.notes.append(Note(advice, Code.OWN_REFERENCE))
        self.calibration = resolve(settings.calibration, self.model, self.other)
        if expected is not None:
            self.expected = trees.to_host(as_list(expected, "expected"))
            if len(self.expected) != len(self.samples):
                raise InputError(
                    f"expected needs one entry for each of the {len(self.samples)} calls (inputs, then more_inputs), "
                    f"and has {len(self.expected)}. Several outputs of one call go together: expected=[(a, b)]."
                )

    @property
    def samples(self) -> list[Sample]:
        return self.data.samples

    @property
    def can_calibrate(self) -> bool:
        return self.calibration is not None or self.data.streams

    @property
    def preparer(self) -> Model:
        return preparer_for(self._dataset, self.model, self.other)

    def for_reference(self, samples: list[Sample]) -> list[Sample]:
        """The inputs as the reference takes them, if it is another model."""
        try:
            return [replace(x, inputs=for_other_model(self.other, x)) if self.other else x for x in samples]
        except InputError as error:
            raise InputError(
                f"The reference {self.other and self.other.name} does not take these inputs. {error}"
            ) from None

    def on_reference(self, function: Callable[..., Any], samples: list[Sample], *more: Any) -> Outcome:
        (frozen, identity), model = self._frozen_reference, self.other or self.model
        arguments = frozen, self.for_reference(samples), self._reference_device, identity, *more
        if precision_of(precision := self.settings.reference_precision).reduced:
            function = functools.partial(function, precision=precision)
        task = self.task("the reference", function, *arguments, imports=registry.native(model).imports(model, "fp32"))
        return self.run_reference_task(task)

    def _run_reference(self) -> Outcome:
        """On the device, or else on the CPU, where a bad index is an error that leaves the process usable."""
        first = self.on_reference(run_reference, self.samples)
        if self.device == "cpu" or first.code != Code.GPU_ERROR:
            return first
        self._reference_device = "cpu"
        if (second := self.on_reference(run_reference, self.samples)).code == Code.GPU_ERROR:
            return first
        moved = f"The reference ran on the CPU, since it failed on the GPU: {one_line(first.reason, 200)}"
        self.notes.append(Note(moved, Code.REFERENCE_ON_CPU))
        return second

    @functools.cached_property
    def judge(self) -> Judge:
        model = self.other or self.model
        outcome = self._run_reference()
        reference = outcome.value or Reference.that_failed(outcome.reason)
        if self.expected is not None:  # the model's own run only tells whether it is random, and how noisy
            self.runtime_refuses = model.kind == "onnx" and outcome.status == "failed" and not outcome.crashed
            reference = reference.with_outputs(self.expected)
            reference.stateful |= bool(model.device) and model.declares_state is None  # nothing can tell
        else:
            self._check_reference(outcome)
        if self.other:
            reference.name = f"{model.name} ({reference.name})"
        if not self.is_own_reference and not reference.stateful and self._keeps_state():
            reference.stateful = True
            reference.notes += [UNCHECKED_STATE] * (len(self.samples) == 1)
        for outputs in reference.outputs[:1]:
            self.data.focus.require(outputs)
        if not self.data.streams:  # a few batches of a dataset may well hold nothing
            reference.weigh_evidence(self.data.focus)
        self.notes += reference.notes
        for label, why in reference.rejected.items():
            self.notes.append(Note(f"Skipped {label}, which the reference rejects: {why}", Code.SKIPPED_INPUT))
        self.data.without(reference.rejected)
        # A number of outputs that depends on the inputs is part of the answer.
        if not self.is_own_reference and len({len(trees.leaves(outputs)) for outputs in reference.outputs}) == 1:
            lone = next(iter(getattr(self.model, "output_names", ())), "")
            partly = self.model.is_engine or model.is_engine
            self.data.focus = replace(self.data.focus, partly=partly, lone_output=lone)
        embeddings = "embedding" in (self.model.task, model.task)
        return Judge(self.samples, reference, self.limits, not self.is_own_reference, embeddings, self.data.focus)

    def judge_of(self, trial: Trial) -> Judge:
        """Return the judge, told which items this trial's build is calibrated on."""
        return replace(self.judge, focus=replace(self.judge.focus, calibrated_on=self.workload.calibrated_on(trial)))

    def _keeps_state(self) -> bool:
        """Of a model that is judged against something else. One without state is checked again once warm."""
        if self.model.stateless or self.model.device:  # a compiled file could differ from itself through a fault
            return bool(self.model.declares_state)
        if not self.other or self.failure:
            return False
        frozen, identity = self.frozen
        imports = registry.native(self.model).imports(self.model, "fp32")
        task = self.task("the model", keeps_state, frozen, self.samples[:1], self.device, identity, imports=imports)
        return bool(supervisor.run(task, self.executor).value)

    @functools.cached_property
    def workload(self) -> Workload:
        workload, data = Workload(self.judge.samples, self.calibration, self.frozen[1], holds_out=True), self.data
        if data.recording and not self.judge.reference.unusable and not self.failure:
            workload.evaluation, workload.streams = self._evaluation(data.recording.batches), data.streams
            workload.spare_batches = data.recording.calibration_batches if data.streams else []
        return workload

    def _evaluation(self, batches: Spool) -> Evaluation:
        """With the reference's answers on every batch."""
        reference, data, noise = self.judge.reference, self.data, dict[str, float]()
        for path, level in (item for call in reference.noise for item in call.items()):
            noise[path] = max(level, noise.get(path, 0.0))
        if data.criterion:
            data.criterion.learn(reference.outputs)
        rules = data.criterion, self.settings.max_drop, self.limits, data.focus
        evaluation = Evaluation(batches, *rules, noise, self.judge.external)
        if not data.streams:
            evaluation.record_reference(lambda index, _: reference.outputs[index])
            return evaluation
        outcome = self.on_reference(run_on_data, self.samples, evaluation, self.other is not None)
        self._check_reference(outcome)
        evaluation.expected, reference.blank = outcome.value or (evaluation.expected, "")
        return evaluation

    def _result(self, trial: Trial, outcome: Outcome) -> Result:
        if self.runtime_refuses and outcome.status == "failed" and trial.backend is registry.native(self.model):
            outcome.status = "unsupported"
        judge = self.judge_of(trial)
        result = judge.result(trial, outcome)
        if not outcome.status and outcome.value.scores:
            self._conclude(result, outcome.value, trial)
        elif result.code == Code.OUT_OF_TOLERANCE and self.limits == Limits() and self._is_as_published(trial):
            self.judge.allow_for_checkpoint(result, trial, self._as_published(trial, outcome))
        elif result.status == "agrees" and not any(_has_unseen_items(judge, sample) for sample in self.samples):
            result.status, result.reason, result.code = "unchecked", str(NOT_HELD_OUT), NOT_HELD_OUT.code
        if self.other and (result.code == Code.MISMATCHED_OUTPUTS or self.data.misfit and outcome.status):
            result.reason = f"{result.reason.rstrip('.')}. wb.explain looks for a step that only one side has"
        return result

    def _conclude(self, result: Result, run: Run, trial: Trial) -> None:
        assert run.scores
        self.data.conclude(result, run.scores, self.workload, trial)
        if result.status != "differs" and (moved := self.judge.changes_when_warm(run, trial.precision)):
            result.status, result.reason, result.code = "differs", moved, Code.CHANGES_WHEN_WARM
        elif result.status != "differs" and (blank := self.judge.reference.blank):
            result.status, result.reason, result.code = "unchecked", str(blank), code_of(blank)

    def _trial_task(self, trial: Trial) -> supervisor.Task:
        reference = self.judge.reference
        trial = replace(trial, stateful=reference.stateful or bool(reference.unusable))
        trial = replace(trial, scored_already=self._is_the_reference(trial))
        return self.task_on(trial, trial.label, run_trial)

    @property
    def _reference_name(self) -> str:
        return self.judge.reference.name if "judge" in vars(self) else "none"

    @property
    def _items_fingerprint(self) -> str | None:
        return self.data.recording.items_fingerprint if self.data.recording else None

    def _described(self) -> tuple[dict[str, dict[str, str]], str | None, str | None]:
        inputs = {sample.label: described(sample.inputs) for sample in self.samples}
        return inputs, self.data.fingerprint, self.data.criterion.name if self.data.criterion else None


def _has_unseen_items(judge: Judge, sample: Sample) -> bool:
    return not judge.focus.calibrated_on or any(judge.focus.on(sample.inputs).unseen)
