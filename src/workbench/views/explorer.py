"""The Explorer: pick a backend, a precision and a device, and see whether the model is right and how fast."""

import functools
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import ipywidgets as widgets
import plotly.graph_objects as go
import torch
from IPython import get_ipython

from workbench.backends import registry
from workbench.backends.building import device_for
from workbench.comparison.choices import backend_list, recipe_list
from workbench.comparison.compare import Comparison
from workbench.comparison.saving import save_engine, write_engine
from workbench.core import files
from workbench.core.errors import Unavailable, WorkbenchError
from workbench.core.precisions import OFFERED
from workbench.core.recipe import Recipe
from workbench.diagnosis.explain import can_explain
from workbench.inputs.prompting import is_for_decoding, prompts
from workbench.loaders import load
from workbench.optimizing.repair import can_repair
from workbench.reports.diff import as_report
from workbench.reports.optimization import Optimization
from workbench.reports.report import Report
from workbench.reports.result import Result
from workbench.shipping import bundle
from workbench.views import panel
from workbench.views.explorer_view import ExplorerView
from workbench.views.optimize_row import OptimizeRow
from workbench.views.recipe_picker import RecipePicker
from workbench.views.save_row import SaveRows
from workbench.views.session import Key, Session
from workbench.views.shipping_row import ShippingRow
from workbench.views.source_picker import SourcePicker


class Explorer(panel.Panel):
    """A widget that takes `compare`'s arguments. `backends` and `precisions` say what Run all runs.

    backend, precision, device: where the pickers start. Recipes are offered beside the presets.
    figure: `result -> Plotly figure`, drawn above the standard figures.
    report: results to show at once, from `compare` with the same model and inputs. Its settings are taken over.
    choose: add boxes in which to name or upload another model, its data and its original.
    time_limit: seconds for Repair's search.
    """

    def __init__(
        self,
        model: Any,
        inputs: Any = None,
        *,
        backend: str = "onnxruntime",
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
        super().__init__()
        session = self._session = Session(model, inputs, settings)
        self._all, self._relabelling = (backend_list(backends), recipe_list(precisions)), False
        if report:
            self._guarded(lambda: session.adopt(report))
        device = device_for(session.model, device or (report and report.device) or None)
        self.backend = panel.picker("Backend", list(registry.BACKENDS), registry.find(backend).name.lower())
        recipes = [*self._all[1], *(x.recipe for x in session.reports.get(device, ()) if not x.is_repair)]
        self.precision = RecipePicker(OFFERED, precision or session.model.first_precision, recipes)
        self.device = panel.picker("Device", list(dict.fromkeys(["cpu", "cuda", device])), device, "150px")
        self.run_button = panel.button("Run", self.run, button_style="primary")
        self.run_all_button = panel.button(
            "Run all", self.run_all, tooltip="The quick backends, at the usual precisions"
        )
        self.explain_button = panel.button("Explain", self.explain, tooltip="Find the layer at fault, and the cause")
        self.repair_button = panel.button("Repair", self.repair, tooltip="Keep a few layers in a wider format")
        self.time_limit = widgets.FloatText(time_limit, description="Time limit, s", layout={"width": "170px"})
        self._saves = SaveRows.of(self.save, self._save_engine, self.save_bundle, self._start)
        self.shipping = ShippingRow(self.tune, self.profile, self.diff)
        self.optimizer = OptimizeRow(self.optimize, self._current_best, self._start)
        self.sources = SourcePicker([model, inputs, session.settings.get("reference")], self.load, self._guarded)
        self._loaded, self._view = self.sources.state, ExplorerView(figure)
        self._lay_out(
            *([self.sources] if choose else []),
            self._view.answer,
            panel.row(self.backend, self.precision, self.device),
            panel.row(self.run_button, self.run_all_button, self.cancel_button, self._bar, self._step),
            self.message,
            self._view.table,
            panel.row(self.explain_button, self.repair_button, self.time_limit),
            *self._view.findings,
            *self._saves,
            self.optimizer,
            self.shipping,
            *self._view.figures,
        )
        for choice in (self.backend, self.precision, self.device):
            choice.observe(self._picked, "value")

    @property
    def report(self) -> Report | None:
        """Everything computed so far on the chosen device."""
        return self._session.reports.get(self.device.value)

    @property
    def result(self) -> Result | None:
        """The result for the pickers' choice, if it has been run."""
        return self._session.result(self._key)

    @property
    def best(self) -> Optimization | None:
        """What Optimize found on the chosen device."""
        return self._session.optimizations.get(self.device.value)

    @property
    def _key(self) -> Key:
        return self.backend.value, self.precision.recipe, self.device.value

    def load(self) -> None:
        """Load the model and data that the boxes name."""
        self._start(self._load_sources)

    def run(self) -> None:
        self._start(lambda: self._check(None))

    def run_all(self) -> None:
        self._start(lambda: self._check(self._all))

    def explain(self) -> None:
        self._start(functools.partial(self._if_current, self._session.explain, self._key))

    def repair(self) -> None:
        self._start(functools.partial(self._if_current, self._session.repair, self._key, self.time_limit.value))

    def tune(self) -> None:
        """Search among the backends and precisions of Run all."""
        chosen = {"backends": [x.name for x in self._all[0]] or None, "precisions": self._all[1] or None}
        self._ship(lambda: self._session.tune(self.device.value, **chosen, **self.shipping.search))

    def optimize(self) -> None:
        def search() -> None:
            self._follow_sources()
            chosen = {"backends": [x.name for x in self._all[0]] or None, "precisions": self._all[1] or None}
            limits = {"goal": self.optimizer.goal.value, "time_limit": self.optimizer.time_limit.value}
            self._session.optimize(self.device.value, **chosen, **limits)

        self._start(search)

    def _current_best(self) -> Optimization:
        self._drop_stale()
        return self._session.optimizations[self.device.value]

    def profile(self) -> None:
        self._ship(lambda: self._session.profile(self._key))

    def diff(self) -> None:
        self._ship(self._load_baseline)

    def _ship(self, job: Callable[[], object]) -> None:
        def on_current_sources() -> None:
            self._follow_sources()
            job()

        self.shipping.selected_index = 0
        self._start(on_current_sources)

    def _load_baseline(self) -> None:
        self._session.baseline = None
        if not (path := self.shipping.baseline.value.strip().strip("\"'")):
            raise WorkbenchError("Name the baseline: a report that was saved as .json.")
        self._session.baseline = self._if_current(as_report, path)

    def save(self, path: files.PathLike) -> Path:
        """Save every result in the table, in any format of `Report.save`."""
        return self._if_current(lambda: self.report and self.report.save(path))

    def save_engine(self, path: files.PathLike) -> Path:
        """Save the chosen engine in its runtime's own format. A repaired one takes its place, if there is one."""
        return self._with_engine(save_engine, path)

    def save_bundle(self, folder: files.PathLike) -> Path:
        """Save the same engine with its settings, preprocessing, test vectors and a `check.py`."""
        return self._with_engine(bundle.save, folder)

    def _with_engine(self, action: Callable[..., Any], path: files.PathLike) -> Any:
        result, session = self._session.engine_result(self._key), self._session
        return self._if_current(lambda: result and action(session.comparison(self.device.value), result, path))

    def _save_engine(self, path: Path) -> str:
        result, warning = self._session.engine_result(self._key), self._with_engine(write_engine, path)
        saved = f"Saved {result and result.name}, which {result and result.label}, as {path}"
        return f"{saved}. {warning}" if warning else saved

    def _if_current(self, action: Callable[..., Any], *arguments: Any) -> Any:
        self._drop_stale()
        if not self.report:
            raise WorkbenchError("There are no results yet: press Run.")
        if (done := action(*arguments)) is None and not arguments:
            raise WorkbenchError("This choice has not run, so it has no engine.")
        return done

    def _drop_stale(self) -> None:
        if self._session.forget_if_edited():
            raise WorkbenchError("The model or its inputs have changed, so the results were dropped: press Run.")

    def _load_sources(self) -> None:
        self._session.forget()  # they would pass for the new model's
        model, inputs, reference = self.sources.sources
        if model is None:
            raise WorkbenchError("Name a model, or upload its file.")
        kept = {
            name: x
            for name, x in self._session.settings.items()
            if name not in ("more_inputs", "expected", "calibration")
        }
        if self.sources.decode.value and not is_for_decoding(inputs):
            inputs = prompts(inputs, model := load(model))
        session = Session(model, inputs, kept | {"reference": reference})
        session.comparison(device_for(session.model, session.model.device or self.device.value))  # checks the data
        first, self._session, self._loaded = self._session.model.first_precision, session, self.sources.state
        if self.precision.value == first:
            self.precision.value = session.model.first_precision

    def _follow_sources(self) -> None:
        if self.sources.state != self._loaded:
            self._load_sources()

    def _check(self, chosen: tuple[list[Any], list[Recipe]] | None) -> None:
        self._follow_sources()
        key = self._key
        comparison = self._session.comparison(key[2])
        self._redraw()
        for result in self._session.check(comparison, *chosen or ([registry.find(key[0])], [key[1]])):
            self._measure(comparison, result)
            self._redraw()

    def _measure(self, comparison: Comparison, result: Result) -> None:
        """A scenario that has more to measure for each result overrides this."""

    def _ipython_display_(self) -> None:
        super()._ipython_display_()
        get_ipython().events.register("post_run_cell", self._after_cell)

    def _after_cell(self, _: object = None) -> None:
        """Check whether the cell edited the model. A model that is slow to read is checked only when it is used."""
        start = time.monotonic()
        if self.comm and self._session.has_results and self._idle.is_set():
            self._guarded(self._drop_stale)
            self._redraw()
        if not self.comm or time.monotonic() - start > 0.5:
            get_ipython().events.unregister("post_run_cell", self._after_cell)

    def _picked(self, *_: object) -> None:
        if not self._relabelling:
            self.message.value = ""
            if self._session.has_results and self._idle.is_set():
                self._guarded(self._drop_stale)
            self._redraw()

    def _obstacle(self, backend: str, recipe_name: str, device: str) -> WorkbenchError | None:
        precision = self.precision.recipes[recipe_name].precision
        error = registry.obstacle(registry.find(backend), self._session.model, precision, device, self._session.decodes)
        return None if self._session.settings.get("executor") and isinstance(error, Unavailable) else error

    def _refresh(self) -> None:
        self._relabelling = True
        try:
            panel.mark_impossible([self.backend, self.precision, self.device], self._obstacle, list(registry.BACKENDS))
        finally:
            self._relabelling = False
        model, settings, result, idle = self._session.model, self._session.settings, self.result, self._idle.is_set()
        obstacle = self._obstacle(self.backend.value, self.precision.value, self.device.value)
        external = any(settings.get(name) is not None for name in ("reference", "expected"))
        tried = None if obstacle else result
        panel.offer(self.explain_button, tried and can_explain(model, tried, has_reference=external))
        for control in (self.repair_button, self.time_limit):
            panel.offer(control, tried and can_repair(model, tried))
        self._saves.offer(model, self.report, self._session.engine_result(self._key))
        buttons = self.run_all_button, self.explain_button, self.repair_button, self.sources.load_button
        for button in (*buttons, *self.shipping.buttons, *self.optimizer.buttons, *(row.button for row in self._saves)):
            button.disabled = not idle
        self.run_button.disabled = bool(obstacle) or not idle
        self._view.draw(self._session, self._key, result, obstacle, idle=idle)
        self.optimizer.draw(model, self.best)
        self.shipping.draw(self._session, self._key)

    def _summary(self) -> str:
        return self._view.summary(self._session, self._key[2]) + (self.best._repr_html_() if self.best else "")
