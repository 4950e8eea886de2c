"""Does a stream go wrong in single calls, or only because small errors add up in its state?"""

from dataclasses import replace

from workbench.core.precisions import BF16, FP16, FP32
from workbench.core.recipe import Recipe
from workbench.diagnosis.case import JudgedTrial
from workbench.diagnosis.causes import NO_REMEDY
from workbench.reports.explanation import Explanation
from workbench.reports.result import Result
from workbench.workloads.feedback.workload import StreamCalls

_FP32_ROUNDING = 1e-5  # of the output's scale; more in one call is a difference in what is computed


def investigate(case: JudgedTrial) -> Explanation | None:
    """Return None if a single call is wrong already, and then point the search for a layer at that call."""
    if case.result.status != "differs" or not isinstance(calls := case.calls, StreamCalls):
        return None
    trial = case.trial
    first, *later = (sample.inputs for sample in calls.stream.samples)
    settings = vars(case.comparison.settings) | {"feedback": None, "more_inputs": later}
    alone = JudgedTrial.of(case.comparison.model, first, trial.backend.name, trial.built_with, settings).result
    if alone.status != "agrees":
        if alone.status == "differs":
            case.calls = replace(calls, failing=alone.worst_input)
        return None

    notes = [
        f"Given the reference's state, every call agrees, with an error of at most {alone.relative_error or 0:.2g} of "
        f"the output's scale. With its own state, the error reaches {max(case.result.drift):.2g}."
    ]
    finer = _finer_precision_that_agrees(case)
    is_state_too_coarse = trial.target.half and _drifts_with_rounded_state(case, calls)
    if is_state_too_coarse:
        notes.append(f"The reference drifts too when nothing but its state is rounded to {trial.target.name}.")
    is_rounding = finer or is_state_too_coarse or (alone.relative_error or 0) < _FP32_ROUNDING
    cause = "accumulated rounding" if is_rounding else "accumulated error"
    remedy = f"Use {finer.precision}, at which the whole stream agrees." if finer else NO_REMEDY
    why = Explanation(None, ", ".join(calls.stream.wiring.sources), cause, remedy, notes=notes)
    return replace(why, reproducer="it takes the whole stream to show it")


def _drifts_with_rounded_state(case: JudgedTrial, calls: StreamCalls) -> bool:
    if case.comparison.settings.expected is not None:  # There is then no reference to run.
        return False
    outcome = replace(calls.stream, state_type=case.trial.target.dtype).on_reference(case.comparison.setup)
    return bool(outcome.value and calls.judge.worst(outcome.value[1], case.trial.precision).reason)


def _finer_precision_that_agrees(case: JudgedTrial) -> Result | None:
    trial, comparison = case.trial, case.comparison
    if not trial.target.reduced or trial.unchanged:
        return None
    for precision in (FP16, FP32) if trial.target is BF16 else (FP32,):
        [result] = comparison.run([replace(comparison.trial(trial.backend, Recipe(precision.name)), timing=False)])
        if result.status == "agrees":
            return result
    return None
