"""The tabs that lead from a verdict to production: where the time goes, and what to save."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ipywidgets as widgets

from workbench.backends import registry
from workbench.core.errors import WorkbenchError
from workbench.reports.optimization import GOALS
from workbench.reports.report import Report
from workbench.views import panel, report_figures
from workbench.views.explorer.area import Area
from workbench.views.explorer.save_row import SaveRow, Start, file_stem
from workbench.views.explorer.session import Key, Session

Action = Callable[[], object]


def _speed_figures(report: Report) -> list[Any]:
    return [report.plot()] if report_figures.is_worth_drawing(report) else []


class SpeedTab(widgets.VBox):
    title = "Speed"

    def __init__(self, profile: Action, tune: Action) -> None:
        self.batch_sizes = panel.text_box("Batch sizes", "1, 8, 32", 170)
        self.p99_ms = panel.text_box("p99, ms", "empty: no budget", 170)
        self.everything = panel.checkbox("All backends and precisions")
        self.profile_button = panel.button("Profile", profile, tooltip="Time each layer of the chosen engine")
        self.tune_button = panel.button("Tune", tune, tooltip="Search the threads and batch sizes")
        for box in (self.batch_sizes, self.p99_ms):
            panel.on_enter(box, self.tune_button)
        self.place, self.buttons = panel.MessagePlace(), [self.profile_button, self.tune_button]
        self.profile = Area(lambda profile, why: [profile.map(why), profile.plot(why)])
        self.tuning, self._results = Area(lambda tuning: [tuning.plot()]), Area(_speed_figures, lambda _: "")
        self._findings = widgets.VBox([self.profile, self.tuning])
        controls = panel.row(self.profile_button, self.tune_button, self.batch_sizes, self.p99_ms, self.everything)
        super().__init__([controls, self.place, self._findings, self._results])

    @property
    def search(self) -> dict[str, Any]:
        """The arguments for `tune` that the boxes hold."""
        try:
            sizes = [int(size) for size in self.batch_sizes.value.replace(",", " ").split()]
            return {"batch_sizes": sizes or None, "p99_ms": float(x) if (x := self.p99_ms.value.strip()) else None}
        except ValueError:
            raise WorkbenchError("Batch sizes are whole numbers, such as 1, 8, 32, and the p99 is a number.") from None

    def put_first(self, area: Area) -> None:
        """Bring what was asked for last next to its button."""
        self._findings.children = sorted(self._findings.children, key=lambda x: x is not area)

    def draw(self, session: Session, key: Key, is_open: bool) -> None:
        self.profile.draw(is_open, session.profiles.get(key), session.explanations.get(key))
        self.tuning.draw(is_open, session.tunings.get(key[2]))
        self._results.draw(is_open, session.reports.get(key[2]))


class ShipTab(widgets.VBox):
    """`saves` has the function of each row that saves something. The row for a corrected file is shown elsewhere."""

    title = "Ship"

    def __init__(self, saves: dict[str, Callable[[Path], str]], start: Start, diff: Action, optimize: Action) -> None:
        self.saves = {what: SaveRow(what, save, start) for what, save in saves.items()}
        self.baseline = panel.text_box("Baseline", "an earlier report, saved as .html or .json", is_path=True)
        self.diff_button = panel.button("Diff", diff, tooltip="What got worse since the baseline?")
        self.baseline.style.description_width, self.diff_button.layout.min_width = "60px", "115px"
        panel.on_enter(self.baseline, self.diff_button)
        self.optimize_button = panel.button("Optimize", optimize, tooltip="Find the best file. Cancel keeps it so far")
        self.goal, self.time_limit = panel.picker("Goal", GOALS, GOALS[0], "130px"), panel.number_box("Seconds", 300)
        self.everything = panel.checkbox("All backends")
        self.diff_place, self.optimize_place = panel.MessagePlace(), panel.MessagePlace()
        self.buttons = [self.diff_button, self.optimize_button, *(row.button for row in self.saves.values())]
        self.diff, self.best = widgets.HTML(), Area()
        self._best_figures = Area(lambda best: [best.plot(), best.map()], lambda _: "")
        search = panel.row(self.optimize_button, self.goal, self.time_limit, self.everything)
        search.layout.margin = "12px 0 0"
        rows = [self.saves[what] for what in ("report", "engine", "bundle")]
        rows += [panel.row(self.baseline, self.diff_button), self.diff_place, self.diff, search, self.optimize_place]
        super().__init__([*rows, self.saves["best"], self.saves["findings"], self.best, self._best_figures])

    def draw(self, session: Session, key: Key, is_open: bool) -> None:
        result, best, stem = session.engine_result(key), session.optimizations.get(key[2]), file_stem(session.model)
        built = result or session.result(key)
        suffix = registry.find(key[0]).suffix(session.model) if session.has_model and (result or not built) else ""
        engine = re.sub("[ +]", "_", result.name if result else f"{key[0]} {key[1].name}")
        engine = "mended" if session.mended(key) else engine
        names = {
            "report": f"{stem}_report.html",
            "engine": suffix and f"{stem}_{engine}{suffix}",
            "bundle": suffix and (not result or result.status == "agrees") and f"{stem}_bundle",
            "best": best and best.result.status == "agrees" and f"{stem}_best_{best.goal}",
            "findings": best and f"{stem}_best_{best.goal}.html",
        }
        for what, name in names.items():
            row = self.saves[what]
            panel.offer(row, name or row.has_message)
            if name:
                row.suggest(str(name))
        self.diff.value = "" if (diff := session.diff(key[2])) is None else diff._repr_html_()
        self.best.draw(is_open, best)
        self._best_figures.draw(is_open, best)
