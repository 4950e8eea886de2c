"""The error of each call of a stream."""

import plotly.graph_objects as go

from workbench.reports.result import Result
from workbench.views import style


def drift_figure(result: Result) -> go.Figure:
    figure = style.panels([f"{result.name} {result.label}: the error of each call, with its own state fed back"])
    calls, errors = list(range(1, len(result.drift) + 1)), list(map(style.on_error_axis, result.drift))
    line = go.Scatter(x=calls, y=errors, mode="lines", name=style.plain(result.name), line={"color": style.BACKEND})
    figure.add_trace(line, 1, 1)
    style.error_axis(figure)
    return figure.update_xaxes(title="call")
