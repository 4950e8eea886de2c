"""From a trial's outcome to its result."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from workbench.core import trees
from workbench.core.codes import Code, Note, code_of
from workbench.core.errors import one_line
from workbench.core.precisions import Precision
from workbench.inputs.arguments import Sample
from workbench.judging.focus import Focus
from workbench.judging.pairing import left_out
from workbench.judging.verdict import Limits, Verdict, judge, worst
from workbench.reports.result import FIGURES, Result
from workbench.trials.reference import Reference
from workbench.trials.trial import Run
from workbench.trials.workload import Trial
from workbench.workers.worker import Outcome

_SEVERITY = ("agrees", "unchecked", "differs")
_FP32_SQNR_DB = 100  # fp16 gives about 70 dB, and fp32 about 130


def without_outputs(trial: Trial, outcome: Outcome) -> Result:
    """The result of a trial that was refused, or that failed."""
    result = Result(trial.backend.name, trial.asked, outcome.status, outcome.reason, code=outcome.code)
    return replace(result, log=outcome.log, worst_input=outcome.call, _crashed=outcome.crashed)


def measured(trial: Trial, outcome: Outcome) -> Result:
    """Unchecked so far, with what ran and what it cost."""
    run: Run = outcome.value
    result, target = Result(trial.backend.name, trial.asked, "unchecked", "", list(run.notes), run.ran_as), trial.target
    result.build_s, result.from_cache, result.peak_memory_mb = run.build_s, run.from_cache, run.peak_memory_mb
    result.hardware, result.host, result.log = run.hardware, run.host, outcome.log + run.log
    result.threads, result.size_mb = run.threads, run.size_mb
    result.set_timing(run.samples_ms, run.conditions)
    if run.ran_as.weights:
        result.notes.append(Note(f"The weights of its products are {run.ran_as.weights}.", Code.WEIGHT_FORMATS))
    if run.ran_as.computed_in:
        rounding = f"This CPU computes it in {run.ran_as.computed_in}, so it was also checked with each tensor rounded"
        speed = "Its time says nothing about hardware that computes in half precision."
        result.notes.append(Note(f"{rounding} to its half type. {speed}", Code.OTHER_PRECISION))
    elif run.ran_as.caveat and target.reduced:
        shortfall = f"{target.name} was {'saved' if trial.unchanged else 'asked for'}, but: {run.ran_as.caveat}."
        limit = f"This says nothing about hardware where it all runs in {target.arithmetic}."
        result.notes.append(Note(f"{shortfall} {limit}", Code.OTHER_PRECISION))
    return result


def in_its_precision(trial: Trial, outcome: Outcome, result_of: Callable[[Trial, Outcome], Result]) -> Result:
    """The result of a trial. It agrees only if its precision ran, or if a simulation of that agrees too."""
    result = result_of(trial, outcome)
    if outcome.status:
        return result
    run: Run = outcome.value
    if run.simulated:
        simulated = result_of(replace(trial, precision=run.simulated_at), replace(outcome, value=run.simulated))
        is_worse = _SEVERITY.index(simulated.status) > _SEVERITY.index(result.status)
        if is_worse or (simulated.status == result.status and trial.target.reduced):
            result = replace(simulated, precision=result.precision)
    if result.status == "differs" or not (reason := _not_run(trial, run, result)):
        return result
    return replace(result, status="unsupported", reason=reason, code=Code.PRECISION_NOT_RUN)


def _not_run(trial: Trial, run: Run, result: Result) -> str:
    """Why the result says nothing about the trial's precision, if it does not."""
    seen, target = (run.simulated or run).ran_as, trial.target
    if run.not_simulated:
        return f"its half precision can be neither run nor simulated here: {run.not_simulated}"
    if trial.unchanged or not target.reduced:
        return ""
    if not seen.ran_at_all:
        why = "it has no layer that this backend quantises so" if target.quantised else f"it ran with {seen.dtype}"
        return f"nothing ran in {target.arithmetic}: {why}"
    is_unobserved = seen.dtype == "unknown" or (run.is_shared and target.quantised)
    if is_unobserved and (result.sqnr_db or 0) > _FP32_SQNR_DB and not _is_exact_in(target, result.outputs):
        return f"nothing ran in {target.arithmetic}: its outputs are as exact as those of fp32"
    return ""


def _is_exact_in(target: Precision, outputs: Any) -> bool:
    """Whole numbers and copies of half inputs lose nothing at half precision."""
    floats = (x for x in trees.tensors(outputs).values() if x.is_floating_point())
    return target.half and all(torch.equal(x.nan_to_num(), x.to(target.dtype).to(x.dtype).nan_to_num()) for x in floats)


def checkpoint_note(precision: str, distance: str) -> str:
    text = f"The checkpoint is stored in {precision}. Run so in eager, it is itself {distance} from its fp32 cast"
    return Note(f"{text}, and twice that is allowed.", Code.CHECKPOINT_ROUNDING)


@dataclass
class Judge:
    """Holds any outputs for these inputs against their reference."""

    samples: list[Sample]
    reference: Reference
    limits: Limits
    external: bool = False  # the reference is another model, or given outputs
    embeddings: bool = False  # the outputs are known to hold no classes
    focus: Focus = Focus()

    def one(self, outputs: Any, precision: str, index: int, want: Any = None) -> Verdict:
        """`want` takes the place of the reference's outputs."""
        want = self.reference.outputs[index] if want is None else want
        noise = self.reference.noise[index] if self.reference.noise else None
        pairing: dict[str, Any] = {"pair_in_order": self.external, "focus": self.focus.on(self.samples[index].inputs)}
        found = judge(outputs, want, precision, self.limits, noise, **pairing)
        found.top1_changed = None if self.embeddings else found.top1_changed
        return replace(found, index=index, reason=found.reason and f"on {self.samples[index].label}, {found.reason}")

    def verdict(self, outputs: list[Any], precision: str) -> Verdict:
        verdicts = [self.one(got, precision, index) for index, got in enumerate(outputs)]
        overall = worst(verdicts)
        if failed := [sample.label for sample, one in zip(self.samples, verdicts, strict=False) if one.reason]:
            failed.remove(self.samples[overall.index].label)
            overall.reason += f". It also differs on {', '.join(failed[:6])}{', …' * (len(failed) > 6)}" * bool(failed)
        return overall

    def changes_when_warm(self, run: Run, precision: str) -> str:
        """For a metric, which was measured before the warm-up: how the outputs have moved since, if they have."""
        for sample, warm, cold in zip(self.samples, run.warm_outputs, run.outputs, strict=False):
            if moved := judge(warm, cold, precision, focus=self.focus.on(sample.inputs)).reason:
                return f"once warmed up, it no longer gives its own first outputs: on {sample.label}, {moved}"
        return ""

    def allow_for_checkpoint(self, result: Result, trial: Trial, published: Run | None) -> None:
        """A result that differs agrees after all if it is no further off than twice the checkpoint's own rounding."""
        own = self.verdict(published.outputs, trial.precision) if published else Verdict()
        if own.reason and self.verdict(result.all_outputs, trial.precision).severity <= 2 * own.severity < math.inf:
            result.status, result.reason, result.code = "agrees", "", ""
            result.notes.append(checkpoint_note(trial.precision, f"{own.severity:.2g} times the usual limit"))

    def _unpaired(self, outputs: Any) -> list[str]:
        sides = zip(("model's", "reference's"), left_out(outputs, self.reference.outputs[0], self.focus), strict=True)
        return [
            Note(
                f"Not compared, for want of a partner: the {side} {one_line(', '.join(paths))}.", Code.UNPAIRED_OUTPUTS
            )
            for side, paths in sides
            if paths
        ]

    def result(self, trial: Trial, outcome: Outcome) -> Result:
        if outcome.status:
            return without_outputs(trial, outcome)
        run: Run = outcome.value
        unusable, blank = self.reference.unusable, self.reference.blank
        result = measured(trial, outcome)
        result.reason, result.code, result.copied = str(unusable), code_of(unusable), run.copied
        result.all_outputs, result.references = run.outputs, self.reference.outputs
        result.input_labels = [sample.label for sample in self.samples]
        if unusable:
            return result
        found = self.verdict(run.outputs, trial.precision)
        if not found.reason and run.warm_outputs and (warm := self.verdict(run.warm_outputs, trial.precision)).reason:
            found = replace(warm, reason=f"once warmed up, {warm.reason}", code=Code.CHANGES_WHEN_WARM)
            result.all_outputs = run.warm_outputs + run.outputs[len(run.warm_outputs) :]
        result.status = "differs" if found.reason else "unchecked" if blank else "agrees"
        result.reason, result.code = (found.reason, found.code) if found.reason else (str(blank), code_of(blank))
        if self.focus.partly:
            result.notes += self._unpaired(run.outputs[0])
        figures = {name: getattr(found, name) for name in (*FIGURES, "top1_changed")}
        result._focus = self.focus.on(self.samples[found.index].inputs)
        return replace(result, worst_input=found.index, worst_output=found.output, **figures)
