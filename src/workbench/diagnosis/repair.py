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
from workbench.core.precisions import REPAIRABLE, precision_name, precision_of
from workbench.diagnosis import repair_search
from workbench.diagnosis.decoding.repair import repair_decoding
from workbench.diagnosis.experiments import Failure
from workbench.diagnosis.explain import first_trial, run_search, search_imports
from workbench.diagnosis.repaired import Repair
from workbench.loaders.model import Model
from workbench.recipes.plan import ROOT
from workbench.reports import latency
from workbench.reports.result import Result
from workbench.workers.worker import Outcome
from workbench.workloads.tensors.workload import WorstCalls
from workbench.workloads.trial import Trial

_GRACE_S = 10  # for a build that is under way when the time is up


def repair(
    model: Any, inputs: Any, backend: str, precision: str | torch.dtype, *, time_limit: float = 60, **settings: Any
) -> Repair:
    """Search for `time_limit` seconds; the final check and timing come on top. Takes `compare`'s other arguments."""
    if not isinstance(time_limit, int | float) or not time_limit > 0:
        raise WorkbenchError(f"time_limit is a positive number of seconds, not {time_limit!r}.")
    if not precision_of(precision_name(precision)).repairable:
        raise WorkbenchError(f"repair keeps layers in fp32, so it is for {', '.join(REPAIRABLE)}. Try wb.explain.")
    deadline = time.monotonic() + time_limit
    with progress.bar():
        comparison, trial, result = first_trial(model, inputs, backend, precision, settings)
        setup, calls = comparison.setup, comparison.workload.worst_calls(comparison.setup, trial, result)
        if calls is None:
            return repair_decoding(comparison, trial, result, time_limit)
        if result.status == "agrees":
            return _finish(comparison, trial, [], f"It agrees as it is, with no layer kept {trial.target.kept_as}.")
        refused = _is_refused(result)
        if result.status != "differs" and (not refused or calls.judge.reference.unusable):
            return Repair(result, summary=f"No repair was found: it is {result.status} before any layer is kept.")
        if comparison.model.kind not in ("torch", "onnx"):
            raise WorkbenchError(
                f"repair needs a Python model or an ONNX file. Export {comparison.model.name} to ONNX first."
            )
        workload, judge, failing, data = calls
        parts, held_out = _split(calls, trial, result)
        arguments = comparison.setup.frozen.snapshot, workload, trial, judge, data, parts, failing, held_out
        imports = search_imports(comparison, trial)

        def attempt(isolate: float) -> Outcome:
            left = deadline - time.monotonic()
            if left <= 0:
                return Outcome(WorkbenchError, "timed out", Code.TIMED_OUT)
            search = repair_search.search, *arguments, left, not refused, isolate
            return setup.run(setup.task("repairing", *search, imports=imports, timeout=left + _GRACE_S))

        outcome = run_search(attempt, comparison, result)
        if outcome.code == Code.TIMED_OUT:
            return Repair(result, summary=f"No repair was found within {time_limit:g} s.")
        if outcome.failure or isinstance(outcome.value, Failure):
            return Repair(result, summary=f"No repair was found: {outcome.reason or outcome.value.reason}.")
        trial, candidates, unused = outcome.value.trial, outcome.value.candidates, outcome.value.unused
        summary = _kept_sentence(trial.keep, candidates, trial.target.kept_as)
        if outcome.value.cut_short:
            summary += f" The time limit of {time_limit:g} s cut the search short, so fewer may do."
        if not data:
            return _finish(comparison, trial, [workload.samples[index].label for index in unused], summary)
        if not unused:
            return _finish(comparison, trial, [], summary)
        items = data.count_items(parts[1] or ())
        return _finish(comparison, replace(trial, batches=parts[1]), [f"{items:,} items"], summary)


def _is_refused(result: Result) -> bool:
    """One layer may be all that stops a half build: it has no such kernel, or a constant that does not fit."""
    return precision_of(result.precision).half and not (result.ran_as or result.crashed)


def can_repair(model: Model, result: Result) -> bool:
    """Whether a search makes sense."""
    if result.code in (Code.CACHE_FAULT, Code.PADDING_FAULT):
        return False
    wrong = result.status == "differs" or (result.status in ("failed", "unsupported") and _is_refused(result))
    return wrong and result.precision in registry.find(result.backend).mixed and model.kind in ("torch", "onnx")


def _kept_sentence(keep: tuple[str, ...], candidates: int, kept_as: str) -> str:
    count = sum(layer != ROOT for layer in keep)
    layers = f"{count} of {candidates} layers {'stays' if count == 1 else 'stay'} {kept_as}."
    return f"The operators in the model's own forward stay in fp32, and {layers}" if ROOT in keep else layers


def _split(calls: WorstCalls, trial: Trial, result: Result) -> tuple[list[tuple[int, ...] | None], list[int]]:
    """The parts of the data, and which parts or inputs are held out. The worst is not, since it shows the fault."""
    if not calls.data:  # the last third of the inputs
        spare = [index for index in range(len(calls.workload.samples)) if index != result.worst_input]
        return [None], spare[len(spare) - math.ceil(len(spare) / 3) :]
    batches = calls.data.judged(trial)  # every other batch, since a metric needs many items
    first = batches.index(result.worst_batches[0]) % 2 if result.worst_batches else 0
    return ([tuple(batches[first::2]), tuple(batches[1 - first :: 2])], [1]) if len(batches) > 1 else ([None], [])


def _finish(comparison: Comparison, trial: Trial, held_out: list[str], summary: str) -> Repair:
    """Check the repair on every input, and time it beside plain fp32."""
    plain = replace(comparison.trial(trial.backend, "fp32"), batches=trial.batches)
    trials = [replace(trial, timing=comparison.settings.timing)] + [plain] * comparison.settings.timing
    result, *baselines = comparison.run(trials)
    fix = Repair(result, result.kept_in_fp32, next(iter(baselines), None), held_out, summary)
    if result.status == "unchecked":
        fix.summary += f" The final check could not confirm it: {result.reason}."
    elif result.status != "agrees":
        fix.summary += f" It is not repaired: on the final check it {result.status}."
    elif held_out:
        fix.summary += (
            f" It {'' if trial.batches else 'also '}agrees on {', '.join(held_out)}, which the search did not use."
        )
    elif trial.keep:
        advice = "check it on other data" if comparison.workload.streams else "pass more_inputs to check it on others"
        fix.summary += f" The search used every input: {advice}."
    if fix.baseline and result.samples_ms and fix.baseline.samples_ms and fix.baseline.hardware == result.hardware:
        comparison.time_in_turns([result, fix.baseline])
        fix.summary += f" {speed_sentence(result, fix.baseline)}"
    fix._comparison = comparison
    return fix


def speed_sentence(result: Result, baseline: Result) -> str:
    ours, plain = result.latency_ms or 0, baseline.latency_ms or 0
    faster = not latency.tied(result.samples_ms, baseline.samples_ms)
    verdict = f"{plain / ours:.1f}x as fast as" if faster else "no faster than"
    doubt = ", which the timing cannot tell apart" if not faster and ours < plain else ""
    return f"It is {verdict} fp32 ({ours:.3g} ms against {plain:.3g} ms{doubt})."
