"""The calls that a search looks at. It needs every activation, so of a dataset it takes the batch that lost most."""

from dataclasses import replace

from workbench.core.errors import WorkbenchError
from workbench.inputs.arguments import Sample
from workbench.reports.result import Result
from workbench.trials.comparison import Comparison
from workbench.trials.judge import Judge
from workbench.trials.reference import run_reference
from workbench.trials.workload import Trial, Workload


def worst_calls(comparison: Comparison, result: Result, trial: Trial) -> tuple[Workload, Judge, int]:
    """The calls, their judge, and the place of the worst among them."""
    whole, judge = comparison.workload, comparison.judge_of(trial)
    calibration, worst = whole.calibration_for(trial), next(iter(result._worst_batches), result.worst_input)
    if not whole.streams or not whole.evaluation or not result._worst_batches:
        return replace(whole, evaluation=None, streams=False, calibration=calibration, holds_out=False), judge, worst
    batch = whole.evaluation.batches[worst]
    samples = [Sample(batch.name, batch.inputs)]
    if trial.stateful:  # state shows only after an earlier call
        samples.insert(0, Sample(f"the call before {batch.name}", whole.evaluation.batches[max(worst - 1, 0)].inputs))
    outcome = comparison.on_reference(run_reference, samples)
    if outcome.status:
        raise WorkbenchError(f"The reference failed on {batch.name}: {outcome.reason}")
    judge = replace(judge, samples=samples, reference=outcome.value)
    return Workload(samples, calibration, whole.identity), judge, len(samples) - 1


def deciding_data(comparison: Comparison) -> Workload | None:
    """If a task or a dataset decides whether the whole model agrees."""
    return comparison.workload if comparison.workload.evaluation else None
