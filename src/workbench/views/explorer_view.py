"""What the Explorer shows: the answer, every result, and the chosen one in detail."""

import os
from collections.abc import Callable
from typing import Any

import ipywidgets as widgets
import plotly.graph_objects as go

from workbench.core import trees
from workbench.core.errors import WorkbenchError
from workbench.reports.report import Report
from workbench.reports.result import Result
from workbench.reports.wording import counted
from workbench.views import panel, tables, task_figures
from workbench.views.changed_items import changed_html
from workbench.views.continuations import continuations_html
from workbench.views.session import Key, Session


class ExplorerView:
    def __init__(self, figure: Callable[[Result], go.Figure] | None) -> None:
        self.answer, self.table, self._why, self._fix, self._changed = (widgets.HTML() for _ in range(5))
        self._outputs, self._layers, self._overview = (widgets.Output() for _ in range(3))
        self.findings = [self._why, self._layers, self._fix]
        self.figures = [self._changed, self._outputs, self._overview]
        self._figure, self._drawn = figure, dict[widgets.Output, Any]()

    def draw(
        self, session: Session, key: Key, result: Result | None, obstacle: WorkbenchError | None, *, idle: bool
    ) -> None:
        report, why, fix = session.reports.get(key[2]), session.explanations.get(key), session.repairs.get(key)
        self.answer.value, choice = _answer(session, report), f"{key[0]} at {key[1].name} on {key[2]}"
        table = (
            tables.results_html(report.results, notes=report.notes, chosen=[result] if result else []) if report else ""
        )
        if obstacle:
            table += panel.problem(f"{choice} is {type(obstacle).__name__.lower()}: {obstacle}")
        elif result and report:
            table += panel.paragraph(_how_it_ran(result, report)) + panel.folded("Log", result.log)
        elif idle:
            table += panel.paragraph(f"Press Run to check {choice}.")
        self.table.value = table
        self._why.value, self._fix.value = (x._repr_html_() if x else "" for x in (why, fix))
        if result is not self._drawn.get(self._outputs):
            self._changed.value = changed_html(result) + continuations_html(result) if result else ""
        self._show(self._layers, why, lambda why: [why.plot()] if why.layers else [])
        self._show(self._overview, report, lambda report: [report.plot()])
        self._show(self._outputs, result, self._figures_of)

    def _show(self, area: widgets.Output, subject: Any, figures: Callable[[Any], list[go.Figure]]) -> None:
        if subject is not self._drawn.get(area):
            self._drawn[area] = subject
            panel.show(area)  # so that an error leaves no earlier figure behind
            panel.show(area, *(figures(subject) if subject else []))

    def _figures_of(self, result: Result) -> list[go.Figure]:
        figures = [task_figures.classes_figure(result)] if result.class_losses else []
        figures += [result.plot()] if result.decoding or (result.drift and not result.all_outputs) else []
        if result.all_outputs:
            figures += [*([self._figure(result)] if self._figure else []), result.plot()]
        return figures

    def summary(self, session: Session, device: str) -> str:
        if not (report := session.reports.get(device)):
            return ""
        findings: list[Any] = [
            x
            for found in (session.explanations, session.repairs, session.profiles)
            for key, x in found.items()
            if key[2] == device
        ]
        findings += filter(None, [session.tunings.get(device), session.diff(device)])
        table = tables.results_html(report.results, notes=report.notes)
        return _answer(session, report) + table + "".join(x._repr_html_() for x in findings)


def _answer(session: Session, report: Report | None) -> str:
    reference = session.settings.get("reference")
    if report:
        against = report.reference
    elif reference is not None:
        against = _named(reference)
    else:
        against = "itself in fp32" if session.settings.get("expected") is None else "the expected outputs"
    metric = next((x.metric for x in report or () if x.metric), None)
    heading = f"{session.model.name} on {_inputs(session)}, against {against}"
    if metric:
        heading += f", by {metric.name} on {metric.items:,} {'tokens' if metric.is_distance else 'items'}"
    return panel.paragraph(heading) + panel.paragraph(report.recommendation if report else "", bold=True)


def _named(source: Any) -> str:
    if isinstance(source, str | os.PathLike):
        return os.path.basename(os.path.normpath(source))
    return str(getattr(source, "name", None) or type(source).__name__)


def _inputs(session: Session) -> str:
    given, more = session.inputs, len(session.settings.get("more_inputs", ()))
    shapes = [f"{list(x.shape)}" for x in trees.tensors(given).values()]
    if given is None:
        text = "random inputs" if session.model.example is None else "its own example"
    elif shapes:
        text = f"inputs of shape {', '.join(shapes[:3])}"
        if len(shapes) > 3:
            text += ", …"
    else:
        text = _named(given)
    return f"{text} and {counted(more, 'more call')}" if more else text


def _how_it_ran(result: Result, report: Report) -> str:
    if not result.ran_as:
        return ""
    text = f"{result.name} ran with {result.ran_as.provider} on {result.hardware}."
    names = list(next(iter(report.request.inputs.values()), ()))
    if result.copied is not None and len(names) <= 6:
        handling = (f"{name!r} is {'copied' if name in result.copied else 'read in place'}" for name in names)
        text += f" Of its inputs, {', and '.join(handling)}."
    return text
