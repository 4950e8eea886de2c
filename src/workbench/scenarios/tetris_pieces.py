"""The eight 3-D Tetris pieces, as positions, as graphs and as figures."""

from typing import Any

import numpy as np
import plotly.graph_objects as go
import torch
from scipy.spatial.transform import Rotation

from workbench.inputs import radius_graph
from workbench.views import style

RADIUS = 1.1
# The pieces of e3nn's Tetris example. The first two are mirror images of each other.
_PIECES = {
    "chiral_1": ["000", "001", "100", "110"],
    "chiral_2": ["111", "112", "211", "201"],
    "square": ["000", "100", "010", "110"],
    "line": ["000", "001", "002", "003"],
    "corner": ["000", "001", "010", "100"],
    "L": ["000", "001", "002", "010"],
    "T": ["000", "001", "002", "011"],
    "zigzag": ["000", "100", "110", "210"],
}
LABELS = list(_PIECES)
Graph = tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]


def pieces() -> torch.Tensor:
    """Return the positions, in the shape [8 pieces, 4 cubes, 3]."""
    return torch.tensor([[[float(digit) for digit in cube] for cube in piece] for piece in _PIECES.values()])


def graph(positions: torch.Tensor) -> Graph:
    """Turn positions of shape [pieces, cubes, 3] into node features, positions, edges and each node's piece."""
    batch, points = torch.arange(len(positions)).repeat_interleave(positions.shape[1]), positions.flatten(0, 1)
    return torch.ones(len(points), 1), points, radius_graph(points, RADIUS, batch), batch


def moved(positions: torch.Tensor, seed: int) -> torch.Tensor:
    """Give each piece a random rotation and translation of its own."""
    random = np.random.default_rng(seed)
    turns = Rotation.from_quat(random.normal(size=(len(positions), 4))).as_matrix()
    return (
        positions.double() @ torch.from_numpy(turns) + torch.from_numpy(random.normal(size=(len(positions), 1, 3)))
    ).float()


def pieces_figure(positions: torch.Tensor, logits: torch.Tensor | None = None) -> go.Figure:
    """Draw the pieces. With logits, each title adds the prediction, and a wrong one is orange."""
    answers = LABELS if logits is None else [LABELS[index] for index in logits.argmax(1)]
    titles = [label if logits is None else f"{label} → {answer}" for label, answer in zip(LABELS, answers, strict=True)]
    # One scene for all: a browser allows only a few WebGL contexts.
    figure = style.panels([""], height=460, specs=[[{"type": "scene"}]])
    for index, piece in enumerate(positions):
        points = piece - piece.mean(0) + torch.tensor([3.6 * (index % 4), 0, -4.8 * (index // 4)])
        ends = points[radius_graph(piece, RADIUS).T]
        lines = torch.cat([ends, torch.full((len(ends), 1, 3), torch.nan)], dim=1).flatten(0, 1).numpy()
        shade = style.BACKEND if answers[index] == LABELS[index] else style.LIMIT
        marks = {"marker": {"size": 7, "color": shade}, "line": {"width": 6, "color": style.REFERENCE}}
        figure.add_trace(go.Scatter3d(x=lines[:, 0], y=lines[:, 1], z=lines[:, 2], hoverinfo="skip", **marks))
        x, y, z = points.mean(0).tolist()
        figure.add_trace(
            go.Scatter3d(
                x=[x], y=[y], z=[z + 1.8], text=[titles[index]], mode="text", hoverinfo="skip", textfont_color=shade
            )
        )
    camera = {"eye": {"x": 0.8, "y": -2, "z": 0.7}, "projection": {"type": "orthographic"}}
    axes = {
        f"{axis}axis": {"visible": False, "range": span}
        for axis, span in zip("xyz", ([-2, 13], [-2, 2], [-6.8, 2.5]), strict=True)
    }
    figure.update_scenes(camera=camera, aspectmode="manual", aspectratio={"x": 2.7, "y": 0.72, "z": 1.67}, **axes)
    return figure.update_layout(showlegend=False, margin={"l": 0, "r": 0, "t": 0, "b": 0})


def logits_figure(logits: Any, title: str = "the largest of each row should lie on the diagonal") -> go.Figure:
    """Draw the logits, which may be given as a result that holds them."""
    values = (logits if isinstance(logits, torch.Tensor) else logits.outputs).detach().cpu().float().numpy()
    figure = style.panels([f"Logits: {title}"], height=340)
    figure.add_trace(
        go.Heatmap(
            z=values,
            x=LABELS,
            y=LABELS,
            texttemplate="%{z:.1f}",
            colorscale="Blues",
            showscale=False,
            zmin=0,
            zmax=float(values.max()),
        )
    )
    return figure.update_xaxes(title="predicted").update_yaxes(title="piece", autorange="reversed")
