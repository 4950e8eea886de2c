"""Explain a result by searching the activations of its worst calls for the layer at fault."""

import math
from dataclasses import replace

from workbench.backends import registry
from workbench.core.errors import Unsupported, WorkbenchError
from workbench.core.recipe import Recipe
from workbench.core.source_lines import in_notebook
from workbench.diagnosis import causes, half_file, reproducer, search
from workbench.diagnosis.against_reference import explain_difference
from workbench.diagnosis.case import JudgedTrial
from workbench.diagnosis.experiments import Experiments, SearchSetup
from workbench.diagnosis.match_reference import Original, Pair
from workbench.loaders.model import Model
from workbench.reports.explanation import Explanation
from workbench.workers.worker import Outcome
from workbench.workloads.tensors.reference_runs import for_original
from workbench.workloads.trial import Trial

_TRIALS_IN_A_SEARCH = 5  # The whole search gets this many times the time-out of one trial.


def investigate(case: JudgedTrial) -> Explanation | None:
    if (calls := case.calls) is None:
        return None
    setup, result, judge = case.comparison.setup, case.result, calls.judge
    streams = case.comparison.workload.streams
    unusable = judge.reference.unusable or (result.reason if result.status == "unchecked" else "")
    if (unusable and not judge.reference.random) or (setup.model.device and not judge.external):
        return no_search(unusable or f"{setup.model.description} cannot be taken apart")

    original = None
    if setup.other:
        sent = setup.other.portable() if setup.settings.executor else setup.other
        original = Original(sent, for_original(setup, judge.samples))
    severity = math.inf
    if result.status == "differs" and not calls.data:
        severity = judge.worst(result.all_outputs, case.trial.precision).severity

    def attempt(searched: SearchSetup) -> Outcome:
        arguments = searched, original, severity, bool(result.all_outputs)
        timeout = _TRIALS_IN_A_SEARCH * setup.settings.timeout
        return case.in_worker("explaining", _search, *arguments, timeout=timeout, per_step=streams)

    outcome = case.search(attempt)
    case.check_search(outcome)
    why: Explanation = outcome.value
    if streams:
        why.notes.append(f"The search ran on {judge.samples[calls.failing].label}, where most was lost.")
    for found in (why, *why.others):
        found.source = in_notebook(found.source)
    return why


def no_search(reason: str) -> Explanation:
    return Explanation(cause="unknown", remedy=causes.NO_REMEDY, notes=[f"There is no search, as {reason}."])


def _search(model: Model, setup: SearchSetup, original: Original | None, severity: float, built: bool) -> Explanation:
    """Search in a worker. `severity` is the whole model's error, and `built` says whether it gave any outputs."""
    judge, isolated = setup.calls.judge, bool(setup.isolated_timeout)
    if judge.reference.random:
        setup = replace(setup, trial=Trial(registry.native(model), Recipe("fp32"), "cpu"))
    experiments = Experiments.of(model, setup)
    half_types_at_fault = built and not isolated and half_file.types_are_at_fault(experiments)
    comparable = judge.external and not (judge.reference.random or isolated or half_types_at_fault)
    if comparable and (why := explain_difference(Pair(experiments, original))):
        return why
    if model.device:
        return no_search(f"{model.description} cannot be taken apart")

    if experiments.data and built:
        severity = experiments.set_sqnr_threshold()
    try:
        finding = search.locate(experiments, severity, built=built)
        if built and (layer := causes.better_to_keep(experiments, finding)):
            finding = search.locate(experiments, severity, built=built, through=layer)
    except Unsupported as error:
        raise WorkbenchError(f"the model cannot be taken apart: {error}") from error

    remedy: str | None
    if half_types_at_fault:
        cause, remedy = half_file.diagnose(experiments, finding)
    else:
        cause, remedy = causes.diagnose(experiments, finding, built=built)
    step = finding.step
    why = Explanation(None, step.layer, cause, remedy or causes.NO_REMEDY, step.operator, step.source)
    why.involved, why.layers, why.builds = finding.involved, finding.layers, experiments.builds
    why.reproducer = reproducer.files_or_reason(experiments, finding) if built else "the piece at fault cannot be built"
    return why
