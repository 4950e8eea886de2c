"""A file name, with a button that saves to it."""

import re
from collections.abc import Callable
from pathlib import Path

import ipywidgets as widgets

from workbench.core.errors import WorkbenchError
from workbench.loaders.model import Model
from workbench.views import panel

Start = Callable[[Callable[[], object], str, panel.MessagePlace], None]  # takes a job, what it saves, and its place


class SaveRow(widgets.VBox):
    """`start` runs a job in the panel. `save` writes a path, and returns what to tell the reader."""

    def __init__(self, what: str, save: Callable[[Path], str], start: Start) -> None:
        self.path, self.done = panel.text_box(what.capitalize(), is_path=True), widgets.HTML()
        self._place = panel.MessagePlace()
        self.button = panel.button(f"Save {what}", lambda: start(self._save, what, self._place))
        self.path.style.description_width, self.button.layout.min_width = "60px", "115px"
        panel.on_enter(self.path, self.button)
        self._write, self._suggested = save, ""
        self._warned: Path | None = None
        super().__init__([panel.row(self.path, self.button), self.done, self._place])

    @property
    def has_message(self) -> bool:
        """Whether it must stay in view, even if there is no longer anything for it to save."""
        return bool(self._place.children)

    def suggest(self, name: str) -> None:
        """A name that the reader typed stays."""
        if name != self._suggested:
            self.path.value = name if self.path.value in ("", self._suggested) else self.path.value
            self._suggested, self._warned, self.done.value = name, None, ""

    def _save(self) -> None:
        self.done.value, path = "", Path(panel.typed(self.path) or self._suggested).expanduser().absolute()
        warned, self._warned = self._warned, path
        if path.exists() and path != warned:
            raise WorkbenchError(f"{path} exists already: press {self.button.description} again to replace it.")
        self._warned, self.done.value = None, panel.paragraph(self._write(path))


def file_stem(model: Model) -> str:
    return re.sub(r"\W+", "_", Path(model.name.partition(":")[0]).stem).strip("_") or "model"
