"""From a trial's outcome to its result: gather the evidence, and take the verdict on it."""

from dataclasses import replace
from typing import Any

import torch

from workbench.comparison.trial import Run
from workbench.core import privacy, trees
from workbench.core.codes import Code, Note
from workbench.core.precisions import Precision
from workbench.judging.verdict import Evidence, verdict_of
from workbench.reports.ran_as import RanAs
from workbench.reports.result import Figures, Result
from workbench.workers.worker import Outcome
from workbench.workloads.base import AsPublished, Workload
from workbench.workloads.trial import Trial

_COSTS = ("build_s", "from_cache", "peak_memory_mb", "size_mb", "hardware", "threads")
_FP32_SQNR_DB = 100  # fp16 gives about 70 dB, and fp32 about 130


def result_of(workload: Workload, trial: Trial, outcome: Outcome, as_published: AsPublished | None = None) -> Result:
    if error := outcome.error:
        result = _result(trial, workload.judge_error(trial, error))
        log = privacy.without_host(privacy.without_folders(outcome.log))
        return replace(result, log=log, worst_input=outcome.call, crashed=outcome.crashed)
    run: Run = outcome.value
    evidence, ran_as = workload.judge(trial, run.observed, as_published), run.ran_as
    if simulated := run.simulated:
        in_own_types = workload.judge(replace(trial, recipe=simulated.recipe), simulated.observed, as_published)
        ours, theirs = _gravity(in_own_types), _gravity(evidence)
        if ours > theirs or (ours == theirs and trial.target.reduced):
            evidence, ran_as = in_own_types, simulated.ran_as
    notes = (*run.notes, *_notes_on_what_ran(trial, ran_as), *evidence.notes)
    not_run = _why_precision_did_not_run(trial, run, evidence.figures)
    result = replace(
        _result(trial, replace(evidence, precision_not_run=not_run, notes=notes)),
        ran_as=ran_as,
        log=privacy.without_host(privacy.without_folders(outcome.log + run.log), run.host),
        host=privacy.host_label(run.host),
        **{name: getattr(run, name) for name in _COSTS},
    )
    result.set_timing(*run.timing)
    return result


def _result(trial: Trial, evidence: Evidence) -> Result:
    verdict = verdict_of(evidence)
    fields: dict[str, Any] = {"recipe": trial.built_with, "is_repair": trial.is_repair}
    fields |= vars(evidence.figures) | {"notes": list(evidence.notes), "code": verdict.code, "is_fresh": True}
    return Result(trial.backend.name, trial.asked, verdict.status, verdict.reason, **fields)


def _gravity(evidence: Evidence) -> int:
    return 2 if evidence.faults else 1 if evidence.doubts else 0


def _notes_on_what_ran(trial: Trial, ran_as: RanAs) -> list[str]:
    notes: list[str] = []
    target = trial.target
    if ran_as.weights:
        notes.append(Note(f"The weights of its products are {ran_as.weights}.", Code.WEIGHT_FORMATS))
    if ran_as.computed_in and not target.activations:
        rounding = f"This CPU computes it in {ran_as.computed_in}, so it was also checked with each tensor rounded"
        speed = "Its time says nothing about hardware that computes in half precision."
        notes.append(Note(f"{rounding} to its half type. {speed}", Code.OTHER_PRECISION))
    elif ran_as.caveat and target.reduced and not ran_as.computed_in:
        shortfall = f"{target.name} was {'saved' if trial.unchanged else 'asked for'}, but: {ran_as.caveat}."
        limit = f"This says nothing about hardware where it all runs in {target.arithmetic}."
        notes.append(Note(f"{shortfall} {limit}", Code.OTHER_PRECISION))
    return notes


def _why_precision_did_not_run(trial: Trial, run: Run, figures: Figures) -> str:
    """Return nothing if the trial's precision ran, or was simulated."""
    seen, target = (run.simulated or run).ran_as, trial.target
    if run.not_simulated:
        return f"its half precision can be neither run nor simulated here: {run.not_simulated}"
    if trial.unchanged or not target.reduced:
        return ""
    if not seen.ran_at_all:
        why = "it has no layer that this backend quantises so" if target.quantised else f"it ran with {seen.dtype}"
        return f"nothing ran in {target.arithmetic}: {why}"
    is_unobserved = seen.dtype == "unknown" or (run.is_shared and target.quantised)
    if is_unobserved and (figures.sqnr_db or 0) > _FP32_SQNR_DB and not _is_exact_in(target, figures.outputs):
        return f"nothing ran in {target.arithmetic}: its outputs are as exact as those of fp32"
    return ""


def _is_exact_in(target: Precision, outputs: Any) -> bool:
    """Whole numbers and copies of half inputs lose nothing at half precision."""
    floats = (x for x in trees.tensors(outputs).values() if x.is_floating_point())
    return target.half and all(torch.equal(x.nan_to_num(), x.to(target.dtype).to(x.dtype).nan_to_num()) for x in floats)
