"""Many small checks on several backends, at about the cost of one build for each backend."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from workbench.backends import registry
from workbench.comparison.choices import backend_list
from workbench.comparison.compare import compare
from workbench.comparison.merged_models import MergedModels, in_halves
from workbench.comparison.results import result_of
from workbench.comparison.trial import Run, run_trial
from workbench.core import progress
from workbench.core.codes import Code, Note
from workbench.core.devices import device_name
from workbench.core.errors import InputError, Unavailable, Unsupported, WorkbenchError
from workbench.core.precisions import precision_of
from workbench.core.recipe import Recipe, as_recipe
from workbench.inputs.arguments import Sample, samples
from workbench.judging.numeric import Limits
from workbench.loaders import load
from workbench.loaders.model import Model
from workbench.reports.suite import Check, SuiteReport
from workbench.workers import supervisor
from workbench.workers.worker import Outcome
from workbench.workloads.tensors.judge import Judge, Outputs
from workbench.workloads.tensors.reference import Reference, run_reference
from workbench.workloads.tensors.workload import TensorWorkload
from workbench.workloads.trial import Trial


@dataclass
class _Case:
    name: str
    model: Model
    samples: list[Sample]


def compare_suite(
    checks: Sequence[Check],
    *,
    backends: Sequence[str] | str = ("onnxruntime",),
    precision: str | torch.dtype | Recipe = "fp32",
    device: str | torch.device | None = None,
    timeout: float = 600,
) -> SuiteReport:
    """Judge each check on each backend. One that cannot be built, or crashes, costs only its own result."""
    chosen, recipe, device = backend_list(backends), as_recipe(precision), device_name(device)
    named = {check.name: check for check in checks}
    if len(named) != len(checks) or not checks:
        raise WorkbenchError("A suite needs at least one check, and a different name for each.")
    if not recipe.is_preset:
        return _one_by_one(named, [backend.name for backend in chosen], recipe, device, timeout)
    precision = recipe.precision
    cases = [
        _Case(check.name, model := load(check.model), samples(model, check.inputs, check.more_inputs)[0])
        for check in checks
    ]

    def each(label: str, function: Any, group: list[_Case], *more: Any, imports: Sequence[str] = ()) -> Iterator[Any]:
        """`function` gives an answer for each case of a group; yields (case, outcome with that answer)."""

        def attempt(part: list[_Case]) -> Outcome:
            settings = {"label": f"{label}, {len(part)} of {len(cases)} checks", "device": device, "timeout": timeout}
            return supervisor.run(supervisor.Task.of(function, part, *more, imports=imports, **settings))

        for part, outcome in in_halves(attempt, group, lambda outcome: outcome.failure in (None, Unavailable)):
            for index, case in enumerate(part):
                yield case, replace(outcome, value=outcome.value and outcome.value[index])

    results, workloads = {}, {}
    with progress.bar():
        for case, outcome in each("the reference", _references, cases, device):
            if outcome.failure is WorkbenchError and not outcome.crashed:
                raise InputError(f"{case.name}: {outcome.reason}")
            reference = outcome.value or Reference.that_failed(outcome.reason)
            reference.weigh_evidence()
            check = named[case.name]
            limits = Limits() if precision_of(precision).reduced else Limits(check.tolerance, check.atol)
            case.samples = [sample for sample in case.samples if sample.label not in reference.rejected]
            workloads[case.name] = TensorWorkload(case.samples, numeric=Judge(case.samples, reference, limits))
        for backend in chosen:
            trial, imports = Trial(backend, recipe, device), backend.imports(cases[0].model, precision)
            obstacles = [(case, registry.obstacle(backend, case.model, precision, device)) for case in cases]
            refused = [(case, Outcome.of(error)) for case, error in obstacles if error]
            possible = [case for case, error in obstacles if not error]
            for case, outcome in [*refused, *each(trial.label, _runs, possible, trial, imports=imports)]:
                result = result_of(workloads[case.name], trial, outcome)
                result.is_reference = trial.is_reference(case.model)
                results[case.name, backend.name] = result
    return SuiteReport(named, [backend.name for backend in chosen], precision, device, results)


def _one_by_one(
    checks: dict[str, Check], backends: list[str], recipe: Recipe, device: str, timeout: float
) -> SuiteReport:
    """A recipe names one model's layers, or is fitted to one model's inputs, so its checks cannot share a build."""
    shared: dict[str, Any] = {"backends": backends, "precisions": recipe, "device": device, "timeout": timeout}
    results: dict[Any, Any] = {}
    with progress.bar():
        for number, (name, check) in enumerate(checks.items()):
            limits: dict[str, Any] = {} if recipe.target.reduced else {"tolerance": check.tolerance, "atol": check.atol}
            with progress.part(name, number, len(checks)):
                report = compare(
                    check.model, check.inputs, more_inputs=check.more_inputs, timing=False, **shared, **limits
                )
            results |= {(name, result.backend): result for result in report}
    return SuiteReport(checks, backends, recipe.name, device, results)


def _references(cases: list[_Case], device: str) -> list[Reference]:
    return [run_reference(case.model, case.samples, device) for case in cases]


def _runs(cases: list[_Case], trial: Trial) -> list[Run]:
    models = [case.model for case in cases]
    if len(cases) == 1 or any(x.has_editable_graph or x.fixed_types or trial.backend.is_reference(x) for x in models):
        return [run_trial(case.model, TensorWorkload(case.samples), trial) for case in cases]
    calls = [
        Sample(
            f"call {index}",
            {f"part_{n}": case.samples[min(index, len(case.samples) - 1)].inputs for n, case in enumerate(cases)},
        )
        for index in range(max(len(case.samples) for case in cases))
    ]
    run = run_trial(MergedModels(models), TensorWorkload(calls), trial)
    if run.not_simulated:
        raise Unsupported(run.not_simulated)  # so that the checks are split, until the one at fault stands alone
    shared = f"Built together with {len(cases) - 1} other checks; what ran was observed for them all."
    notes: list[str] = [Note(shared, Code.BUILT_TOGETHER)]

    def outputs_of(whole: Outputs, number: int) -> Outputs:
        return Outputs([call[number] for call in whole.first[: len(cases[number].samples)]], [], None)

    def run_of(number: int) -> Run:
        simulated = run.simulated and replace(run.simulated, observed=outputs_of(run.simulated.observed, number))
        return replace(run, observed=outputs_of(run.observed, number), notes=notes, simulated=simulated, is_shared=True)

    return [run_of(number) for number in range(len(cases))]
