"""What a worker does for one backend at one precision."""

import functools
import gc
import resource
import socket
import sys
import time
from dataclasses import dataclass, field, replace
from typing import Any

import psutil
import torch

from workbench.backends import registry
from workbench.backends.base import Backend
from workbench.backends.building import build_engine
from workbench.convert import calibration
from workbench.convert.plan import Plan
from workbench.core import progress, trees
from workbench.core.codes import Code, Note
from workbench.core.devices import hardware
from workbench.core.errors import InputError, Unsupported, WorkbenchError
from workbench.core.precisions import Precision, precision_of
from workbench.engines.engine import Engine
from workbench.inputs.arguments import Sample
from workbench.loaders.model import Model
from workbench.reports.ran_as import RanAs
from workbench.trials import timing
from workbench.trials.reference import seed
from workbench.workers.worker import Outcome


@dataclass(frozen=True)
class Trial:
    backend: Backend
    precision: str
    device: str
    options: dict[str, bool] = field(default_factory=dict)
    keep: tuple[str, ...] = ()
    fp32_output_layers: tuple[str, ...] = ()
    timing: bool = False
    stateful: bool = True  # unless the reference has shown otherwise

    @property
    def label(self) -> str:
        return f"{self.backend.name} {self.precision}"

    @property
    def target(self) -> Precision:
        return precision_of(self.precision)

    def is_reference(self, model: Model) -> bool:
        built_at = registry.conversion(self.backend, model, self.precision)
        return self.backend.is_reference(model) and not precision_of(built_at).reduced


@dataclass
class Subject:
    """What a trial runs the model on."""

    samples: list[Sample]
    calibration: Any = None
    identity: str = ""

    def plan(self, model: Model, trial: Trial) -> Plan:
        inputs = [sample.inputs for sample in self.samples]
        settings = (
            trial.precision,
            trial.device,
            self.calibration,
            dict(trial.options),
            trial.keep,
            trial.fp32_output_layers,
        )
        return Plan(model, inputs, *settings, identity=self.identity)


@dataclass
class Run:
    outputs: list[Any]
    ran_as: RanAs
    hardware: str
    host: str
    threads: int
    notes: list[str]
    build_s: float
    from_cache: bool
    peak_memory_mb: float
    samples_ms: list[float]
    warm_outputs: list[Any]  # the same inputs again, after the warm-up
    log: str


def outputs_of(engine: Engine, samples: list[Sample], seed_: int = 0) -> list[Any]:
    """Run the inputs in order, each on a fresh copy."""
    seed(seed_)
    outputs = []
    for index, sample in enumerate(samples):
        progress.step(f"running {sample.label}", index)
        try:
            outputs.append(trees.to_host(engine(**engine._as_engine_inputs(sample.inputs))))
        except Unsupported:
            raise
        except InputError as error:
            raise Unsupported(f"one build cannot take {sample.label}. {error}") from error
        except Exception as error:
            failure = Outcome.of(error)
            kind = Unsupported if failure.status == "unsupported" else WorkbenchError
            raise kind(f"on {sample.label}: {failure.reason}", code=failure.code) from error
        if engine.copied:
            copied = f"It had to copy {', '.join(engine.copied)} into contiguous memory."
            engine.notes.append(Note(copied, Code.COPIED_INPUT))
    return outputs


def run_trial(model: Model, subject: Subject, trial: Trial) -> Run:
    registry.require(trial.backend, model, trial.precision, trial.device)
    before, start = _memory_in_use(trial.device), time.perf_counter()
    plan = subject.plan(model, trial)
    progress.step("building")
    engine = build_engine(trial.backend, plan)
    outputs = outputs_of(engine, subject.samples)
    build_s = time.perf_counter() - start
    samples_ms = []
    if trial.timing:
        progress.step("timing")
        [samples_ms] = timing.measure([_timed_call(engine, subject)], trial.device)
    warm = [] if trial.stateful else _once_warm(engine, subject, trial)
    peak = _memory_in_use(trial.device, peak=True) - before
    progress.step("observing what ran")
    engine._unload()
    gc.collect()
    ran_as = engine.ran_as
    if engine.precision != trial.precision:
        ran_as = replace(ran_as, caveat=f"saved at {engine.precision}")
        advice = f"It ran as it was saved. Ask for {engine.precision} to hold it to that precision's limits."
        plan.notes.append(Note(advice, Code.RAN_AS_SAVED))
    if plan.target.calibrated and ran_as.quantised_share:
        plan.notes += calibration.notes_on(plan)
    where = hardware(trial.device), socket.gethostname(), torch.get_num_threads()
    notes, cached = list(dict.fromkeys(plan.notes)), bool(plan.fetched) and all(plan.fetched)
    return Run(outputs, ran_as, *where, notes, build_s, cached, max(0, peak) / 1e6, samples_ms, warm, engine.log)


def _once_warm(engine: Engine, subject: Subject, trial: Trial) -> list[Any]:
    """What was timed must be what was checked, and runtimes optimise or capture a CUDA graph as they warm up."""
    if engine._optimises_itself:
        return [outputs_of(engine, subject.samples) for _ in range(3)][-1]
    if trial.device == "cpu" and not trial.timing:
        return []
    return outputs_of(engine, subject.samples[:1])


def run_in_turns(model: Model, subject: Subject, trials: list[Trial]) -> tuple[str, list[list[float]]]:
    """Time close rivals in turns, in one process."""
    calls = [_timed_call(build_engine(trial.backend, subject.plan(model, trial)), subject) for trial in trials]
    progress.step("timing them in turns")
    return hardware(trials[0].device), timing.measure(calls, trials[0].device)


def _timed_call(engine: Engine, subject: Subject) -> Any:
    inputs = engine._as_engine_inputs(subject.samples[0].inputs)
    if list(inputs) == engine._plan.model.positional_names(len(inputs))[: len(inputs)]:
        return functools.partial(engine, *inputs.values())
    return functools.partial(engine, **inputs)


def _memory_in_use(device: str, *, peak: bool = False) -> int:
    """The worker's memory on the CPU. On a GPU, the whole device's: runtimes keep their pools to themselves."""
    if device != "cpu":
        free, total = torch.cuda.mem_get_info(device)
        return total - free
    if peak:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return psutil.Process().memory_info().rss
