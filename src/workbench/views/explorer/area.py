"""A part of a tab that shows some findings as text and figures."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import ipywidgets as widgets
import plotly.graph_objects as go

from workbench.views import panel


def _outline_html(found: Any, *_: object) -> str:
    return found._repr_html_()


class Area(widgets.VBox):
    """`text` and `figures` take the subjects that `draw` is given. They are called only when those change."""

    def __init__(
        self, figures: Callable[..., Sequence[go.Figure]] = lambda *_: (), text: Callable[..., str] = _outline_html
    ) -> None:
        self.text, self.figures = widgets.HTML(), widgets.Output()
        self._make_text, self._make_figures = text, figures
        self._subjects: tuple[Any, ...] = ()
        self._needs_figures = False
        super().__init__([self.text, self.figures])

    def draw(self, is_open: bool, *subjects: Any) -> None:
        """Show nothing if the first subject is None. Figures wait until the tab is open, since they take its width."""
        if not self._subjects or any(map(operator.is_not, subjects, self._subjects)):
            self._subjects, self._needs_figures = subjects, subjects[0] is not None
            panel.show(self.figures)
            self.text.value = "" if subjects[0] is None else self._make_text(*subjects)
        if is_open and self._needs_figures:
            self._needs_figures = False
            panel.show(self.figures, *self._make_figures(*subjects))
