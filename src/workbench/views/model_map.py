"""The map of a model: its module tree as an icicle. Its buttons and its zoom need no kernel."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import plotly.colors
import plotly.graph_objects as go

from workbench.core.errors import WorkbenchError
from workbench.core.precisions import precision_of
from workbench.reports.explanation import Explanation
from workbench.reports.optimization import Optimization
from workbench.reports.profile import Profile
from workbench.reports.wording import figure as formatted
from workbench.views import style
from workbench.views.model_tree import NOT_QUANTISED, Box, ModelTree

_BLANK, _GREY = "#f3f4f6", "#c9ced6"
# The darkest shades are left out, since the labels are dark too.
_REDS, _BLUES = (plotly.colors.sample_colorscale(name, 12, high=0.6) for name in ("OrRd", "Blues"))
_BY_BITS = {32: _GREY, 16: "#c4b5fd", 8: "#5eead4", 4: "#fde047"}
_ONE_LINE, _TWO_LINES = "%{label}  <i>%{text}</i>", "%{label}<br><i>%{text}</i>"
_MOST_DRAWN, _MOST_COLUMNS = 300, 6  # at once; deeper levels appear on a click


@dataclass
class _Colouring:
    colours: list[str]
    words: list[str]  # beside each box's name
    key: str


def model_map(
    why: Explanation | None = None, profile: Profile | None = None, best: Optimization | None = None
) -> go.Figure:
    """Draw any of the three results of one model. The formats are those of `why`, or else of `best` or `profile`."""
    if why is not None and not isinstance(why, Explanation):
        raise WorkbenchError(f"A map is coloured by what wb.explain returns, not by a {type(why).__name__}.")
    layers = [found.model_layers for found in (why, best, profile) if found and found.model_layers]
    tree = ModelTree(next(iter(layers), []), why, profile)
    boxes = list(tree.root.walk())
    figure = style.panels(["A map of the model. Click a layer to zoom in."], height=540)
    if len(boxes) == 1:
        style.message(figure, "No layer of this model could be listed.")
        return figure

    sizes = {
        "time": [box.ms for box in boxes],
        "bytes": [box.size_mb for box in boxes],
        "layers": [float(not box.children) for box in boxes],
    }
    sizes = {name: values for name, values in sizes.items() if any(values)}
    colourings = {}
    if why and (tree.root.error is not None or any(map(tree.is_unquantised, boxes))):
        colourings["error"] = _by_error(tree, boxes, why)
    if profile:
        colourings["time"] = _by_time(boxes)
    colourings["format"] = _by_format(boxes)
    if best and why:
        chosen = {layer.name: layer.format for layer in best.model_layers}
        colourings["best format"] = _by_format(boxes, lambda box: chosen.get(box.name, ""))
    # A culprit such as a norm has next to no bytes, and would be too small to see.
    size = "layers" if why and not profile else next(iter(sizes))
    colouring = next(iter(colourings.values()))

    tall = sum(sizes[size]) / 10  # Plotly hides a text that is wider than its box, so a tall one gets two lines.
    ids = {box: str(number) for number, box in enumerate(boxes)}
    parents = {child: ids[box] for box in boxes for child in box.children}
    icicle = go.Icicle(
        ids=list(ids.values()),
        parents=[parents.get(box, "") for box in boxes],
        labels=[style.plain(f"{box.label} (culprit)" if box.is_culprit else box.label) for box in boxes],
        values=sizes[size],
        text=colouring.words,
        texttemplate=[_TWO_LINES if value > tall else _ONE_LINE for value in sizes[size]],
        hovertext=[_hover(tree, box) for box in boxes],
        hoverinfo="text",
        marker={"colors": colouring.colours, "line": {"color": "white", "width": 1}},
        textfont={"color": "#1f2937", "size": 12},
        maxdepth=_depth(tree.root),
        sort=False,
    )
    figure.add_trace(icicle).update_xaxes(visible=False).update_yaxes(visible=False)
    figure.layout.annotations[0].update(yshift=56)
    beneath = {"xref": "paper", "yref": "paper", "x": 0, "y": 0, "xanchor": "left", "yanchor": "top"}
    figure.add_annotation(text=colouring.key, showarrow=False, align="left", yshift=-4, **beneath)
    size_buttons = [_button(f"Size: {name}", {"values": [values]}) for name, values in sizes.items()]
    colour_buttons = [
        _button(f"Colour: {name}", {"marker.colors": [x.colours], "text": [x.words]}, {"annotations[1].text": x.key})
        for name, x in colourings.items()
    ]
    above = {"y": 1, "yanchor": "bottom", "pad": {"b": 22}, "bgcolor": "white"}
    menus = [
        {"buttons": size_buttons, "active": list(sizes).index(size), "x": 0, "xanchor": "left", **above},
        {"buttons": colour_buttons, "x": 1, "xanchor": "right", **above},
    ]
    margin = {"l": 10, "r": 10, "t": 85, "b": 45}
    return figure.update_layout(updatemenus=menus, margin=margin, uniformtext={"minsize": 10, "mode": "hide"})


def _button(label: str, trace: dict[str, Any], layout: dict[str, Any] | None = None) -> dict[str, Any]:
    return {"label": label, "method": "update", "args": [trace, layout or {}]}


def _depth(root: Box) -> int:
    level, drawn, depth = root.children, len(root.children), 2
    while (level := [child for box in level for child in box.children]) and depth < _MOST_COLUMNS:
        if (drawn := drawn + len(level)) > _MOST_DRAWN:
            break
        depth += 1
    return depth


def _swatch(colour: str) -> str:
    return f'<span style="color:{colour}">█</span>'


def _shade(scale: list[str], value: float, largest: float) -> str:
    return scale[round(min(value / largest, 1) * (len(scale) - 1)) if largest else 0]


def _error_text(error: float) -> str:
    return f"{error:.2g}" if math.isfinite(error) else "NaN or infinite"


def _by_error(tree: ModelTree, boxes: list[Box], why: Explanation) -> _Colouring:
    errors = [box.error for box in boxes]
    largest = max((x for x in errors if x and math.isfinite(x)), default=1.0)

    def look(box: Box, error: float | None) -> tuple[str, str]:
        if tree.is_unquantised(box):
            return _GREY, NOT_QUANTISED
        return (_BLANK, "") if error is None else (_shade(_REDS, error, largest), _error_text(error))

    colours, words = zip(*map(look, boxes, errors), strict=True)
    what = "KL in nats" if any(row.kl is not None for row in why.layers) else "Own error"
    at = f" at {style.plain(why.result.precision)}" if why.result else ""
    key = f"{what}{at}: 0 {''.join(map(_swatch, _REDS))} {largest:.2g}"
    for colour, meaning in ((_GREY, NOT_QUANTISED), (_BLANK, "not measured")):
        if colour in colours:
            key += f"    {_swatch(colour)} {meaning}"
    return _Colouring(list(colours), list(words), key)


def _by_time(boxes: list[Box]) -> _Colouring:
    """A block has the colour of its slowest layer, so that the colour leads to it."""
    slowest = max(box.ms for box in boxes)
    colours = [_shade(_BLUES, max(x.ms for x in box.walk()), slowest) for box in boxes]
    words = [f"{formatted(ms)} ms" if (ms := box.total("ms")) else "" for box in boxes]
    key = f"The slowest layer in each box: 0 {''.join(map(_swatch, _BLUES))} {formatted(slowest)} ms"
    return _Colouring(colours, words, key)


def _by_format(boxes: list[Box], format_of: Callable[[Box], str] = lambda box: box.format) -> _Colouring:
    formats = [list(dict.fromkeys(filter(None, map(format_of, box.walk())))) for box in boxes]
    palette = {name: _BY_BITS.get(precision_of(name).bits, _GREY) for name in formats[0]}
    quantises = any(precision_of(name).quantised for name in palette)
    names = {x: f"{x}, {NOT_QUANTISED}" if quantises and not precision_of(x).quantised else x for x in palette}
    colours = [palette[inside[0]] if len(inside) == 1 else _BLANK for inside in formats]
    words = [names[inside[0]] if len(inside) == 1 else "" for inside in formats]
    key = [*(f"{_swatch(palette[x])} {names[x]}" for x in palette), f"{_swatch(_BLANK)} mixed, or no weights"]
    return _Colouring(colours, words, "Weights:  " + "    ".join(key))


def _hover(tree: ModelTree, box: Box) -> str:
    lines = [f"{box.name} ({box.operator})" if box.operator else box.name, box.source[-160:]]
    if ms := box.total("ms"):
        shared = f", an equal share of a kernel with {', '.join(box.fused_with)[:100]}" if box.fused_with else ""
        lines.append(f"{formatted(ms)} ms{shared}")
    if size := box.total("size_mb"):
        lines.append(f"{formatted(size)} MB of weights in {', '.join(box.formats)}")
    if tree.is_unquantised(box):
        lines.append("It was not quantised.")
    elif (error := box.error) is not None:
        what = "The worst error inside it" if not box.row else "Its own error" if box.row.kl is None else "Its own KL"
        lines.append(f"{what}: {_error_text(error)}")
        if box.row and box.row.effect:
            lines.append(f"That alone moves the outputs by {_error_text(box.row.effect)} times the limit.")
    return "<br>".join(style.plain(line) for line in lines if line)
