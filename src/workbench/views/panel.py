"""What the widgets share: pickers, Run and Cancel, progress, and errors shown in the page."""

import html
import json
import threading
import time
import traceback
from collections.abc import Callable
from importlib.resources import files
from typing import Any

import ipywidgets as widgets
import plotly.graph_objects as go
from IPython.display import display

from workbench.core import progress
from workbench.core.errors import Cancelled, WorkbenchError, one_line
from workbench.views import style
from workbench.views.saved_copy import SavedCopy

_STYLE = files(__package__).joinpath("panel.css").read_text(encoding="utf-8")
_WHOLE_LABEL = {"description_width": "initial"}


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
    return widgets.Dropdown(description=name, options=options, value=value, style=_WHOLE_LABEL, layout={"width": width})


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


def text_box(name: str, hint: str = "", width: int = 260, *, is_path: bool = False) -> widgets.Text:
    layout = {"flex": f"1 1 {width}px", "width": "auto", "min_width": "0"}
    box = widgets.Text(description=name, placeholder=hint, tooltip=hint or None, style=_WHOLE_LABEL, layout=layout)
    return box.add_class("wb-path") if is_path else box


def number_box(name: str, value: float) -> widgets.FloatText:
    return widgets.FloatText(value, description=name, style=_WHOLE_LABEL, layout={"width": f"{7 * len(name) + 80}px"})


def checkbox(name: str, value: bool = False) -> widgets.Checkbox:
    return widgets.Checkbox(value, description=name, indent=False, layout={"width": "auto", "margin": "2px 8px"})


def on_enter(box: widgets.Widget, pressed: widgets.Button) -> None:
    """Let Enter in a text box press a button."""

    def hear(_: object, content: dict[str, Any], __: object) -> None:
        if content.get("event") == "submit" and not pressed.disabled:
            pressed.click()

    box.on_msg(hear)


def typed(box: widgets.Text) -> str:
    """Return a box's text without the quotes that a file manager puts around a copied path."""
    return box.value.strip().strip("\"'")


def offer(widget: widgets.Widget, offered: object) -> None:
    widget.layout.display = None if offered else "none"


def row(*children: widgets.Widget) -> widgets.HBox:
    return widgets.HBox(children, layout={"flex_flow": "row wrap", "align_items": "center"})


def show(area: widgets.Output, *figures: go.Figure) -> None:
    """Show figures as plain JSON, which works from a thread and, unlike FigureWidget, keeps the notebook small."""
    bundles = ({"application/vnd.plotly.v1+json": json.loads(figure.to_json())} for figure in figures)
    area.outputs = tuple({"output_type": "display_data", "data": data, "metadata": {}} for data in bundles)


class MessagePlace(widgets.VBox):
    """A place beside a control, to which the panel's message moves when that control is its cause."""


class Panel(widgets.VBox):
    """Runs one job at a time in a thread, so that the kernel stays free to hear Cancel.

    It also owns what could go stale: a message lasts until the next choice or job, and the saved copy follows the page.
    """

    def __init__(self) -> None:
        super().__init__()
        self.message = widgets.HTML()
        self.cancel_button = button("Cancel", self.cancel, disabled=True)
        self._bar = widgets.FloatProgress(max=1.0, layout={"width": "90px", "display": "none"})
        self._step = widgets.HTML().add_class("wb-status")
        self._usual_place = self._place = MessagePlace([self.message])
        self._watcher, self._job_name = progress.Watcher(), ""
        self._thread: threading.Thread | None = None
        self._idle = threading.Event()
        self._idle.set()
        self._lock = threading.RLock()
        self._copy = SavedCopy()
        self.add_class("wb-panel")

    def _lay_out(self, *children: widgets.Widget) -> None:
        rules = f"<style>{_STYLE}#{self._copy.copy_id} {{ display: none }}</style>"
        self.children = [widgets.HTML(rules, layout={"display": "none"}), self._copy, *children]
        self._redraw()

    def _status_bar(self, *controls: widgets.Widget) -> widgets.HBox:
        """Return a row of the controls, Cancel and the status, which stays in view."""
        return row(*controls, self.cancel_button, self._bar, self._step).add_class("wb-bar")

    def _ipython_display_(self) -> None:
        display(self._repr_mimebundle_(), raw=True)
        self._copy.show(self._summary())

    def _summary(self) -> str:
        """Return the results as plain HTML."""
        return ""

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

    def _start(self, job: Callable[[], object], name: str = "Run", place: MessagePlace | None = None) -> None:
        if not self._idle.is_set():
            return
        self._idle.clear()
        self._watcher, self._job_name, self.message.value = progress.Watcher(self._show_progress), name, ""
        self._move_message(place or self._usual_place)
        self._show_progress("", 0.0)
        self._bar.layout.display, self.cancel_button.disabled = None, False
        self._redraw()
        self._thread = threading.Thread(target=self._work, args=(job,), daemon=True)
        self._thread.start()

    def _move_message(self, place: MessagePlace) -> None:
        if place is not self._place:
            self._place.children, place.children, self._place = [], [self.message], place

    def _work(self, job: Callable[[], object]) -> None:
        start = time.monotonic()
        with progress.watching(self._watcher):
            ending = self._guarded(job) or f"took {time.monotonic() - start:,.1f} s"
        self._watcher.show = lambda text, done: None  # Work that was interrupted may still name a step.
        self._bar.layout.display, self.cancel_button.disabled = "none", True
        self._show_status(f"{self._job_name} {ending}.")
        self._idle.set()
        self._redraw()

    def _redraw(self, *_: object) -> None:
        with self._lock:
            self._guarded(self._refresh)
            if self._copy.places:
                self._copy.follow(self._summary())

    def _picked(self, *_: object) -> None:
        if self._idle.is_set():
            self.message.value = self._step.value = ""
            self._move_message(self._usual_place)
        self._redraw()

    def _guarded(self, action: Callable[[], object]) -> str:
        """Run an action and show its error, which would never reach the page from a callback or a thread.

        Return how it ended, if it did not end well.
        """
        try:
            action()
        except Cancelled:
            return "was cancelled"
        except WorkbenchError as error:
            self.message.value = problem(str(error))
        except Exception as error:
            self.message.value = problem(one_line(error)) + folded("Traceback", traceback.format_exc())
        else:
            return ""
        return "did not finish"

    def _show_progress(self, text: str, done: float) -> None:
        self._show_status(f"{self._job_name}: {text or 'starting'}")
        self._bar.value = max(done, 0.05)

    def _show_status(self, text: str) -> None:
        self._step.value = f'<div role="status">{paragraph(text)}</div>'
