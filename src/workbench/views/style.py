"""What every figure shares."""

import html
import itertools
import math
import textwrap
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import plotly.colors
import plotly.graph_objects as go
from plotly.subplots import make_subplots

REFERENCE, BACKEND, LIMIT, FAINT = "#8a94a3", "#2563eb", "#c2410c", "#d5dae1"
STATUS = {
    "agrees": "#bbf0cf",
    "differs": "#fbb9b0",
    "failed": "#e9b8f0",
    "unchecked": "#fdebb3",
    "unsupported": "#e2e5ea",
    "unavailable": "#f3f4f6",
}
QUALIFIED = "#e4f2c2"  # agrees, but not at the precision that was asked for
_TEMPLATE = {
    "layout": {
        "font": {"family": "system-ui, sans-serif", "size": 12, "color": "#1f2937"},
        "paper_bgcolor": "white",
        "plot_bgcolor": "white",
        "xaxis": {"gridcolor": "#eef0f3", "zerolinecolor": FAINT, "automargin": True, "exponentformat": "e"},
        "yaxis": {"gridcolor": "#eef0f3", "zerolinecolor": FAINT, "automargin": True, "exponentformat": "e"},
        "legend": {"orientation": "h", "yref": "container", "y": 0, "yanchor": "bottom"},
        "margin": {"l": 60, "r": 20, "t": 45, "b": 45},
        "hoverlabel": {"align": "left"},
    }
}


def on_error_axis(error: float) -> float:
    """A log axis has neither zero nor infinity, so they are drawn at its ends."""
    return min(max(error, 1e-9), 1e2)


def error_axis(figure: go.Figure, **panel: int) -> None:
    ticks = {1e-9: "exact", 1e-6: "1e-6", 1e-4: "1e-4", 1e-2: "1e-2", 1: "1", 1e2: "NaN or<br>≥ 100"}
    figure.update_yaxes(type="log", title="max error / scale", range=[-9.8, 2.6], **panel)
    figure.update_yaxes(tickvals=list(ticks), ticktext=list(ticks.values()), **panel)


def latency_axis(figure: go.Figure, latencies: Sequence[float], footnote: str = "", room: float = 0.6) -> float:
    """Set up the second row's axis, with room on the right for `name_points`. Return where the names start."""
    fastest, slowest = math.log10(min(latencies)), math.log10(max(latencies))
    margin = 0.05 + 0.1 * (slowest - fastest)
    low, high = fastest - margin, slowest + margin
    ticks = sorted({float(f"{x:.2g}") for x in np.logspace(low + margin / 4, high - margin / 4, 5)})
    figure.update_xaxes(type="log", range=[low, high + room * (high - low)], row=2)
    figure.update_xaxes(title=f"median latency, ms{footnote}", tickvals=ticks, tickformat="~g", row=2)
    return 10**high


def name_points(
    figure: go.Figure,
    points: list[tuple[float, float, str]],
    x: float,
    heights: Sequence[float],
    *,
    log_y: bool = False,
) -> None:
    """Name the second row's points in a column, each name joined to its point, so that none covers another."""
    ordered = sorted(points, key=lambda point: (point[1], -point[0]))
    ends = [(point[axis], (x, y)[axis], None) for axis in (0, 1) for point, y in zip(ordered, heights, strict=True)]
    xs, ys = ([value for line in half for value in line] for half in (ends[: len(points)], ends[len(points) :]))
    quiet: dict[str, Any] = {"hoverinfo": "skip", "showlegend": False}
    figure.add_trace(go.Scatter(x=xs, y=ys, mode="lines", line={"color": FAINT, "width": 1}, **quiet), 2, 1)
    for (_, _, name), y in zip(ordered, heights, strict=True):
        label(figure, name, math.log10(x), math.log10(y) if log_y else y, xanchor="left", row=2, col=1)


def label(figure: go.Figure, text: object, x: float, y: float, **place: Any) -> None:
    """Write on a patch of background, so that no line strikes through. On a log axis, give the logarithm."""
    figure.add_annotation(text=plain(text), x=x, y=y, showarrow=False, bgcolor="white", font_size=11, **place)


def series_colours() -> Iterator[str]:
    return itertools.cycle(plotly.colors.qualitative.D3)


def plain(text: object) -> str:
    """Escape a label, in which Plotly would read tags, entities, `$...$` and `%{...}`."""
    return html.escape(str(text), quote=False).replace("$", "&#36;").replace("%{", "&#37;{")


def shade_of(result: Any) -> str:
    return "qualified" if result.status == "agrees" and result.caveat else result.status


def colour_of(shade: str) -> str:
    return QUALIFIED if shade == "qualified" else STATUS.get(shade, FAINT)


def colour(result: Any) -> str:
    return colour_of(shade_of(result))


def panels(titles: Sequence[str], *, height: int = 360, columns: int | None = None, **settings: Any) -> go.Figure:
    columns = columns or len(titles)
    figure = make_subplots(-(-len(titles) // columns), columns, subplot_titles=list(map(plain, titles)), **settings)
    figure.update_annotations(font_size=13)
    # That button would upload the chart.
    return figure.update_layout(template=_TEMPLATE, height=height, modebar_remove=["sendChartToCloud"])


def message(figure: go.Figure, text: str, column: int = 1, row: int = 1) -> None:
    """Say why a panel is empty."""
    words = go.Scatter(x=[0], y=[0], text=[plain(text)], mode="text", showlegend=False, hoverinfo="skip")
    figure.add_trace(words, row, column)
    figure.update_xaxes(visible=False, row=row, col=column).update_yaxes(visible=False, row=row, col=column)


def status_grid(
    figure: go.Figure, rows: Sequence[str], columns: Sequence[str], cells: dict[tuple[int, int], tuple[Any, str]]
) -> None:
    """Draw the first panel as a grid coloured by status. `cells` maps (row, column) to (result, text)."""
    palette = [*STATUS.values(), QUALIFIED, FAINT]
    grid = [[cells.get((row, column)) for column in range(len(columns))] for row in range(len(rows))]

    def each(read: Any, empty: Any) -> list[list[Any]]:
        return [[read(*cell) if cell else empty for cell in line] for line in grid]

    heatmap = go.Heatmap(
        z=each(lambda result, _: palette.index(colour(result)), None),
        text=each(lambda _, text: text, ""),
        hovertext=each(lambda result, _: "<br>".join(map(plain, textwrap.wrap(repr(result), 70))), ""),
        texttemplate="%{text}",
        textfont={"size": 11, "color": "#1f2937"},
        hoverinfo="text",
        hoverongaps=False,
        colorscale=[[index / (len(palette) - 1), shade] for index, shade in enumerate(palette)],
        zmin=0,
        zmax=len(palette) - 1,
        showscale=False,
        xgap=3,
        ygap=3,
    )
    figure.add_trace(heatmap, 1, 1)
    for update, names in ((figure.update_xaxes, columns), (figure.update_yaxes, rows)):
        update(
            tickvals=list(range(len(names))), ticktext=list(map(plain, names)), showgrid=False, zeroline=False, row=1
        )
    figure.update_yaxes(autorange="reversed", row=1)
