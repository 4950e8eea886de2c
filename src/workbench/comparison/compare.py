"""The main call, from top to bottom: load, choose the trials, run the reference, run and judge the trials, report."""

import datetime
import functools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import replace
from typing import Any, Self

import torch

from workbench.backends import registry
from workbench.backends.base import Backend
from workbench.comparison import head_start
from workbench.comparison.choices import backend_list, pairs_to_try, recipe_list
from workbench.comparison.results import result_of
from workbench.comparison.trial import run_in_turns, run_trial
from workbench.core import progress
from workbench.core.devices import hardware
from workbench.core.environment import versions
from workbench.core.errors import Unavailable, Unsupported
from workbench.core.precisions import precision_of
from workbench.core.recipe import Recipe
from workbench.core.snapshot import Snapshot
from workbench.loaders.model import Model
from workbench.reports import latency
from workbench.reports.report import Report
from workbench.reports.request import Request
from workbench.reports.result import Result
from workbench.workers import forkserver, supervisor
from workbench.workers.worker import Outcome
from workbench.workloads import data_name, workload_for
from workbench.workloads.base import Observed, Workload
from workbench.workloads.settings import Settings, settings_among
from workbench.workloads.setup import ReferenceCrashed, Setup
from workbench.workloads.trial import Trial


def compare(
    model: Any,
    inputs: Any = None,
    *,
    backends: Sequence[str] | str | None = None,
    precisions: Sequence[str | torch.dtype | Recipe] | str | torch.dtype | Recipe | None = None,
    device: str | torch.device | None = None,
    more_inputs: Sequence[Any] | None = (),
    calibration: Any = None,
    reference: Any = None,
    expected: Sequence[Any] | None = None,
    tolerance: float | None = None,
    atol: float | None = None,
    min_sqnr_db: float | None = None,
    accept: Callable[[Any, Any], Any] | None = None,
    timing: bool = True,
    timeout: float = 600,
    executor: Executor | None = None,
    options: dict[str, bool] | None = None,
    task: str | Callable[[Any, Any], Any] | None = None,
    max_drop: float | None = None,
    outputs: Sequence[str | int] | str | None = None,
    max_kl: float | None = None,
    reference_precision: str | torch.dtype = "fp32",
    threads: int | None = None,
    feedback: dict[str, str | int] | None = None,
) -> Report:
    """Is the model still right on each backend at each precision, and how fast is it there?

    inputs: a tuple is positional, a dict is by name, a path is read, None is random, anything else is one argument.
        A dataset, or its source, is streamed. Prompts are decoded.
    precisions: names of presets, recipes, or recipes' files.
    more_inputs: further calls to check; dimensions that vary among all the inputs are built dynamic.
    calibration: for int8_calib and fitted recipes; batches, a dataset, a Calibration or its file.
    reference, expected: another model to judge against, or outputs with one entry for each call.
    tolerance, atol, min_sqnr_db: relative to the output's scale, absolute, and signal to noise.
    accept: `(outputs, reference outputs) -> bool`, in place of the numeric test.
    timeout: seconds for each trial.
    options: optimisers to switch off, as `explain` suggests them.
    task: a task's name, such as "classification", or `(outputs, labels) -> a score for each item`. Its metric then
        decides. A hub model's own is taken if there is a dataset.
    max_drop: the share of the reference's metric that may be lost.
    outputs: the names or positions of those to judge.
    max_kl: for prompts, the mean KL divergence from the reference that is allowed, in nats.
    reference_precision: bf16 or fp16, for a model that does not fit in fp32.
    threads: on the CPU, for every backend; by default, as many as torch has.
    feedback: the inputs that get an output of the call before, as in `{"state": 1}`. Each side gets its own, and
        more_inputs may leave them out.
    """
    settings = Settings(**settings_among(locals()))
    chosen, named = backend_list(backends), recipe_list(precisions)
    with progress.bar():
        report = Comparison.of(model, inputs, settings).full_report(chosen, named)
    report.arguments = inputs, vars(settings)
    return report


class Comparison:
    """One model on one workload, ready for any number of trials."""

    def __init__(self, setup: Setup, workload: Workload, data: str = "") -> None:
        self.setup, self.workload, self._data = setup, workload, data
        self.model, self.device, self.settings = setup.model, setup.device, setup.settings
        self._frozen_workload: Snapshot | None = None  # once the reference has run
        self._reference_crash: Outcome | None = None
        self._published: Outcome | None = None

    def full_report(self, backends: list[Backend], recipes: list[Recipe]) -> Report:
        """Take all the steps below."""
        results = []
        for result in self.run(self.trials(backends, recipes)):
            results.append(result)
            progress.latest(" ".join(filter(None, [result.name, result.status, result.speed])))
        report = self.report(results, [backend.name for backend in backends], [recipe.name for recipe in recipes])
        self.retime_leaders(report)
        return report

    # 1. Load the model and read the inputs.

    @classmethod
    def of(cls, model: Any, inputs: Any, settings: Settings) -> Self:
        if settings.executor is None:
            forkserver.get_ready(run_trial.__module__)
        setup = Setup(model, settings)
        return cls(setup, workload_for(setup, inputs), data_name(inputs))

    def with_file(self, copy: Model) -> "Comparison":
        """Return the comparison of a changed copy of a language-model file. The reference does not run again."""
        self.run_reference()
        setup = self.setup.with_model(copy)
        changed = Comparison(setup, self.workload.for_file(setup))
        changed.keep_reference()
        return changed

    # 2. Choose the trials.

    def trials(self, backends: list[Backend], recipes: list[Recipe]) -> list[Trial]:
        return [self.trial(*pair) for pair in pairs_to_try(self.setup, self.workload, backends, recipes)]

    def trial(self, backend: Backend, recipe: Recipe) -> Trial:
        unchanged = not recipe.target.converts
        recipe = Recipe.preset(self.model.holds) if unchanged else recipe
        return Trial(backend, recipe, self.device, self.setup.options, timing=self.settings.timing, unchanged=unchanged)

    def trial_of(self, result: Result) -> Trial:
        """Return the trial that builds a result's engine again."""
        return replace(self.trial(registry.find(result.backend), result.recipe), is_repair=result.is_repair)

    def refusal(self, trial: Trial) -> Outcome | None:
        """Say why a trial cannot be tried, if that is known without a build."""
        error = registry.obstacle(trial.backend, self.model, trial.asked, trial.device, self.workload.decodes)
        if error and not (self.settings.executor and isinstance(error, Unavailable)):  # Other hosts may have it.
            return Outcome.of(error)
        if trial.recipe.layers and trial.target.repairable and trial.asked not in trial.backend.mixed:
            return Outcome.of(Unsupported(f"{trial.backend.name} cannot choose single layers at {trial.precision}"))
        if (coarse := precision_of(self.settings.reference_precision)).max_kl > trial.target.max_kl:
            return Outcome.of(Unsupported(f"a reference at {coarse.name} is too coarse to judge {trial.precision}"))
        if crash := self._reference_crash:
            return replace(crash, reason=f"the reference itself failed: {crash.reason}", call=0)
        return None

    # 3. Run the reference, once.

    def run_reference(self) -> Snapshot:
        """Return the workload, with the reference's answers, as workers get it."""
        if self._frozen_workload is None:
            try:
                self.workload.reference(self.setup)
            except ReferenceCrashed as crash:
                self._reference_crash = crash.outcome
            return self.keep_reference()
        return self._frozen_workload

    def keep_reference(self) -> Snapshot:
        self._frozen_workload = Snapshot.of(self.workload.for_workers())
        return self._frozen_workload

    # 4. Run each trial in a worker, and take the verdict on it.

    def run(self, trials: Sequence[Trial]) -> Iterator[Result]:
        if possible := [trial for trial in trials if not self.refusal(trial)]:
            self.setup.later_imports = [name for x in possible for name in x.backend.imports(self.model, x.asked)]
            head_start.start_workers(self.setup, self.workload, len(trials))
            self.run_reference()
        trials = [replace(x, stateful=self.workload.stateful, equals_reference=self._is_reference(x)) for x in trials]
        refusals = [self.refusal(trial) for trial in trials]
        possible = [trial for trial, refusal in zip(trials, refusals, strict=True) if not refusal]
        tasks = [replace(self.task_on(x, x.label, run_trial), after_builds=x.backend.exports) for x in possible]
        with head_start.building(self.setup, self.workload, possible, self.task_on):
            outcomes = supervisor.run_all(tasks, self.settings.executor)
            for trial, refusal in zip(trials, refusals, strict=True):
                yield self._result(trial, refusal or next(outcomes))

    def task_on(self, trial: Trial, label: str, function: Callable[..., Any], *more: Any) -> supervisor.Task:
        """Return the task for `function(model, workload, trial, *more)`. The reference runs first, if it has not."""
        arguments = self.setup.frozen.snapshot, self.run_reference(), trial, *more
        imports = [*trial.backend.imports(self.model, trial.asked), *self.workload.imports]
        threads = trial.threads or self.settings.threads
        return self.setup.task(
            label, function, *arguments, imports=imports, threads=threads, per_step=self.workload.streams
        )

    def _result(self, trial: Trial, outcome: Outcome) -> Result:
        as_published = None
        if self.setup.is_own_reference and trial.target.half and trial.precision == self.model.checkpoint_precision:
            as_published = functools.partial(self._as_published, trial, outcome)
        result = result_of(self.workload, trial, outcome, as_published)
        return replace(result, is_reference=trial.equals_reference, notes=self.notes + result.notes)

    def _is_reference(self, trial: Trial) -> bool:
        if not self.setup.is_own_reference:
            return False
        if not precision_of(chosen := self.settings.reference_precision).reduced:
            return trial.is_reference(self.model)
        return trial.backend.is_reference(self.model) and trial.recipe == Recipe(chosen)

    def _as_published(self, trial: Trial, outcome: Outcome) -> Observed | None:
        """Run the checkpoint in eager at its own half precision, whose rounding is no fault of a backend."""
        if self._published is None:
            own = Trial(registry.native(self.model), Recipe(trial.precision), trial.device)
            is_this_trial = trial.backend is own.backend and trial.recipe.is_preset
            self._published = outcome if is_this_trial else self.setup.run(self.task_on(own, own.label, run_trial))
        return self._published.value and self._published.value.observed

    # 5. Report, and time the close results again.

    @property
    def notes(self) -> list[str]:
        return [*self.setup.notes, *self.workload.notes, *self.setup.notes_on_reference()]

    @functools.cached_property
    def request(self) -> Request:
        """What was asked, without the backends and precisions, which the Explorer chooses one by one."""
        described = self.workload.describe()
        settings = self.settings.as_plain_data() | {"task": described.task}
        threads = self.settings.threads or torch.get_num_threads()
        fingerprints = self.setup.fingerprints() | described.fingerprints
        return Request([], [], settings, described.inputs, threads, fingerprints, described.items_fingerprint)

    def report(self, results: list[Result], backends: Sequence[str] = (), precisions: Sequence[str] = ()) -> Report:
        return Report(
            self.model.name,
            self.device,
            self.workload.reference_name,
            results,
            self.notes,
            replace(self.request, backends=list(backends), precisions=list(precisions)),
            "; ".join(dict.fromkeys(x.hardware for x in results if x.hardware)) or hardware("cpu"),
            dict(versions()),
            datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
            data=self._data,
            made_from=self.setup.source_files(),
        )

    def retime_leaders(self, report: Report) -> None:
        """The machine may have been busier for one result than for another. This ends a round of trials."""
        for ranked in report.rankings().values():
            close = [ranked[index] for index in latency.rivals([x.samples_ms for x in ranked])]
            if len(close) > 1:
                self.time_in_turns(close)
        head_start.start_workers(self.setup, self.workload)

    def time_in_turns(self, rivals: Sequence[Result]) -> None:
        arguments = self.setup.frozen.snapshot, self.run_reference(), list(map(self.trial_of, rivals))
        outcome = self.setup.run(
            self.setup.task("the leaders", run_in_turns, *arguments, per_step=self.workload.streams)
        )
        if not outcome.failure and outcome.value[0] == rivals[0].hardware:
            for result, timing in zip(rivals, outcome.value[1], strict=True):
                result.set_timing(*timing)
