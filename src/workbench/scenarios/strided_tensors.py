"""A linear layer that reads a caller's column-major buffer."""

import math
import statistics
from collections.abc import Sequence
from typing import Any

import numpy as np
import plotly.graph_objects as go
import torch
from torch import nn

from workbench.comparison import timing
from workbench.comparison.build import build
from workbench.core.errors import Unavailable, Unsupported
from workbench.inputs import columns
from workbench.reports.wording import qualified
from workbench.views import style

__all__ = [
    "copies",
    "copy_cost_figure",
    "copy_costs",
    "engine_for",
    "layout_figure",
    "linear_layer",
    "matrices_figure",
    "outputs_figure",
]


def linear_layer() -> nn.Linear:
    """Make a layer with three inputs, two outputs and no bias, after the test of CMS's PyTorch interface."""
    layer = nn.utils.skip_init(nn.Linear, 3, 2, bias=False)
    layer.weight.data = torch.tensor([[-0.1, 0.2, 2.0], [0.1, -2.3, 4.0]])
    return layer.eval()


def engine_for(model: Any, inputs: Any, backend: str, precision: str, device: str) -> Any:
    """Build an engine. If the choice cannot work, say why and use plain torch."""
    try:
        return build(model, inputs, backend, precision, device=device)
    except (Unsupported, Unavailable) as error:
        print(f"{backend} {precision} is {type(error).__name__.lower()}: {error}")
        print("The next cells use eager fp32 instead.")
        return build(model, inputs, "eager", device=device)


def copies(engine: Any) -> dict[str, str]:
    """Say what the engine's last `run_into` did with each buffer."""
    return {name: _copied_or_not(name, engine.copied) for name in ("input", "out")}


def _copied_or_not(name: str, copied: Sequence[str]) -> str:
    return "copied" if name in copied else "read in place"


def layout_figure(view: torch.Tensor) -> go.Figure:
    """Draw a matrix in memory order and in logical order. An element has the same colour in both."""
    rows, width = view.shape
    address = torch.arange(rows)[:, None] * view.stride(0) + torch.arange(width) * view.stride(1)
    span = int(address.max()) + 1
    line = max(view.stride()) if span > 16 else span
    shade, text = np.full(math.ceil(span / line) * line, np.nan), np.full(math.ceil(span / line) * line, "", object)
    order, labels = np.arange(view.numel()).reshape(rows, width), np.char.mod("%.3g", view.cpu().float().numpy())
    column = order % width
    shade[address.numpy()], text[address.numpy()] = column, labels
    titles = [f"Memory order: strides {view.stride()}, grey is padding", f"Logical order: shape {list(view.shape)}"]
    figure = style.panels(titles, height=270, column_widths=[0.75, 0.25])
    shades = [
        [0, "#e5e7eb"],
        [0.99 / width, "#e5e7eb"],
        [1 / width, "#bfdbfe"],
        [(1 + 1 / width) / 2, "#fde68a"],
        [1, "#bbf7d0"],
    ]
    common = {
        "texttemplate": "%{text}",
        "colorscale": shades,
        "zmin": -1,
        "zmax": width - 1,
        "showscale": False,
        "xgap": 2,
        "ygap": 2,
        "hoverinfo": "text",
    }
    figure.add_trace(
        go.Heatmap(z=np.nan_to_num(shade, nan=-1).reshape(-1, line), text=text.reshape(-1, line), **common), 1, 1
    )
    figure.add_trace(go.Heatmap(z=column, text=labels, **common), 1, 2)
    starts = list(range(0, len(shade), line))
    figure.update_yaxes(tickvals=list(range(len(starts))), ticktext=[f"{start} +" for start in starts], col=1)
    figure.update_xaxes(title="address, in elements", col=1).update_xaxes(title="column", dtick=1, col=2)
    figure.update_yaxes(title="row", dtick=1, col=2).update_xaxes(showgrid=False, zeroline=False)
    return figure.update_yaxes(autorange="reversed", showgrid=False, zeroline=False)


def matrices_figure(matrices: dict[str, torch.Tensor]) -> go.Figure:
    """Draw small matrices side by side, on one colour scale."""
    figure = style.panels(list(matrices), height=270)
    arrays = [matrix.detach().cpu().float().numpy() for matrix in matrices.values()]
    peak = max(float(np.abs(np.nan_to_num(array)).max()) for array in arrays)
    for panel, array in enumerate(arrays, 1):
        cells = go.Heatmap(z=array, texttemplate="%{z:.4~g}", colorscale="RdBu", zmin=-peak, zmax=peak, showscale=False)
        figure.add_trace(cells.update(xgap=2, ygap=2), 1, panel)
    figure.update_xaxes(title="column", dtick=1, showgrid=False, zeroline=False)
    return figure.update_yaxes(autorange="reversed", dtick=1, showgrid=False, zeroline=False).update_yaxes(
        title="row", col=1
    )


def outputs_figure(result: Any) -> go.Figure:
    title = f"{result.name}: input {_copied_or_not('input', result.copied or ())}, output copied"
    return matrices_figure({"reference": result.references[0], title: result.outputs})


def copy_costs(
    model: Any, backend: str, precision: str, device: str, rows: Sequence[int] = (10, 1000, 100_000, 1_000_000)
) -> Any:
    """Time one engine on contiguous rows and on padded columns, and time the copy alone, in milliseconds."""
    import pandas as pd

    generator = torch.Generator().manual_seed(0)
    buffer = torch.randn(3 * (max(rows) + 32), generator=generator).to(device)
    views = [columns(buffer, (count, 3)) for count in rows]
    engine = build(model, views[0], backend, precision, device=device, more_inputs=views[1:])
    table = []
    for view in views:
        packed = view.contiguous()
        calls = [lambda x=packed: engine(x), lambda x=view: engine(x), view.contiguous]
        table.append([statistics.median(samples) for samples in timing.measure(calls, device)])  # type: ignore[arg-type]
    ran = qualified(f"{backend} {precision}", engine.ran_as.caveat)
    names = [f"{ran}, contiguous rows", f"{ran}, padded columns", "the copy alone"]
    return pd.DataFrame(table, index=pd.Index(rows, name="rows"), columns=names)


def copy_cost_figure(costs: Any) -> go.Figure:
    figure = style.panels(["What does the copy cost?"])
    for name, shade in zip(costs, (style.REFERENCE, style.BACKEND, style.LIMIT), strict=True):
        figure.add_trace(go.Scatter(x=costs.index, y=costs[name], name=style.plain(name), line_color=shade))
    return figure.update_xaxes(type="log", title="rows", dtick=1).update_yaxes(type="log", title="median ms", dtick=1)
