"""Throughput against p99, and time for each layer."""

import math
import textwrap
from typing import Any

import plotly.graph_objects as go

from workbench.core.errors import WorkbenchError
from workbench.reports.profile import LayerTime, Profile
from workbench.reports.tuning import Setting, Tuning
from workbench.reports.wording import figure as formatted
from workbench.views import style
from workbench.views.model_tree import NOT_QUANTISED, unquantised_layers

_SYMBOLS = ("circle", "square", "diamond", "triangle-up", "pentagon", "hexagon")


def tuning_figure(tuning: Tuning) -> go.Figure:
    figure = style.panels([f"How many {tuning.unit} a second, at which p99?"], height=500)
    timed = [x for x in tuning if x.items_per_s and x.p99_ms]
    if not timed:
        style.message(figure, "nothing was timed")
        return figure
    builds, counts = dict.fromkeys((x.backend, x.precision) for x in timed), sorted({x.threads for x in timed})
    for build, colour in zip(builds, style.series_colours(), strict=False):
        points = [x for x in timed if (x.backend, x.precision) == build]
        symbols = [_symbol(x, counts) for x in points]
        name, marker = style.plain(" ".join(build)), {"color": colour, "symbol": symbols, "size": 10}
        figure.add_trace(_points(points, name=name, mode="markers", marker=marker))
        for x in points:
            place = math.log10(x.p99_ms or 1), math.log10(x.items_per_s or 1)
            style.label(figure, x.batch_size, *place, yshift=20, borderpad=0)
    if best := tuning.best():
        ring = {"color": "#15803d", "symbol": "circle-open", "size": 24, "line_width": 2}
        figure.add_trace(_points([best], name="best", mode="markers", marker=ring))
    if tuning.p99_ms:
        rates = [x.items_per_s or 0 for x in timed]
        line = go.Scatter(x=[tuning.p99_ms] * 2, y=[0.8 * min(rates), 1.25 * max(rates)], mode="lines", name="budget")
        figure.add_trace(line.update(line={"color": style.LIMIT, "dash": "dash"}))
    shapes = ", ".join(f"{_SYMBOLS[n % len(_SYMBOLS)]} {count}" for n, count in enumerate(counts))
    key = f"<br><sup>Numbers are batch sizes. Threads: {shapes}. Hollow: a rough p99. Cross: differs.</sup>"
    figure.update_xaxes(type="log", title=f"p99 latency, ms{key}", dtick="D2", tickformat="~g")
    figure.update_yaxes(type="log", title=f"{tuning.unit} a second", dtick="D2", tickformat="~s")
    return figure.update_layout(margin_b=130)


def _symbol(setting: Setting, thread_counts: list[int]) -> str:
    if setting.status == "differs":
        return "x"
    shape = _SYMBOLS[thread_counts.index(setting.threads) % len(_SYMBOLS)]
    return shape if setting.settled else f"{shape}-open"


def _points(settings: list[Setting], **look: Any) -> go.Scatter:
    words = [style.plain(f"{x.name}: {x.status}, {x.calls:,} calls") for x in settings]
    return go.Scatter(x=[x.p99_ms for x in settings], y=[x.items_per_s for x in settings], hovertext=words, **look)


def profile_figure(profile: Profile, why: Any = None) -> go.Figure:
    if why is not None and not hasattr(why, "layers"):
        raise WorkbenchError(f"A profile is drawn beside what wb.explain returns, not a {type(why).__name__}.")
    rows = profile.slowest()[::-1]
    by_kl = bool(why and why.layers and why.layers[0].kl is not None)
    titles = [f"Where do the {formatted(profile.latency_ms)} ms of {profile.call} go?"]
    if why:
        titles.append("What does each layer lose alone?")
    figure = style.panels(titles, height=130 + 20 * len(rows), shared_yaxes=True, horizontal_spacing=0.04)
    places, names = list(range(len(rows))), [style.plain(f"{x.layer}: {', '.join(x.operators)}") for x in rows]
    bars: dict[str, Any] = {"y": places, "orientation": "h", "showlegend": False}
    shades = [style.REFERENCE if x.layer.startswith("(") else style.BACKEND for x in rows]
    figure.add_trace(go.Bar(x=[x.ms for x in rows], hovertext=names, marker_color=shades, **bars), 1, 1)
    figure.update_xaxes(title="ms", col=1).update_yaxes(tickvals=places, ticktext=[_short(x) for x in rows])
    if why is None:
        return figure
    errors = {x.layer: x.kl if by_kl else x.own_error for x in why.layers}
    found = [_error_of(row, {name: x for name, x in errors.items() if x is not None}) for row in rows]
    untouched = unquantised_layers(why)
    skipped = [place for place, row in zip(places, rows, strict=True) if untouched.issuperset(row.layers)]
    found = [None if place in skipped else error for place, error in enumerate(found)]
    words = go.Scatter(x=[0] * len(skipped), y=skipped, text=f" {NOT_QUANTISED}", mode="text", hoverinfo="skip")
    figure.add_trace(words.update(textposition="middle right", textfont_color="#5b6472", showlegend=False), 1, 2)
    figure.update_xaxes(rangemode="nonnegative", col=2)
    if not any(found):
        title = "explain measured none of these layers"
        if why.result and why.result.status == "agrees":
            title += "<br><sup>It agrees. Give explain a limit that it misses, such as min_sqnr_db=80.</sup>"
        figure.layout.annotations[1].text = title
        return figure
    sizes, sources = zip(*(pair or (None, "") for pair in found), strict=True)
    shades = [style.LIMIT if name in row.layers else style.FAINT for name, row in zip(sources, rows, strict=True)]
    losses = go.Bar(x=[x and min(x, 100) for x in sizes], hovertext=list(map(style.plain, sources)), **bars)
    figure.add_trace(losses.update(marker_color=shades), 1, 2)
    what = "KL, nats" if by_kl else "own error / scale"
    if any(error and shade == style.FAINT for shade, error in zip(shades, found, strict=True)):
        what += " (grey: of its block)"
    return figure.update_xaxes(title=what, col=2)


def _short(row: LayerTime) -> str:
    """Fused layers often share their block, which is then named once."""
    first, *others = row.layers
    block = first[: first.rfind(".") + 1]
    name = " + ".join([first, *(other.removeprefix(block) for other in others)])
    return style.plain(textwrap.shorten(name, 60, placeholder=" …") if others else name[-60:])


def _error_of(row: LayerTime, errors: dict[str, float]) -> tuple[float, str] | None:
    """Return the worst error of a row's layers. If `explain` measured none, use the smallest block around one."""
    if own := [(errors[name], name) for name in row.layers if name in errors]:
        return max(own)
    around = [name for name in errors if any(layer.startswith(f"{name}.") for layer in row.layers)]
    return (errors[block], block) if (block := max(around, key=len, default="")) else None
