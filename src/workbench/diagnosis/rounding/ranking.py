"""Explain a divergence by the layers whose simulated rounding costs most."""

from dataclasses import replace

from workbench.diagnosis.case import JudgedTrial
from workbench.diagnosis.causes import NO_REMEDY
from workbench.diagnosis.rounding import simulation
from workbench.reports.explanation import Explanation

TRY_ONE_PASS = "Give explain one forward pass, such as wb.inputs.text(texts, model), to search operator by operator."
_SECONDS_TO_MEASURE = 15
_LEAST_SHARE = 0.2  # of the measured divergence, that rounding must cause to count as the explanation


def investigate(case: JudgedTrial) -> Explanation | None:
    comparison, result = case.comparison, case.result
    can_simulate = case.trial.target.repairable and comparison.model.is_python
    if not (can_simulate and comparison.workload.decodes and result.metrics) or result.status == "unchecked":
        return None
    outcome = comparison.setup.run(comparison.task_on(case.trial, "explaining", simulation.rank, _SECONDS_TO_MEASURE))
    case.check_search(outcome)
    ranking: simulation.RankedLayers = outcome.value
    layers, observed, notes = ranking.layers, result.metrics["kl"].value, [_how_it_was_measured(ranking)]
    if not layers or not (ranking.kl > _LEAST_SHARE * observed or ranking.kl == observed):  # Both may be infinite.
        notes += ["So most of the divergence has another source.", TRY_ONE_PASS]
        return Explanation(cause="unknown", remedy=NO_REMEDY, layers=layers, notes=notes)
    worst, remedy = layers[0], _remedy(case, ranking)
    return Explanation(None, worst.layer, "lost precision", remedy, worst.operator, layers=layers, notes=notes)


def _how_it_was_measured(ranking: simulation.RankedLayers) -> str:
    count = len(ranking.layers)
    rest = ", and the rest estimated from gradients" if ranking.measured < count else ""
    return (
        f"Rounding every layer in torch gives a KL of {ranking.kl:.2g}. "
        f"{ranking.measured} of {count} layers were measured alone{rest}."
    )


def _remedy(case: JudgedTrial, ranking: simulation.RankedLayers) -> str:
    """Build the model with its worst layer kept, if the simulation says that this may be enough."""
    trial, worst = case.trial, ranking.layers[0].layer
    if ranking.kl_without_worst <= (case.result.metrics["kl"].max_drop or 0) and trial.asked in trial.backend.mixed:
        [kept] = case.comparison.run([replace(trial, recipe=trial.recipe.raising([worst]))])
        if kept.status == "agrees":
            return f"Keep {worst} {trial.target.kept_as}: it then agrees. wb.repair builds such a model."
    return f"No single layer mends it. wb.repair looks for the fewest to keep {trial.target.kept_as}."
