"""What an Explorer has found out about one model and its inputs, for as long as neither changes."""

import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from torch.utils.data import DataLoader

from workbench.comparison.compare import Comparison
from workbench.core import files
from workbench.core.errors import WorkbenchError
from workbench.core.fingerprint import known_fingerprint
from workbench.core.patches import library_patches
from workbench.core.recipe import Recipe
from workbench.diagnosis.explain import explain
from workbench.inputs.datasets import as_dataset
from workbench.inputs.prompting import is_for_decoding
from workbench.loaders import files_now, load, reloaded
from workbench.loaders.model import Model
from workbench.optimizing.optimize import optimize
from workbench.optimizing.repair import repair
from workbench.optimizing.repaired import Repair
from workbench.reports.diff import Diff, diff
from workbench.reports.explanation import Explanation
from workbench.reports.optimization import Optimization
from workbench.reports.outline import Outlined
from workbench.reports.profile import Profile
from workbench.reports.report import Report
from workbench.reports.result import Result
from workbench.reports.tuning import Tuning
from workbench.shipping.profile import profile
from workbench.shipping.tuning import tune
from workbench.views.interruptible import interruptible
from workbench.workloads.settings import Settings
from workbench.workloads.trial import Trial

Key = tuple[str, Recipe, str]  # backend, recipe, device
# A saved report holds these settings whole.
_PLAIN = ("tolerance", "atol", "min_sqnr_db", "max_drop", "max_kl", "options", "outputs")
_DECIDING = (*_PLAIN, "more_inputs", "calibration", "reference", "expected", "accept", "task", "reference_precision")
_PARTS = {"model": "another model", "data": "other inputs", "reference": "another reference"}
_UNSEEN = "Edits to this model cannot be detected. If you have changed it, run the earlier results again."


def _with_reference_loaded(settings: dict[str, Any]) -> dict[str, Any]:
    """Only a loaded `file.py:name` knows the other files that it depends on."""
    if isinstance(reference := settings.get("reference"), str | os.PathLike) and ".py:" in os.fspath(reference):
        return settings | {"reference": load(reference)}
    return settings


class NoModel(Model):
    """Stands in until the reader names a model."""

    kind, description = "none", "no model"


class Session:
    """`read` makes the inputs out of the data, the model and any reference. It is called again after edits."""

    def __init__(
        self, model: Any, data: Any, settings: dict[str, Any], read: Callable[[Any, Model, Any], Any] | None = None
    ) -> None:
        checked = Settings.of(settings)
        self.model, self.data, self._read = NoModel("") if model is None else load(model), data, read
        self.settings = _with_reference_loaded({name: getattr(checked, name) for name in settings})
        self.inputs = self._inputs(self.model, self.settings.get("reference"))
        self.reports: dict[str, Report] = {}  # by device
        self.explanations: dict[Key, Explanation] = {}
        self.repairs: dict[Key, Repair] = {}
        self.tunings: dict[str, Tuning] = {}  # by device
        self.optimizations: dict[str, Optimization] = {}  # by device
        self.profiles: dict[Key, Profile] = {}
        self.baseline: Report | None = None
        self._content = self._fingerprints() if read else []

    def _inputs(self, model: Model, reference: Any) -> Any:
        return self._read(self.data, model, reference) if self._read else self.data

    @property
    def has_model(self) -> bool:
        return not isinstance(self.model, NoModel)

    @property
    def decodes(self) -> bool:
        return is_for_decoding(self.inputs) or self.model.takes_as_prompts(self.inputs)

    @property
    def has_results(self) -> bool:
        return bool(self.reports or self.tunings or self.optimizations or self.profiles)

    def result(self, key: Key) -> Result | None:
        return next((x for x in self._on_backend(key) if x.variant == key[1].name), None)

    def engine_result(self, key: Key) -> Result | None:
        """Return the result whose engine is saved for this choice. A repair that agrees takes the choice's place."""
        if mended := self.mended(key):
            return mended.result
        repaired = [x for x in self._on_backend(key) if x.repaired_layers and x.status == "agrees"]
        if key[1].is_preset:  # The repair may have come with a report.
            repaired = [x for x in repaired if x.precision == key[1].precision]
        else:
            repaired = [x for x in repaired if key in self.repairs and x is self.repairs[key].result]
        result = repaired[0] if repaired else self.result(key)
        return result if result and result.ran_as else None

    def mended(self, key: Key) -> Repair | None:
        """Return a repair that made another file, such as a GGUF file's, and not another build of the same one."""
        fix, first = self.repairs.get(key), self.result(key)
        was_needed = first and first.status != "agrees"
        return fix if fix and was_needed and fix.result.status == "agrees" and not fix.result.repaired_layers else None

    def _on_backend(self, key: Key) -> list[Result]:
        return [x for x in self.reports.get(key[2], ()) if x.backend.lower() == key[0]]

    def adopt(self, report: Report) -> None:
        """Start from a report of this very model and data, with the settings that it was given."""
        inputs, theirs = report.arguments or (None, {name: report.request.settings.get(name) for name in _PLAIN})
        settings = {name: theirs[name] for name in _DECIDING if theirs.get(name) is not None} | self.settings
        settings = _with_reference_loaded(settings)
        same_dataset = report.arguments and inputs is self.inputs and as_dataset(inputs) is not None
        if other := self._difference(report, Settings(device=report.device, **settings), bool(same_dataset)):
            raise WorkbenchError(f"The report that was passed is about {other}, so it is not shown: press Run.")
        self.settings, self.reports = settings, {report.device: replace(report, results=list(report))}
        self._content = self._fingerprints()

    def _difference(self, report: Report, settings: Settings, same_dataset: bool) -> str:
        theirs = report.request
        if any(theirs.settings.get(name) != settings.as_plain_data()[name] for name in _PLAIN):
            return "other limits or options"
        if same_dataset:  # which would take long to read again
            ours = theirs.fingerprints | {"model": known_fingerprint(self.model)}
        else:
            request = Comparison.of(self.model, self.inputs, settings).request
            ours = request.fingerprints
        if not theirs.fingerprints.get("model"):  # format 1, or a model that cannot be read
            if report.model != self.model.name:
                return _PARTS["model"]
            if not theirs.fingerprints:
                return "" if theirs.inputs.get("inputs") == request.inputs.get("inputs") else _PARTS["data"]
        changed = (name for name in (*_PARTS, "calibration") if ours.get(name) != theirs.fingerprints.get(name))
        return next((_PARTS.get(name, "another calibration") for name in changed), "")

    def _fingerprints(self) -> list[str | None]:
        """Fingerprint each part alone, so that one that cannot be read does not hide an edit to another."""
        data = getattr(self.data, "source", self.data)
        data = data.dataset if isinstance(data, DataLoader) else data  # a loader's own state changes as it shuffles
        given = [data, *(self.settings.get(name) for name in _DECIDING), *self.settings.get("more_inputs", ())]
        stamps = [files.stamp(x) for x in given if isinstance(x, str | os.PathLike)]
        stamps += [files_now(x) for x in (self.model, *given) if isinstance(x, Model)]
        return [known_fingerprint(x) for x in (self.model, *given, stamps, library_patches())]

    def forget_if_edited(self) -> bool:
        """Drop the results after an edit, and return whether there were any."""
        return self.has_results and self._fingerprints() != self._content and self.forget()

    def _catch_up(self) -> None:
        """Read again whatever has been edited."""
        if self._fingerprints() == self._content:
            return
        self.forget()

        def read() -> tuple[Model, Any, Any]:
            model, reference = reloaded(self.model), self.settings.get("reference")
            reference = reloaded(reference) if isinstance(reference, Model) else reference
            return model, reference, self._inputs(model, reference)

        self.model, reference, self.inputs = interruptible(f"loading {self.model.name}", read)
        if reference is not None:
            self.settings["reference"] = reference
        self._content = self._fingerprints()

    def forget(self) -> bool:
        had_results = self.has_results
        self.reports, self.explanations, self.repairs, self.tunings, self.profiles = {}, {}, {}, {}, {}
        self.optimizations = {}
        return had_results

    def comparison(self, device: str) -> Comparison:
        self._catch_up()
        settings = Settings(device=device, **self.settings)
        return interruptible("reading the data", lambda: Comparison.of(self.model, self.inputs, settings))

    def check(self, comparison: Comparison, trials: list[Trial]) -> Iterator[Result]:
        device = comparison.device
        for result in comparison.run(trials):
            if self._content[0] is None:
                self._forget_if_reference_changed(device, result)
            earlier = [x for x in self.reports.get(device, ()) if x.name != result.name]
            self.reports[device] = comparison.report([*earlier, result])
            if earlier and self._content[0] is None:
                self.reports[device].notes.append(_UNSEEN)
            self.explanations.pop((result.backend.lower(), result.recipe, device), None)
            yield result
        comparison.retime_leaders(self.reports[device])
        self.reports[device] = replace(self.reports[device])

    def _forget_if_reference_changed(self, device: str, result: Result) -> None:
        """An edit that cannot be seen in the model still shows in its reference's outputs."""
        earlier = next((x for x in self.reports.get(device, ()) if x.references), None)
        if (
            earlier
            and result.references
            and known_fingerprint(earlier.references) != known_fingerprint(result.references)
        ):
            self.forget()

    def explain(self, key: Key) -> None:
        self.explanations[key] = explain(self.model, self.inputs, *key[:2], device=key[2], **self.settings)

    def repair(self, key: Key, time_limit: float) -> None:
        settings: dict[str, Any] = self.settings | {"device": key[2], "time_limit": time_limit}
        fix = self.repairs[key] = repair(self.model, self.inputs, *key[:2], **settings)
        if fix.result.repaired_layers and (report := self.reports.get(key[2])):
            results = [x for x in report if x.name != fix.result.name]
            self.reports[key[2]] = replace(report, results=[*results, fix.result])

    def tune(self, device: str, **search: Any) -> None:
        self._catch_up()
        self.tunings[device] = tune(self.model, self.inputs, device=device, **self.settings | search)

    def optimize(self, device: str, **search: Any) -> None:
        self._catch_up()
        self.optimizations[device] = optimize(self.model, self.inputs, device=device, **self.settings | search)

    def profile(self, key: Key) -> None:
        self._catch_up()
        self.profiles[key] = profile(self.model, self.inputs, *key[:2], device=key[2], **self.settings)

    def diff(self, device: str) -> Diff | None:
        """Compare the results so far with the baseline, if there is one."""
        return diff(self.baseline, self.reports[device]) if self.baseline and device in self.reports else None

    def findings(self, device: str) -> list[Outlined]:
        """Return all that was found on a device, beside its report."""
        by_choice: list[dict[Key, Any]] = [self.explanations, self.repairs, self.profiles]
        found = [x for kind in by_choice for key, x in kind.items() if key[2] == device]
        others = self.tunings.get(device), self.optimizations.get(device), self.diff(device)
        return [*found, *(x for x in others if x is not None)]
