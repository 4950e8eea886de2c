"""Tokens a second against KL, KL by position, and KL by layer."""

import itertools
import math
from typing import Any

import numpy as np
import plotly.graph_objects as go

from workbench.reports.report import Report
from workbench.reports.result import Result
from workbench.reports.wording import figure as formatted
from workbench.views import style

_FLOOR, _CEILING, _MOST_LAYERS = 1e-6, 1e2, 20
_SHADES = {"agrees": "#22a559", "differs": "#dc2626"}


def _drawn(kl: float) -> float:
    return min(max(kl, _FLOOR), _CEILING)


def _kl_axis(figure: go.Figure, values: list[float], **panel: int) -> tuple[float, float]:
    low, high = math.log10(min(values)) - 0.5, math.log10(max(values)) + 0.5
    ticks = {10.0**power: "≤ 1e-6" if 10.0**power <= _FLOOR else f"{10.0**power:g}" for power in range(-6, 3)}
    figure.update_yaxes(type="log", title="KL, nats", range=[low, high], **panel)
    figure.update_yaxes(tickvals=list(ticks), ticktext=list(ticks.values()), **panel)
    return low, high


def add_speed_against_kl(figure: go.Figure, report: Report) -> None:
    """Draw speed against KL in the second panel. A marker's area shows the engine's size."""
    timed = [x for x in report if x.tokens_per_s and x.status in _SHADES]
    if not timed:
        style.message(figure, "nothing was both checked and timed", row=2)
        return
    names = [f"{x.name}, {formatted(x.size_mb, ',.4g')} MB" if x.size_mb else x.name for x in timed]
    points = [(x.tokens_per_s or 1, _drawn(x.metrics["kl"].value), name) for x, name in zip(timed, names, strict=True)]
    column = style.latency_axis(figure, [speed for speed, _, _ in points], room=1.0)
    figure.update_xaxes(title="tokens a second (a star is best; area shows size)", row=2)
    low, high = _kl_axis(figure, [kl for _, kl, _ in points], row=2)
    style.name_points(figure, points, column, np.logspace(low, high, 2 * len(timed) + 1)[1::2].tolist(), log_y=True)
    leaders = [x for hardware in report.rankings() for x in report.leaders(hardware)]
    largest = max(x.size_mb or 0 for x in timed)
    for status, shade in _SHADES.items():
        group = [(x, point) for x, point in zip(timed, points, strict=True) if x.status == status]
        marker = {"color": shade, "symbol": ["star" if x in leaders else "circle" for x, _ in group], "opacity": 0.8}
        marker["size"] = [max(7, 22 * math.sqrt((x.size_mb or 0) / (largest or 1))) for x, _ in group]
        dots = go.Scatter(x=[point[0] for _, point in group], y=[point[1] for _, point in group], marker=marker)
        dots.update(
            name=status, mode="markers", hoverinfo="text", hovertext=[style.plain(repr(x)[:90]) for x, _ in group]
        )
        figure.add_trace(dots, 2, 1)


def position_figure(result: Result) -> go.Figure:
    figure = style.panels([f"Where does {result.name} diverge?"], height=320)
    rows = [x.kl for x in result.decoding.continuations] if result.decoding else []
    if not rows:
        style.message(figure, "nothing was checked")
        return figure
    steps = [[x for x in step if x is not None] for step in itertools.zip_longest(*rows)]
    means, worst = ([_drawn(float(pick(step))) for step in steps] for pick in (np.mean, np.max))  # type: ignore[operator]
    limit = _drawn(result.metrics["kl"].max_drop or 0)
    figure.add_scatter(y=worst, name="worst prompt", mode="markers", marker={"color": style.REFERENCE, "size": 5})
    figure.add_scatter(y=means, name="mean over prompts", mode="lines", line_color=style.BACKEND)
    line = {"color": style.LIMIT, "dash": "dash"}
    figure.add_scatter(x=[0, len(steps) - 1], y=[limit] * 2, name="limit on the whole mean", mode="lines", line=line)
    _kl_axis(figure, [*means, *worst, limit])
    return figure.update_xaxes(title="step").update_layout(margin_b=75)


def layers_figure(why: Any) -> go.Figure:
    rows = why.layers[:_MOST_LAYERS][::-1]
    title = "Which layers cause the most KL, when each rounds alone?"
    figure = style.panels([title], height=110 + 20 * len(rows))
    shades = [style.LIMIT if row.layer == why.culprit else style.BACKEND for row in rows]
    names, values = [style.plain(row.layer) for row in rows], [min(row.kl, _CEILING) for row in rows]
    figure.add_bar(y=names, x=values, orientation="h", marker_color=shades)
    return figure.update_xaxes(title=f"KL, nats; the worst {len(rows)} of {len(why.layers)} layers")
