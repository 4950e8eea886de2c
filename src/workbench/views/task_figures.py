"""A task's metric against speed, the classes that lost most, and a regression's answers."""

import numpy as np
import plotly.graph_objects as go

from workbench.reports.metric import Metric
from workbench.reports.report import Report
from workbench.reports.result import Result
from workbench.views import style

_MARKS = {"agrees": "circle", "differs": "x"}


def add_metric_against_speed(figure: go.Figure, report: Report) -> None:
    """Draw each change with its interval, and the budget, in the second panel. Untimed results stand side by side."""
    scored = [(x, x.metric) for x in report if x.metric and x.status in _MARKS]
    timed = all(result.samples_ms for result, _ in scored)
    if not scored:
        style.message(figure, "nothing was checked", row=2)
        return
    leaders = [result for hardware in report.rankings() for result in report.leaders(hardware)]
    if timed:
        column = style.latency_axis(figure, [result.latency_ms or 1 for result, _ in scored], " (a star is best)")
        ends = [_percent(x) for _, metric in scored for x in (*metric.change_interval, -(metric.max_drop or 0))]
        heights = np.linspace(min(ends), max(ends), 2 * len(scored) + 1)[1::2].tolist()
        named = [(x.latency_ms or 1, _percent(metric.change), x.name) for x, metric in scored]
        style.name_points(figure, named, column, heights)
    for (result, metric), shade in zip(scored, style.series_colours(), strict=False):
        change, low, high = map(_percent, (metric.change, *metric.change_interval))
        symbol = "star" if result in leaders else _MARKS[result.status]
        point = go.Scatter(
            x=[result.latency_ms if timed else style.plain(result.name)],
            y=[change],
            error_y={"array": [high - change], "arrayminus": [change - low], "thickness": 1.5},
            marker={"symbol": symbol, "color": shade, "size": 15 if result in leaders else 10},
            hovertext=[style.plain(f"{result.name}: {metric}")],
        )
        figure.add_trace(
            point.update(name=style.plain(result.name), mode="markers", hoverinfo="text", showlegend=False), 2, 1
        )
    metric = scored[0][1]
    budget = {"annotation_text": "budget", "annotation_font_color": style.LIMIT, "line_color": style.LIMIT}
    figure.add_hline(
        -100 * (metric.max_drop or 0), line_dash="dash", row=2, col=1, annotation_position="top left", **budget
    )
    figure.update_yaxes(title=style.plain(f"{metric.name}: {metric.change_name}, % (95% interval)"), row=2)


def _percent(change: float) -> float:
    return 100 * max(change, -1)


def budget_figure(result: Result, metric: Metric) -> go.Figure:
    """Draw the change in the metric, with its interval, beside the budget."""
    figure = style.panels([metric.sentence], height=170)
    change, low, high = map(_percent, (metric.change, *metric.change_interval))
    interval = {"array": [high - change], "arrayminus": [change - low]}
    figure.add_scatter(x=[change], y=[0], error_x=interval, mode="markers", marker={"color": style.BACKEND, "size": 11})
    budget = -100 * (metric.max_drop or 0)
    figure.add_scatter(x=[budget] * 2, y=[-1, 1], mode="lines", line={"color": style.LIMIT, "dash": "dash"})
    style.label(figure, "budget", budget, 0.7, font_color=style.LIMIT)
    reach = 1.3 * max(-budget, abs(low), abs(high)) or 1
    title = style.plain(f"{result.name}: {metric.change_name}, % (95% interval)")
    figure.update_xaxes(title=title, range=[-reach, reach]).update_yaxes(visible=False, range=[-1, 1])
    return figure.update_layout(showlegend=False)


def classes_figure(result: Result) -> go.Figure:
    rows = result.class_losses[:10][::-1]
    figure = style.panels([f"Which classes lost most on {result.name}?"], height=130 + 34 * max(2, len(rows)))
    names = [style.plain(f"{row['name']} ({row['items']:,})") for row in rows]
    for key, name, shade in (("value", result.name, style.BACKEND), ("reference", "reference", style.REFERENCE)):
        bars = go.Bar(y=names, x=[row[key] for row in rows], orientation="h", marker_color=shade)
        figure.add_trace(bars.update(name=style.plain(name)))
    figure.update_xaxes(title="share that is right", tickformat=".0%", range=[0, 1])
    return figure.update_yaxes(title="class (items)", type="category")


def points_figure(result: Result) -> go.Figure:
    """Draw the predicted values against the true ones or, without labels, against the reference's."""
    points, across = result.points, "true" if "label" in result.points else "reference"
    truth, ours, theirs = (
        np.array(x) for x in (points.get("label", points["reference"]), points["answer"], points["reference"])
    )
    figure = style.panels([f"Predicted against {across}", "How far is each answer from the reference's?"])
    ends = [truth.min(initial=np.inf), truth.max(initial=-np.inf)]
    figure.add_trace(go.Scatter(x=ends, y=ends, mode="lines", line_color=style.FAINT, showlegend=False), 1, 1)
    dots = {"x": truth, "mode": "markers"}
    rings = {"color": style.REFERENCE, "size": 8, "symbol": "circle-open"}
    figure.add_trace(go.Scatter(y=theirs, name="reference", marker=rings, **dots), 1, 1)
    dots |= {"name": style.plain(result.name), "marker": {"color": style.BACKEND, "size": 4}}
    figure.add_trace(go.Scatter(y=ours, **dots), 1, 1)
    figure.add_trace(go.Scatter(y=ours - theirs, showlegend=False, **dots), 1, 2)
    figure.update_xaxes(title=f"{across} value").update_yaxes(title="predicted value", col=1)
    return figure.update_yaxes(title="answer minus the reference's", col=2)
