"""What the widgets share: pickers, Run and Cancel, progress, and errors shown in the page."""

import datetime
import html
import json
import threading
import traceback
from collections.abc import Callable
from typing import Any

import ipywidgets as widgets
import plotly.graph_objects as go
from IPython.display import DisplayHandle, display

from workbench.core import progress
from workbench.core.errors import Cancelled, WorkbenchError, one_line
from workbench.views import style

# A saved notebook holds the widget, which needs its kernel, and then a copy. Whichever works hides the other.
_CELL = ".jp-OutputArea-child"
_STYLE = f"""<style>
.wb-panel .widget-html-content, .wb-panel label {{ color: var(--jp-content-font-color0, inherit); min-width: 0 }}
.wb-panel .widget-html-content {{ line-height: 1.5 }}
.wb-panel .widget-html:has(.widget-html-content:empty) {{ margin: 0 }}
.wb-panel textarea {{ font-family: monospace; white-space: pre }}
{_CELL}:has(.wb-panel) + {_CELL}:has(.wb-copy) {{ display: none }}
</style>"""
_COPY_STYLE = f"<style>{_CELL}:not(:has(.wb-panel)):has(+ {_CELL} .wb-copy) {{ display: none }}</style>"


def paragraph(text: str, *, code: bool = False, bold: bool = False) -> str:
    font = "font: 12px monospace; white-space: pre-wrap; max-height: 32em; overflow: auto" if code else ""
    font += "; overflow-wrap: anywhere"
    if bold:
        font += "; font-weight: 600"
    return f'<div class="tex2jax_ignore mathjax_ignore" style="{font}">{html.escape(text)}</div>' if text else ""


def problem(text: str) -> str:
    """Return an error as HTML. Its text keeps the theme's colour, so that it stays readable."""
    edge = f"border-left: 4px solid {style.LIMIT}; padding: 2px 8px; margin: 4px 0"
    return f'<div role="alert" style="{edge}">{paragraph(text, code=chr(10) in text)}</div>'


def folded(title: str, text: str) -> str:
    return (
        f"<details><summary>{html.escape(title)}</summary>{paragraph(text[-20_000:], code=True)}</details>"
        if text
        else ""
    )


def picker(name: str, options: Any, value: Any, width: str = "215px") -> widgets.Dropdown:
    return widgets.Dropdown(
        description=name, options=options, value=value, style={"description_width": "initial"}, layout={"width": width}
    )


def mark_impossible(pickers: list[widgets.Dropdown], obstacle: Callable[..., Any], first_values: list[str]) -> None:
    """Mark each picker's choices that cannot work with the other pickers' values."""
    key = [choice.value for choice in pickers]
    for position, choice in enumerate(pickers):
        values = [x if isinstance(x, str) else x[1] for x in choice.options] if position else first_values
        errors = {x: obstacle(*key[:position], x, *key[position + 1 :]) for x in values}
        options = tuple((f"{x} ({type(error).__name__.lower()})" if error else x, x) for x, error in errors.items())
        if options != choice.options:
            choice.options = options
            choice.value = key[position]


def button(name: str, action: Callable[[], object], **settings: Any) -> widgets.Button:
    made = widgets.Button(description=name, layout={"width": "auto", "min_width": "80px"}, **settings)
    made.on_click(lambda _: action())
    return made


def text_box(name: str, value: str = "", hint: str = "") -> widgets.Text:
    layout = {"flex": "1 1 260px", "max_width": "560px"}
    return widgets.Text(value, description=name, placeholder=hint, style={"description_width": "70px"}, layout=layout)


def offer(widget: widgets.Widget, offered: object) -> None:
    widget.layout.display = None if offered else "none"


def row(*children: widgets.Widget) -> widgets.HBox:
    return widgets.HBox(children, layout={"flex_flow": "row wrap", "align_items": "center"})


def show(area: widgets.Output, *figures: go.Figure) -> None:
    """Show figures as plain JSON, which works from a thread and, unlike FigureWidget, keeps the notebook small."""
    bundles = ({"application/vnd.plotly.v1+json": json.loads(figure.to_json())} for figure in figures)
    area.outputs = tuple({"output_type": "display_data", "data": data, "metadata": {}} for data in bundles)


class Panel(widgets.VBox):
    """Runs one job at a time in a thread, so that the kernel stays free to hear Cancel.

    It also owns what could go stale: a message lasts until the next choice or job, and the saved copy follows the page.
    """

    def __init__(self) -> None:
        super().__init__()
        self.message = widgets.HTML()
        self.cancel_button = button("Cancel", self.cancel, disabled=True)
        self._bar = widgets.FloatProgress(max=1.0, layout={"width": "140px", "display": "none"})
        self._step = widgets.HTML()
        self._watcher = progress.Watcher()
        self._thread: threading.Thread | None = None
        self._idle = threading.Event()
        self._idle.set()
        self._lock = threading.RLock()
        self._copies: list[DisplayHandle] = []
        self._copied = ""
        self._own_style = widgets.HTML(_STYLE.replace("</", f"#wb-{self.model_id} {{ display: none }}</"))
        self._own_style.layout.display = "none"
        self.add_class("wb-panel")

    def _lay_out(self, *children: widgets.Widget) -> None:
        self.children = [self._own_style, *children]
        self._redraw()

    def _ipython_display_(self) -> None:
        display(self._repr_mimebundle_(), raw=True)
        self._copied = self._summary()
        self._copies.append(display(self._copy(), raw=True, display_id=True))

    def _summary(self) -> str:
        """Return the results as plain HTML."""
        return ""

    def _copy(self) -> dict[str, str]:
        when = datetime.datetime.now().astimezone().strftime("%Y-%m-%d %H:%M %Z")
        advice = paragraph(f"A copy of the results, from {when}. Run this cell to use the widget again.")
        body = f"{self._copied}<i>{advice}</i>" if self._copied else paragraph("Run this cell to use the widget.")
        return {"text/html": f'{_COPY_STYLE}<div class="wb-copy" id="wb-{self.model_id}">{body}</div>'}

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
        self._bar.layout.display, self.cancel_button.disabled = None, False
        self._redraw()
        self._thread = threading.Thread(target=self._work, args=(job,), daemon=True)
        self._thread.start()

    def _work(self, job: Callable[[], object]) -> None:
        with progress.watching(self._watcher):
            self._guarded(job)
        self._bar.layout.display, self.cancel_button.disabled, self._step.value = "none", True, ""
        self._idle.set()
        self._redraw()

    def _redraw(self, *_: object) -> None:
        with self._lock:
            self._guarded(self._refresh)
            if self._copies and (summary := self._summary()) != self._copied:
                self._copied = summary
                for handle in self._copies:
                    handle.update(self._copy(), raw=True)

    def _picked(self, *_: object) -> None:
        self.message.value = ""
        self._redraw()

    def _guarded(self, action: Callable[[], object]) -> None:
        """Run an action and show its error, which would never reach the page from a callback or a thread."""
        try:
            action()
        except Cancelled:
            self.message.value = paragraph("Cancelled.")
        except WorkbenchError as error:
            self.message.value = problem(str(error))
        except Exception as error:
            self.message.value = problem(one_line(error)) + folded("Traceback", traceback.format_exc())

    def _show_progress(self, text: str, done: float) -> None:
        self._step.value, self._bar.value = paragraph(text), max(done, 0.05)
