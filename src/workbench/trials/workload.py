"""The calls that a trial makes: a few examples for the build, and perhaps a stream of data to be judged on."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from workbench.backends import registry
from workbench.backends.base import Backend
from workbench.backends.building import build_engine
from workbench.convert.calibration import items_of
from workbench.convert.plan import Plan
from workbench.core.precisions import AS_IS, Precision, precision_of
from workbench.engines.engine import Engine
from workbench.inputs import held_out
from workbench.inputs.arguments import Sample
from workbench.loaders.model import Model
from workbench.trials.evaluation import Evaluation


@dataclass(frozen=True)
class Trial:
    backend: Backend
    precision: str  # whose limits apply
    device: str
    options: dict[str, bool] = field(default_factory=dict)
    keep: tuple[str, ...] = ()  # layers that stay in fp32, or at 8 bits among 4-bit ones
    fp32_output_layers: tuple[str, ...] = ()
    timing: bool = False
    stateful: bool = True  # unless the reference has shown otherwise
    batches: tuple[int, ...] | None = None  # of the data, if not all are to be judged
    scored_already: bool = False  # it is the reference, which has been through the data
    unchanged: bool = False  # as_is was asked for, so nothing is converted
    threads: int | None = None  # if not the comparison's
    briefly: bool = False  # a rough timing will do

    @property
    def asked(self) -> str:
        return AS_IS.name if self.unchanged else self.precision

    @property
    def label(self) -> str:
        return f"{self.backend.name} {self.asked}"

    @property
    def target(self) -> Precision:
        return precision_of(self.precision)

    def is_reference(self, model: Model) -> bool:
        built_at = registry.conversion(self.backend, model, self.asked)
        return self.backend.is_reference(model) and not precision_of(built_at).reduced


@dataclass
class Workload:
    samples: list[Sample]  # the build sees these, their outputs are kept, and the first is timed
    calibration: Any = None
    identity: str = ""  # the model's fingerprint
    evaluation: Evaluation | None = None
    streams: bool = False  # the evaluation's batches are a dataset's, and not the samples
    spare_batches: list[int] = field(default_factory=list)  # to calibrate on, if there is no calibration
    holds_out: bool = False  # with neither of those, a calibration leaves some of the samples' items out

    def set_aside(self, trial: Trial) -> list[int]:
        """The batches that this trial calibrates on, and so is not judged on."""
        return self.spare_batches if precision_of(trial.asked).calibrated and self.calibration is None else []

    def judged(self, trial: Trial) -> list[int]:
        assert self.evaluation
        batches = range(len(self.evaluation.batches)) if trial.batches is None else trial.batches
        return sorted({*batches} - {*self.set_aside(trial)})

    def calibration_for(self, trial: Trial) -> Any:
        if self.evaluation and (batches := self.set_aside(trial)):
            return [self.evaluation.batches[index].inputs for index in batches]
        if self.calibration is None and self.holds_out and precision_of(trial.asked).calibrated:
            return held_out.part_for_calibration([sample.inputs for sample in self.samples])
        return self.calibration

    def calibrated_on(self, trial: Trial) -> frozenset[int]:
        """Return the digests of the items that this trial's build sees, which cannot show that it agrees."""
        calibration = self.calibration_for(trial) if precision_of(trial.asked).calibrated else None
        return frozenset() if calibration is None else items_of(calibration)

    def plan(self, model: Model, trial: Trial) -> Plan:
        inputs, calibration = [sample.inputs for sample in self.samples], self.calibration_for(trial)
        layers = trial.keep, trial.fp32_output_layers
        return Plan(model, inputs, trial.asked, trial.device, calibration, {**trial.options}, *layers, self.identity)

    def build(self, model: Model, trial: Trial) -> Engine:
        return build_engine(trial.backend, self.plan(model, trial))

    def timed_call(self, engine: Engine) -> Callable[[], object]:
        inputs = engine._as_engine_inputs(self.samples[0].inputs)
        if list(inputs) == engine._plan.model.positional_names(len(inputs))[: len(inputs)]:
            return functools.partial(engine, *inputs.values())
        return functools.partial(engine, **inputs)
