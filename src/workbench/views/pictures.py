"""Which pictures suit a result: the one that says most, and all of them."""

import plotly.graph_objects as go

from workbench.reports.result import Result
from workbench.views import answer_figure, task_figures
from workbench.views.changed_items import changed_html
from workbench.views.continuations import continuations_html


def main_text(result: Result) -> str:
    """Return the texts or changed items, where those are the main picture."""
    if result.decoding:
        return continuations_html(result)
    return "" if result.points or result.drift or result.class_losses else changed_html(result)


def main(result: Result, class_names: list[str]) -> list[go.Figure]:
    """Return the main figure, or none where `main_text` shows the result better."""
    if result.points or result.drift:
        return [result.plot()]
    if result.class_losses:
        return [task_figures.classes_figure(result)]
    if result.decoding or result.changed_items:
        return []
    if result.metric and result.metric.decides:
        return [task_figures.budget_figure(result, result.metric)]
    if answers := answer_figure.top_answers(result, class_names):
        return [answers]
    return [result.plot()] if result.all_outputs else []


def every_text(result: Result) -> str:
    return changed_html(result) + continuations_html(result)


def every(result: Result) -> list[go.Figure]:
    figures = [task_figures.classes_figure(result)] if result.class_losses else []
    return (
        [*figures, result.plot()] if result.decoding or result.drift or result.points or result.all_outputs else figures
    )
