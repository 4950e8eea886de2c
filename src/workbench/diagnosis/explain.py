"""Where does a model go wrong on a backend, and why?"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from workbench.backends import registry
from workbench.comparison.compare import Comparison
from workbench.core import progress
from workbench.core.codes import Code, code_of
from workbench.core.errors import Unavailable, Unsupported, WorkbenchError, one_line
from workbench.core.precisions import precision_name
from workbench.core.torch_compat import EXPORT_IMPORTS
from workbench.diagnosis import causes, half_file, reproducer, search
from workbench.diagnosis.against_reference import explain_difference
from workbench.diagnosis.decoding.explain import explain_decoding
from workbench.diagnosis.experiments import Experiments
from workbench.diagnosis.explanation import Explanation, in_notebook
from workbench.diagnosis.match_reference import Pair
from workbench.inputs.arguments import Sample
from workbench.loaders.model import Model
from workbench.reports.result import Result
from workbench.workers.worker import Outcome
from workbench.workloads.dataset.workload import DatasetWorkload
from workbench.workloads.settings import Settings
from workbench.workloads.tensors.judge import Judge
from workbench.workloads.tensors.reference_runs import for_original
from workbench.workloads.tensors.workload import TensorWorkload
from workbench.workloads.trial import Trial

_TRIALS_IN_A_SEARCH = 5  # the whole search gets this many times the time-out of one trial


def first_trial(
    model: Any, inputs: Any, backend: str, precision: Any, settings: dict[str, Any]
) -> tuple[Comparison, Trial, Result]:
    """The untimed verdict that `explain` and `repair` start from."""
    chosen, precision = registry.find(backend), precision and precision_name(precision)
    comparison = Comparison.of(model, inputs, Settings.of(settings))
    precision = precision or comparison.model.first_precision
    if not comparison.settings.executor:
        registry.require(chosen, comparison.model, precision, comparison.device, comparison.workload.decodes)
    trial = replace(comparison.trial(chosen, precision), timing=False)
    [result] = comparison.run([trial])
    if result.status == "unavailable":
        raise Unavailable(result.reason)
    return comparison, replace(trial, stateful=comparison.workload.stateful), result


def explain(
    model: Any, inputs: Any, backend: str, precision: str | torch.dtype | None = None, **settings: Any
) -> Explanation:
    """Name the layer at fault, the cause and a remedy. Takes `compare`'s other arguments."""
    with progress.bar():
        comparison, trial, result = first_trial(model, inputs, backend, precision, settings)
        if result.status == "agrees":
            return Explanation(result, notes=[x for x in result.notes if code_of(x) == Code.OTHER_PRECISION])
        if result.code == Code.PRECISION_NOT_RUN:
            return _no_search(result.reason, result)
        setup, calls = comparison.setup, comparison.workload.worst_calls(comparison.setup, trial, result)
        if calls is None:
            return explain_decoding(comparison, trial, result)
        workload, judge, failing, data = calls
        unusable = judge.reference.unusable or (result.reason if result.status == "unchecked" else "")
        if judge.reference.random and comparison.setup.other:
            return _random_reference(comparison, judge.samples, result)
        if unusable and not judge.reference.random or comparison.model.device and not judge.external:
            return _no_search(unusable or f"{comparison.model.description} cannot be taken apart", result)
        original = setup.other.portable() if setup.other and setup.settings.executor else setup.other
        other = original and (original, for_original(setup, judge.samples))
        built, severity = bool(result.all_outputs), float("inf")
        if result.status == "differs" and not data:
            severity = judge.worst(result.all_outputs, trial.precision).severity
        arguments = comparison.setup.frozen.snapshot, workload, trial, judge, data, other, failing, severity, built
        imports = search_imports(comparison, trial)

        def attempt(isolate: float) -> Outcome:
            limits = {"timeout": _TRIALS_IN_A_SEARCH * setup.settings.timeout, "per_step": comparison.workload.streams}
            return setup.run(setup.task("explaining", _investigate, *arguments, isolate, imports=imports, **limits))

        outcome = run_search(attempt, comparison, result)
    if outcome.failure:
        note = f"The search itself failed: {outcome.reason}"
        raise WorkbenchError(f"{result!r}. {note}") from RuntimeError(outcome.log)
    if comparison.workload.streams:
        outcome.value.notes.append(f"The search ran on {judge.samples[failing].label}, where most was lost.")
    for found in (outcome.value, *outcome.value.others):
        found.result, found.source = result, in_notebook(found.source)
    return outcome.value


def can_explain(model: Model, result: Result, *, has_reference: bool) -> bool:
    """Whether a search makes sense. A compiled file can only be held against another model."""
    wrong = result.status in ("differs", "failed", "unsupported") or result.code == Code.RANDOM_REFERENCE
    return wrong and result.code != Code.PRECISION_NOT_RUN and (has_reference or not model.device)


def _no_search(reason: str, result: Result | None = None) -> Explanation:
    return Explanation(result, cause="unknown", remedy=causes.NO_REMEDY, notes=[f"There is no search, as {reason}."])


def _random_reference(comparison: Comparison, samples: list[Sample], result: Result) -> Explanation:
    """Nothing can be held against it, so it is the reference that is explained."""
    assert comparison.setup.other
    first, *more = (sample.inputs for sample in for_original(comparison.setup, samples))
    where: dict[str, Any] = {"device": comparison.device, "executor": comparison.settings.executor}
    why = explain(
        comparison.setup.other, first, registry.native(comparison.setup.other).name, more_inputs=more, **where
    )
    return replace(why, result=result, notes=[*why.notes, "This is about the reference, which is random."])


def run_search(attempt: Callable[[float], Outcome], comparison: Comparison, result: Result) -> Outcome:
    """`attempt` takes `Experiments.isolate`. A runtime that takes the whole model may still crash on a piece of it."""
    if not result.crashed:
        outcome = attempt(0)
        if not outcome.crashed or outcome.code == Code.TIMED_OUT:
            return outcome
    return attempt(comparison.settings.timeout)


def search_imports(comparison: Comparison, trial: Trial) -> list[str]:
    exporter = () if comparison.model.kind == "onnx" else EXPORT_IMPORTS
    return [*exporter, *trial.backend.imports(comparison.model, trial.asked)]


def _investigate(
    model: Model,
    workload: TensorWorkload,
    trial: Trial,
    judge: Judge,
    data: DatasetWorkload | None,
    other: tuple[Model, list[Sample]] | None,
    failing: int,
    severity: float,
    built: bool,
    isolate: float,
) -> Explanation:
    if judge.reference.random:
        trial = Trial(registry.native(model), "fp32", "cpu")
    experiments = Experiments(model, workload, trial, judge, data, isolate)
    in_its_types = built and not isolate and half_file.types_are_at_fault(experiments)
    comparable = judge.external and not (judge.reference.random or isolate or in_its_types)
    if comparable and (why := explain_difference(Pair(experiments, other, failing))):
        return why
    if model.device:
        return _no_search(f"{model.description} cannot be taken apart")
    if data and built:
        severity = experiments.set_sqnr_threshold(failing)
    try:
        finding = search.locate(experiments, failing, severity, built=built)
        if built and (layer := causes.better_to_keep(experiments, finding)):
            finding = search.locate(experiments, failing, severity, built=built, through=layer)
    except Unsupported as error:
        raise WorkbenchError(f"the model cannot be taken apart: {error}") from error
    if in_its_types:
        return _explanation(experiments, finding, *half_file.diagnose(experiments, finding))
    return _explanation(experiments, finding, *causes.diagnose(experiments, finding, failing, built=built), built=built)


def _explanation(
    experiments: Experiments, finding: search.Finding, cause: str, remedy: str | None, *, built: bool = True
) -> Explanation:
    step, remedy = finding.step, remedy or causes.NO_REMEDY
    why = Explanation(None, step.layer, cause, remedy, step.operator, step.source, finding.involved, finding.layers)
    why.builds = experiments.builds
    progress.task("writing the reproducer")
    try:
        why._files = reproducer.files_for(experiments, finding) if built else "the piece at fault cannot be built"
    except Exception as error:  # the finding stands without one
        why._files = one_line(error)
    return why
