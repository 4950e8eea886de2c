"""A report at a glance: the verdict grid, and speed against error."""

import math
import textwrap
from typing import Any

import numpy as np
import plotly.graph_objects as go

from workbench.core.precisions import OFFERED
from workbench.reports import latency
from workbench.reports.report import Report
from workbench.reports.result import Result
from workbench.views import decoding_figures, style, task_figures


def is_worth_drawing(report: Report) -> bool:
    """A grid of one cell and a scatter of one point say no more than the table does."""
    return len(report) > 1


def report_figure(report: Report) -> go.Figure:
    backends = list(dict.fromkeys(result.backend for result in report))
    precisions = list(dict.fromkeys(x.variant for x in sorted(report, key=lambda x: OFFERED.index(x.precision))))
    timed = sum(bool(result.samples_ms or result.metric) for result in report)
    heights = [20 + 62 * len(backends), max(200, 18 * timed) if timed else 40]
    metric = next((result.metric for result in report if result.metric), None)
    titles = ["Is it still right?", f"How fast, for how much {metric.name if metric else 'error'}?"]
    layout: dict[str, Any] = {"columns": 1, "row_heights": heights, "vertical_spacing": 70 / (sum(heights) + 70)}
    figure = style.panels(titles, height=sum(heights) + 190, **layout).update_layout(margin_b=75)
    cells = {(backends.index(x.backend), precisions.index(x.variant)): (x, _cell_text(x)) for x in report}
    style.status_grid(figure, backends, precisions, cells)
    if metric and metric.is_distance:
        decoding_figures.add_speed_against_kl(figure, report)
    elif metric:
        task_figures.add_metric_against_speed(figure, report)
    else:
        _add_speed(figure, report)
    return figure


def _cell_text(result: Result) -> str:
    unsettled = result.metric and result.metric.caveat
    label = result.label.replace(unsettled, "not settled") if unsettled else result.label
    lines = textwrap.wrap(label.removeprefix(result.status).strip(), 22)[: 1 if result.metric else 2]
    lines += [str(x) if x.is_distance else x.format(x.value)] if (x := result.metric) else []
    lines += [result.speed] if result.samples_ms else []
    return "<br>".join([f"<b>{style.plain(result.status)}</b>", *map(style.plain, lines)])


def _error(result: Result) -> float:
    error = result.relative_error or (math.inf if result.status == "differs" else 0.0)
    return style.on_error_axis(error)


def _add_speed(figure: go.Figure, report: Report) -> None:
    timed = [result for result in report if result.samples_ms and result.status in ("agrees", "differs")]
    if not timed:
        style.message(figure, "nothing was both checked and timed", row=2)
        return
    leaders = [result for hardware in report.rankings() for result in report.leaders(hardware)]
    mixed = len({result.hardware for result in timed}) > 1
    tie = "best, on its hardware" if mixed else "tied for best"
    groups = {
        "best" if len(leaders) == 1 else tie: (leaders, "star", "#15803d", 17),
        "agrees": ([x for x in timed if x.status == "agrees" and x not in leaders], "circle", "#22a559", 9),
        "differs": ([x for x in timed if x.status == "differs"], "x", "#dc2626", 9),
    }
    footnote = " (* not wholly at that precision)" if any(result.caveat for result in timed) else ""
    column = style.latency_axis(figure, [result.latency_ms or 1 for result in timed], footnote)
    named = []
    for result in timed:
        label = f"{result.name} *" if result.caveat else result.name
        named.append((result.latency_ms or 1, _error(result), f"{label} on {result.hardware}" if mixed else label))
    style.name_points(figure, named, column, np.logspace(-9.8, 2.6, 2 * len(timed) + 1)[1::2].tolist(), log_y=True)
    style.error_axis(figure, row=2)
    for name, (results, symbol, shade, size) in groups.items():
        if not results:
            continue
        spans = [(x.latency_ms or 0, *latency.interval(x.samples_ms)) for x in results]
        points = go.Scatter(
            x=[middle for middle, _, _ in spans],
            y=[_error(x) for x in results],
            error_x={
                "array": [high - x for x, _, high in spans],
                "arrayminus": [x - low for x, low, _ in spans],
                "thickness": 1,
            },
            hovertext=[style.plain(f"{x.name}: {x.label}, {x.speed} on {x.hardware}") for x in results],
        )
        points.update(name=name, mode="markers", hoverinfo="text", showlegend=True)
        figure.add_trace(points.update(marker={"symbol": symbol, "color": shade, "size": size}), 2, 1)
