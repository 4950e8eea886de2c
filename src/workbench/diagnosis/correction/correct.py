"""Make the corrected model of an explanation, and judge it as the faulty one was judged."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from workbench.comparison.compare import Comparison
from workbench.comparison.saving import save_engine
from workbench.core import files, progress, sources
from workbench.core.errors import WorkbenchError
from workbench.core.precisions import AS_IS, FP32, precision_of
from workbench.diagnosis.case import JudgedTrial
from workbench.diagnosis.correction import wrapping
from workbench.diagnosis.correction.edits import Edits
from workbench.loaders.model import Model
from workbench.reports.outline import Outline, Outlined
from workbench.reports.result import Result
from workbench.shipping import bundle
from workbench.workloads.tensors.reference_runs import for_original


@dataclass(repr=False)
class Correction(Outlined):
    """What `Explanation.correct` returns."""

    result: Result  # of the corrected model, on all the inputs
    summary: str
    comparison: Comparison
    faulty_files: list[str]

    @property
    def model(self) -> Model:
        """The corrected model, which `compare`, `build` and the others take."""
        return self.comparison.model

    def save(self, path: files.PathLike) -> Path:
        """Write the corrected engine in its runtime's own format, which runs without the workbench."""
        sources.protect(self.faulty_files, [Path(path).expanduser()])
        return save_engine(self._to_save(), self.result, path)

    def save_bundle(self, folder: files.PathLike) -> Path:
        """Write the corrected engine with its settings, preprocessing, test vectors and a `check.py`."""
        sources.protect(self.faulty_files, Path(folder).expanduser().glob("model.*"))
        return bundle.save(self._to_save(), self.result, folder)

    def _to_save(self) -> Comparison:
        if self.result.status != "agrees":
            raise WorkbenchError(f"The corrected model is not saved, since it does not agree: {self.result!r}")
        return self.comparison

    def outline(self) -> Outline:
        return Outline(facts=[("Correction", self.summary), ("Result", repr(self.result))])


@dataclass(frozen=True)
class Corrector:
    """The edits that an explanation found, with the call of `explain` that they are checked by."""

    edits: Edits
    case: JudgedTrial
    inputs: Any
    settings: dict[str, Any]

    def __call__(self) -> Correction:
        with progress.bar():
            progress.step("correcting the model")
            checked, summary = self._exported_again() if self.edits.exports_again else self._edited()
        return Correction(checked.result, summary, checked.comparison, self.case.comparison.model.source_files())

    def _edited(self) -> tuple[JudgedTrial, str]:
        model, trial, calls = self.case.comparison.model, self.case.trial, self.case.calls
        assert calls
        functions = self.edits.functions()
        corrected = wrapping.edited(model, calls.judge.samples[calls.failing], self.edits.cuts, **functions)
        changes = [f"with the remedy's steps {' and '.join(functions)} it"] if functions else []
        changes += ["without the last steps that its reference lacks"] if self.edits.cuts else []
        checked = JudgedTrial.of(corrected, self.inputs, trial.backend.name, trial.recipe, self.settings)
        return checked, f"This is a copy of {model.name}, {', and '.join(changes)}."

    def _exported_again(self) -> tuple[JudgedTrial, str]:
        setup, trial, calls = self.case.comparison.setup, self.case.trial, self.case.calls
        assert calls and setup.other
        switches = {switch.name for switch in trial.backend.switches}
        options = trial.options | {name: on for name, on in self.edits.options.items() if name in switches}
        inputs, settings = self.inputs, self.settings | {"reference": None, "options": options}
        if not calls.data:  # The file and its reference may have other names for their inputs.
            inputs, *settings["more_inputs"] = (sample.inputs for sample in for_original(setup, calls.judge.samples))
        recipe = FP32.name if trial.asked == AS_IS.name else trial.recipe
        checked = JudgedTrial.of(setup.other, inputs, trial.backend.name, recipe, settings)
        summary = f"{setup.other.name} is exported again, in place of {setup.model.name}."
        summary += " The names of its inputs and outputs may be other ones."
        if trial.asked == AS_IS.name and precision_of(setup.model.holds).reduced:
            summary += f" It is in fp32, where the file holds {setup.model.holds}."
        return checked, summary
