"""Experiments on a model and on pieces of it, inside a worker."""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Self

from workbench.backends.building import build_engine, calibrate
from workbench.backends.engines.engine import Engine
from workbench.backends.graph import Step, Values
from workbench.comparison.merged_models import in_halves
from workbench.core import progress
from workbench.core.codes import Code
from workbench.core.errors import WorkbenchError
from workbench.diagnosis.steps import Piece, Steps, only
from workbench.inputs.arguments import Sample
from workbench.judging.numeric import Deviation, Limits
from workbench.loaders.model import Model
from workbench.recipes.calibration import method_for
from workbench.workers import supervisor
from workbench.workers.worker import Outcome
from workbench.workloads.tensors.calls import outputs_of
from workbench.workloads.tensors.judge import Judge
from workbench.workloads.tensors.reference import run_reference
from workbench.workloads.tensors.workload import TensorWorkload
from workbench.workloads.trial import Trial
from workbench.workloads.worst_calls import ScoredData, WorstCalls


@dataclass
class Failure:
    """A build or a run that gave no outputs."""

    reason: str
    code: str = ""


def _engines(model: Model, workload: TensorWorkload | ScoredData, trial: Trial) -> list[Engine]:
    """Return the real engine, followed by its simulation if it hides a half type."""
    engine = build_engine(trial.backend, workload.plan(model, trial))
    twin = engine.simulation() if trial.target.reduced else None
    return [engine, twin] if twin else [engine]


def _outputs(model: Model, workload: TensorWorkload, trial: Trial, seed: int) -> list[list[Any]]:
    """Return the outputs of each engine."""
    engines = _engines(model, workload, trial)
    rounds = 4 if engines[0].optimises_itself and not trial.stateful else 1  # a fault may appear only once it is warm
    return [[outputs_of(engine, workload.samples, seed) for _ in range(rounds)][-1] for engine in engines]


def _runs_at_other_precision(model: Model, workload: TensorWorkload, trial: Trial) -> bool:
    engine, *simulated = _engines(model, workload, trial)
    outputs_of(engine, workload.samples[:1])
    return bool(engine.ran_as.caveat) and not (simulated and trial.target.half)


def _differs_on_data(model: Model, data: ScoredData, trial: Trial) -> list[bool]:
    return [data.differs(engine, trial) for engine in _engines(model, data, trial)]


@dataclass(frozen=True)
class SearchSetup:
    """What a search in a worker needs beside the model."""

    calls: WorstCalls
    trial: Trial
    isolated_timeout: float = 0  # If set, each experiment gets a process of its own and this many seconds.


@dataclass
class Experiments:
    model: Model
    workload: TensorWorkload  # the calls whose activations are looked at
    trial: Trial
    judge: Judge
    failing: int  # the index of the call that differs most
    data: ScoredData | None  # if a task or a dataset decides whether the whole model agrees
    isolated_timeout: float
    builds: int = 0
    _kept: dict[str, bool] = field(default_factory=dict)

    @classmethod
    def of(cls, model: Model, setup: SearchSetup) -> Self:
        calls = setup.calls
        workload = TensorWorkload(calls.samples, calibration=calls.calibration, identity=calls.identity)
        return cls(model, workload, setup.trial, calls.judge, calls.failing, calls.data, setup.isolated_timeout)

    @functools.cached_property
    def reference_device(self) -> str:
        """The device for the reference in experiments: the CPU, unless the model's code insists on the GPU."""
        if self.trial.device != "cpu":
            try:
                run_reference(self.model, self.judge.samples[:1], "cpu", thorough=False)
            except WorkbenchError:
                return self.trial.device
        return "cpu"

    def _attempt(
        self,
        function: Callable[..., Any],
        model: Model,
        workload: TensorWorkload | ScoredData,
        trial: Trial,
        *more: Any,
    ) -> Any:
        """Count a build, and return what the function returns, or a Failure if it raises or crashes."""
        self.builds += 1
        if self.isolated_timeout:
            settings = {"device": trial.device, "imports": trial.backend.imports(model, trial.precision)}
            task = supervisor.Task.of(
                function, model, workload, trial, *more, label="", timeout=self.isolated_timeout, **settings
            )
            outcome = supervisor.run(task)
        else:
            try:
                return function(model, workload, trial, *more)
            except Exception as error:
                outcome = Outcome.of(error)
        return Failure(outcome.reason, outcome.code) if outcome.failure else outcome.value

    def outputs(self, model: Model, workload: TensorWorkload, **changes: Any) -> list[Any] | Failure:
        """Return the outputs of the real engine, or of its simulation if the whole model is wrong there."""
        if isinstance(found := self._all_outputs(model, workload, **changes), Failure):
            return found
        return found[-1] if len(found) > 1 and self.is_wrong_when_simulated else found[0]

    @functools.cached_property
    def is_wrong_when_simulated(self) -> bool:
        wrong = self._wrong_by_engine()
        return not isinstance(wrong, Failure) and any(wrong[1:])

    def _all_outputs(self, model: Model, workload: TensorWorkload, **changes: Any) -> list[list[Any]] | Failure:
        # A random model is run on another seed, so that its random layer shows as the one that errs.
        return self._attempt(
            _outputs, model, workload, replace(self.trial, **changes), int(self.judge.reference.random)
        )

    def _wrong_by_engine(self, **changes: Any) -> list[bool] | Failure:
        """Say for the real engine and any simulation whether it differs, with these changes to the trial."""
        calibration = changes.pop("calibration", (self.data or self.workload).calibration)
        trial = replace(self.trial, **changes)
        if self.data:
            data = self.data.with_changes(calibration=calibration)
            return self._attempt(_differs_on_data, self.model, data, trial)
        workload = replace(self.workload, calibration=calibration)
        if isinstance(found := self._all_outputs(self.model, workload, **changes), Failure):
            return found
        return [
            any(self.judge.one(got, trial.precision, index).reason for index, got in enumerate(outputs))
            for outputs in found
        ]

    def agrees(self, **changes: Any) -> bool:
        wrong = self._wrong_by_engine(**changes)
        return not isinstance(wrong, Failure) and not any(wrong)

    def really_agrees(self, **changes: Any) -> bool:
        """Return whether it agrees at a precision that really ran or was simulated. Another may hide the fault."""
        trial = replace(self.trial, **changes)
        return self.agrees(**changes) and not self._attempt(_runs_at_other_precision, self.model, self.workload, trial)

    def agrees_keeping(self, layer: str) -> bool:
        if layer not in self._kept:
            self._kept[layer] = self.agrees(recipe=self.trial.recipe.raising([layer]))
        return self._kept[layer]

    def set_sqnr_threshold(self) -> float:
        """Set a numeric limit that ranks layers by their share in a metric's drop, and return the model's severity.

        The usual limit has nothing to do with the budget: it may be met already, or be out of reach.
        """
        outputs = self.outputs(self.model, self.workload)
        if isinstance(outputs, Failure):
            return math.inf
        found = self.judge.one(outputs[self.failing], self.trial.precision, self.failing)
        by_metric = self.data and self.data.has_metric
        if by_metric and math.isfinite(found.sqnr_db or math.inf) and (self.trial.target.reduced or not found.reason):
            self.judge = replace(self.judge, limits=Limits(min_sqnr_db=(found.sqnr_db or 0) + 6))
        return self.judge.one(outputs[self.failing], self.trial.precision, self.failing).severity

    def judge_against_own_reference(self, model: Model, samples: list[Sample]) -> Deviation:
        """Judge another model or other inputs against a reference of their own."""
        try:
            reference = run_reference(model, samples, self.reference_device)
        except Exception as error:
            return Deviation(str(error), math.inf)
        reference.weigh_evidence()
        if reference.unusable:
            return Deviation(reference.unusable, math.inf)
        outputs = self.outputs(model, TensorWorkload(samples))
        if isinstance(outputs, Failure):
            return Deviation(outputs.reason, math.inf)
        limits = (
            self.judge.limits if model.name == self.model.name else replace(self.judge.limits, accept=None, atol=None)
        )
        return Judge(samples, reference, limits).worst(outputs, self.trial.precision)

    @functools.cached_property
    def calibration(self) -> Any:
        """The whole model's ranges, which its pieces share."""
        given = self.workload.calibration
        if isinstance(given, list) and self.trial.target.calibrated:
            return calibrate(self.model, given, method=method_for(given))
        return given

    def run(self, piece: Piece) -> list[Values] | Failure:
        outputs = self.outputs(piece.model, TensorWorkload(piece.samples, calibration=self.calibration))
        # The layer may have been fused with another in the whole model, and have no range of its own.
        if isinstance(outputs, Failure) and outputs.code == Code.NO_CALIBRATION_RANGE:
            outputs = self.outputs(piece.model, TensorWorkload(piece.samples))
        return outputs if isinstance(outputs, Failure) else piece.keyed(outputs)

    def each_alone(self, level: Steps, steps: list[Step]) -> Iterator[tuple[Step, list[Values] | Failure]]:
        """Run every step on the reference's activations, in one build unless some cannot be built."""

        def attempt(group: list[Step]) -> list[Values] | Failure:
            progress.task(f"running {len(group)} layers alone")
            return self.run(level.piece([[step] for step in group]))

        for group, got in in_halves(attempt, steps, lambda got: not isinstance(got, Failure)):
            for step in group:
                yield step, got if isinstance(got, Failure) else only(got, step.keys)
