"""A stream, in which each side gets its own earlier outputs, so that errors add up as they would in production."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from workbench.backends.engines.engine import Engine
from workbench.core import trees
from workbench.core.codes import Code, Note
from workbench.core.errors import InputError, WorkbenchError
from workbench.core.fingerprint import known_fingerprint
from workbench.inputs.arguments import Sample, sample, samples
from workbench.judging.verdict import Evidence
from workbench.loaders.model import Model
from workbench.reports.result import Result
from workbench.workloads.base import AsPublished, Checks
from workbench.workloads.feedback.reference import Stream
from workbench.workloads.feedback.wiring import Wiring
from workbench.workloads.setup import Setup, check_reference
from workbench.workloads.tensors import checks
from workbench.workloads.tensors.calls import outputs_of
from workbench.workloads.tensors.judge import Outputs
from workbench.workloads.tensors.workload import TensorWorkload
from workbench.workloads.trial import Trial
from workbench.workloads.worst_calls import WorstCalls


@dataclass(frozen=True, kw_only=True)
class StreamCalls(WorstCalls):
    stream: Stream


@dataclass
class FeedbackWorkload(TensorWorkload):
    """Once the reference has run, the samples hold its state. Builds and calibration see that, and trials do not."""

    wiring: Wiring = Wiring({}, None, "")

    def _take_inputs(self, setup: Setup, inputs: Any) -> None:
        model, later = setup.model, setup.settings.more_inputs
        if not later:
            raise InputError("feedback gives outputs to later calls: pass those as more_inputs.")
        first = sample(model, inputs, "inputs").inputs
        self.wiring = Wiring.of(setup.settings.feedback, model, first)
        calls, self.notes = samples(model, inputs, [self.wiring.completed(call, first, model) for call in later])
        self.samples = self.given = [replace(call, optional=False) for call in calls]

    def _fingerprint(self) -> str | None:
        calls = super()._fingerprint()
        return calls and known_fingerprint(calls, sorted(self.wiring.sources.items()))

    def in_batches_of(self, size: int) -> tuple[Any, list[Any], list[str]]:
        if size != self.batch_size:
            raise InputError("a stream with feedback= keeps its own batch size.")
        first, *later = (call.inputs for call in self.given)
        return first, later, []

    def reference(self, setup: Setup) -> None:
        recorded = self._with_expected_state() or self._with_reference_state(setup)
        self.samples = recorded or self.samples
        super().reference(setup)
        assert self.numeric
        if not recorded and self.expected is None and not self.numeric.reference.unusable:
            self.numeric.reference.unusable = Note("the reference could not run the stream", Code.NO_REFERENCE)

    def _with_expected_state(self) -> list[Sample]:
        with contextlib.suppress(InputError):  # The state may not be among the expected outputs.
            if self.expected:
                later = zip(self.samples[1:], self.expected, strict=False)
                return [self.samples[0], *(replace(x, inputs=self.wiring.fed(x.inputs, y)) for x, y in later)]
        return []

    def _with_reference_state(self, setup: Setup) -> list[Sample]:
        if setup.original.device:  # A compiled file is no reference.
            return []
        outcome = Stream(self.samples, self.wiring).on_reference(setup)
        check_reference(outcome)
        return outcome.value[0] if outcome.value else []

    def run(self, engine: Engine, trial: Trial, built: Callable[[], None] = lambda: None) -> Outputs:
        copies: list[list[str]] = []
        outputs = outputs_of(engine, self.samples, copies=copies, feed=self.wiring.fed)
        built()
        return Outputs(outputs, [], copies[0])

    def run_warm(self, engine: Engine, trial: Trial, observed: Outputs) -> Outputs:
        warmed = super().run_warm(engine, trial, observed)
        return replace(warmed, warm=self.run(engine, trial).first) if warmed.warm else warmed

    def judge(self, trial: Trial, observed: Outputs, as_published: AsPublished | None = None) -> Evidence:
        evidence, judge = super().judge(trial, observed, as_published), self.judge_of(trial)
        if judge.reference.unusable:
            return evidence
        each = [judge.one(got, trial.precision, index) for index, got in enumerate(evidence.figures.all_outputs)]
        drift = [call.relative_error or (float("inf") if call.reason else 0.0) for call in each]
        faults = evidence.faults
        if faults and (right := next((call.index for call in each if call.reason), 0)):
            growth = f"The error goes from {drift[0]:.2g} of the output's scale to {drift[-1]:.2g} on the last call"
            since = f"and first passes the limit on call {right + 1:,} of {len(each):,}"
            faults = (Note(f"{faults[0]}. {growth}, {since}", faults[0].code), *faults[1:])
        return replace(evidence, faults=faults, figures=replace(evidence.figures, drift=drift))

    def worst_calls(self, setup: Setup, trial: Trial, result: Result) -> WorstCalls:
        """Layers are compared on the reference's state, and every remedy is tried on the whole stream."""
        whole = replace(self.for_workers(), numeric=self.numeric)
        calls = replace(super().worst_calls(setup, trial, result), data=whole)
        return StreamCalls(**vars(calls), stream=Stream(self.samples, self.wiring))

    # To a search, the stream is scored data with one batch, since none of its calls can be held out.

    has_metric = False

    def with_changes(self, **changes: Any) -> Self:
        return replace(self, **changes)

    def judged(self, trial: Trial) -> list[int]:
        return [0]

    def count_items(self, batches: Sequence[int]) -> int:
        return len(self.samples)

    def item_keys(self) -> list[Sequence[Hashable]]:
        return [[0] for _ in self.samples]

    def differs(self, engine: Engine, trial: Trial) -> bool:
        return bool(self.judge_of(trial).worst(self.run(engine, trial).first, trial.precision).reason)

    def save_with_checks(self, model: Model, trial: Trial, result: Result, path: Path) -> Checks:
        """check.py runs every call, and feeds back the outputs of its own machine."""
        save = functools.partial(checks.save, self.build(model, trial), most_calls=len(self.samples))
        contents = save(self.samples, self.limits, self.focus, trial, result, path)
        inputs, outputs = [x["name"] for x in contents.settings["inputs"]], contents.settings["outputs"]
        links = self.wiring.links(self.samples[0].inputs, trees.from_numpy(result.outputs))
        if not set(links) <= set(inputs) or not set(links.values()) <= set(outputs):
            raise WorkbenchError("The bundle was not written, since its file does not show the state that is fed back.")
        contents.settings["feedback"] = [[inputs.index(x), outputs.index(y)] for x, y in links.items()]
        return contents
