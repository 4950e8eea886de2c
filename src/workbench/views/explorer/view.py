"""The Explorer's screen: the boxes, the pickers, the answer and the tabs, and keeping them up to date."""

import time
from typing import Any

import ipywidgets as widgets
from IPython import get_ipython

from workbench.core.errors import WorkbenchError
from workbench.reports.optimization import Optimization
from workbench.reports.report import Report
from workbench.reports.result import Result
from workbench.views import panel, saved_copy
from workbench.views.explorer import answer
from workbench.views.explorer.pickers import Pickers
from workbench.views.explorer.result_tabs import LayersTab, OutputsTab, OverviewTab, OwnFigure
from workbench.views.explorer.session import Session
from workbench.views.explorer.sources import Sources


class ExplorerView(panel.Panel):
    """The Explorer adds the buttons, and what they do."""

    def __init__(
        self, model: Any, session: Session, pickers: Pickers, figure: OwnFigure, time_limit: float, *, choose: bool
    ) -> None:
        super().__init__()
        self.sources, self._pickers = Sources(model, session, self._guarded_at_boxes, choose=choose), pickers
        self.backend, self.precision, self.device = pickers.all
        self.overview, self.outputs, self.layers = OverviewTab(figure), OutputsTab(figure), LayersTab(time_limit)
        self.answer, self.tabs = widgets.HTML(), widgets.Tab()
        self._obstacle: WorkbenchError | None = None  # why the present choice cannot run
        kept = self.sources.memory.kept
        if not self.sources.are_loaded:
            session.forget()  # The cell's own results would pass for those of the model that was recalled.
            pickers.choose(*kept.get("pickers", ()))
        if kept.get("results"):
            when = f"These results are from {kept.get('time')}, before this cell was last run. Run checks again."
            self.overview.earlier.value = f"<i>{panel.paragraph(when)}</i>{kept['results']}"

    def _arrange(self, buttons: list[widgets.Button], further_tabs: list[Any]) -> None:
        self.tabs.children = [self.overview, self.outputs, self.layers, *further_tabs]
        self.tabs.titles = [tab.title for tab in self.tabs.children]
        choices = panel.row(*self._pickers.all, self.sources.more_button)
        top = widgets.VBox([choices, self._status_bar(*buttons), self._usual_place]).add_class("wb-bar")
        self._lay_out(self.sources, top, self.answer, self.tabs)
        self._pickers.on_pick(self._picked)
        self.tabs.observe(self._redraw, "selected_index")
        self._copy.on_msg(lambda _, content, __: self._pick_row(content.get("row")))
        for box in (*self.sources.boxes.values(), self.sources.recipe):
            box.observe(self._redraw, "value")
            panel.on_enter(box, buttons[0])

    @property
    def _session(self) -> Session:
        return self.sources.session

    @property
    def report(self) -> Report | None:
        """Everything computed so far on the chosen device."""
        return self._session.reports.get(self.device.value)

    @property
    def result(self) -> Result | None:
        """The result for the pickers' choice, if it has been run."""
        return self._session.result(self._pickers.key)

    @property
    def best(self) -> Optimization | None:
        """What Optimize found on the chosen device."""
        return self._session.optimizations.get(self.device.value)

    def _open(self, tab: widgets.Widget) -> None:
        self.tabs.selected_index = self.tabs.children.index(tab)

    def _guarded_at_boxes(self, action: Any) -> None:
        if self._idle.is_set():
            self._move_message(self.sources.place)
        self._guarded(action)

    def _pick_row(self, row: object) -> None:
        for result in (x for number, x in enumerate(self.report or ()) if number == row):
            self._pickers.choose(result.backend.lower(), result.precision if result.is_repair else result.variant)
            self._picked()

    def _picked(self, *_: object) -> None:
        if self._idle.is_set():
            self.message.value = self._step.value = ""
            self._move_message(self._usual_place)
            self._guarded(self._drop_stale)
        self._redraw()

    def _drop_stale(self) -> None:
        if self._session.forget_if_edited():
            raise WorkbenchError("The model or its inputs have changed, so the results were dropped: press Run.")

    def _ipython_display_(self) -> None:
        super()._ipython_display_()
        get_ipython().events.register("post_run_cell", self._after_cell)

    def _after_cell(self, _: object = None) -> None:
        """Check whether the cell edited the model. A model that is slow to read is checked only when it is used."""
        start = time.monotonic()
        if self.comm and self._session.has_results and self._idle.is_set():
            if self._guarded(self._drop_stale):
                self._move_message(self._usual_place)
            self._redraw()
        if not self.comm or time.monotonic() - start > 0.5:
            get_ipython().events.unregister("post_run_cell", self._after_cell)

    def _refresh(self) -> None:
        session, is_loaded = self._session, self.sources.are_loaded
        self._obstacle, key = self._pickers.mark(session if is_loaded else None), self._pickers.key
        state = {"is_loaded": is_loaded, "idle": self._idle.is_set()}
        self.answer.value = answer.answer_html(session, key, self._obstacle, **state)
        for number, tab in enumerate(self.tabs.children):
            tab.draw(session, key, number == self.tabs.selected_index)
        self.sources.memory.keep(boxes=self.sources.texts, pickers=[picker.value for picker in self._pickers.all])
        if session.has_results:
            self.overview.earlier.value = ""
            if (results := self._summary()) and results != self.sources.memory.kept.get("results"):
                self.sources.memory.keep(results=results, time=saved_copy.now())

    def _summary(self) -> str:
        return answer.summary_html(self._session, self._pickers.key) or self.overview.earlier.value
