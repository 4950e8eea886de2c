"""What a worker does for one backend at one precision."""

import gc
import resource
import socket
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import psutil
import torch

from workbench.backends import registry
from workbench.backends.simulation import simulated_as, simulation_of
from workbench.convert import calibration
from workbench.core import progress, trees
from workbench.core.codes import Code, Note
from workbench.core.devices import hardware
from workbench.core.errors import InputError, Unsupported, WorkbenchError
from workbench.engines.engine import Engine
from workbench.inputs.arguments import Sample
from workbench.loaders.model import Model
from workbench.reports.ran_as import RanAs
from workbench.reports.slowdown import Conditions
from workbench.trials import timing
from workbench.trials.evaluation import Scores
from workbench.trials.reference import seed
from workbench.trials.workload import Trial, Workload
from workbench.trials.yardstick import Yardstick
from workbench.workers.worker import Outcome

Timing = tuple[list[float], Conditions]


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
    scores: Scores | None = None  # on all the data
    copied: list[str] | None = None  # of the first call's inputs
    size_mb: float | None = None
    conditions: Conditions | None = None
    simulated: "Run | None" = None  # the same checks in the half types that this CPU does not compute in
    simulated_at: str = ""  # the precision whose limits apply to those
    not_simulated: str = ""  # why a simulation is needed, and could not be done
    is_shared: bool = False  # it was built with other models, and `ran_as` describes them all


def outputs_of(
    engine: Engine, samples: list[Sample], seed_: int = 0, copies: list[list[str]] | None = None
) -> list[Any]:
    """Run the inputs in order, each on a fresh copy. `copies` gets the inputs that each call had to copy."""
    seed(seed_)
    outputs = []
    for index, sample in enumerate(samples):
        progress.step(f"running {sample.label}", index)
        outputs.append(_call(engine, sample))
        if copies is not None:
            given = trees.tensors(sample.inputs)
            cast = [path for path, x in given.items() if engine._input_type(path, x) != x.dtype]
            copies.append([path for path in given if path in (*cast, *engine.copied)])
    return outputs


def _call(engine: Engine, sample: Sample) -> Any:
    try:
        outputs = trees.to_host(engine(**engine._as_engine_inputs(sample.inputs)))
    except Unsupported:
        raise
    except InputError as error:
        raise Unsupported(f"one build cannot take {sample.label}. {error}") from error
    except Exception as error:
        failure = Outcome.of(error)
        kind = Unsupported if failure.status == "unsupported" else WorkbenchError
        raise kind(f"on {sample.label}: {failure.reason}", code=failure.code) from error
    if strided := [path for path in engine.copied if path not in engine._always_copied]:
        engine.notes.append(Note(f"It had to copy {', '.join(strided)} into contiguous memory.", Code.COPIED_INPUT))
    return outputs


def scores_of(engine: Engine, workload: Workload, trial: Trial, outputs: list[Any]) -> Scores | None:
    """`outputs` are the engine's on the workload's samples, which it has just run."""
    if workload.evaluation is None:
        return None

    def call(index: int, sample: Sample) -> Any:
        return _call(engine, sample) if workload.streams else outputs[index]

    batches, seen = workload.judged(trial), workload.calibrated_on(trial)
    return workload.evaluation.score(None if trial.scored_already else call, trial.precision, batches, seen)


def run_trial(model: Model, workload: Workload, trial: Trial) -> Run:
    registry.require(trial.backend, model, trial.asked, trial.device)
    meter = Meter(trial)
    engine = workload.build(model, trial)
    copies: list[list[str]] = []
    outputs = outputs_of(engine, workload.samples, copies=copies)
    meter.built()
    scores = scores_of(engine, workload, trial, outputs)
    meter.time(engine, lambda: workload.timed_call(engine))
    warm = [] if trial.stateful else _once_warm(engine, workload, trial)
    run = replace(meter.finish(engine), outputs=outputs, warm_outputs=warm, scores=scores, copied=copies[0])

    def check(twin: Engine, held_to: Trial) -> Run:
        rounded = outputs_of(twin, workload.samples)
        scored = scores_of(twin, workload, replace(held_to, scored_already=False), rounded)
        return replace(run, outputs=rounded, warm_outputs=[], scores=scored)

    return with_simulation(run, engine, trial, check)


def with_simulation(run: Run, engine: Engine, trial: Trial, check: Callable[[Engine, Trial], Run]) -> Run:
    """Add what `check` finds on a simulation of the engine, if the engine hides its half types."""
    if not trial.target.reduced:  # a half file that is asked for at fp32 cannot be more exact than its own types
        trial = replace(trial, precision=engine._plan.model.holds)
    try:
        if not trial.target.reduced or (twin := simulation_of(engine)) is None:
            return run
        simulated = check(twin, trial)
    except Unsupported as error:
        return replace(run, not_simulated=str(error))
    simulated.ran_as = simulated_as(twin, run.ran_as, trial.precision)
    return replace(run, simulated=simulated, simulated_at=trial.precision)


class Meter:
    """Measures what every kind of trial reports. It starts before the build."""

    def __init__(self, trial: Trial) -> None:
        self._trial, self._samples_ms = trial, list[float]()
        self._conditions: Conditions | None = None
        self._before, self._start = _memory_in_use(trial.device), time.perf_counter()
        progress.step("building")

    def built(self) -> None:
        self._build_s = time.perf_counter() - self._start

    def time(self, engine: Engine, make_call: Callable[[], Callable[[], object]]) -> None:
        if self._trial.timing:
            progress.step("timing")
            [(self._samples_ms, self._conditions)] = _timed([engine], [make_call()], briefly=self._trial.briefly)

    def finish(self, engine: Engine) -> Run:
        """The engine cannot be called afterwards."""
        trial, plan, size = self._trial, engine._plan, engine.size_mb
        peak = _memory_in_use(trial.device, peak=True) - self._before
        progress.step("observing what ran")
        engine._unload()
        gc.collect()
        if trial.unchanged and (plan.model.is_engine or trial.target.reduced):
            engine.precision = trial.precision  # what ran is then held against what the file holds
            limits = f"The file ran unchanged. It holds {trial.target.arithmetic}, so those limits apply."
            plan.notes.append(Note(limits, Code.RAN_AS_SAVED))
        ran_as = engine.ran_as
        if trial.unchanged and trial.target.by_layer:  # no share of the weights was asked for
            ran_as = replace(ran_as, caveat="")
        elif trial.unchanged and trial.target.quantised and not ran_as.ran_at_all:  # the file's own nodes round
            ran_as = replace(ran_as, caveat=f"simulated in {ran_as.dtype}")
        if engine.precision != trial.precision:
            ran_as = replace(ran_as, caveat=f"saved at {engine.precision}")
            advice = f"It ran as it was saved. Ask for {engine.precision} to hold it to that precision's limits."
            plan.notes.append(Note(advice, Code.RAN_AS_SAVED))
        if plan.target.calibrated and ran_as.quantised_share:
            plan.notes += calibration.notes_on(plan)
        where = hardware(trial.device), socket.gethostname(), torch.get_num_threads()
        costs = self._build_s, bool(plan.fetched) and all(plan.fetched), max(0, peak) / 1e6
        notes = list(dict.fromkeys(plan.notes))
        return Run(
            [],
            ran_as,
            *where,
            notes,
            *costs,
            self._samples_ms,
            [],
            engine.log,
            size_mb=size,
            conditions=self._conditions,
        )


def _once_warm(engine: Engine, workload: Workload, trial: Trial) -> list[Any]:
    """What was timed must be what was checked, and runtimes optimise or capture a CUDA graph as they warm up."""
    if engine._optimises_itself:
        return [outputs_of(engine, workload.samples) for _ in range(3)][-1]
    if trial.device == "cpu" and not trial.timing:
        return []
    return outputs_of(engine, workload.samples[:1])


def _timed(engines: list[Engine], calls: list[timing.Call], *, briefly: bool = False) -> list[Timing]:
    device = engines[0].device
    in_parallel = device == "cpu" and torch.get_num_threads() > 1
    yardsticks = [Yardstick(lockstep=in_parallel and engine._on_torch_threads) for engine in engines]
    found = timing.measure(calls, device, yardsticks, briefly=briefly)
    return [(samples, yardstick.conditions(samples)) for samples, yardstick in zip(found, yardsticks, strict=True)]


def run_in_turns(model: Model, workload: Workload, trials: list[Trial]) -> tuple[str, list[Timing]]:
    """Time close rivals in turns, in one process."""
    engines = [workload.build(model, trial) for trial in trials]
    calls = list(map(workload.timed_call, engines))
    progress.step("timing them in turns")
    return hardware(trials[0].device), _timed(engines, calls)


def time_briefly(model: Model, workload: Workload, trial: Trial) -> tuple[list[float], str]:
    """With no check. Returns the hardware too."""
    progress.step("building")
    call = workload.timed_call(workload.build(model, trial))
    progress.step("timing")
    return timing.measure([call], trial.device, briefly=True)[0], hardware(trial.device)


def _memory_in_use(device: str, *, peak: bool = False) -> int:
    """The worker's memory on the CPU. On a GPU, the whole device's: runtimes keep their pools to themselves."""
    if device != "cpu":
        free, total = torch.cuda.mem_get_info(device)
        return total - free
    if peak:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return psutil.Process().memory_info().rss
