"""Where does a model go wrong on a backend, and why?"""

import dataclasses
import linecache
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from workbench.backends import registry
from workbench.core import files, progress
from workbench.core.codes import Code, code_of
from workbench.core.errors import Unavailable, Unsupported, WorkbenchError, one_line
from workbench.core.precisions import precision_name
from workbench.core.torch_compat import EXPORT_IMPORTS
from workbench.diagnosis import causes, match_reference, reproducer, search
from workbench.diagnosis.experiments import Experiments
from workbench.diagnosis.steps import Layer
from workbench.diagnosis.worst_calls import deciding_data, worst_calls
from workbench.inputs.arguments import Sample
from workbench.loaders.model import Model
from workbench.reports.result import Result
from workbench.trials.comparison import Comparison
from workbench.trials.judge import Judge
from workbench.trials.reference import run_reference
from workbench.trials.settings import Settings
from workbench.trials.workload import Trial, Workload
from workbench.workers import supervisor
from workbench.workers.worker import Outcome

_TRIALS_IN_A_SEARCH = 5  # the whole search gets this many times the time-out of one trial


@dataclass(repr=False)
class Explanation:
    result: Result | None = None  # the verdict that is being explained
    culprit: str | None = None  # a module's path, a node's name, or "(model)" for the outermost forward
    cause: str | None = None  # a key of CAUSES
    remedy: str | None = None
    operator: str = ""
    source: str = ""  # file:line
    involved: list[str] = field(default_factory=list)  # when it takes several operators together
    layers: list[Layer] = field(default_factory=list)
    builds: int = 0
    notes: list[str] = field(default_factory=list)
    _files: dict[str, bytes] | str = "nothing was found to be wrong"  # the reproducer, or why there is none

    def _lines(self) -> list[tuple[str, str]]:
        file, _, number = self.source.rpartition(":")
        code = linecache.getline(file, int(number)).strip() if file else ""
        lines = [
            ("Verdict", repr(self.result)),
            ("Culprit", f"{self.culprit} ({self.operator})" if self.operator else self.culprit or "none"),
            ("Together", ", ".join(self.involved)),
            ("Source", f"{code}  [{Path(file).name}:{number}]".strip() if file else ""),
            ("Cause", f"{self.cause}: {causes.CAUSES.get(self.cause, '')}".rstrip(": ") if self.cause else ""),
            ("Remedy", self.remedy or ""),
            *(("Note", note) for note in self.notes),
        ]
        return [(name, text) for name, text in lines if text]

    def __repr__(self) -> str:
        from workbench.views import tables

        return tables.facts_text(self._lines())

    def _repr_html_(self) -> str:
        from workbench.views import tables

        return tables.facts_html(self._lines())

    def to_frame(self) -> Any:
        import pandas as pd

        return pd.DataFrame(map(dataclasses.astuple, self.layers), columns=[x.name for x in dataclasses.fields(Layer)])

    def plot(self) -> Any:
        """Each layer's own and accumulated error, and its range of values against the format's limits."""
        from workbench.views import layer_figures

        return layer_figures.explanation_figure(self)

    def save_reproducer(self, folder: files.PathLike) -> Path:
        """Write the smallest failing piece, its inputs, and a script that needs only torch and the runtime."""
        if isinstance(self._files, str):
            raise WorkbenchError(f"There is no reproducer: {self._files}.")
        for name, content in (self._files | {"README.txt": f"{self!r}\n\nRun: python reproduce.py\n".encode()}).items():
            with files.writing(Path(folder) / name) as draft:
                draft.write_bytes(content)
        return files.existing(folder)


def first_trial(
    model: Any, inputs: Any, backend: str, precision: Any, settings: dict[str, Any]
) -> tuple[Comparison, Trial, Result]:
    """The untimed verdict that `explain` and `repair` start from."""
    chosen, precision = registry.find(backend), precision and precision_name(precision)
    comparison = Comparison(model, inputs, Settings.of(settings))
    precision = precision or comparison.model.first_precision
    if not comparison.executor:
        registry.require(chosen, comparison.model, precision, comparison.device)
    trial = replace(comparison.trial(chosen, precision), timing=False)
    [result] = comparison.run([trial])
    if result.status == "unavailable":
        raise Unavailable(result.reason)
    return comparison, replace(trial, stateful=comparison.judge.reference.stateful), result


def explain(
    model: Any, inputs: Any, backend: str, precision: str | torch.dtype | None = None, **settings: Any
) -> Explanation:
    """Name the layer at fault, the cause and a remedy. Takes `compare`'s other arguments."""
    with progress.bar():
        comparison, trial, result = first_trial(model, inputs, backend, precision, settings)
        judge = comparison.judge
        if result.status == "agrees":
            return Explanation(result, notes=[x for x in result.notes if code_of(x) == Code.OTHER_PRECISION])
        unusable = judge.reference.unusable or result.reason * (result.status == "unchecked")
        if unusable and not judge.reference.random or comparison.model.device:
            why = unusable or f"{comparison.model.description} cannot be taken apart"
            return Explanation(
                result, cause="unknown", remedy=causes.NO_REMEDY, notes=[f"There is no search, as {why}."]
            )
        workload, judge, failing = worst_calls(comparison, result, trial)
        other = comparison.other and (
            comparison.other.portable() if comparison.executor else comparison.other,
            comparison.for_reference(judge.samples),
        )
        built, data, severity = bool(result.all_outputs), deciding_data(comparison), float("inf")
        if result.status == "differs" and not data:
            severity = judge.verdict(result.all_outputs, trial.precision).severity
        arguments = comparison.frozen[0], workload, trial, judge, data, other, failing, severity, built
        imports = search_imports(comparison, trial)

        def attempt(isolate: float) -> Outcome:
            task = comparison.task("explaining", _investigate, *arguments, isolate, imports=imports)
            return supervisor.run(replace(task, timeout=_TRIALS_IN_A_SEARCH * comparison.timeout), comparison.executor)

        outcome = run_search(attempt, comparison, result)
    if outcome.status:
        note = f"The search itself failed: {outcome.reason}"
        raise WorkbenchError(f"{result!r}. {note}") from RuntimeError(outcome.log)
    if comparison.workload.streams:
        outcome.value.notes.append(f"The search ran on {judge.samples[failing].label}, where most was lost.")
    return replace(outcome.value, result=result)


def run_search(attempt: Callable[[float], Outcome], comparison: Comparison, result: Result) -> Outcome:
    """`attempt` takes `Experiments.isolate`. A runtime that takes the whole model may still crash on a piece of it."""
    if not result._crashed:
        outcome = attempt(0)
        if not outcome.crashed or outcome.code == Code.TIMED_OUT:
            return outcome
    return attempt(comparison.timeout)


def search_imports(comparison: Comparison, trial: Trial) -> list[str]:
    exporter = () if comparison.model.kind == "onnx" else EXPORT_IMPORTS
    return [*exporter, *trial.backend.imports(comparison.model, trial.asked)]


def _investigate(
    model: Model,
    workload: Workload,
    trial: Trial,
    judge: Judge,
    data: Workload | None,
    other: tuple[Model, list[Sample]] | None,
    failing: int,
    severity: float,
    built: bool,
    isolate: float,
) -> Explanation:
    if judge.reference.random:
        trial = Trial(registry.native(model), "fp32", "cpu")
    experiments = Experiments(model, workload, trial, judge, data, isolate)
    if data and built:
        severity, judge = experiments.aim(failing), experiments.judge
    if judge.external and built and not judge.reference.random:  # is it the model itself that differs, on any backend?
        own = run_reference(model, judge.samples, "cpu", workload.identity, thorough=False)
        itself = judge.verdict(own.outputs, trial.precision)
        if itself.reason and other:
            finding, cause, confirmed = match_reference.locate(
                experiments, other[0], other[1][itself.index], itself.index
            )
            remedy = f"Make {finding.step.layer} compute what the reference does: given its value, the model agrees."
            return _explanation(experiments, finding, cause, remedy if confirmed else None)
        if itself.reason:
            note = "The model itself does not give the expected outputs, on any backend. Pass reference= to find where."
            return Explanation(
                None, search.ROOT, "unknown", causes.NO_REMEDY, notes=[note], _files="no layer was found at fault"
            )
    try:
        finding = search.locate(experiments, failing, severity, built=built)
    except Unsupported as error:
        raise WorkbenchError(f"the model cannot be taken apart: {error}") from error
    return _explanation(experiments, finding, *causes.diagnose(experiments, finding, failing, built=built), built=built)


def _explanation(
    experiments: Experiments, finding: search.Finding, cause: str, remedy: str | None, *, built: bool = True
) -> Explanation:
    step, remedy = finding.step, remedy or causes.NO_REMEDY
    why = Explanation(None, step.layer, cause, remedy, step.operator, step.source, finding.involved, finding.layers)
    why.builds = experiments.builds
    progress.task("writing the reproducer")
    try:
        why._files = reproducer.files_for(experiments, finding) if built else "the piece at fault cannot be built"
    except Exception as error:  # the finding stands without one
        why._files = one_line(error)
    return why
