"""A suite as a clickable check x backend matrix, with a box for the reader's own IR."""

from collections.abc import Sequence
from dataclasses import replace

import ipywidgets as widgets
import torch

from workbench.backends import registry
from workbench.core.devices import device_name
from workbench.core.errors import WorkbenchError
from workbench.core.precisions import PRECISIONS, precision_name
from workbench.inputs import random
from workbench.loaders.torchscript import IrModel
from workbench.trials.compare import backend_list
from workbench.trials.suite import Check, SuiteReport, compare_suite
from workbench.views import panel, style, suite_figures

_OWN = "your IR"
_EXAMPLE = """graph(%x : Float(3, 4), %y : Float(4)):
  %z : Tensor = aten::atan2(%x, %y)
  return (%z)"""


class SuiteExplorer(panel.Panel):
    """`report` holds results to show at once, from `compare_suite` with the same checks."""

    def __init__(
        self,
        checks: Sequence[Check],
        *,
        backends: Sequence[str] = ("onnxruntime",),
        precision: str | torch.dtype = "fp32",
        device: str | torch.device | None = None,
        report: SuiteReport | None = None,
    ) -> None:
        super().__init__()
        self._checks, self._device = list(checks), device_name(device or (report and report.device) or None)
        self._reports = {report.precision: report} if report else {}
        chosen = [backend.name for backend in backend_list(backends)]
        self.backends = {
            name: widgets.Checkbox(name in chosen, description=name, indent=False, layout={"width": "110px"})
            for name in registry.BACKENDS
        }
        self.precision = panel.picker("Precision", PRECISIONS, precision_name(precision))
        self.ir = widgets.Textarea(_EXAMPLE, rows=4, layout={"width": "560px"})
        self.run_button = panel.button("Run", self.run, button_style="primary")
        self.ir_button = panel.button("Check IR", self.check_ir)
        self.details = widgets.HTML(layout={"flex": "1 1 420px", "margin": "0 0 0 12px"})
        self._matrix = widgets.GridBox(
            layout={"max_height": "430px", "overflow": "auto", "flex": "0 0 auto", "align_items": "center"}
        )
        self._drawn: SuiteReport | None = None
        self.children = [
            panel.row(*self.backends.values()),
            panel.row(self.precision, self.run_button, self.cancel_button, self._bar, self._step),
            panel.row(self.ir, self.ir_button),
            self.message,
            widgets.HBox([self._matrix, self.details], layout={"flex_flow": "row wrap"}),
        ]
        self.precision.observe(self._redraw, "value")
        self._redraw()

    @property
    def report(self) -> SuiteReport | None:
        return self._reports.get(self.precision.value)

    def run(self) -> None:
        self._start(lambda: self._check(self._checks))

    def check_ir(self) -> None:
        """Inputs are random, in the shapes that the IR declares; a bare `Tensor` is float32 [3, 4]."""

        def job() -> None:
            model = IrModel(self.ir.value)
            inputs = random(model, sizes={name: (3, 4) for name, spec in model.hints.items() if spec is None})
            self._check([Check(_OWN, model, inputs)])

        self._start(job)

    def _check(self, checks: list[Check]) -> None:
        backends = [name for name, box in self.backends.items() if box.value]
        if not backends:
            raise WorkbenchError("Tick at least one backend.")
        new = compare_suite(checks, backends=backends, precision=self.precision.value, device=self._device)
        if old := self._reports.get(new.precision):
            kept = {key: result for key, result in old.results.items() if key[0] != _OWN or _OWN not in new.checks}
            columns = list(dict.fromkeys(old.backends + new.backends))
            rows = new.checks | {name: check for name, check in old.checks.items() if name not in new.checks}
            new = replace(new, checks=rows, backends=columns, results=kept | new.results)
        self._reports[new.precision] = new

    def _refresh(self) -> None:
        self.run_button.disabled = self.ir_button.disabled = not self._idle.is_set()
        if (report := self.report) is self._drawn:
            return
        self._drawn, old, cells = report, self._matrix.children, []
        self.details.value = ""
        if report:
            wrong = {name: backend for (name, backend), x in reversed(report.results.items()) if x.status != "agrees"}
            names = sorted(report.checks, key=lambda name: (name != _OWN, name not in wrong))
            cells += [widgets.HTML(panel.paragraph(text)) for text in ("", *report.backends)]
            for name in names:
                cells += [widgets.HTML(panel.paragraph(name)), *(self._cell(report, name, x) for x in report.backends)]
            self._matrix.layout.grid_template_columns = f"auto repeat({len(report.backends)}, auto)"
            self._open(
                report,
                *next(key for key in report.results if key[0] == names[0] and wrong.get(key[0], key[1]) == key[1]),
            )
        self._matrix.children = cells
        for widget in old:
            widget.close()

    def _cell(self, report: SuiteReport, name: str, backend: str) -> widgets.Widget:
        if (result := report.results.get((name, backend))) is None:
            return widgets.HTML()
        cell = widgets.Button(
            description=result.label, tooltip=result.reason, layout={"width": "auto", "height": "22px"}
        )
        cell.style.button_color, cell.style.text_color = style.colour(result), "#1f2937"
        cell.on_click(lambda _: self._guarded(lambda: self._open(report, name, backend)))
        return cell

    def _open(self, report: SuiteReport, name: str, backend: str) -> None:
        self.details.value = panel.paragraph(suite_figures.cell_text(report, name, backend), code=True)
