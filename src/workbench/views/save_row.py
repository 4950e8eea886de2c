"""File names, each with a button that saves to it."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, Self

import ipywidgets as widgets

from workbench.backends import registry
from workbench.core.errors import WorkbenchError
from workbench.loaders.model import Model
from workbench.reports.report import Report
from workbench.reports.result import Result
from workbench.views import panel

Start = Callable[[Callable[[], None]], None]


class SaveRow(widgets.HBox):
    """`start` runs a job in the panel. `save` writes a path, and returns what to tell the reader."""

    def __init__(self, what: str, save: Callable[[Path], str], start: Start) -> None:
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


class SaveRows(NamedTuple):
    """The Explorer's rows for the report, the chosen engine and its bundle."""

    report: SaveRow
    engine: SaveRow
    bundle: SaveRow

    @classmethod
    def of(
        cls,
        save_report: Callable[[Path], Path],
        save_engine: Callable[[Path], str],
        save_bundle: Callable[[Path], Path],
        start: Start,
    ) -> Self:
        return cls(
            SaveRow("report", lambda path: f"Saved {save_report(path)}", start),
            SaveRow("engine", save_engine, start),
            SaveRow("bundle", lambda folder: f"Saved the bundle in {save_bundle(folder)}", start),
        )

    def offer(self, model: Model, report: Report | None, result: Result | None) -> None:
        """Show the rows that have something to save, and suggest a name in each."""
        stem, suffix = file_stem(model), result and registry.find(result.backend).suffix(model)
        panel.offer(self.report, report)
        panel.offer(self.engine, suffix)
        panel.offer(self.bundle, suffix and result and result.status == "agrees")
        self.bundle.suggest(f"{stem}_bundle")
        self.report.suggest(f"{stem}_report.html")
        if result and suffix:
            self.engine.suggest(f"{stem}_{re.sub('[ +]', '_', result.name)}{suffix}")


def file_stem(model: Model) -> str:
    return re.sub(r"\W+", "_", Path(model.name.partition(":")[0]).stem).strip("_") or "model"
