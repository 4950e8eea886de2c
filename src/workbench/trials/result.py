"""The answer for one backend at one precision."""

import statistics
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from workbench.backends.ran_as import RanAs
from workbench.inputs.arguments import Sample
from workbench.trials import timing
from workbench.trials.reference import Reference
from workbench.trials.trial import Run, Trial
from workbench.trials.verdict import Limits, Verdict, judge, worst
from workbench.trials.worker import Outcome

FIGURES = ("max_error", "relative_error", "sqnr_db", "cosine", "allowance", "rms_allowance")  # floats, or None


def _unsaved(**default: Any) -> Any:
    return field(**default, compare=False, metadata={"saved": False})


@dataclass(repr=False)
class Result:
    backend: str
    precision: str
    status: str
    reason: str = ""
    notes: list[str] = field(default_factory=list)
    ran_as: RanAs | None = None
    is_reference: bool = False
    max_error: float | None = None  # absolute
    relative_error: float | None = None  # over the output's scale
    sqnr_db: float | None = None
    cosine: float | None = None
    top1_changed: int | None = None
    worst_input: int = 0  # 0 is `inputs`, 1 is the first of `more_inputs` that ran
    worst_output: str = ""
    allowance: float | None = None  # absolute, for that input and output
    rms_allowance: float | None = None  # likewise, for the root mean square error, where SQNR decides
    samples_ms: list[float] = field(default_factory=list)
    build_s: float | None = None
    from_cache: bool = False
    peak_memory_mb: float | None = None
    hardware: str = ""
    host: str = ""
    log: str = ""
    all_outputs: list[Any] = _unsaved(default_factory=list)  # for each input
    references: list[Any] = _unsaved(default_factory=list)
    input_labels: list[str] = field(default_factory=list)
    _crashed: bool = _unsaved(default=False)  # its worker was lost, rather than raising

    @property
    def outputs(self) -> Any:
        """For `inputs`, on the CPU, nested as the model returns them."""
        return self.all_outputs[0] if self.all_outputs else None

    @property
    def latency_ms(self) -> float | None:
        return statistics.median(self.samples_ms) if self.samples_ms else None

    @property
    def spread_ms(self) -> float | None:
        """The interquartile range of the samples."""
        return float(np.subtract(*np.percentile(self.samples_ms, [75, 25]))) if self.samples_ms else None

    @property
    def caveat(self) -> str:
        return self.ran_as.caveat if self.ran_as else ""

    @property
    def label(self) -> str:
        """The status, with whatever qualifies it."""
        remark = self.caveat or ("the reference itself" if self.is_reference and self.status == "agrees" else "")
        return f"{self.status} ({remark})" if remark else self.status

    @property
    def name(self) -> str:
        return f"{self.backend} {self.precision}"

    def __repr__(self) -> str:
        figures = [f"max error {self.max_error:.2g}"] if self.max_error is not None else []
        figures += [f"{self.latency_ms:.3g} ms"] if self.samples_ms else []
        return "; ".join(filter(None, [f"{self.name}: {self.label}", ", ".join(figures), self.reason]))

    def plot(self) -> Any:
        """The outputs beside the reference, and the errors against the tolerance."""
        from workbench.views import output_figures

        return output_figures.result_figure(self)

    def retime(self, samples_ms: list[float]) -> None:
        noisy = "The timing was noisy: its median is uncertain by more than 10%."
        self.samples_ms, self.notes = samples_ms, [note for note in self.notes if note != noisy]
        if samples_ms and not timing.is_tight(samples_ms, 0.2):
            self.notes.append(noisy)


def without_outputs(trial: Trial, outcome: Outcome) -> Result:
    """The result of a trial that was refused, or that failed."""
    said = outcome.status, outcome.reason
    return Result(trial.backend.name, trial.precision, *said, log=outcome.log, _crashed=outcome.crashed)


@dataclass
class Judge:
    """Holds any outputs for these inputs against their reference."""

    samples: list[Sample]
    reference: Reference
    limits: Limits
    loose: bool = False
    embeddings: bool = False  # the outputs are known to hold no classes

    def one(self, outputs: Any, precision: str, index: int) -> Verdict:
        noise = self.reference.noise[index] if self.reference.noise else None
        found = judge(outputs, self.reference.outputs[index], precision, self.limits, noise, loose=self.loose)
        found.top1_changed = None if self.embeddings else found.top1_changed
        return replace(found, index=index, reason=found.reason and f"on {self.samples[index].label}, {found.reason}")

    def verdict(self, outputs: list[Any], precision: str) -> Verdict:
        verdicts = [self.one(got, precision, index) for index, got in enumerate(outputs)]
        overall = worst(verdicts)
        if failed := [sample.label for sample, one in zip(self.samples, verdicts, strict=False) if one.reason]:
            failed.remove(self.samples[overall.index].label)
            overall.reason += f". It also differs on {', '.join(failed[:6])}{', …' * (len(failed) > 6)}" * bool(failed)
        return overall

    def result(self, trial: Trial, outcome: Outcome) -> Result:
        if outcome.status:
            return without_outputs(trial, outcome)
        run: Run = outcome.value
        result = Result(
            trial.backend.name, trial.precision, "unchecked", self.reference.doubt, list(run.notes), run.ran_as
        )
        result.build_s, result.from_cache, result.peak_memory_mb = run.build_s, run.from_cache, run.peak_memory_mb
        result.hardware, result.host, result.log = run.hardware, run.host, outcome.log + run.log
        result.all_outputs, result.references = run.outputs, self.reference.outputs
        result.input_labels = [sample.label for sample in self.samples]
        result.retime(run.samples_ms)
        if run.ran_as.caveat and trial.precision != "fp32":
            result.notes.append(
                f"{trial.precision} was asked for, but: {run.ran_as.caveat}. "
                f"This says nothing about hardware where it all runs in {trial.precision.removesuffix('_calib')}."
            )
        if self.reference.doubt:
            return result
        found = self.verdict(run.outputs, trial.precision)
        if not found.reason and run.warm_outputs and (warm := self.verdict(run.warm_outputs, trial.precision)).reason:
            found = replace(warm, reason=f"once warmed up, {warm.reason}")
            result.all_outputs = run.warm_outputs + run.outputs[len(run.warm_outputs) :]
        result.status = "differs" if found.reason else "unchecked" if self.reference.blank else "agrees"
        result.reason = found.reason or self.reference.blank
        figures = {name: getattr(found, name) for name in (*FIGURES, "top1_changed")}
        return replace(result, worst_input=found.index, worst_output=found.output, **figures)
