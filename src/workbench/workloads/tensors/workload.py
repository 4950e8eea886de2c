"""A few calls on tensors. The build sees them all, their outputs are kept, and the first is timed."""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from workbench.backends import registry
from workbench.backends.base import Backend
from workbench.backends.building import build_engine
from workbench.backends.engines.engine import Engine
from workbench.core import trees
from workbench.core.codes import Code, Note, code_of
from workbench.core.errors import InputError, Unsupported, WorkbenchError
from workbench.core.fingerprint import known_fingerprint
from workbench.core.signature import Inputs
from workbench.inputs import held_out
from workbench.inputs.arguments import Sample, as_list, described, in_either_layout, missing_values_case, samples
from workbench.inputs.datasets.recording import preparer_for
from workbench.judging.focus import Focus
from workbench.judging.numeric import Limits
from workbench.judging.verdict import Evidence
from workbench.loaders.model import Model
from workbench.recipes.calibration import items_of, resolve
from workbench.recipes.plan import Plan
from workbench.reports.result import Result
from workbench.workloads.base import AsPublished, Checks, Description, Items, Workload
from workbench.workloads.setup import Setup
from workbench.workloads.tensors import batches, checks
from workbench.workloads.tensors.calls import outputs_of
from workbench.workloads.tensors.judge import Judge, Outputs
from workbench.workloads.tensors.reference_runs import ReferenceRuns
from workbench.workloads.trial import Trial
from workbench.workloads.worst_calls import WorstCalls

NEEDS_A_TASK = "max_drop is a budget for a task's metric. Name the task too, with task=."
_TRY_EXPLAIN = "wb.explain looks for a step that only one side has"


@dataclass
class TensorWorkload(Workload):
    samples: list[Sample]
    holds_out: bool = False  # with no calibration given, a build is calibrated on only some of the samples' items
    limits: Limits = field(default_factory=Limits)
    focus: Focus = Focus()
    searched: frozenset[int] = frozenset()  # the digests of the items that a search has seen
    # Only the user's process has the rest.
    expected: list[Any] | None = None
    numeric: Judge | None = None  # once the reference has run
    runs: ReferenceRuns | None = None
    shared: list[tuple[ReferenceRuns, Judge]] = field(default_factory=list)  # with the parts that have these samples
    needs_other_layout: bool = False  # the inputs suit the reference, and the model wants their channels elsewhere
    given: list[Sample] = field(default_factory=list)  # with any edge cases that the reference rejects

    @classmethod
    def of(cls, setup: Setup, inputs: Any) -> Self:
        workload = cls._without_inputs(setup)
        if setup.model.obstacle:
            return workload
        if setup.settings.max_drop is not None and setup.settings.task is None:
            raise WorkbenchError(NEEDS_A_TASK)
        workload._take_inputs(setup, inputs)
        workload.calibration = resolve(setup.settings.calibration, setup.model, setup.other)
        if setup.settings.expected is not None:
            workload._take_expected(setup.model, setup.settings.expected)
        return workload

    @classmethod
    def _without_inputs(cls, setup: Setup) -> Self:
        settings = setup.settings
        if settings.max_kl is not None:
            raise WorkbenchError("max_kl is for decoding: pass wb.inputs.prompts(texts, model) as the inputs.")
        names = [settings.outputs] if isinstance(settings.outputs, str | int) else settings.outputs or ()
        limits = Limits(settings.tolerance, settings.atol, settings.min_sqnr_db, settings.accept)
        nothing = [Sample("inputs", {})]
        return cls(nothing, holds_out=True, limits=limits, focus=Focus(tuple(map(str, names))), given=nothing)

    def _take_inputs(self, setup: Setup, inputs: Any) -> None:
        model, other, more_inputs = setup.model, setup.other, setup.settings.more_inputs
        if inputs is None and other and model.example is None and not model.signature and not model.hints:
            [drawn], self.notes = samples(other, None, ())
            inputs = tuple(drawn.inputs.values())
        try:
            self.samples, notes = samples(model, inputs, more_inputs)
        except InputError:
            if not other or not (relaxed := in_either_layout(model, inputs)):
                raise
            self.samples, notes = samples(relaxed, inputs, more_inputs)
            self.needs_other_layout = True
        if model.takes_missing_values and setup.settings.expected is None:
            self.samples += missing_values_case(model, self.samples)
        self.given, self.notes = self.samples, self.notes + notes

    def _take_expected(self, model: Model, given: Any) -> None:
        expected = self.expected = [self._named(model, x) for x in trees.to_host(as_list(given, "expected"))]
        if len(expected) != len(self.samples):
            raise InputError(
                f"expected needs one entry for each of the {len(self.samples)} calls (inputs, then more_inputs), "
                f"and has {len(expected)}. Several outputs of one call go together: expected=[(a, b)]."
            )

    def _named(self, model: Model, expected: Any) -> Any:
        """Give expected outputs that have no names those of the file's outputs that `outputs=` chooses by name."""
        declared, chosen = model.signature.outputs if model.signature else None, self.focus.outputs
        if not chosen or not isinstance(declared, dict) or set(chosen) - set(declared) or isinstance(expected, Mapping):
            return expected
        values = list(trees.leaves(expected).values())
        return next((dict(zip(x, values, strict=True)) for x in (declared, chosen) if len(x) == len(values)), expected)

    @property
    def batch_size(self) -> int:
        return batches.items_in(self.samples[0].inputs)

    @property
    def can_calibrate(self) -> bool:
        return self.calibration is not None or self.streams

    def describe(self) -> Description:
        fingerprints = {"data": self._fingerprint()}
        if self.expected is not None:
            fingerprints["reference"] = known_fingerprint(self.expected)
        if self.calibration is not None:
            fingerprints["calibration"] = known_fingerprint(getattr(self.calibration, "tables", self.calibration))
        return Description({sample.label: described(sample.inputs) for sample in self.samples}, fingerprints)

    def _fingerprint(self) -> str | None:
        return known_fingerprint([sample.inputs for sample in self.given])

    def preparer(self, setup: Setup) -> Model:
        return preparer_for(None, setup.model, setup.other)

    def in_batches_of(self, size: int) -> tuple[Any, list[Any], list[str]]:
        if self.expected is not None:
            raise InputError("expected= holds only for the inputs as they are. Pass reference= instead.")
        first, *more = (call for sample in self.given for call in batches.in_batches(sample.inputs, size))
        return first, more, [batches.REPEATED] if size > self.batch_size else []

    def item_keys(self) -> list[Sequence[Hashable]]:
        """Expected outputs cannot be divided, so a call that has them is one item."""
        keys = [held_out.item_digests(sample.inputs) for sample in self.samples]
        return [digests if self.expected is None else digests[:1] for digests in keys]

    def calibration_from(self, items: Items) -> list[Inputs] | None:
        return self._inputs_of(items)

    def _inputs_of(self, items: Items) -> list[Inputs]:
        calls = [(self.samples[number].inputs, rows) for number, rows in items.items()]
        return [held_out.filled_with(inputs, rows) if self.expected is None else inputs for inputs, rows in calls]

    def only(self, items: Items) -> Self:
        calls = []
        for (number, rows), inputs in zip(items.items(), self._inputs_of(items), strict=True):
            whole = self.samples[number]
            table = whole.table if inputs is whole.inputs else held_out.table_filled_with(whole.table, rows)
            calls.append(replace(whole, inputs=inputs, table=table))
        expected = self.expected and [self.expected[number] for number in items]
        return replace(self, samples=calls, given=calls, expected=expected, shared=[], notes=[])

    def without(self, items: Items) -> Self:
        return replace(self, searched=held_out.digests_of(self._inputs_of(items)), notes=list(self.notes))

    def reference(self, setup: Setup) -> None:
        self.identity = setup.frozen.identity
        if not self.shared:
            runs = ReferenceRuns(setup, setup.device, per_step=self.streams)
            self.shared.append((runs, runs.judge_for(self.samples, self.expected, self.limits, self.focus)))
        [(self.runs, judge)] = self.shared
        self.numeric = replace(judge, reference=replace(judge.reference))
        reference, self.samples, self.focus = self.numeric.reference, self.numeric.samples, self.numeric.focus
        if not self.streams:  # A few batches of a dataset may well hold nothing.
            reference.weigh_evidence(self.focus)
        self.reference_name, self.stateful = reference.name, reference.stateful or bool(reference.unusable)
        self.notes += [note for note in reference.notes + self.runs.notes if note not in self.notes]

    def for_workers(self) -> Self:
        limits = replace(self.limits, accept=None)
        return replace(self, limits=limits, expected=None, numeric=None, runs=None, shared=[], given=[], notes=[])

    def calibration_for(self, trial: Trial) -> Any:
        if self.calibration is None and self.holds_out and trial.built_with.needs_calibration:
            return held_out.part_for_calibration([sample.inputs for sample in self.samples])
        return self.calibration

    def calibrated_on(self, trial: Trial) -> frozenset[int]:
        """Return the digests of the items that this trial's build or a search saw, which cannot show that it agrees."""
        calibration = self.calibration_for(trial) if trial.built_with.needs_calibration else None
        return self.searched if calibration is None else self.searched | items_of(calibration)

    def plan(self, model: Model, trial: Trial) -> Plan:
        inputs, calibration = [sample.inputs for sample in self.samples], self.calibration_for(trial)
        return Plan(model, inputs, trial.built_with, trial.device, calibration, {**trial.options}, self.identity)

    def engine(self, backend: Backend, plan: Plan) -> Engine:
        return build_engine(backend, plan)

    def run(self, engine: Engine, trial: Trial, built: Callable[[], None] = lambda: None) -> Outputs:
        copies: list[list[str]] = []
        outputs = outputs_of(engine, self.samples, copies=copies)
        built()
        return Outputs(outputs, [], copies[0])

    def timed_call(self, engine: Engine) -> Callable[[], object]:
        if engine.untimed:
            raise Unsupported(engine.untimed)
        inputs = engine.prepared_inputs(self.samples[0].inputs)
        if list(inputs) == engine.plan.model.positional_names(len(inputs))[: len(inputs)]:
            return functools.partial(engine, *inputs.values())
        return functools.partial(engine, **inputs)

    def run_warm(self, engine: Engine, trial: Trial, observed: Outputs) -> Outputs:
        """What was timed must be what was checked, and runtimes optimise or capture a CUDA graph as they warm up."""
        if trial.stateful:
            return observed
        if engine.optimises_itself:
            return replace(observed, warm=[outputs_of(engine, self.samples) for _ in range(3)][-1])
        if trial.device == "cpu" and not trial.timing:
            return observed
        return replace(observed, warm=outputs_of(engine, self.samples[:1]))

    def run_simulated(self, simulation: Engine, trial: Trial, real: Outputs) -> Outputs:
        return replace(self.run(simulation, replace(trial, equals_reference=False)), copied=real.copied)

    def judge_of(self, trial: Trial) -> Judge:
        """Return the numeric judge, told which items this trial's build is calibrated on."""
        assert self.numeric
        return replace(self.numeric, focus=replace(self.numeric.focus, calibrated_on=self.calibrated_on(trial)))

    def judge(self, trial: Trial, observed: Outputs, as_published: AsPublished | None = None) -> Evidence:
        judge = self.judge_of(trial)
        evidence = judge.evidence(observed, trial.precision)
        is_only_inexact = [fault.code for fault in evidence.faults] == [Code.OUT_OF_TOLERANCE]
        if is_only_inexact and judge.limits == Limits() and as_published and (published := as_published()):
            return judge.allowing_for_checkpoint(evidence, published, trial.precision)
        return self._pointing_to_explain(evidence)

    def _pointing_to_explain(self, evidence: Evidence) -> Evidence:
        if not self.runs or not self.runs.setup.other:
            return evidence
        faults = tuple(
            Note(f"{fault.rstrip('.')}. {_TRY_EXPLAIN}", fault.code)
            if code_of(fault) == Code.MISMATCHED_OUTPUTS
            else fault
            for fault in evidence.faults
        )
        return replace(evidence, faults=faults)

    def judge_error(self, trial: Trial, error: WorkbenchError) -> Evidence:
        runs, kind, reason = self.runs, type(error), str(error)
        if (
            runs
            and runs.runtime_refuses
            and kind is WorkbenchError
            and trial.backend is registry.native(runs.setup.model)
        ):
            kind = Unsupported
        if self.needs_other_layout:
            reason = f"{reason.rstrip('.')}. {_TRY_EXPLAIN}"
        return Evidence(kind(reason, code=error.code))

    def worst_calls(self, setup: Setup, trial: Trial, result: Result) -> WorstCalls:
        failing = next(iter(result.worst_batches), result.worst_input)
        return WorstCalls(self.judge_of(trial), failing, self.samples, self.calibration_for(trial), self.identity)

    def save_with_checks(self, model: Model, trial: Trial, result: Result, path: Path) -> Checks:
        return checks.save(self.build(model, trial), self.samples, self.limits, self.focus, trial, result, path)
