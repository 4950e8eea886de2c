"""An explanation, layer by layer: errors above, and ranges of values below."""

import math

import plotly.graph_objects as go
import torch

from workbench.core.precisions import precision_of
from workbench.reports.explanation import Explanation, Layer
from workbench.views import decoding_figures, style
from workbench.views.model_tree import NOT_QUANTISED, unquantised_layers

_MOST_LABELS = 40


def explanation_figure(why: Explanation) -> go.Figure:
    if why.layers and why.layers[0].kl is not None:
        return decoding_figures.layers_figure(why)
    titles = ["Which layer makes the error, and which only inherit it?", "Do the values fit the number format?"]
    if not why.layers:
        figure = style.panels(titles[:1], height=160)
        style.message(figure, "No layer was at fault." if why.culprit is None else "No errors could be measured.")
        return figure
    figure = style.panels(titles, columns=1, height=600, shared_xaxes=True, vertical_spacing=0.1)
    # A module that the search went on into is shown by its children.
    rows = [row for row in why.layers if not f"{why.culprit}".startswith(f"{row.layer}.")]
    x = list(range(len(rows)))
    names = [style.plain(f"{row.layer} ({row.operator})") for row in rows]
    blamed = [_blamed(rows, fault) for fault in (why, *why.others)]
    guilty = [any(row is x for faulty in blamed for x in faulty) for row in rows]

    def drawn(name: str) -> list[float | None]:
        return [None if (error := getattr(row, name)) is None else style.on_error_axis(error) for row in rows]

    # A layer's own error can be large and harmless, so only a culprit gets a bar.
    own = drawn("own_error")
    bars = go.Bar(x=x, y=[y if flag else None for y, flag in zip(own, guilty, strict=True)], hovertext=names)
    figure.add_trace(bars.update(name="the culprit's own error", marker_color=style.LIMIT), 1, 1)
    untouched = unquantised_layers(why)
    for name, is_untouched, colour, symbol in (
        ("own error of the others", False, style.BACKEND, "circle-open"),
        (NOT_QUANTISED, True, style.REFERENCE, "x-thin-open"),
    ):
        if places := [n for n in x if not guilty[n] and (rows[n].layer in untouched) == is_untouched]:
            dots = go.Scatter(x=places, y=[own[n] for n in places], hovertext=[names[n] for n in places], name=name)
            figure.add_trace(dots.update(mode="markers", marker={"color": colour, "symbol": symbol, "size": 10}), 1, 1)
    inherited = go.Scatter(
        x=x, y=drawn("accumulated_error"), name="error in place, with what it inherits", hovertext=names
    )
    figure.add_trace(
        inherited.update(mode="lines+markers", line={"color": style.REFERENCE, "width": 1}, marker_size=4), 1, 1
    )
    style.error_axis(figure, row=1)

    spans = go.Scatter(
        x=[position for index in x for position in (index, index, None)],
        y=[value for row in rows for value in (row.smallest, row.largest, None)],
        hovertext=[name for name in names for _ in range(3)],
    )
    figure.add_trace(
        spans.update(
            mode="lines+markers", name="smallest to largest magnitude", line={"color": style.REFERENCE, "width": 4}
        ),
        2,
        1,
    )
    precision = why.result.precision if why.result else "fp32"
    limits = torch.finfo(precision_of(precision).dtype)
    if limits.max < 1e30 or max(row.largest or 0 for row in rows) > 1e30:
        edges = go.Scatter(x=[-0.5, len(rows) - 0.5, None] * 2, y=[limits.max] * 3 + [limits.smallest_normal] * 3)
        figure.add_trace(
            edges.update(mode="lines", name=f"limits of {precision}", line={"color": style.LIMIT, "dash": "dash"}), 2, 1
        )
    elif precision_of(precision).quantised:
        steps = go.Scatter(x=x, y=[row.largest and row.largest / 127 for row in rows], mode="markers", hovertext=names)
        figure.add_trace(
            steps.update(name="one int8 step", marker={"color": style.LIMIT, "symbol": "line-ew-open", "size": 16}),
            2,
            1,
        )
    else:
        figure.layout.annotations[1].text += f" Yes: {precision} reaches 3e38."
    every = math.ceil(len(rows) / _MOST_LABELS)
    labelled = [index for index in x if index % every == 0 or guilty[index]]
    figure.update_xaxes(tickvals=labelled, ticktext=[style.plain(rows[index].layer[-28:]) for index in labelled], row=2)
    return figure.update_xaxes(zeroline=False).update_yaxes(type="log", title="magnitude", row=2)


def _blamed(rows: list[Layer], why: Explanation) -> list[Layer]:
    """Return the culprit's own row, and that of the operator in it that is at fault."""
    own = [row for row in rows if row.layer == why.culprit]
    inside = [row for row in rows if row.layer.startswith(f"{why.culprit}: ")]
    operators = [row for row in inside if row.operator == why.operator] or ([] if own else inside)
    return own + sorted(operators, key=lambda row: (row.effect or 0, row.own_error or 0))[-1:]
