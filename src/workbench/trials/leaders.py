"""Time close results again in turns, since the machine may have been busier for one than for another."""

from workbench.reports import latency
from workbench.reports.report import Report
from workbench.reports.result import Result
from workbench.trials.base_comparison import BaseComparison
from workbench.trials.rebuild import trial_of
from workbench.trials.trial import run_in_turns
from workbench.trials.workload import Trial
from workbench.workers import supervisor


def time_in_turns(comparison: BaseComparison, rivals: list[tuple[Trial, Result]]) -> None:
    arguments = comparison.frozen[0], comparison.frozen_workload, [trial for trial, _ in rivals]
    outcome = supervisor.run(comparison.task("the leaders", run_in_turns, *arguments), comparison.executor)
    if not outcome.status and outcome.value[0] == rivals[0][1].hardware:
        for (_, result), timing in zip(rivals, outcome.value[1], strict=True):
            result.set_timing(*timing)


def retime_leaders(comparison: BaseComparison, report: Report) -> None:
    for ranked in report.rankings().values():
        close = [ranked[index] for index in latency.rivals([x.samples_ms for x in ranked])]
        if len(close) > 1:
            time_in_turns(comparison, [(trial_of(comparison, x), x) for x in close])
