"""An Explorer for DLRM that also draws the throughput of every backend at the chosen precision."""

from collections.abc import Sequence
from typing import Any

import ipywidgets as widgets
import pandas as pd

from workbench.comparison.compare import Comparison
from workbench.core import progress
from workbench.core.errors import WorkbenchError
from workbench.loaders.model import Model
from workbench.reports.result import Result
from workbench.reports.wording import qualified
from workbench.scenarios import dlrm
from workbench.views import panel
from workbench.views.explorer import Explorer
from workbench.workers import supervisor
from workbench.workloads.base import Workload
from workbench.workloads.trial import Trial

__all__ = ["ThroughputExplorer"]


def _rates(model: Model, workload: Workload, trial: Trial, batches: Sequence[dlrm.Batch]) -> dict[int, float]:
    return dlrm.rates(workload.build(model, trial), batches)


class ThroughputExplorer(Explorer):
    """Each result is also timed on all the `batches`. It takes the Explorer's other arguments."""

    def __init__(self, model: Any, batches: Sequence[dlrm.Batch], **settings: Any) -> None:
        self._batches, self._curves = list(batches), list[tuple[Result, dict[int, float]]]()
        self._chart, self._charted = widgets.Output(), list[Any]()
        super().__init__(model, batches[0], figure=dlrm.scores_figure, **settings)
        self.overview.children = [*self.overview.children, self._chart]
        with progress.bar():
            self._guarded(self._measure_report)
        self._redraw()

    def _measure_report(self) -> None:
        if report := self.report:
            comparison = self._session.comparison(report.device)
            for result in report:
                self._measure(comparison, result)

    def _measure(self, comparison: Comparison, result: Result) -> None:
        if result.ran_as:
            task = comparison.task_on(comparison.trial_of(result), result.name, _rates, self._batches)
            if (outcome := supervisor.run(task)).failure:
                raise WorkbenchError(f"The throughput of {result.name} could not be measured: {outcome.reason}")
            self._curves.append((result, outcome.value))

    def _refresh(self) -> None:
        super()._refresh()
        current = [x for x in self.report or () if x.recipe == self.precision.recipe]
        curves = [(result, curve) for result, curve in self._curves if any(result is x for x in current)]
        if (drawn := [id(curve) for _, curve in curves]) != self._charted:
            self._charted, table = drawn, pd.DataFrame({_name(result): curve for result, curve in curves})
            panel.show(self._chart, *([dlrm.throughput_figure(table, self.precision.value)] if curves else []))


def _name(result: Result) -> str:
    return qualified(result.name, "" if result.status == "agrees" else result.status, result.caveat)
