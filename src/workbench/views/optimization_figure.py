"""What `optimize` found: the front of size or speed against the loss, and the format of each layer."""

import math
from typing import Any

import plotly.graph_objects as go

from workbench.core.precisions import FP32
from workbench.reports.optimization import SIZE, LayerFormat, MeasuredBuild, Optimization
from workbench.reports.wording import figure as formatted
from workbench.views import style
from workbench.views.optimization_table import budget_used, judged_on

_LOSS_TICKS = (-2, -1, 0, 0.5, 1, 2, 5, 10, 20)  # as shares of the budget; the first and last are the axis's ends
_FORMAT_COLOURS = ("#0f766e", "#eab308", "#7c3aed", "#db2777")  # none is a backend's colour
_MOST_NAMED_LAYERS = 45


def optimization_figure(found: Optimization) -> go.Figure:
    titles = [f"How {'small' if found.goal == SIZE else 'fast'} can it be within the budget?"]
    titles.append("Which format does each layer of the best file have?")
    figure = style.panels(titles, height=780, columns=1, row_heights=[0.62, 0.38], vertical_spacing=0.2)
    if measured := [x for x in found.builds if x.cost(found.goal) and x.loss is not None]:
        _draw_front(figure, measured, found)
    else:
        style.message(figure, "no build was measured")
    if found.layers:
        _draw_layers(figure, found.layers)
    else:
        style.message(figure, "it has no layer whose format can be chosen", row=2)
    beside = {"orientation": "v", "x": 1.01, "yref": "paper", "yanchor": "top"}
    return figure.update_layout(legend=beside | {"y": 1}, legend2=beside | {"y": 0.31}, barmode="overlay")


def _height(loss: float | None) -> float:
    """Place a loss on an axis that is linear within the budget and logarithmic far beyond it."""
    if loss is None or math.isnan(loss):
        loss = math.inf
    return math.asinh(min(max(loss, _LOSS_TICKS[0]), _LOSS_TICKS[-1]))


def _draw_front(figure: go.Figure, builds: list[MeasuredBuild], found: Optimization) -> None:
    unit = "MB" if found.goal == SIZE else "ms"

    def draw(points: list[MeasuredBuild], name: str, **look: Any) -> None:
        words = [
            f"{x.name} {x.status}: {formatted(x.cost(found.goal))} {unit}, "
            f"{budget_used(x)} of the budget on {judged_on(x)}"
            for x in points
        ]
        places = {"x": [x.cost(found.goal) for x in points], "y": [_height(x.loss) for x in points]}
        trace = go.Scatter(name=style.plain(name), hovertext=list(map(style.plain, words)), hoverinfo="text", **places)
        figure.add_trace(trace.update(**look), 1, 1)

    costs = [x.cost(found.goal) or 0.0 for x in builds]
    ends = [0.85 * min(costs), 1.2 * max(costs)]
    limit = {"color": style.LIMIT, "dash": "dash"}
    figure.add_trace(go.Scatter(x=ends, y=[_height(1)] * 2, mode="lines", name="budget", line=limit), 1, 1)
    front = sorted((x for x in builds if x.on_front), key=lambda x: x.cost(found.goal) or 0)
    draw(front, "front", mode="lines", line={"color": style.REFERENCE, "shape": "hv", "width": 1.5})
    for backend, colour in zip(dict.fromkeys(x.backend for x in builds), style.series_colours(), strict=False):
        points = [x for x in builds if x.backend == backend]
        marker = {"color": colour, "size": 10, "symbol": list(map(_symbol, points))}
        draw(points, backend, mode="markers", marker=marker)
    ring = {"color": "#15803d", "symbol": "circle-open", "size": 24, "line_width": 2}
    draw([x for x in builds if x.is_winner], "best", mode="markers", marker=ring)

    what = "size, MB" if found.goal == SIZE else "median latency, ms"
    budget = f"<br><sup>The budget is {style.plain(found.budget)}.</sup>" if found.budget else ""
    key = f"<br><sup>Filled: on held-out data. Hollow: on the search's data. Cross: differs.</sup>{budget}"
    ticks = [float(f"{ends[0] * (ends[1] / ends[0]) ** (step / 6):.2g}") for step in range(7)]
    figure.update_xaxes(type="log", title=what + key, tickvals=ticks, tickformat="~g", row=1)
    heights = [0.0, _height(1), *(_height(x.loss) for x in builds)]
    labels = [f"{x:,.0%}" for x in _LOSS_TICKS[:-1]] + [f"≥ {_LOSS_TICKS[-1]:,.0%}"]
    figure.update_yaxes(title="budget used", range=[min(heights) - 0.2, max(heights) + 0.2], row=1)
    figure.update_yaxes(tickvals=list(map(_height, _LOSS_TICKS)), ticktext=labels, row=1)


def _symbol(build: MeasuredBuild) -> str:
    shape = "x" if build.status == "differs" else "circle"
    return shape if build.held_out else f"{shape}-open"


def _draw_layers(figure: go.Figure, layers: list[LayerFormat]) -> None:
    reduced = sorted({layer.format for layer in layers} - {FP32.name}, reverse=True)
    colours = {FP32.name: style.REFERENCE} | dict(zip(reduced, _FORMAT_COLOURS, strict=False))
    for name in dict.fromkeys(layer.format for layer in layers):
        places, chosen = zip(*((n, x) for n, x in enumerate(layers) if x.format == name), strict=True)
        words = [style.plain(f"{x.layer}: {name}, {formatted(x.size_mb)} MB") for x in chosen]
        bars = go.Bar(x=places, y=[x.weights for x in chosen], name=name, hovertext=words, hoverinfo="text", width=0.8)
        figure.add_trace(bars.update(marker={"color": colours.get(name), "line_width": 0}, legend="legend2"), 2, 1)
    counts = [max(1, layer.weights) for layer in layers]
    powers = [math.floor(math.log10(min(counts)) - 0.3), math.log10(max(counts)) + 0.1]
    figure.update_yaxes(type="log", title="weights", range=powers, dtick=1, tickformat="~s", row=2)
    if len(layers) <= _MOST_NAMED_LAYERS:
        names = [style.plain(x.layer if len(x.layer) <= 32 else f"…{x.layer[-31:]}") for x in layers]
        figure.update_xaxes(tickvals=list(range(len(layers))), ticktext=names, tickfont_size=10, row=2)
    else:
        figure.update_xaxes(title="layers, in the order in which they run (point at one for its name)", row=2)
