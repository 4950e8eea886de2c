"""The Explorer's search for the best file: its goal, its time limit, what it found, and saving that."""

from collections.abc import Callable

import ipywidgets as widgets

from workbench.loaders.model import Model
from workbench.reports.optimization import GOALS, Optimization
from workbench.views import panel
from workbench.views.save_row import SaveRow, Start, file_stem


class OptimizeRow(widgets.VBox):
    """`current` returns the findings, and refuses if the model has changed since."""

    def __init__(self, optimize: Callable[[], object], current: Callable[[], Optimization], start: Start) -> None:
        self.button = panel.button("Optimize", optimize, tooltip="Find the best file. Cancel keeps the best so far")
        self.goal = panel.picker("Goal", GOALS, GOALS[0], "130px")
        look = {"style": {"description_width": "initial"}, "layout": {"width": "170px"}}
        self.time_limit = widgets.FloatText(300, description="Search for, s", **look)
        self.save_bundle = SaveRow("best", lambda x: f"Saved the bundle in {current().save_bundle(x)}", start)
        self.save_report = SaveRow("findings", lambda x: f"Saved {current().save_report(x)}", start)
        self._text, self._plot = widgets.HTML(), widgets.Output()
        self._drawn: Optimization | None = None
        controls = panel.row(self.button, self.goal, self.time_limit)
        super().__init__([controls, self._text, self.save_bundle, self.save_report, self._plot])

    @property
    def buttons(self) -> list[widgets.Button]:
        return [self.button, self.save_bundle.button, self.save_report.button]

    def draw(self, model: Model, found: Optimization | None) -> None:
        panel.offer(self.save_bundle, found and found.result.status == "agrees")
        panel.offer(self.save_report, found)
        if found is self._drawn:
            return
        self._drawn, self._text.value = found, found._repr_html_() if found else ""
        panel.show(self._plot, *([found.plot()] if found else []))
        self.save_bundle.done.value = self.save_report.done.value = ""
        if found:
            self.save_bundle.suggest(f"{file_stem(model)}_best_{found.goal}")
            self.save_report.suggest(f"{file_stem(model)}_best_{found.goal}.html")
