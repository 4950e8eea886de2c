"""The Explorer: pick a backend, a precision and a device, and see whether the model is right and how fast."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import plotly.graph_objects as go
import torch

from workbench.backends import registry
from workbench.backends.building import device_for
from workbench.comparison.choices import backend_list, recipe_list
from workbench.comparison.compare import Comparison
from workbench.core import files
from workbench.core.errors import WorkbenchError
from workbench.core.recipe import Recipe, load_recipe
from workbench.diagnosis.explain import can_explain
from workbench.optimizing.repair import can_repair
from workbench.reports.diff import as_report
from workbench.reports.report import Report
from workbench.reports.result import Result
from workbench.views import panel
from workbench.views.explorer.pickers import Pickers, backend_for
from workbench.views.explorer.saving import Saver
from workbench.views.explorer.session import Key, Session
from workbench.views.explorer.shipping_tabs import ShipTab, SpeedTab
from workbench.views.explorer.view import ExplorerView

Job = Callable[[], object]


class Explorer(ExplorerView):
    """A widget that takes `compare`'s arguments. `backends` and `precisions` say what Run all runs.

    backend, precision, device: where the pickers start. Recipes are offered beside the presets.
    figure: `result -> Plotly figure`, drawn in place of the usual picture.
    report: results to show at once, from `compare` with the same model and inputs. Its settings are taken over.
    choose: add boxes in which to name or upload another model, its data and its original. The cell remembers them.
    time_limit: seconds for Repair's search.
    """

    def __init__(
        self,
        model: Any = None,
        inputs: Any = None,
        *,
        backend: str | None = None,
        precision: str | torch.dtype | Recipe | None = None,
        device: str | torch.device | None = None,
        backends: Sequence[str] | None = None,
        precisions: Sequence[str | torch.dtype | Recipe] | None = None,
        figure: Callable[[Result], go.Figure] | None = None,
        report: Report | None = None,
        choose: bool = False,
        time_limit: float = 60,
        **settings: Any,
    ) -> None:
        session, refusal = Session(model, inputs, settings), ""
        self._all = backend_list(backends), recipe_list(precisions)
        try:
            if report:
                session.adopt(report)
        except WorkbenchError as error:
            refusal = panel.problem(str(error))
        device = device_for(session.model, device or (report and report.device) or None)
        recipes = [*self._all[1], *(x.recipe for x in session.reports.get(device, ()) if not x.is_repair)]
        first = backend or backend_for(session.model), precision or session.model.first_precision
        if not (backend or precision) and (adopted := session.reports.get(device)):
            best = adopted.best() or adopted.results[0]
            first = best.backend.lower(), best.precision if best.is_repair else best.recipe
        pickers = Pickers(*first, device, recipes)
        super().__init__(model, session, pickers, figure, time_limit, choose=choose or model is None)
        self.message.value, self._saver = refusal, Saver(self._current)
        self._typed_recipe: Recipe | None = None
        self.run_button = panel.button("Run", self.run, button_style="primary")
        self.run_all_button = panel.button("Run all", self.run_all, tooltip="The quick backends and usual precisions")
        self.explain_button = panel.button("Explain", self.explain, tooltip="Find the layer at fault, and the cause")
        self.repair_button = panel.button("Repair", self.repair, tooltip="Keep a few layers in a wider format")
        self.speed = SpeedTab(self.profile, self.tune)
        self.ship = ShipTab(self._saver.for_buttons, self._start_saving, self.diff, self.optimize)
        self.layers.saves.children = [self.ship.saves["corrected"]]
        self._buttons = [self.run_button, self.run_all_button, self.explain_button, self.repair_button]
        self._arrange(self._buttons, [self.speed, self.ship])

    def load(self) -> None:
        """Load the model and data that the boxes name."""
        self._act(lambda: None, "Load")

    def run(self) -> None:
        self._act(self._check, "Run")

    def run_all(self) -> None:
        self._act(lambda: self._check(everything=True), "Run all")

    def explain(self) -> None:
        self._act(lambda: self._session.explain(self._checked()), "Explain", tab=self.layers)

    def repair(self) -> None:
        time_limit = self.layers.time_limit.value
        self._act(lambda: self._session.repair(self._checked(), time_limit), "Repair", tab=self.layers)

    def profile(self) -> None:
        self.speed.put_first(self.speed.profile)
        self._act(lambda: self._session.profile(self._pickers.key), "Profile", self.speed.place, self.speed)

    def tune(self) -> None:
        """Search the threads and batch sizes of the pickers' choice, or of all that Run all runs."""

        def search() -> None:
            backend, recipe, device = self._pickers.key
            among = self._everything if self.speed.everything.value else {"backends": [backend], "precisions": [recipe]}
            self._session.tune(device, **among, **self.speed.search)

        self.speed.put_first(self.speed.tuning)
        self._act(search, "Tune", self.speed.place, self.speed)

    def optimize(self) -> None:
        """Find the best file on the chosen backend, or on all. The precision picker then offers its recipe."""

        def search() -> None:
            backend, _, device = self._pickers.key
            among = self._everything | ({} if self.ship.everything.value else {"backends": [backend]})
            self._session.optimize(device, goal=self.ship.goal.value, time_limit=self.ship.time_limit.value, **among)
            self._pickers.offer(self._session.optimizations[device].recipe)

        self._act(search, "Optimize", self.ship.optimize_place, self.ship)

    def diff(self) -> None:
        def load_baseline() -> None:
            self._session.baseline = None
            if not (path := panel.typed(self.ship.baseline)):
                raise WorkbenchError("Name the baseline: a report that was saved as .html or .json.")
            self._session.baseline = as_report(path)
            self._checked(any_result=True)

        self._act(load_baseline, "Diff", self.ship.diff_place, self.ship)

    def save(self, path: files.PathLike) -> Path:
        """Save every result in the table, in any format of `Report.save`. A page also holds the other findings."""
        return self._saver.report(path)

    def save_engine(self, path: files.PathLike) -> Path:
        """Save the chosen engine in its runtime's own format. A repaired one takes its place, if there is one."""
        return self._saver.engine(path)

    def save_bundle(self, folder: files.PathLike) -> Path:
        """Save the same engine with its settings, preprocessing, test vectors and a `check.py`."""
        return self._saver.bundle(folder)

    @property
    def _everything(self) -> dict[str, Any]:
        return {"backends": [x.name for x in self._all[0]] or None, "precisions": self._all[1] or None}

    def _act(self, job: Job, name: str, place: panel.MessagePlace | None = None, tab: Any = None) -> None:
        """Start a job on what the boxes name now. If that cannot be loaded, the message appears beside them."""

        def on_what_is_typed() -> None:
            self._move_message(self.sources.place)
            self._follow_boxes()
            self._move_message(place or self._usual_place)
            self._redraw()
            job()

        if tab and self._idle.is_set():
            self._open(tab)
        self._start(on_what_is_typed, name, place)

    def _start_saving(self, save: Job, what: str, place: panel.MessagePlace) -> None:
        """A report, an engine or a bundle is checked first, if it has not been."""

        def job() -> None:
            if what in ("report", "engine", "bundle"):
                self._checked(any_result=what == "report")
            save()

        self._act(job, f"Save {what}", place)

    def _follow_boxes(self) -> None:
        if not self.sources.are_loaded:
            earlier = self._session.model
            self.sources.load()
            with self._lock:
                self._pickers.follow(earlier, self._session.model)
        recipe = load_recipe(path) if (path := panel.typed(self.sources.recipe)) else None
        if recipe and recipe != self._typed_recipe:
            with self._lock:
                self._pickers.offer(recipe)
                self._pickers.choose(self.backend.value, recipe.name)
        self._typed_recipe = recipe

    def _current(self) -> tuple[Session, Key]:
        if not self.sources.are_loaded:
            raise WorkbenchError("The boxes name another model or other data than the results are of: press Run.")
        self._drop_stale()
        return self._session, self._pickers.key

    def _checked(self, *, any_result: bool = False) -> Key:
        """Run the pickers' choice unless it has a current result, or `any_result` will do and there is one."""
        self._session.forget_if_edited()
        key = self._pickers.key
        if not (self.report if any_result else self._session.result(key) or self._session.engine_result(key)):
            self._check()
        return key

    def _check(self, *, everything: bool = False) -> None:
        backend, recipe, device = self._pickers.key
        comparison = self._session.comparison(device)
        chosen = comparison.trials([registry.find(backend)], [recipe])
        trials = comparison.trials(*self._all) if everything else chosen
        if everything and not any(self._all):  # The usual choices may lack the one that is picked.
            trials += [x for x in chosen if x.label not in {y.label for y in trials} and not comparison.refusal(x)]
        self._redraw()
        for result in self._session.check(comparison, trials):
            self._measure(comparison, result)
            self._redraw()

    def _measure(self, comparison: Comparison, result: Result) -> None:
        """A scenario that has more to measure for each result overrides this."""

    def _refresh(self) -> None:
        super()._refresh()
        model, settings = self._session.model, self._session.settings
        external = any(settings.get(name) is not None for name in ("reference", "expected"))
        tried = None if self._obstacle else self.result
        panel.offer(self.explain_button, tried and can_explain(model, tried, has_reference=external))
        for control in (self.repair_button, self.layers.time_limit):
            panel.offer(control, tried and can_repair(model, tried))
        for button in (*self._buttons, *self.speed.buttons, *self.ship.buttons):
            button.disabled = not self._idle.is_set()
        self.run_button.disabled |= bool(self._obstacle)
