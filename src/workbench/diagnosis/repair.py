"""Keep as few layers as possible in a wider format, so that a half-precision or quantised build agrees."""

import math
import time
from dataclasses import replace
from typing import Any

import torch

from workbench.backends import registry
from workbench.comparison.compare import Comparison
from workbench.core import progress
from workbench.core.codes import Code
from workbench.core.errors import WorkbenchError
from workbench.core.precisions import REPAIRABLE, precision_of
from workbench.core.recipe import ROOT, Recipe, as_recipe
from workbench.diagnosis import repair_search
from workbench.diagnosis.case import JudgedTrial
from workbench.diagnosis.experiments import Failure, SearchSetup
from workbench.diagnosis.repair_search import Split
from workbench.diagnosis.repaired import Repair
from workbench.diagnosis.rounding.repair import repair_by_simulation
from workbench.loaders.model import Model
from workbench.reports import latency
from workbench.reports.result import Result
from workbench.workers.worker import Outcome
from workbench.workloads.trial import Trial
from workbench.workloads.worst_calls import WorstCalls

_GRACE_S = 10  # for a build that is under way when the time is up


def repair(
    model: Any,
    inputs: Any,
    backend: str,
    precision: str | torch.dtype | Recipe,
    *,
    time_limit: float = 60,
    **settings: Any,
) -> Repair:
    """Search for `time_limit` seconds; the final check and timing come on top. Takes `compare`'s other arguments."""
    if not isinstance(time_limit, int | float) or not time_limit > 0:
        raise WorkbenchError(f"time_limit is a positive number of seconds, not {time_limit!r}.")
    if not as_recipe(precision).target.repairable:
        raise WorkbenchError(f"repair keeps layers in fp32, so it is for {', '.join(REPAIRABLE)}. Try wb.explain.")
    deadline = time.monotonic() + time_limit
    with progress.bar():
        case = JudgedTrial.of(model, inputs, backend, precision, settings)
        if case.calls:
            return _by_layer_search(case, case.calls, time_limit, deadline)
        return repair_by_simulation(case, time_limit)


def _by_layer_search(case: JudgedTrial, calls: WorstCalls, time_limit: float, deadline: float) -> Repair:
    comparison, trial, result = case.comparison, case.trial, case.result
    if result.status == "agrees":
        return _finish(comparison, trial, [], f"It agrees as it is, with no layer kept {trial.target.kept_as}.")
    refused = _is_refused(result)
    if result.status != "differs" and (not refused or calls.judge.reference.unusable):
        return Repair(result, summary=f"No repair was found: it is {result.status} before any layer is kept.")
    if not (model := comparison.model).can_keep_layers:
        raise WorkbenchError(f"repair needs a Python model or an ONNX file. Export {model.name} to ONNX first.")
    split = _split(calls, trial, result)

    def attempt(setup: SearchSetup) -> Outcome:
        if (left := deadline - time.monotonic()) <= 0:
            return Outcome(WorkbenchError, "timed out", Code.TIMED_OUT)
        arguments = setup, split, left, not refused
        return case.in_worker("repairing", repair_search.search, *arguments, timeout=left + _GRACE_S)

    outcome = case.search(attempt)
    if outcome.code == Code.TIMED_OUT:
        return Repair(result, summary=f"No repair was found within {time_limit:g} s.")
    if outcome.failure or isinstance(outcome.value, Failure):
        return Repair(result, summary=f"No repair was found: {outcome.reason or outcome.value.reason}.")
    found: repair_search.Found = outcome.value
    summary = _kept_sentence(tuple(found.trial.recipe.layers), found.candidates, trial.target.kept_as)
    if found.cut_short:
        summary += f" The time limit of {time_limit:g} s cut the search short, so fewer may do."
    if not (calls.data and found.unused):
        return _finish(comparison, found.trial, [calls.samples[index].label for index in found.unused], summary)
    items = calls.data.count_items(split.parts[1] or ())
    return _finish(comparison, replace(found.trial, batches=split.parts[1]), [f"{items:,} items"], summary)


def _is_refused(result: Result) -> bool:
    """One layer may be all that stops a half build: it has no such kernel, or a constant that does not fit."""
    return precision_of(result.precision).half and not (result.ran_as or result.crashed)


def can_repair(model: Model, result: Result) -> bool:
    """Return whether a search makes sense."""
    if result.code in (Code.CACHE_FAULT, Code.PADDING_FAULT):
        return False
    wrong = result.status == "differs" or (result.status in ("failed", "unsupported") and _is_refused(result))
    return wrong and result.precision in registry.find(result.backend).mixed and model.can_keep_layers


def _kept_sentence(keep: tuple[str, ...], candidates: int, kept_as: str) -> str:
    count = sum(layer != ROOT for layer in keep)
    layers = f"{count} of {candidates} layers {'stays' if count == 1 else 'stay'} {kept_as}."
    return f"The operators in the model's own forward stay in fp32, and {layers}" if ROOT in keep else layers


def _split(calls: WorstCalls, trial: Trial, result: Result) -> Split:
    """Hold out the last third of the inputs, or every other batch of data. The worst stays in, to show the fault."""
    if not calls.data:
        spare = [index for index in range(len(calls.samples)) if index != result.worst_input]
        return Split([None], spare[len(spare) - math.ceil(len(spare) / 3) :])
    if len(batches := calls.data.judged(trial)) < 2:
        return Split([None], [])
    first = batches.index(result.worst_batches[0]) % 2 if result.worst_batches else 0
    return Split([tuple(batches[first::2]), tuple(batches[1 - first :: 2])], [1])


def _finish(comparison: Comparison, trial: Trial, held_out: list[str], summary: str) -> Repair:
    """Check the repair on every input, and time it beside plain fp32."""
    plain = replace(comparison.trial(trial.backend, Recipe("fp32")), batches=trial.batches)
    trials = [replace(trial, timing=True), plain] if comparison.settings.timing else [replace(trial, timing=False)]
    result, *baselines = comparison.run(trials)
    fix = Repair(result, result.kept_in_fp32, next(iter(baselines), None), held_out, summary)
    if result.status == "unchecked":
        fix.summary += f" The final check could not confirm it: {result.reason}."
    elif result.status != "agrees":
        fix.summary += f" It is not repaired: on the final check it {result.status}."
    elif held_out:
        agrees = "agrees" if trial.batches else "also agrees"
        fix.summary += f" It {agrees} on {', '.join(held_out)}, which the search did not use."
    elif trial.is_repair:
        advice = "check it on other data" if comparison.workload.streams else "pass more_inputs to check it on others"
        fix.summary += f" The search used every input: {advice}."
    if fix.baseline and result.samples_ms and fix.baseline.samples_ms and fix.baseline.hardware == result.hardware:
        comparison.time_in_turns([result, fix.baseline])
        fix.summary += f" {speed_sentence(result, fix.baseline)}"
    fix.comparison = comparison
    return fix


def speed_sentence(result: Result, baseline: Result) -> str:
    ours, plain = result.latency_ms or 0, baseline.latency_ms or 0
    faster = not latency.tied(result.samples_ms, baseline.samples_ms)
    verdict = f"{plain / ours:.1f}x as fast as" if faster else "no faster than"
    doubt = ", which the timing cannot tell apart" if not faster and ours < plain else ""
    return f"It is {verdict} fp32 ({ours:.3g} ms against {plain:.3g} ms{doubt})."
