"""A file name and a button that saves to it."""

from collections.abc import Callable
from pathlib import Path

import ipywidgets as widgets

from workbench.core.errors import WorkbenchError
from workbench.views import panel


class SaveRow(widgets.HBox):
    """`start` runs a job in the panel. `save` writes a path, and returns what to tell the reader."""

    def __init__(self, what: str, save: Callable[[Path], str], start: Callable[[Callable[[], None]], None]) -> None:
        self.path, self.done = panel.text_box(what.capitalize()), widgets.HTML()
        self.button = panel.button(f"Save {what}", lambda: start(self._save))
        self._write, self._suggested = save, ""
        self._warned: Path | None = None
        super().__init__([self.path, self.button, self.done], layout={"flex_flow": "row wrap", "align_items": "center"})

    def suggest(self, name: str) -> None:
        """A name that the reader typed stays."""
        if name != self._suggested:
            self.path.value = name if self.path.value in ("", self._suggested) else self.path.value
            self._suggested, self._warned, self.done.value = name, None, ""

    def _save(self) -> None:
        self.done.value, path = "", Path(self.path.value.strip() or self._suggested).expanduser().absolute()
        warned, self._warned = self._warned, path
        if path.exists() and path != warned:
            raise WorkbenchError(f"{path} exists already: press {self.button.description} again to replace it.")
        self._warned, self.done.value = None, panel.paragraph(self._write(path))
