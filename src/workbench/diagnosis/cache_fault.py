"""Explain a fault that the verdict has already traced to the key-value cache or to padding."""

from workbench.backends import registry
from workbench.core.codes import Code
from workbench.core.recipe import Recipe
from workbench.diagnosis.case import JudgedTrial
from workbench.loaders.past_layout import POSITIONS
from workbench.reports.explanation import Explanation
from workbench.workloads.trial import Trial

CAUSE_BY_CODE: dict[str, str] = {Code.CACHE_FAULT: "cache fault", Code.PADDING_FAULT: "padding fault"}


def investigate(case: JudgedTrial) -> Explanation | None:
    """Run the model on its own runtime, to tell whether the fault is the model's or the backend's."""
    if case.result.code not in CAUSE_BY_CODE:
        return None
    comparison, trial = case.comparison, case.trial
    layout = comparison.model.past
    if case.result.code == Code.PADDING_FAULT and layout and POSITIONS not in layout.inputs:
        remedy = f"It has no input {POSITIONS}, so it counts the padding. Export it with that input, or never pad."
        return Explanation(culprit="(cache)", cause=CAUSE_BY_CODE[case.result.code], remedy=remedy)
    plain = Trial(registry.native(comparison.model), Recipe(comparison.settings.reference_precision), trial.device)
    [own] = comparison.run([plain])
    if own.code in CAUSE_BY_CODE:
        remedy = f"It also has this fault on {plain.label}, so look at how the model itself uses its cache"
    else:
        remedy = f"It does not have this fault on {plain.label}, so look at how {trial.label} feeds the cache"
    return Explanation(culprit="(cache)", cause=CAUSE_BY_CODE[case.result.code], remedy=f"{remedy} and positions.")
