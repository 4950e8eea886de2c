"""One model and its inputs, frozen, with their reference: ready for any number of trials."""

import abc
import contextlib
import datetime
import functools
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import torch

from workbench.backends import registry
from workbench.backends.base import Backend
from workbench.backends.building import device_for
from workbench.core import privacy, progress, sources
from workbench.core.codes import Code, Note
from workbench.core.devices import hardware
from workbench.core.environment import versions
from workbench.core.errors import InputError, Unavailable, Unsupported, WorkbenchError
from workbench.core.fingerprint import known_fingerprint
from workbench.core.precisions import precision_of
from workbench.core.snapshot import Snapshot
from workbench.core.torch_compat import DISPATCH_IMPORTS
from workbench.loaders import load
from workbench.loaders.model import Model
from workbench.reports.report import Report
from workbench.reports.request import Request
from workbench.reports.result import Result
from workbench.trials import head_start
from workbench.trials.judge import in_its_precision, without_outputs
from workbench.trials.settings import Settings
from workbench.trials.workload import Trial
from workbench.workers import ahead, supervisor
from workbench.workers.worker import Outcome


class BaseComparison(abc.ABC):
    """A subclass says what a trial runs, and how its outcome is judged."""

    decoding = False
    worker_imports: tuple[str, ...] = ("workbench.trials.trial", *DISPATCH_IMPORTS)
    streams = False  # the time-out is for each step of a trial, since there may be any amount of data

    def __init__(self, model: Any, settings: Settings) -> None:
        self.settings, self.model = settings, load(model)
        self.other = None if settings.reference is None else load(settings.reference)
        self.device = device_for(self.model, settings.device)
        self.timing, self.timeout, self.executor = settings.timing, settings.timeout, settings.executor
        self.options = registry.checked_options(list(registry.BACKENDS.values()), settings.options)
        self._fingerprints: dict[int, str | None] = {}  # of the models that were frozen, by their ids
        self.notes = self.model.notes()
        self.calibration: Any = None
        self.expected: list[Any] | None = None
        self.failure: Outcome | None = None  # of the reference
        self._published: Outcome | None = None
        self._coming: list[str] = []  # the imports of the trials that are about to run

    @property
    def can_calibrate(self) -> bool:
        return False

    @property
    @abc.abstractmethod
    def preparer(self) -> Model:
        """The model, with the tokenizer or preprocessing that its inputs need."""

    @functools.cached_property
    @abc.abstractmethod
    def workload(self) -> Any:
        """It has `build(model, trial)` and `timed_call(engine)`. Making it runs the reference."""

    @abc.abstractmethod
    def _trial_task(self, trial: Trial) -> supervisor.Task: ...

    @abc.abstractmethod
    def _result(self, trial: Trial, outcome: Outcome) -> Result: ...

    @property
    @abc.abstractmethod
    def _reference_name(self) -> str: ...

    @abc.abstractmethod
    def _described(self) -> tuple[dict[str, dict[str, str]], str | None, str | None]:
        """For the request: the inputs in words, their fingerprint, and the task."""

    @property
    def _items_fingerprint(self) -> str | None:
        """The fingerprint of the data's items, in any order and batch size."""
        return None

    def source_files(self) -> list[str]:
        return sources.files_of(self.model, self.other, self.settings.calibration)

    def freeze(self, model: Model) -> tuple[Snapshot, str]:
        """A model as it is now, and its fingerprint."""
        progress.step("copying the model")
        with ThreadPoolExecutor(1) as beside:  # for a large model, each of the two takes seconds
            digest = (
                beside.submit(known_fingerprint, model).result if model.is_large else lambda: known_fingerprint(model)
            )
            frozen = Snapshot.of(model.portable() if self.executor else model)
            known = self._fingerprints[id(model)] = digest() if frozen.holds_code else None
        if not frozen.holds_code:
            fallback = "The model's code could not be sent as it is in memory, so workers imported it from disk."
            self.notes.append(Note(fallback, Code.IMPORTED_FROM_DISK))
        return frozen, known or uuid.uuid4().hex

    @functools.cached_property
    def frozen(self) -> tuple[Snapshot, str]:
        return self.freeze(self.model)

    @functools.cached_property
    def _frozen_reference(self) -> tuple[Snapshot, str]:
        return self.freeze(self.other) if self.other else self.frozen

    @functools.cached_property
    def frozen_workload(self) -> Snapshot:
        return Snapshot.of(self.workload)

    def task(
        self, label: str, function: Callable[..., Any], *arguments: Any, imports: Sequence[str] = ()
    ) -> supervisor.Task:
        limits: dict[str, Any] = {"timeout": self.timeout, "per_step": self.streams, "threads": self.settings.threads}
        return supervisor.Task.of(function, *arguments, label=label, device=self.device, imports=imports, **limits)

    def task_on(self, trial: Trial, label: str, function: Callable[..., Any], *more: Any) -> supervisor.Task:
        """For `function(model, workload, trial, *more)`."""
        imports = trial.backend.imports(self.model, trial.asked)
        return self.task(label, function, self.frozen[0], self.frozen_workload, trial, *more, imports=imports)

    def run_reference_task(self, task: supervisor.Task) -> Outcome:
        return supervisor.run(replace(task, measures=False, meanwhile=self._coming), self.executor)

    def _check_reference(self, outcome: Outcome) -> None:
        """A reference that crashes fails every result. One that raises has been given the wrong inputs."""
        if outcome.crashed or outcome.code == Code.OUT_OF_MEMORY:
            self.failure = outcome
        elif outcome.status == "failed":
            error = InputError(outcome.reason)
            error.add_note(outcome.log)
            raise error

    @property
    def is_own_reference(self) -> bool:
        return self.other is None and self.expected is None

    def trial(self, backend: Backend, precision: str) -> Trial:
        unchanged = not precision_of(precision).converts
        precision = self.model.holds if unchanged else precision
        return Trial(backend, precision, self.device, self.options, timing=self.timing, unchanged=unchanged)

    def run(self, trials: Sequence[Trial]) -> Iterator[Result]:
        self._coming = [
            name for x in trials if not self._obstacle(x) for name in x.backend.imports(self.model, x.asked)
        ]
        if self._is_on_own_gpu and self._coming:
            ahead.stand_by(head_start.spare_workers(self.model, trials), self.device, self._all_imports())
        refusals = [self.refusal(trial) for trial in trials]
        possible = [trial for trial, refusal in zip(trials, refusals, strict=True) if not refusal]
        tasks = [
            replace(self._trial_task(x), threads=x.threads or self.settings.threads, after_builds=x.backend.exports)
            for x in possible
        ]
        with self._building_ahead(possible):
            yield from self._results(trials, refusals, supervisor.run_all(tasks, self.executor))

    def _building_ahead(self, trials: Sequence[Trial]) -> contextlib.AbstractContextManager[None]:
        if not self._is_on_own_gpu or self.decoding:
            return contextlib.nullcontext()
        exports = [self.task_on(x, x.label, head_start.export) for x in head_start.exports(self.model, trials)]
        traces = [self.task_on(x, x.label, head_start.trace) for x in head_start.traces(self.model, trials)]
        return ahead.building([replace(x, threads=1) for x in exports], [replace(x, threads=1) for x in traces])

    @property
    def _is_on_own_gpu(self) -> bool:
        return self.device != "cpu" and self.executor is None

    def _all_imports(self) -> list[str]:
        frozen = self.frozen[0], self._frozen_reference[0]
        return list(
            dict.fromkeys([*self.worker_imports, *self._coming, *sorted(frozen[0].libraries | frozen[1].libraries)])
        )

    def get_ready_for_the_next(self) -> None:
        """A notebook's next comparison is usually of the same model."""
        if self._is_on_own_gpu and self._coming and not self.model.is_large:
            ahead.stand_by(head_start.KEPT_READY, self.device, self._all_imports())

    def _results(
        self, trials: Sequence[Trial], refusals: list[Outcome | None], outcomes: Iterator[Outcome]
    ) -> Iterator[Result]:
        for trial, refusal in zip(trials, refusals, strict=True):
            result = (
                without_outputs(trial, refusal) if refusal else in_its_precision(trial, next(outcomes), self._result)
            )
            result.is_reference, result.notes = self._is_the_reference(trial), self.notes + result.notes
            (result.raised_to_8_bits if trial.target.wider else result.kept_in_fp32).extend(trial.keep)
            result.log = privacy.without_host(privacy.without_folders(result.log), result.host)
            result.host = result.host and privacy.host_label(result.host)
            result._fp32_output_layers = trial.fp32_output_layers
            yield result

    def _is_the_reference(self, trial: Trial) -> bool:
        if not precision_of(chosen := self.settings.reference_precision).reduced:
            return self.is_own_reference and trial.is_reference(self.model)
        return (
            self.is_own_reference
            and trial.backend.is_reference(self.model)
            and (trial.precision, trial.keep) == (chosen, ())
        )

    def _is_as_published(self, trial: Trial) -> bool:
        """At the half precision of the checkpoint, where its own rounding is no fault of a backend."""
        return self.is_own_reference and trial.target.half and trial.precision == self.model.checkpoint_precision

    def _as_published(self, trial: Trial, outcome: Outcome) -> Any:
        """The run of the checkpoint in eager, at its own precision; None if that fails."""
        if self._published is None:
            own = Trial(registry.native(self.model), trial.precision, trial.device)
            is_this = trial.backend is own.backend and not trial.keep
            self._published = outcome if is_this else supervisor.run(self._trial_task(own), self.executor)
        return self._published.value

    def _obstacle(self, trial: Trial) -> WorkbenchError | None:
        error = registry.obstacle(trial.backend, self.model, trial.asked, trial.device, self.decoding)
        return None if self.executor and isinstance(error, Unavailable) else error  # the executor's hosts may have it

    def refusal(self, trial: Trial) -> Outcome | None:
        if error := self._obstacle(trial):
            return Outcome.of(error)
        if (coarse := precision_of(self.settings.reference_precision)).max_kl > trial.target.max_kl:
            return Outcome.of(Unsupported(f"a reference at {coarse.name} is too coarse to judge {trial.precision}"))
        if self.workload and self.failure:
            return replace(self.failure, reason=f"the reference itself failed: {self.failure.reason}", call=0)
        return None

    @functools.cached_property
    def request(self) -> Request:
        """Without the backends and precisions, which the Explorer chooses one by one."""
        calibration = self.calibration
        prints = {"model": self._fingerprints.get(id(self.model)) or known_fingerprint(self.model)}
        inputs, prints["data"], task = self._described()
        if not self.is_own_reference:
            other = self.other or self.expected
            prints["reference"] = self._fingerprints.get(id(other)) or known_fingerprint(other)
        if calibration is not None:
            prints["calibration"] = known_fingerprint(getattr(calibration, "tables", calibration))
        settings = self.settings.as_plain_data() | {"task": task}
        threads = self.settings.threads or torch.get_num_threads()
        return Request([], [], settings, inputs, threads, prints, self._items_fingerprint)

    def report(self, results: list[Result], backends: Sequence[str] = (), precisions: Sequence[str] = ()) -> Report:
        return Report(
            self.model.name,
            self.device,
            self._reference_name,
            results,
            list(self.notes),
            replace(self.request, backends=list(backends), precisions=list(precisions)),
            "; ".join(dict.fromkeys(x.hardware for x in results if x.hardware)) or hardware("cpu"),
            dict(versions()),
            datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
            _made_from=self.source_files(),
        )
