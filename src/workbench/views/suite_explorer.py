"""A suite as a clickable check x backend matrix, with a box for the reader's own IR."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import ipywidgets as widgets
import torch

from workbench.backends import registry
from workbench.comparison.choices import backend_list
from workbench.comparison.suite import compare_suite
from workbench.core.devices import device_name
from workbench.core.errors import WorkbenchError
from workbench.core.fingerprint import fingerprint, known_fingerprint
from workbench.core.precisions import PRECISIONS
from workbench.core.recipe import Recipe
from workbench.inputs import ir_values
from workbench.loaders.torchscript import IrModel
from workbench.reports.suite import Check, SuiteReport
from workbench.views import panel, style, suite_figures
from workbench.views.recipe_picker import RecipePicker

_OWN = "your IR"
_WORST_FIRST = ["differs", "failed", "unchecked", "unsupported", "agrees", "unavailable"]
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
        precision: str | torch.dtype | Recipe = "fp32",
        device: str | torch.device | None = None,
        report: SuiteReport | None = None,
    ) -> None:
        super().__init__()
        self._checks, self._device = list(checks), device_name(device or (report and report.device) or None)
        self._reports = {report.precision: report} if report else {}
        ours = {check.name: check for check in self._checks}
        self._drop(lambda name: not report or not _alike(report.checks[name], ours.get(name)))
        chosen = [backend.name for backend in backend_list(backends)]
        self.backends = {
            name: widgets.Checkbox(name in chosen, description=name, indent=False, layout={"width": "110px"})
            for name in registry.BACKENDS
        }
        self.precision = RecipePicker(PRECISIONS, precision, [x.recipe for x in report or ()])
        box = {"rows": 5, "layout": {"flex": "1 1 300px"}}
        self.ir = widgets.Textarea(_EXAMPLE, **box)
        self.values = widgets.Textarea(placeholder="Check IR draws the inputs' values here, for you to edit.", **box)
        self._drawn_lines: list[str] = []  # those lines of the values that the reader did not type
        self.run_button = panel.button("Run", self.run, button_style="primary")
        self.ir_button = panel.button("Check IR", self.check_ir)
        self.details = widgets.HTML(layout={"flex": "1 1 340px", "min_width": "0"})
        self._matrix = widgets.GridBox(
            layout={"max_height": "430px", "overflow": "auto", "flex": "0 1 auto", "align_content": "flex-start"}
        )
        self._drawn: tuple[SuiteReport | None, list[str]] = None, []
        self._content, self._absent = self._fingerprint(), widgets.HTML()
        self._lay_out(
            panel.row(*self.backends.values()),
            self._status_bar(self.precision, self.run_button, self.ir_button),
            panel.row(self.ir, self.values),
            self.message,
            self._absent,
            widgets.HBox([self._matrix, self.details], layout={"flex_flow": "row wrap"}),
        )
        for control in (self.precision, *self.backends.values()):
            control.observe(self._picked, "value")
        for control in (self.ir, self.values):
            control.observe(self._edited, "value")

    @property
    def report(self) -> SuiteReport | None:
        return self._reports.get(self.precision.value)

    def run(self) -> None:
        self._start(lambda: self._check(self._checks))

    def check_ir(self) -> None:
        """Check the IR on the values beside it. Values are drawn only for the inputs that the reader gave none."""

        def job() -> None:
            self._drop(lambda name: name == _OWN)
            model = IrModel(text := self.ir.value)
            values, self._drawn_lines = ir_values.completed(model, self.values.value, self._drawn_lines)
            self.values.value = values
            self._check([Check(_OWN, model, ir_values.from_text(model, values))])
            if (text, values) != (self.ir.value, self.values.value):  # edited meanwhile
                self._drop(lambda name: name == _OWN)

        self._start(job)

    def _fingerprint(self) -> list[str | None]:
        return [known_fingerprint(vars(check)) for check in self._checks]

    def _edited(self, _: object) -> None:
        if self._idle.is_set():
            self._drop(lambda name: name == _OWN)
            self._picked()

    def _drop(self, is_stale: Callable[[str], bool]) -> None:
        for precision, report in list(self._reports.items()):
            if any(map(is_stale, report.checks)):
                checks = {name: check for name, check in report.checks.items() if not is_stale(name)}
                results = {key: result for key, result in report.results.items() if key[0] in checks}
                self._reports[precision] = replace(report, checks=checks, results=results)
        self._reports = {precision: report for precision, report in self._reports.items() if report.checks}

    def _ticked(self) -> list[str]:
        return [name for name, box in self.backends.items() if box.value]

    def _check(self, checks: list[Check]) -> None:
        if not self._ticked():
            raise WorkbenchError("Tick at least one backend.")
        before, self._content = self._content, self._fingerprint()
        edited = [check.name for check, old, new in zip(self._checks, before, self._content, strict=True) if old != new]
        self._drop(edited.__contains__)
        self._redraw()
        new = compare_suite(checks, backends=self._ticked(), precision=self.precision.recipe, device=self._device)
        if old := self._reports.get(new.precision):
            columns = list(dict.fromkeys(old.backends + new.backends))
            rows = new.checks | {name: check for name, check in old.checks.items() if name not in new.checks}
            new = replace(new, checks=rows, backends=columns, results=old.results | new.results)
        self._reports[new.precision] = new

    def _columns(self) -> tuple[list[str], list[str]]:
        """Return the ticked backends that have results, and a sentence for each that could not run any check."""
        columns, absent = [], []
        for backend in self._ticked():
            results = [
                result for key, result in (self.report.results if self.report else {}).items() if key[1] == backend
            ]
            refused = {x.status for x in results} <= {"unavailable", "unsupported"} and len(
                {x.reason for x in results}
            ) == 1
            if refused and (len(results) > 1 or results[0].status == "unavailable"):
                absent.append(f"{backend} is {results[0].status}: {results[0].reason}")
            elif results:
                columns.append(backend)
        return columns, absent

    def _cells(self, columns: list[str]) -> list[tuple[str, str]]:
        """Order the cells with the reader's own check first, and then the worst."""
        results = self.report.results if self.report else {}
        keys = [key for key in results if key[1] in columns]
        return sorted(keys, key=lambda key: (key[0] != _OWN, _WORST_FIRST.index(results[key].status)))

    def _refresh(self) -> None:
        self.run_button.disabled = self.ir_button.disabled = not self._idle.is_set()
        report, (columns, absent) = self.report, self._columns()
        self._absent.value = "".join(map(panel.problem, absent))
        if report is self._drawn[0] and columns == self._drawn[1]:
            return
        self._drawn, old, cells = (report, columns), self._matrix.children, []
        self.details.value = "" if columns else panel.paragraph("Press Run to check the ticked backends.")
        if report and (keys := self._cells(columns)):
            cells += [widgets.HTML(panel.paragraph(text, bold=True)) for text in ("check", *columns)]
            for name in dict.fromkeys(name for name, _ in keys):
                cells += [widgets.HTML(panel.paragraph(name)), *(self._cell(report, name, x) for x in columns)]
            self._matrix.layout.grid_template_columns = f"repeat({1 + len(columns)}, max-content)"
            self._open(report, *keys[0])
        self._matrix.children = cells
        for widget in old:
            widget.close()

    def _summary(self) -> str:
        (columns, absent), results = self._columns(), self.report.results if self.report else {}
        lines = [
            f"{x} {self.precision.value}: {sum(y.status == 'agrees' for y in found)} of {len(found)} agree"
            for x in columns
            if (found := [result for key, result in results.items() if key[1] == x])
        ]
        shown = (key for key in self._cells(columns) if key[0] == _OWN or results[key].status != "agrees")
        return "".join(map(panel.paragraph, [*lines, *absent, *(f"{key[0]} on {results[key]!r}" for key in shown)]))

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
        brief, whole = (suite_figures.cell_text(report, name, backend, whole=x) for x in (False, True))
        self.details.value = panel.paragraph(brief, code=True)
        if whole != brief:
            self.details.value += (
                f"<details><summary>All the values</summary>{panel.paragraph(whole, code=True)}</details>"
            )


def _alike(check: Check, other: Check | None) -> bool:
    return check is other or (other is not None and fingerprint(vars(check)) == fingerprint(vars(other)))
