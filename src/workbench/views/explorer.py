"""The Explorer: pick a backend, a precision and a device, and see whether the model is right and how fast."""

import os
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import ipywidgets as widgets
import plotly.graph_objects as go
import torch

from workbench.backends import registry
from workbench.backends.building import device_for
from workbench.core.errors import Unavailable, WorkbenchError
from workbench.core.fingerprint import known_fingerprint
from workbench.core.patches import library_patches
from workbench.core.precisions import OFFERED, precision_name, precision_of
from workbench.diagnosis.explain import explain
from workbench.diagnosis.explanation import Explanation
from workbench.diagnosis.repair import Repair, repair
from workbench.inputs.arguments import as_list
from workbench.loaders import load
from workbench.reports.report import Report
from workbench.reports.result import Result
from workbench.trials.compare import backend_list, precision_list, trials_for
from workbench.trials.comparison import Comparison
from workbench.trials.leaders import retime_leaders
from workbench.trials.settings import Settings
from workbench.views import panel, style, tables, task_figures
from workbench.views.changed_items import changed_html

Key = tuple[str, str, str]  # backend, precision, device


class Explorer(panel.Panel):
    """Takes `compare`'s arguments; `backends` and `precisions` say what Run all runs.

    backend, precision, device: where the pickers start.
    figure: `result -> Plotly figure`, drawn above the standard figures.
    report: results to show at once, from `compare` with the same model and inputs.
    """

    def __init__(
        self,
        model: Any,
        inputs: Any = None,
        *,
        backend: str = "onnxruntime",
        precision: str | torch.dtype | None = None,
        device: str | torch.device | None = None,
        backends: Sequence[str] | None = None,
        precisions: Sequence[str | torch.dtype] | None = None,
        figure: Callable[[Result], go.Figure] | None = None,
        report: Report | None = None,
        **settings: Any,
    ) -> None:
        super().__init__()
        Settings.of(settings)
        settings["more_inputs"] = as_list(settings.get("more_inputs"), "more_inputs")  # a generator serves only once
        self._model, self._inputs, self._settings, self._figure = load(model), inputs, settings, figure
        self._all = backend_list(backends), precision_list(precisions)
        self._reports = {report.device: replace(report, results=list(report))} if report else {}
        self._findings: dict[Key, Explanation | Repair] = {}
        self._content = self._fingerprint() if report else ""
        self._lock, self._drawn = threading.RLock(), list[Any]()
        device = device_for(self._model, device or (report and report.device) or None)
        self.backend = panel.picker("Backend", list(registry.BACKENDS), registry.find(backend).name.lower())
        self.precision = panel.picker("Precision", OFFERED, precision_name(precision or self._model.first_precision))
        self.device = panel.picker("Device", list(dict.fromkeys(["cpu", "cuda", device])), device, "200px")
        self.run_button = panel.button("Run", self.run, button_style="primary")
        self.run_all_button = panel.button(
            "Run all", self.run_all, tooltip="The quick backends, at the usual precisions"
        )
        self.explain_button = panel.button("Explain", self.explain, tooltip="Find the layer at fault, and the cause")
        self.repair_button = panel.button("Repair", self.repair, tooltip="Keep a few layers in fp32")
        self._verdict, self._finding, self._advice = widgets.HTML(), widgets.HTML(), widgets.HTML()
        self._outputs, self._diagnosis, self._overview = widgets.Output(), widgets.Output(), widgets.Output()
        self._changed = widgets.HTML()
        self.children = [
            panel.row(self.backend, self.precision, self.device),
            panel.row(self.run_button, self.run_all_button, self.cancel_button, self._bar, self._step),
            self.message,
            self._verdict,
            panel.row(self.explain_button, self.repair_button),
            self._finding,
            self._diagnosis,
            self._changed,
            self._outputs,
            self._overview,
            self._advice,
        ]
        self._relabelling = False
        for choice in (self.backend, self.precision, self.device):
            choice.observe(self._picked, "value")
        self._redraw()

    @property
    def report(self) -> Report | None:
        """Everything computed so far on the chosen device."""
        return self._reports.get(self.device.value)

    @property
    def result(self) -> Result | None:
        """For the pickers' choice, if it has been run."""
        return next((x for x in self.report or () if (x.backend.lower(), x.precision) == self._key[:2]), None)

    @property
    def _key(self) -> Key:
        return self.backend.value, self.precision.value, self.device.value

    def run(self) -> None:
        backend, precision, device = self._key
        self._start(lambda: self._check([registry.find(backend)], [precision], device))

    def run_all(self) -> None:
        device = self.device.value
        self._start(lambda: self._check(*self._all, device))

    def explain(self) -> None:
        self._diagnose(explain)

    def repair(self) -> None:
        self._diagnose(repair)

    def _diagnose(self, method: Callable[..., Any]) -> None:
        key = backend, precision, device = self._key

        def job() -> None:
            self._findings[key] = method(self._model, self._inputs, backend, precision, device=device, **self._settings)

        self._start(job)

    def _fingerprint(self) -> str | None:
        settings = {name: value for name, value in self._settings.items() if name != "executor"}
        given = [self._inputs, *settings["more_inputs"], *settings.values()]
        paths = [os.path.expanduser(x) for x in given if isinstance(x, str | os.PathLike)]
        changed = [os.stat(path).st_mtime_ns for path in paths if os.path.exists(path)]
        return known_fingerprint(self._model, self._inputs, settings, changed, library_patches())

    def _forget_if_edited(self) -> None:
        """Drop results after an edit; keep them if edits cannot be detected."""
        if (content := self._fingerprint()) and content != self._content:
            self._content, self._reports, self._findings = content, {}, {}

    def _picked(self, _: object) -> None:
        if self._reports and self._idle.is_set() and not self._relabelling:
            self._guarded(self._forget_if_edited)
        self._redraw()

    def _check(self, backends: list[Any], precisions: list[str], device: str) -> None:
        self._forget_if_edited()
        comparison = Comparison(self._model, self._inputs, Settings(device=device, **self._settings))
        for result in comparison.run(trials_for(comparison, backends, precisions)):
            earlier = [x for x in self._reports.get(device, ()) if x.name != result.name]
            self._reports[device] = comparison.report([*earlier, result])
            self._findings.pop((result.backend.lower(), result.precision, device), None)
            self._redraw()
        report = self._reports[device]
        retime_leaders(comparison, report)
        self._reports[device] = replace(report)

    def _obstacle(self, *key: str) -> WorkbenchError | None:
        backend, precision, device = key
        error = registry.obstacle(registry.find(backend), self._model, precision, device)
        return None if self._settings.get("executor") and isinstance(error, Unavailable) else error

    def _relabel(self) -> None:
        """Mark the choices that cannot work with the other two."""
        key = self._key
        for position, choice in enumerate((self.backend, self.precision, self.device)):
            values = registry.BACKENDS if position == 0 else [x if isinstance(x, str) else x[1] for x in choice.options]
            errors = {x: self._obstacle(*key[:position], x, *key[position + 1 :]) for x in values}
            options = tuple((f"{x} ({type(error).__name__.lower()})" if error else x, x) for x, error in errors.items())
            if options != choice.options:
                choice.options = options
                choice.value = key[position]

    def _refresh(self) -> None:
        with self._lock:
            if self._relabelling:
                return
            self._relabelling = True
            try:
                self._relabel()
            finally:
                self._relabelling = False
            self._draw()

    def _draw(self) -> None:
        result, report, finding = self.result, self.report, self._findings.get(self._key)
        obstacle, idle = self._obstacle(*self._key), self._idle.is_set()
        self.run_button.disabled, self.run_all_button.disabled = bool(obstacle) or not idle, not idle
        wrong = result is not None and result.status == "differs"
        for action, offered in (
            (self.explain_button, wrong),
            (self.repair_button, wrong and precision_of(self._key[1]).repairable),
        ):
            action.layout.display, action.disabled = None if offered else "none", not idle
        choice = "{} at {} on {}".format(*self._key)
        if obstacle:
            self._verdict.value = panel.paragraph(
                f"{choice} is {type(obstacle).__name__.lower()}: {obstacle}", style.LIMIT
            )
        elif result:
            notes = []
            if result.ran_as and report:
                notes = [f"Ran with {result.ran_as.provider} on {result.hardware}, against {report.reference}."]
            self._verdict.value = tables.results_html([result], notes=notes) + panel.folded("Log", result.log)
        else:
            self._verdict.value = panel.paragraph(f"Press Run to check {choice}." if idle else "")
        self._finding.value = finding._repr_html_() if finding else ""
        self._advice.value = panel.paragraph(report.recommendation) if report else ""
        before, self._drawn = self._drawn or [self] * 3, [result, finding, report]
        if result is not before[0]:
            self._changed.value = changed_html(result) if result else ""
            figures = [task_figures.classes_figure(result)] if result and result.class_losses else []
            if result and result.all_outputs:
                figures += [*([self._figure(result)] if self._figure else []), result.plot()]
            panel.show(self._outputs, *figures)
        if finding is not before[1]:
            panel.show(
                self._diagnosis, *([finding.plot()] if isinstance(finding, Explanation) and finding.layers else [])
            )
        if report is not before[2]:
            panel.show(self._overview, *([report.plot()] if report else []))
