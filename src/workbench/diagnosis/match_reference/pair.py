"""A model beside its original, with the faults that have been found between them."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from workbench.backends.engines.engine import Engine
from workbench.backends.graph import Activations, Graph, Step
from workbench.core import trees
from workbench.core.errors import one_line
from workbench.core.precisions import precision_of
from workbench.core.recipe import ROOT
from workbench.diagnosis.experiments import Experiments, Failure
from workbench.diagnosis.match_reference import recording
from workbench.diagnosis.match_reference.matching import Matcher
from workbench.diagnosis.steps import Piece
from workbench.inputs.arguments import Sample
from workbench.judging.numeric import Deviation, worst
from workbench.loaders.model import Model
from workbench.reports.explanation import Layer
from workbench.workloads.tensors.calls import outputs_of
from workbench.workloads.tensors.reference import reference_engine

Outputs = dict[int, Any]  # by the index of the call


@dataclass
class Fault:
    cause: str
    what: str  # says what is wrong, and what to do about it
    before: list[str] = field(default_factory=list)  # lines of code that mend the dict `inputs`
    after: list[str] = field(default_factory=list)  # lines that mend the lists `outputs` and `reference`
    step: Step = field(default_factory=lambda: Step(ROOT, "", []))
    layers: list[Layer] = field(default_factory=list)  # for a fault in a layer
    piece: Piece | None = None  # the smallest piece that shows the fault
    extra_steps: dict[int, int] = field(default_factory=dict)  # each output with a step too many -> the reference's
    tried: bool = False  # `what` already says what was tried


def as_subject(name: str) -> str:
    """Return a side's name for the start of a sentence. A file's or a function's own name keeps its spelling."""
    return f"The {name.removeprefix('the ')}" if name.startswith("the ") else name


def with_inputs_mended(sample: Sample, faults: Sequence[Fault]) -> Sample:
    """Run the remedy's own lines on the inputs, so that what the user reads is what was tried."""
    scope: dict[str, Any] = {"torch": torch, "inputs": trees.tensors(sample.inputs)}
    exec("\n".join(line for fault in faults for line in fault.before), scope)
    return replace(sample, inputs=trees.with_tensors(sample.inputs, scope["inputs"].values()))


@dataclass(frozen=True)
class Original:
    """The model that was passed as `reference=`, with the calls as it takes them."""

    model: Model
    samples: list[Sample]


class Pair:
    """The model runs on its own runtime with no optimiser, so that a backend's faults do not come into it."""

    def __init__(self, experiments: Experiments, original: Original | None) -> None:
        self.experiments, self.model, self.judge = experiments, experiments.model, experiments.judge
        self.other = original.model if original else None
        self.their_samples = original.samples if original else []
        self.name, self.their_name = self.model.name, self.other.name if self.other else "the reference"
        if self.name == self.their_name:
            self.their_name = f"the original {self.their_name}"
        self.failing, self.faults = experiments.failing, list[Fault]()
        self.holds = precision_of(self.model.holds)
        self.notes: list[str] = []
        self._engine: tuple[Model, Engine] | None = None
        self._outputs: dict[tuple[Any, ...], Outputs | Failure] = {}
        self.limits = experiments.trial.precision  # a fault must show at the precision that was asked for
        self.numeric_limits = replace(self.judge.limits, accept=None)  # for one output alone
        if not isinstance(self.outputs(), Failure) and (found := self.verdict()).reason:
            self.failing = found.index

    @property
    def sample(self) -> Sample:
        """The failing call, with the faults in its inputs mended."""
        return with_inputs_mended(self.judge.samples[self.failing], self.faults)

    def add(self, fault: Fault) -> None:
        if fault.before:
            vars(self).pop("ours", None)
        same = next((x for x in self.faults if x.cause == fault.cause and x.before and fault.before), None)
        if same:
            same.what, same.before = f"{same.what} {fault.what}", same.before + fault.before
        else:
            self.faults.append(fault)

    def run(self, samples: list[Sample]) -> list[Any] | Failure:
        try:
            if not self._engine or self._engine[0] is not self.model or self.experiments.trial.stateful:
                self._engine = self.model, reference_engine(self.model, samples, "cpu")
            return outputs_of(self._engine[1], samples)
        except Exception as error:
            return Failure(one_line(error))

    def run_reference(self, samples: list[Sample]) -> list[Any]:
        return outputs_of(self._their_engine, samples)

    @functools.cached_property
    def _their_engine(self) -> Engine:
        assert self.other
        return reference_engine(self.other, self.their_samples, "cpu")

    def outputs(self, *more: Fault) -> Outputs | Failure:
        """Return the model's outputs on every call, with the inputs mended."""
        faults = [*self.faults, *more]
        if (key := (self.model, *(line for fault in faults for line in fault.before))) not in self._outputs:
            got = self.run([with_inputs_mended(sample, faults) for sample in self.judge.samples])
            self._outputs = {old: x for old, x in self._outputs.items() if old == key[: len(old)]}  # no failed attempts
            self._outputs[key] = got if isinstance(got, Failure) else dict(enumerate(got))
        return self._outputs[key]

    def verdict(
        self, outputs: Outputs | Failure | None = None, faults: Sequence[Fault] = (), at: str = ""
    ) -> Deviation:
        """Judge the outputs once the faults' `after` lines have run. The limits are the file's own, or `at`'s."""
        outputs = self.outputs() if outputs is None else outputs
        if isinstance(outputs, Failure):
            return Deviation(outputs.reason, math.inf)
        lines = "\n".join(line for fault in faults for line in fault.after)
        return worst([self._judge_call(index, got, lines, at or self.holds.name) for index, got in outputs.items()])

    def _judge_call(self, index: int, got: Any, lines: str, precision: str) -> Deviation:
        want = self.judge.reference.outputs[index]
        ours, theirs = (list(trees.tensors(side).values()) for side in (got, want))
        inputs = trees.tensors(self.judge.samples[index].inputs)
        exec(lines, {"torch": torch, "inputs": inputs, "outputs": ours, "reference": theirs})
        return self.judge.one(trees.with_tensors(got, ours), precision, index, trees.with_tensors(want, theirs))

    @functools.cached_property
    def ours(self) -> Graph | None:
        try:
            return recording.graph_of(self.model, self.sample, lambda x: self.judge.one(x, self.limits, self.failing))
        except Exception as error:
            self.notes.append(f"The layers of {self.model.name} could not be read: {one_line(error, 200)}")
            return None

    @functools.cached_property
    def theirs(self) -> Activations | None:
        if self.other is None:
            self.notes.append("Expected outputs say nothing about the layers: pass reference= to have them compared.")
            return None
        try:
            return recording.record(self.other, self.their_samples[self.failing])
        except Exception as error:
            self.notes.append(f"The layers of {self.their_name} could not be read: {one_line(error, 200)}")
            return None

    @functools.cached_property
    def matcher(self) -> Matcher:
        assert self.other and self.theirs
        coarser = max(self.holds, precision_of(self.other.holds), key=lambda x: x.slice_tolerance)
        return Matcher(self.theirs.values[0], coarser)
