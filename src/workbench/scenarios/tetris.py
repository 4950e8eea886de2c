"""Eight 3-D Tetris pieces, and a graph network that tells them apart however they are turned."""

from collections.abc import Callable
from typing import Any

import ipywidgets as widgets
import numpy as np
import plotly.graph_objects as go
import torch
from scipy.spatial.transform import Rotation
from torch import nn

from workbench.backends import registry
from workbench.backends.building import build
from workbench.core.precisions import PRECISIONS
from workbench.inputs import radius_graph
from workbench.views import panel, style

__all__ = ["LABELS", "RADIUS", "Turntable", "graph", "logits_figure", "moved", "pieces", "pieces_figure", "train"]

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
    """Positions: [8 pieces, 4 cubes, 3]."""
    return torch.tensor([[[float(digit) for digit in cube] for cube in piece] for piece in _PIECES.values()])


def graph(positions: torch.Tensor) -> Graph:
    """Node features, positions, edges and each node's piece, for positions of shape [pieces, cubes, 3]."""
    batch, points = torch.arange(len(positions)).repeat_interleave(positions.shape[1]), positions.flatten(0, 1)
    return torch.ones(len(points), 1), points, radius_graph(points, RADIUS, batch), batch


def moved(positions: torch.Tensor, seed: int) -> torch.Tensor:
    """Each piece under a random rotation and translation of its own."""
    random = np.random.default_rng(seed)
    turns = Rotation.from_quat(random.normal(size=(len(positions), 4))).as_matrix()
    return (
        positions.double() @ torch.from_numpy(turns) + torch.from_numpy(random.normal(size=(len(positions), 1, 3)))
    ).float()


def _sum_into(rows: int, index: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    spread = index.view(-1, *[1] * (values.ndim - 1)).expand_as(values)
    return values.new_zeros(rows, *values.shape[1:]).scatter_add(0, spread, values)


class _Network(nn.Module):
    """Vectors turn with the piece, and only their dot and triple products reach the MLP.

    The triple product changes sign in a mirror, which is what separates the chiral pair.
    """

    def __init__(self, width: int = 64) -> None:
        super().__init__()
        self.message = nn.Sequential(nn.Linear(8, width), nn.SiLU(), nn.Linear(width, width), nn.SiLU())
        self.head = nn.Linear(width, len(LABELS))

    def forward(
        self, features: torch.Tensor, positions: torch.Tensor, edges: torch.Tensor, batch: torch.Tensor
    ) -> torch.Tensor:
        senders, receivers, nodes = edges[0], edges[1], positions.shape[0]
        edge = positions[senders] - positions[receivers]
        degree, vector = _sum_into(nodes, receivers, features[senders]), _sum_into(nodes, receivers, edge)
        a, b = vector[senders], vector[receivers]
        normal = a.roll(-1, 1) * b.roll(1, 1) - a.roll(1, 1) * b.roll(-1, 1)  # the cross product
        products = [
            (u * v).sum(1, keepdim=True) for u, v in ((a, a), (b, b), (a, b), (a, edge), (b, edge), (normal, edge))
        ]
        messages = self.message(torch.cat([degree[senders], degree[receivers], *products], dim=1))
        count: Any = batch.max() + 1  # a trace follows a tensor here, and export follows a number
        return self.head(_sum_into(count if torch.jit.is_tracing() else count.item(), batch[receivers], messages))


def train(seed: int = 0) -> nn.Module:
    """A network that gets all 8 right. Training stops early, before the logits grow into the hundreds."""
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        torch.default_generator.manual_seed(seed)
        network, inputs = _Network(), graph(pieces())
        optimiser = torch.optim.Adam(network.parameters(), lr=0.01)
        for _ in range(1000):
            loss = nn.functional.cross_entropy(network(*inputs), torch.arange(len(LABELS)))
            if loss < 0.02:
                break
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
    optimiser.zero_grad()
    return network.eval().requires_grad_(False)


def pieces_figure(positions: torch.Tensor, logits: torch.Tensor | None = None) -> go.Figure:
    """The pieces with their edges. With logits, each title adds the prediction; orange is another label."""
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


def logits_figure(logits: Any) -> go.Figure:
    """Takes logits, or a result that holds them."""
    values = (logits if isinstance(logits, torch.Tensor) else logits.outputs).detach().cpu().float().numpy()
    figure = style.panels(["Logits: the largest of each row should lie on the diagonal"], height=340)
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


class Turntable(panel.Panel):
    """Rotate and mirror the pieces, and see what an engine makes of them. `engine` is one that is built already."""

    def __init__(self, model: nn.Module, engine: Any, more_inputs: Any = ()) -> None:
        super().__init__()
        self._model, self._device, self._more = model, engine.device, more_inputs
        self._engines: dict[tuple[str, str], Callable[..., torch.Tensor]] = {(engine.backend, engine.precision): engine}
        self.backend = panel.picker("Backend", list(registry.BACKENDS), engine.backend)
        self.precision = panel.picker("Precision", PRECISIONS, engine.precision)
        self.build_button = panel.button("Build", self.build, button_style="primary")
        self.angles = [
            widgets.IntSlider(0, -180, 180, 15, description=f"About {axis}", continuous_update=False) for axis in "xyz"
        ]
        self.mirror = widgets.Checkbox(description="Mirror", indent=False, layout={"width": "90px"})
        self.logits: torch.Tensor | None = None
        self._figures, self._status = widgets.Output(), widgets.HTML()
        pickers = panel.row(self.backend, self.precision, self.build_button, self._bar, self._step)
        self.children = [pickers, panel.row(*self.angles, self.mirror), self.message, self._status, self._figures]
        for control in (self.backend, self.precision, *self.angles, self.mirror):
            control.observe(self._redraw, "value")
        self._redraw()

    def build(self) -> None:
        key = self.backend.value, self.precision.value

        def job() -> None:
            self._engines[key] = build(self._model, graph(pieces()), *key, device=self._device, more_inputs=self._more)

        self._start(job)

    def _refresh(self) -> None:
        engine: Any = self._engines.get((self.backend.value, self.precision.value))
        self.build_button.disabled = engine is not None or not self._idle.is_set()
        turn = Rotation.from_euler("xyz", [slider.value for slider in self.angles], degrees=True).as_matrix()
        positions = (
            pieces() @ torch.from_numpy(turn).float().T * torch.tensor([-1.0 if self.mirror.value else 1.0, 1, 1])
        )
        self.logits = engine and engine(*graph(positions)).cpu()
        if self.logits is None:
            self._status.value = panel.paragraph("Press Build to get this backend's predictions.")
            panel.show(self._figures, pieces_figure(positions))
            return
        same, caveat = int((self.logits.argmax(1) == torch.arange(len(LABELS))).sum()), engine.ran_as.caveat
        self._status.value = panel.paragraph(
            f"{same} of 8 keep their label on {engine.backend} {engine.precision}{f' ({caveat})' * bool(caveat)}."
        )
        panel.show(self._figures, pieces_figure(positions, self.logits), logits_figure(self.logits))
