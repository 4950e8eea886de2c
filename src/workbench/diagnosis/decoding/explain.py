"""Why a model that decodes differs: its cache, its padding, or the layers whose rounding costs most."""

from dataclasses import replace

from workbench.backends import registry
from workbench.comparison.compare import Comparison
from workbench.core.codes import Code
from workbench.core.errors import WorkbenchError
from workbench.diagnosis import causes
from workbench.diagnosis.decoding import simulation
from workbench.diagnosis.explanation import Explanation
from workbench.reports.result import Result
from workbench.workloads.trial import Trial

_FAULTS = {Code.CACHE_FAULT: "cache fault", Code.PADDING_FAULT: "padding fault"}
_SECONDS_TO_MEASURE = 15
_FORWARD = "Give explain one forward pass, such as wb.inputs.text(texts, model), to search operator by operator."


def explain_decoding(comparison: Comparison, trial: Trial, result: Result) -> Explanation:
    unknown = Explanation(result, cause="unknown", remedy=causes.NO_REMEDY, notes=[_FORWARD])
    if result.code in _FAULTS:
        return Explanation(result, "(cache)", _FAULTS[Code(result.code)], _cache_remedy(comparison, trial))
    if result.status == "unchecked":  # no layer is known to be at fault
        return replace(unknown, notes=[])
    if not result.metrics or not trial.target.repairable or comparison.model.kind != "torch":
        return unknown
    outcome = comparison.setup.run(comparison.task_on(trial, "explaining", simulation.rank, _SECONDS_TO_MEASURE))
    if outcome.failure:
        raise WorkbenchError(f"{result!r}. The search itself failed: {outcome.reason}") from RuntimeError(outcome.log)
    layers, measured, together, without_worst = outcome.value
    observed = result.metrics["kl"]
    notes = [
        f"Rounding every linear layer in torch gives a KL of {together:.2g}. {measured} of {len(layers)} layers were "
        "measured alone" + ", and the rest estimated from gradients" * (measured < len(layers)) + "."
    ]
    if not layers or not together > observed.value / 5 and together != observed.value:
        return replace(
            unknown, layers=layers, notes=[*notes, "So most of the divergence has another source.", _FORWARD]
        )
    why = Explanation(result, layers[0].layer, "lost precision", causes.NO_REMEDY, "Linear", layers=layers, notes=notes)
    if without_worst <= (observed.max_drop or 0) and trial.asked in trial.backend.mixed:
        [kept] = comparison.run([replace(trial, keep=(layers[0].layer,))])
        if kept.status == "agrees":
            why.remedy = f"Keep {why.culprit} {trial.target.kept_as}: it then agrees. wb.repair builds such a model."
            return why
    why.remedy = f"No single layer mends it. wb.repair looks for the fewest to keep {trial.target.kept_as}."
    return why


def _cache_remedy(comparison: Comparison, trial: Trial) -> str:
    """Whether the model has the fault by itself tells where to look."""
    plain = Trial(registry.native(comparison.model), comparison.settings.reference_precision, trial.device)
    [own] = comparison.run([plain])
    if own.code in _FAULTS:
        return f"It also has this fault on {plain.label}, so look at how the model itself uses its cache and positions."
    return f"It does not have this fault on {plain.label}, so look at how {trial.label} feeds the cache and positions."
