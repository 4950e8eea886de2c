"""One model and its inputs, frozen, with their reference: ready for any number of trials."""

import datetime
import functools
import inspect
import re
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import replace
from typing import Any

import torch

from workbench import forkserver, progress, trees
from workbench.backends import registry
from workbench.backends.base import Backend
from workbench.backends.building import device_for
from workbench.backends.calibration import resolve
from workbench.backends.plan import versions
from workbench.errors import InputError, Unavailable, WorkbenchError, one_line, unknown
from workbench.fingerprint import fingerprint
from workbench.inputs.arguments import Sample, as_list, describe, for_other_model, samples
from workbench.loaders import load
from workbench.loaders.model import Model
from workbench.snapshot import Parcel
from workbench.trials import timing, worker
from workbench.trials.job import classify
from workbench.trials.reference import UNCHECKED_STATE, Reference, keeps_state, run_reference
from workbench.trials.report import Report
from workbench.trials.result import Judge, Result, without_outputs
from workbench.trials.trial import Subject, Trial, run_playoff, run_trial
from workbench.trials.verdict import Limits


class Comparison:
    def __init__(
        self,
        model: Any,
        inputs: Any = None,
        *,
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
    ) -> None:
        if reference is not None and expected is not None:
            raise WorkbenchError("Pass reference= or expected=, not both.")
        if not isinstance(timeout, int | float) or not timeout > 0:
            raise WorkbenchError(f"timeout is a positive number of seconds, not {timeout!r}.")
        if executor is None:
            forkserver.get_ready()
        elif not hasattr(executor, "submit") or hasattr(executor, "get_executor"):
            raise WorkbenchError(
                "executor is a concurrent.futures.Executor, such as a Dask client's get_executor(), "
                f"not a {type(executor).__name__}."
            )
        self.model, self.other = load(model), None if reference is None else load(reference)
        self.device, self.limits = device_for(self.model, device), Limits(tolerance, atol, min_sqnr_db, accept)
        self.timing, self.timeout, self.executor = timing, timeout, executor
        self.options = registry.checked_options(list(registry.BACKENDS.values()), options)
        self.samples, self.notes = [Sample("inputs", {})], self.model.notes()
        self.calibration, self.expected = None, None
        self.failure: worker.Outcome | None = None  # of the reference
        self.runtime_refuses = False  # inputs that fit the file and have expected outputs, even with no optimisation
        if self.model.obstacle:
            return
        knows_its_inputs = self.model.example is not None or self.model.signature or self.model.hints
        if inputs is None and self.other and not knows_its_inputs:
            self.samples, notes = samples(self.other, None, ())
            inputs, self.notes = tuple(self.samples[0].inputs.values()), self.notes + notes
        self.samples, notes = samples(self.model, inputs, more_inputs)
        self.notes += notes + [f"About the reference: {note}" for note in (self.other.notes() if self.other else ())]
        if self.model.stored_at != "fp32" and reference is None and expected is None:
            self.notes.append("A saved engine is its own reference. Pass reference= to hold it to its source model.")
        self.calibration = resolve(calibration, self.model)
        if expected is not None:
            self.expected = trees.to_host(as_list(expected, "expected"))
            if len(self.expected) != len(self.samples):
                raise InputError(
                    f"expected needs one entry for each of the {len(self.samples)} calls (inputs, then more_inputs), "
                    f"and has {len(self.expected)}. Several outputs of one call go together: expected=[(a, b)]."
                )

    def freeze(self, model: Model) -> tuple[Parcel, str]:
        """A model as it is now, and its fingerprint."""
        progress.step("copying the model")
        parcel = Parcel.of(model.portable() if self.executor else model)
        if parcel.holds_code:
            return parcel, fingerprint(model)
        self.notes.append("The model's code could not be sent as it is in memory, so workers imported it from disk.")
        return parcel, uuid.uuid4().hex

    @functools.cached_property
    def frozen(self) -> tuple[Parcel, str]:
        return self.freeze(self.model)

    def other_samples(self) -> list[Sample]:
        """The inputs as the model given as `reference=` takes them."""
        assert self.other
        try:
            return [replace(x, inputs=for_other_model(self.other, x)) for x in self.samples]
        except InputError as error:
            raise InputError(f"The reference {self.other.name} does not take these inputs. {error}") from None

    def task(
        self, label: str, function: Callable[..., Any], *arguments: Any, imports: Sequence[str] = ()
    ) -> worker.Task:
        return worker.Task.of(
            function, *arguments, label=label, device=self.device, timeout=self.timeout, imports=imports
        )

    def _run_reference(self, model: Model) -> worker.Outcome:
        """On the device, or else on the CPU, where a bad index is an error that leaves the process usable."""
        parcel, identity = self.freeze(model) if self.other else self.frozen
        given = self.other_samples() if self.other else self.samples
        imports = registry.native(model).imports(model, "fp32")

        def on(device: str) -> worker.Outcome:
            task = self.task("the reference", run_reference, parcel, given, device, identity, imports=imports)
            return worker.run(task, self.executor)

        first = on(self.device)
        if self.device == "cpu" or not _blames_the_gpu(first) or _blames_the_gpu(second := on("cpu")):
            return first
        self.notes.append(f"The reference ran on the CPU, since it failed on the GPU: {one_line(first.reason, 200)}")
        return second

    @functools.cached_property
    def judge(self) -> Judge:
        model = self.other or self.model
        outcome = self._run_reference(model)
        reference = outcome.value or Reference("none", doubt=f"the reference could not run: {outcome.reason}")
        if self.expected is not None:  # the model's own run only tells whether it is random, and how noisy
            self.runtime_refuses = model.kind == "onnx" and outcome.status == "failed" and not outcome.crashed
            reference = reference.with_outputs(self.expected)
        elif outcome.crashed or "out of memory" in outcome.reason:
            self.failure = outcome
        elif outcome.status == "failed":
            error = InputError(outcome.reason)
            error.add_note(outcome.log)
            raise error
        if self.other:
            reference.name = f"{model.name} ({reference.name})"
        if not self.is_own_reference and not reference.stateful and self._keeps_state():
            reference.stateful = True
            reference.notes += [UNCHECKED_STATE] * (len(self.samples) == 1)
        reference.weigh_evidence()
        self.notes += reference.notes
        for label, why in reference.rejected.items():
            self.notes.append(f"Skipped {label}, which the reference rejects: {why}")
        self.samples = [sample for sample in self.samples if sample.label not in reference.rejected]
        embeddings = "embedding" in (self.model.task, model.task)
        return Judge(self.samples, reference, self.limits, not self.is_own_reference, embeddings)

    def _keeps_state(self) -> bool:
        """Of a model that is judged against something else. One without state is checked again once warm."""
        if self.model.stateless or self.model.device:  # a compiled file could differ from itself through a fault
            return self.model.declares_state
        if not self.other or self.failure:
            return False
        parcel, identity = self.frozen
        imports = registry.native(self.model).imports(self.model, "fp32")
        task = self.task("the model", keeps_state, parcel, self.samples[:1], self.device, identity, imports=imports)
        return bool(worker.run(task, self.executor).value)

    @property
    def is_own_reference(self) -> bool:
        return self.other is None and self.expected is None

    @functools.cached_property
    def subject(self) -> Parcel:
        return Parcel.of(Subject(self.judge.samples, self.calibration, self.frozen[1]))

    def trial(self, backend: Backend, precision: str) -> Trial:
        return Trial(backend, precision, self.device, self.options, timing=self.timing)

    def run(self, trials: Sequence[Trial]) -> Iterator[Result]:
        refusals = [self._refusal(trial) for trial in trials]
        tasks = [self._trial_task(trial) for trial, refusal in zip(trials, refusals, strict=True) if not refusal]
        outcomes = worker.run_all(tasks, self.executor)
        for trial, refusal in zip(trials, refusals, strict=True):
            outcome = refusal or next(outcomes)
            if self.runtime_refuses and outcome.status == "failed" and trial.backend is registry.native(self.model):
                outcome.status = "unsupported"
            result = without_outputs(trial, outcome) if refusal else self.judge.result(trial, outcome)
            itself = self.is_own_reference and trial.is_reference(self.model)
            result.is_reference, result.notes = itself, self.notes + result.notes
            yield result

    def _refusal(self, trial: Trial) -> worker.Outcome | None:
        error = registry.obstacle(trial.backend, self.model, trial.precision, trial.device)
        if error and not (self.executor and isinstance(error, Unavailable)):  # the executor's hosts may have it
            return worker.Outcome(*classify(error))
        if self.judge and self.failure:
            return replace(self.failure, reason=f"the reference itself failed: {self.failure.reason}")
        return None

    def _trial_task(self, trial: Trial) -> worker.Task:
        reference = self.judge.reference
        trial = replace(trial, stateful=reference.stateful or bool(reference.doubt))
        imports = trial.backend.imports(self.model, trial.precision)
        return self.task(trial.label, run_trial, self.frozen[0], self.subject, trial, imports=imports)

    def play_off(self, rivals: list[tuple[Trial, Result]]) -> None:
        """Time these again in turns, since the machine may have been busier for one than for another."""
        task = self.task("the leaders", run_playoff, self.frozen[0], self.subject, [trial for trial, _ in rivals])
        outcome = worker.run(task, self.executor)
        if not outcome.status and outcome.value[0] == rivals[0][1].hardware:
            for (_, result), samples_ms in zip(rivals, outcome.value[1], strict=True):
                result.retime(samples_ms)

    def settle(self, report: Report) -> None:
        for ranked in report.rankings().values():
            close = [ranked[index] for index in timing.rivals([x.samples_ms for x in ranked])]
            if len(close) > 1:
                self.play_off([(self.trial(registry.find(x.backend), x.precision), x) for x in close])

    def report(self, results: list[Result], backends: Sequence[str] = (), precisions: Sequence[str] = ()) -> Report:
        given = {k: "a function" if callable(v) else float(v) for k, v in vars(self.limits).items() if v is not None}
        return Report(
            self.model.name,
            self.device,
            self.judge.reference.name if "judge" in vars(self) else "none",
            results,
            list(self.notes),
            list(backends),
            list(precisions),
            given,
            describe(self.samples[0].inputs),
            "; ".join(dict.fromkeys(x.hardware for x in results if x.hardware)) or timing.hardware("cpu"),
            dict(versions()),
            datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        )


def _blames_the_gpu(outcome: worker.Outcome) -> bool:
    named = re.search("(?i)cuda|cublas|cudnn|same device", outcome.reason)
    return outcome.status == "failed" and bool(named) and "out of memory" not in outcome.reason


def check_settings(settings: dict[str, Any]) -> None:
    """For the calls that pass `compare`'s other arguments on."""
    known = [x.name for x in inspect.signature(Comparison).parameters.values() if x.kind == x.KEYWORD_ONLY]
    for name in sorted(settings.keys() - known):
        raise unknown("argument", name, known)
