"""Experiments on a model and on pieces of it, inside a worker."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from workbench.backends.building import build_engine, calibrate
from workbench.core import progress
from workbench.core.codes import Code
from workbench.core.errors import WorkbenchError
from workbench.diagnosis.steps import Piece, Step, Steps, Values, only
from workbench.inputs.arguments import Sample
from workbench.judging.verdict import Verdict
from workbench.loaders.model import Model
from workbench.trials.bundle import in_halves
from workbench.trials.judge import Judge
from workbench.trials.reference import run_reference
from workbench.trials.trial import Subject, Trial, outputs_of
from workbench.workers import supervisor
from workbench.workers.worker import Outcome


@dataclass
class Failure:
    """A build or a run that gave no outputs."""

    reason: str
    code: str = ""


def _outputs(model: Model, subject: Subject, trial: Trial, seed: int) -> list[Any]:
    engine = build_engine(trial.backend, subject.plan(model, trial))
    for _ in range(
        1 if trial.stateful or not engine._optimises_itself else 4
    ):  # a fault may appear only once it is warm
        outputs = outputs_of(engine, subject.samples, seed)
    return outputs


@dataclass
class Experiments:
    model: Model
    subject: Subject
    trial: Trial
    judge: Judge
    isolate: float = 0  # if the model or a piece crashes or hangs: seconds for each experiment, in a process of its own
    builds: int = 0

    @functools.cached_property
    def reference_device(self) -> str:
        """Where the reference runs in experiments: on the CPU, unless the model's code insists on the GPU."""
        if self.trial.device != "cpu":
            try:
                run_reference(self.model, self.judge.samples[:1], "cpu", thorough=False)
            except WorkbenchError:
                return self.trial.device
        return "cpu"

    def outputs(self, model: Model, subject: Subject, **changes: Any) -> list[Any] | Failure:
        self.builds += 1
        # A random model is run on another seed, so that its random layer shows as the one that errs.
        arguments = model, subject, replace(self.trial, **changes), int(self.judge.reference.random)
        if self.isolate:
            device, imports = self.trial.device, self.trial.backend.imports(model, self.trial.precision)
            task = supervisor.Task.of(
                _outputs, *arguments, label="", device=device, timeout=self.isolate, imports=imports
            )
            outcome = supervisor.run(task)
            return Failure(outcome.reason, outcome.code) if outcome.status else outcome.value
        try:
            return _outputs(*arguments)
        except Exception as error:
            outcome = Outcome.of(error)
            return Failure(outcome.reason, outcome.code)

    def agrees(self, **changes: Any) -> bool:
        """Does the whole model agree, with these changes to the trial?"""
        subject = replace(self.subject, calibration=changes.pop("calibration", self.subject.calibration))
        outputs = self.outputs(self.model, subject, **changes)
        precision = changes.get("precision", self.trial.precision)
        return not isinstance(outputs, Failure) and not self.judge.verdict(outputs, precision).reason

    def judge_against_own_reference(self, model: Model, samples: list[Sample], **changes: Any) -> Verdict:
        """The verdict on another model or other inputs, against a reference of their own."""
        try:
            reference = run_reference(model, samples, self.reference_device)
        except Exception as error:
            return Verdict(str(error), float("inf"))
        reference.weigh_evidence()
        outputs = (
            Failure(reference.unusable) if reference.unusable else self.outputs(model, Subject(samples), **changes)
        )
        if isinstance(outputs, Failure):
            return Verdict(outputs.reason, float("inf"))
        limits = (
            self.judge.limits if model.name == self.model.name else replace(self.judge.limits, accept=None, atol=None)
        )
        return Judge(samples, reference, limits).verdict(outputs, self.trial.precision)

    @functools.cached_property
    def calibration(self) -> Any:
        """The whole model's ranges, which its pieces share."""
        given = self.subject.calibration
        return calibrate(self.model, given) if isinstance(given, list) and self.trial.target.calibrated else given

    def run(self, piece: Piece) -> list[Values] | Failure:
        outputs = self.outputs(piece.model, Subject(piece.samples, self.calibration))
        if (
            isinstance(outputs, Failure) and outputs.code == Code.NO_CALIBRATION_RANGE
        ):  # it was fused in the whole model
            outputs = self.outputs(piece.model, Subject(piece.samples))
        return outputs if isinstance(outputs, Failure) else piece.keyed(outputs)

    def each_alone(self, level: Steps, steps: list[Step]) -> Iterator[tuple[Step, list[Values] | Failure]]:
        """Every step on the reference's activations, in one build unless some cannot be built."""

        def attempt(group: list[Step]) -> list[Values] | Failure:
            progress.task(f"running {len(group)} layers alone")
            return self.run(level.piece([[step] for step in group]))

        for group, got in in_halves(attempt, steps, lambda got: not isinstance(got, Failure)):
            for step in group:
                yield step, got if isinstance(got, Failure) else only(got, step.keys)
