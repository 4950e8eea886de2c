"""What the widgets share: pickers, Run and Cancel, progress, and errors shown in the page."""

import html
import json
import threading
import traceback
from collections.abc import Callable
from typing import Any

import ipywidgets as widgets
import plotly.graph_objects as go

from workbench.core import progress
from workbench.core.errors import Cancelled, WorkbenchError, one_line
from workbench.views import style


def paragraph(text: str, colour: str = "inherit", *, code: bool = False) -> str:
    font = (
        "font: 12px monospace; white-space: pre-wrap; max-height: 24em; overflow: auto" if code else "line-height: 1.5"
    )
    return f'<div class="tex2jax_ignore mathjax_ignore" style="color: {colour}; {font}">{html.escape(text)}</div>'


def folded(title: str, text: str) -> str:
    return (
        f"<details><summary>{html.escape(title)}</summary>{paragraph(text[-20_000:], code=True)}</details>"
        if text
        else ""
    )


def picker(name: str, options: Any, value: Any, width: str = "250px") -> widgets.Dropdown:
    return widgets.Dropdown(
        description=name, options=options, value=value, style={"description_width": "initial"}, layout={"width": width}
    )


def button(name: str, action: Callable[[], object], **settings: Any) -> widgets.Button:
    made = widgets.Button(description=name, layout={"width": "90px"}, **settings)
    made.on_click(lambda _: action())
    return made


def row(*children: widgets.Widget) -> widgets.HBox:
    return widgets.HBox(children, layout={"flex_flow": "row wrap", "align_items": "center"})


def show(area: widgets.Output, *figures: go.Figure) -> None:
    """Plain JSON works from a thread, and unlike FigureWidget does not add megabytes to the notebook."""
    bundles = ({"application/vnd.plotly.v1+json": json.loads(figure.to_json())} for figure in figures)
    area.outputs = tuple({"output_type": "display_data", "data": data, "metadata": {}} for data in bundles)


class Panel(widgets.VBox):
    """Runs one job at a time in a thread, so that the kernel stays free to hear Cancel."""

    def __init__(self) -> None:
        super().__init__()
        self.message = widgets.HTML()
        self.cancel_button = button("Cancel", self.cancel, disabled=True)
        self._bar = widgets.FloatProgress(max=1.0, layout={"width": "140px", "visibility": "hidden"})
        self._step = widgets.HTML()
        self._watcher = progress.Watcher()
        self._thread: threading.Thread | None = None
        self._idle = threading.Event()
        self._idle.set()

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: a widget, shown in JupyterLab>"

    def cancel(self) -> None:
        self._watcher.cancel.set()

    def wait(self, timeout: float | None = None) -> bool:
        """Wait for the current job; False if it is still going after `timeout` seconds."""
        if self._thread:
            self._thread.join(timeout)
        return not (self._thread and self._thread.is_alive())

    def _refresh(self) -> None:
        """Draw the current state."""

    def _start(self, job: Callable[[], object]) -> None:
        if not self._idle.is_set():
            return
        self._idle.clear()
        self._watcher, self.message.value = progress.Watcher(self._show_progress), ""
        self._show_progress("starting", 0.0)
        self._bar.layout.visibility, self.cancel_button.disabled = "visible", False
        self._redraw()
        self._thread = threading.Thread(target=self._work, args=(job,), daemon=True)
        self._thread.start()

    def _work(self, job: Callable[[], object]) -> None:
        with progress.watching(self._watcher):
            self._guarded(job)
        self._bar.layout.visibility, self.cancel_button.disabled, self._step.value = "hidden", True, ""
        self._idle.set()
        self._redraw()

    def _redraw(self, *_: object) -> None:
        self._guarded(self._refresh)

    def _guarded(self, action: Callable[[], object]) -> None:
        """An error in a callback or a thread would never reach the page."""
        try:
            action()
        except Cancelled:
            self.message.value = paragraph("Cancelled.")
        except WorkbenchError as error:
            self.message.value = paragraph(str(error), style.LIMIT, code="\n" in str(error))
        except Exception as error:
            self.message.value = paragraph(one_line(error), style.LIMIT) + folded("Traceback", traceback.format_exc())

    def _show_progress(self, text: str, done: float) -> None:
        self._step.value, self._bar.value = paragraph(text), max(done, 0.05)
