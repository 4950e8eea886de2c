"""The tabs that show the results: the table with one picture, the outputs in full, and the layers."""

from collections.abc import Callable
from typing import Any

import ipywidgets as widgets
import plotly.graph_objects as go

from workbench.backends import registry
from workbench.optimizing.repaired import Repair
from workbench.reports.explanation import Explanation
from workbench.reports.result import Result
from workbench.views import panel, pictures, tables
from workbench.views.explorer.answer import how_it_ran
from workbench.views.explorer.area import Area
from workbench.views.explorer.save_row import file_stem
from workbench.views.explorer.session import Key, Session

OwnFigure = Callable[[Result], go.Figure] | None
_PICTURE_HEIGHT = 300


def _own(figure: OwnFigure, result: Result) -> list[go.Figure]:
    return [figure(result)] if figure and result.all_outputs else []


class OverviewTab(widgets.VBox):
    title = "Overview"

    def __init__(self, figure: OwnFigure) -> None:
        self.table, self.earlier = widgets.HTML().add_class("wb-results"), widgets.HTML()
        self._notes, self._figure = widgets.HTML(), figure
        self.picture = Area(self._figures, self._text)
        super().__init__([self.earlier, self.table, self.picture, self._notes])

    def _text(self, result: Result, names: list[str]) -> str:
        return "" if self._figure and result.all_outputs else pictures.main_text(result)

    def _figures(self, result: Result, names: list[str]) -> list[go.Figure]:
        fitted = (x.update_layout(height=min(x.layout.height, _PICTURE_HEIGHT)) for x in pictures.main(result, names))
        return _own(self._figure, result) or list(fitted)

    def draw(self, session: Session, key: Key, is_open: bool) -> None:
        report, result = session.reports.get(key[2]), session.result(key)
        self.table.value = tables.table_html(report.results, result) if report else ""
        self._notes.value = tables.notes_html(result, report.notes) if report else ""
        self.picture.draw(is_open, result, session.model.class_names)


class OutputsTab(widgets.VBox):
    title = "Outputs"

    def __init__(self, figure: OwnFigure) -> None:
        self.how = widgets.HTML()
        self._all = Area(lambda result: [*_own(figure, result), *pictures.every(result)], pictures.every_text)
        super().__init__([self._all, self.how])

    def draw(self, session: Session, key: Key, is_open: bool) -> None:
        report, result = session.reports.get(key[2]), session.result(key)
        if report and result:
            self.how.value = panel.paragraph(how_it_ran(result, report)) + panel.folded("Log", result.log)
        else:
            self.how.value = panel.paragraph("This choice has not run, so it has no outputs.")
        self._all.draw(is_open, result)


def _layer_figures(why: Explanation, profile: Any) -> list[go.Figure]:
    return [profile.map(why) if profile else why.map(), *([why.plot()] if why.layers else [])]


def _repair_html(fix: Repair) -> str:
    saving = "Save engine, on the Ship tab, now writes this one." if fix.result.status == "agrees" else ""
    return fix._repr_html_() + panel.paragraph(saving)


class LayersTab(widgets.VBox):
    title = "Layers"

    def __init__(self, time_limit: float) -> None:
        self.time_limit = panel.number_box("Repair's time limit, s", time_limit)
        self._hint, self.why, self.fix = widgets.HTML(), Area(), Area(text=_repair_html)
        self._map = Area(_layer_figures, lambda *_: "")
        self.saves = widgets.VBox()  # for the row that saves a corrected file
        super().__init__([self._hint, self.why, self.saves, self.fix, self.time_limit, self._map])

    def draw(self, session: Session, key: Key, is_open: bool) -> None:
        why, fix = session.explanations.get(key), session.repairs.get(key)
        hint = "For a result that is wrong, Explain finds the layer at fault and draws a map of the model here."
        self._hint.value = panel.paragraph("" if why or fix else hint)
        for row in self.saves.children:
            panel.offer(row, (why and why.can_correct) or row.has_message)
            row.suggest(f"{file_stem(session.model)}_corrected{registry.find(key[0]).suffix(session.model)}")
        self.why.draw(is_open, why)
        self.fix.draw(is_open, fix)
        self._map.draw(is_open, why, session.profiles.get(key))
