"""Raise the fewest layers of a model that decodes, until its divergence is within the limit."""

from dataclasses import replace

from workbench.core.codes import Code
from workbench.diagnosis.case import JudgedTrial
from workbench.diagnosis.repaired import Repair
from workbench.diagnosis.rounding import simulation
from workbench.reports.result import Result

_MOST_BUILDS = 4
_MARGIN = 0.95  # the backend rounds a little differently from the simulation


def repair_by_simulation(case: JudgedTrial, time_limit: float) -> Repair:
    comparison, trial, first = case.comparison, case.trial, case.result
    if first.status == "agrees":
        return Repair(first, summary="It agrees as it is.", comparison=comparison)
    mendable = first.code in (Code.DIVERGENCE, Code.METRIC_DROP, Code.NOT_FINITE) and trial.asked in trial.backend.mixed
    if not (mendable and comparison.model.is_python and comparison.workload.decodes):
        return Repair(first, summary=f"No repair was found: keeping layers {trial.target.kept_as} cannot mend this.")
    share = _MARGIN * _allowed_share(first)
    outcome = comparison.setup.run(comparison.task_on(trial, "repairing", simulation.fewest, share, time_limit))
    if outcome.failure:
        return Repair(first, summary=f"No repair was found: {outcome.reason}.")
    (order, left), count, result = outcome.value, 0, first
    for _ in range(_MOST_BUILDS):
        if result.status != "differs" or count == len(order):
            break
        count = next((n for n in range(count + 1, len(order)) if left[n] <= share), len(order))
        repaired = replace(
            trial, recipe=trial.recipe.raising(order[:count]), is_repair=True, timing=comparison.settings.timing
        )
        [result] = comparison.run([repaired])
        share = left[count] * _MARGIN * _allowed_share(result)
    raised = f"{count} of {len(order)} layers {trial.target.kept_as}"
    if result.status != "agrees":
        return Repair(
            first, summary=f"No repair was found: with {raised}, it is still {result.status}: {result.reason}."
        )
    fix = Repair(
        result, result.kept_in_fp32, first, summary=f"It agrees with {raised}, on the prompts that the search used."
    )
    if result.size_mb and first.size_mb:
        fix.summary += f" Its weights take {result.size_mb:,.4g} MB against {first.size_mb:,.4g} MB."
    if comparison.settings.timing:
        comparison.time_in_turns([result, first])
        if first.samples_ms:
            fix.summary += f" It gives {result.speed} against {first.speed}."
    return replace(fix, comparison=comparison)


def _allowed_share(result: Result) -> float:
    """Return the share of the result's divergence that may stay."""
    metric = result.metric
    return min(0.9, (metric.max_drop or 0) / min(metric.drop, 1e30)) if metric and metric.drop > 0 else 0.9
