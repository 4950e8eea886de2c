"""A widget that turns and mirrors the Tetris pieces in front of an engine."""

from typing import Any

import ipywidgets as widgets
import plotly.graph_objects as go
import torch
from scipy.spatial.transform import Rotation
from torch import nn

from workbench.backends import registry
from workbench.comparison.build import build
from workbench.comparison.compare import compare
from workbench.core.errors import WorkbenchError
from workbench.core.fingerprint import known_fingerprint
from workbench.core.precisions import PRECISIONS
from workbench.inputs import radius_graph
from workbench.reports.wording import qualified
from workbench.scenarios.tetris_pieces import LABELS, RADIUS, graph, logits_figure, pieces
from workbench.views import panel, style

_VIEW = torch.from_numpy(Rotation.from_euler("zx", [-25, 20], degrees=True).as_matrix()).float()


def _drawing(positions: torch.Tensor, expected: list[int], answers: list[int] | None) -> go.Figure:
    """Draw the pieces flat, since each 3-D redraw would cost one of the browser's few WebGL contexts."""
    figure = style.panels([""], height=380)
    for index, piece in enumerate(positions):
        x, depth, y = ((piece - piece.mean(0)) @ _VIEW.T + torch.tensor([4.4 * (index % 4), 0, -4.6 * (index // 4)])).T
        edges = radius_graph(piece, RADIUS).T.tolist()
        xs, ys = ([z for a, b in edges for z in (float(axis[a]), float(axis[b]), None)] for axis in (x, y))
        shade = style.BACKEND if not answers or answers[index] == expected[index] else style.LIMIT
        figure.add_trace(go.Scatter(x=xs, y=ys, mode="lines", line={"width": 4, "color": style.REFERENCE}))
        marker = {"size": (13 - 3 * depth).tolist(), "color": shade, "opacity": 1}  # the nearer, the larger
        figure.add_trace(go.Scatter(x=x.tolist(), y=y.tolist(), mode="markers", marker=marker))
        title = LABELS[expected[index]] + (f" → {LABELS[answers[index]]}" if answers else "")
        figure.add_annotation(x=float(x.mean()), y=float(y.mean()) + 2, text=title, showarrow=False, font_color=shade)
    figure.update_xaxes(visible=False, range=[-2.2, 15.4]).update_yaxes(
        visible=False, range=[-6.5, 2.5], scaleanchor="x"
    )
    return figure.update_layout(showlegend=False, hovermode=False, margin={"l": 0, "r": 0, "t": 0, "b": 0})


class Turntable(panel.Panel):
    """Rotate and mirror the pieces, and see what an engine makes of them. `engine` is one that is built already."""

    def __init__(self, model: nn.Module, engine: Any, more_inputs: Any = ()) -> None:
        super().__init__()
        self._model, self._device, self._more = model, engine.device, list(more_inputs)
        self._engines: dict[tuple[str, str], Any] = {(engine.backend, engine.precision): engine}
        self._content = known_fingerprint(model)
        self.backend = panel.picker("Backend", list(registry.BACKENDS), engine.backend)
        self.precision = panel.picker("Precision", PRECISIONS, engine.precision)
        self.build_button = panel.button("Build", self.build, button_style="primary")
        self.angles = [
            widgets.IntSlider(0, -180, 180, 15, description=f"About {axis}", continuous_update=False) for axis in "xyz"
        ]
        self.mirror = widgets.Checkbox(description="Mirror", indent=False, layout={"width": "90px"})
        self.logits: torch.Tensor | None = None
        self._figures, self._status = widgets.Output(), widgets.HTML()
        self._lay_out(
            self._status_bar(self.backend, self.precision, self.build_button),
            panel.row(*self.angles, self.mirror),
            self.message,
            self._status,
            self._figures,
        )
        for control in (self.backend, self.precision):
            control.observe(self._picked, "value")
        for control in (*self.angles, self.mirror):
            control.observe(self._redraw, "value")

    def build(self) -> None:
        """Build in a worker, which may be cancelled or crash. The kernel then takes that build from the cache."""
        backend, precision, inputs = self.backend.value, self.precision.value, graph(pieces())
        settings: dict[str, Any] = {"device": self._device, "more_inputs": self._more}

        def job() -> None:
            [result] = compare(self._model, inputs, backends=backend, precisions=precision, timing=False, **settings)
            if not result.ran_as:
                raise WorkbenchError(repr(result))
            self._engines[backend, precision] = build(self._model, inputs, backend, precision, **settings)

        self._start(job, "Build")

    def _refresh(self) -> None:
        if (content := known_fingerprint(self._model)) != self._content:
            self._content, self._engines = content, {}
        engine = self._engines.get((self.backend.value, self.precision.value))
        self.build_button.disabled = engine is not None or not self._idle.is_set()
        turn = Rotation.from_euler("xyz", [slider.value for slider in self.angles], degrees=True).as_matrix()
        mirrored = self.mirror.value
        positions = pieces() @ torch.from_numpy(turn).float().T * torch.tensor([-1.0 if mirrored else 1.0, 1, 1])
        expected = [*([1, 0] if mirrored else [0, 1]), *range(2, len(LABELS))]
        self.logits = engine(*graph(positions)).cpu() if engine else None
        if engine is None or self.logits is None:
            self._status.value = panel.paragraph("Press Build to get this backend's predictions.")
            panel.show(self._figures, _drawing(positions, expected, None))
            return
        answers, caveat = self.logits.argmax(1).tolist(), engine.ran_as.caveat
        right = sum(answer == label for answer, label in zip(answers, expected, strict=True))
        text = f"{right} of 8 are right on {qualified(f'{engine.backend} {engine.precision}', caveat)}."
        if mirrored:
            text += " In a mirror, each chiral piece is the other one."
            logits = logits_figure(self.logits, "the first two rows should trade places")
        else:
            logits = logits_figure(self.logits)
        self._status.value = panel.paragraph(text)
        panel.show(self._figures, _drawing(positions, expected, answers), logits)

    def _summary(self) -> str:
        return "" if self.logits is None else self._status.value
