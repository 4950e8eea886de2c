"""The static copy of a widget's results, which a saved notebook shows while it has no kernel."""

import datetime
from importlib.resources import files

import anywidget
import traitlets
from IPython.display import DisplayHandle, display

_CELL = ".jp-OutputArea-child"
_HIDE_DEAD_WIDGET = f"<style>{_CELL}:not(:has(.wb-panel)):has(+ {_CELL} .wb-copy) {{ display: none }}</style>"
_ADVICE = "To use the widget, run the cells above and this one, or choose Run All Cells."


def now() -> str:
    return datetime.datetime.now().astimezone().strftime("%Y-%m-%d %H:%M %Z")


class SavedCopy(anywidget.AnyWidget):
    """An unseen widget. Its script keeps the copy in the notebook up to date, and hears the panel's keys and clicks."""

    _esm = files(__package__).joinpath("panel.js").read_text(encoding="utf-8")
    copy = traitlets.Unicode().tag(sync=True)
    copy_id = traitlets.Unicode().tag(sync=True)

    def __init__(self) -> None:
        super().__init__(layout={"display": "none"})
        self.copy_id, self._results = f"wb-{self.model_id}", ""
        self.places: list[DisplayHandle] = []  # the outputs that show it

    def show(self, results: str) -> None:
        """Add the copy to the running cell's outputs."""
        self._write(results)
        self.places.append(display({"text/html": self.copy}, raw=True, display_id=True))

    def follow(self, results: str) -> None:
        if results != self._results:
            self._write(results)
            for place in self.places:  # This reaches papermill and other programs that do not run the script.
                place.update({"text/html": self.copy}, raw=True)

    def _write(self, results: str) -> None:
        body = f"{results}<i>This is a copy of the results, saved at {now()}. {_ADVICE}</i>" if results else _ADVICE
        self._results, self.copy = results, f'{_HIDE_DEAD_WIDGET}<div class="wb-copy" id="{self.copy_id}">{body}</div>'
