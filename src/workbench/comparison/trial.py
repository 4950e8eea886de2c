"""What a worker does for one backend at one precision."""

import gc
import socket
import time
from dataclasses import dataclass, field, replace

import torch

from workbench.backends import registry
from workbench.backends.engines.engine import Engine
from workbench.comparison import timing
from workbench.comparison.machine_load import WaitingClock
from workbench.core import memory, progress
from workbench.core.codes import Code, Note
from workbench.core.devices import hardware
from workbench.core.errors import Unsupported
from workbench.core.recipe import Recipe
from workbench.loaders.model import Model
from workbench.recipes import calibration
from workbench.reports.latency import MachineLoad
from workbench.reports.ran_as import RanAs
from workbench.workloads.base import Observed, Workload
from workbench.workloads.trial import Trial

Timing = tuple[list[float], MachineLoad | None]


@dataclass(frozen=True)
class Simulated:
    """The same calls in the half types that this CPU does not compute in."""

    observed: Observed
    ran_as: RanAs
    recipe: Recipe  # whose limits apply


@dataclass(frozen=True, kw_only=True)
class Run:
    observed: Observed
    ran_as: RanAs
    timing: Timing
    build_s: float
    from_cache: bool
    peak_memory_mb: float
    size_mb: float | None
    notes: list[str]
    log: str
    hardware: str
    host: str = field(default_factory=socket.gethostname)
    threads: int = field(default_factory=torch.get_num_threads)
    simulated: Simulated | None = None
    not_simulated: str = ""  # why a simulation is needed, and could not be done
    is_shared: bool = False  # it was built with other models, and `ran_as` describes them all


def run_trial(model: Model, workload: Workload, trial: Trial) -> Run:
    """Build the engine, make the calls that are judged, time it, and observe what ran."""
    registry.require(trial.backend, model, trial.asked, trial.device, workload.decodes)
    on_gpu_before, times = _gpu_memory(trial.device), [time.perf_counter()]
    progress.step("building")
    with memory.Peak() as on_cpu:
        engine = workload.build(model, trial)
        observed = workload.run(engine, trial, built=lambda: times.append(time.perf_counter()))
    timed: Timing = [], None
    if engine.untimed:
        engine.notes.append(Note(engine.untimed, Code.OTHER_PRECISION))
    elif trial.timing:
        progress.step("timing")
        [timed] = _timed([engine], [workload.timed_call(engine)], briefly=trial.briefly)
    observed = workload.run_warm(engine, trial, observed)
    size_mb = engine.size_mb
    peak = on_cpu.bytes if trial.device == "cpu" else _gpu_memory(trial.device) - on_gpu_before
    ran_as = _observe(engine, trial)
    run = Run(
        observed=observed,
        ran_as=ran_as,
        timing=timed,
        build_s=times[1] - times[0],
        from_cache=engine.plan.log.from_cache,
        peak_memory_mb=max(0, peak) / 1e6,
        size_mb=size_mb,
        notes=list(dict.fromkeys(engine.notes)),
        log=engine.log,
        hardware=hardware(trial.device),
    )
    return _with_simulation(run, engine, workload, trial)


def _observe(engine: Engine, trial: Trial) -> RanAs:
    """Return what the engine ran as, and add any notes on that. The engine cannot be called afterwards."""
    progress.step("observing what ran")
    engine.unload()
    gc.collect()
    if trial.unchanged and (engine.plan.model.is_engine or trial.target.reduced):
        engine.precision = trial.precision  # What ran is then held against what the file holds.
        limits = f"The file ran unchanged. It holds {trial.target.arithmetic}, so those limits apply."
        engine.notes.append(Note(limits, Code.RAN_AS_SAVED))
    ran_as = engine.ran_as
    if trial.unchanged and trial.target.by_layer:  # No share of the weights was asked for.
        ran_as = replace(ran_as, caveat="")
    elif trial.unchanged and trial.target.quantised and not ran_as.ran_at_all:  # The file's own nodes round.
        ran_as = replace(ran_as, caveat=f"simulated in {ran_as.dtype}")
    if engine.precision != trial.precision:
        ran_as = replace(ran_as, caveat=f"saved at {engine.precision}")
        advice = f"It ran as it was saved. Ask for {engine.precision} to hold it to that precision's limits."
        engine.notes.append(Note(advice, Code.RAN_AS_SAVED))
    if engine.plan.target.calibrated and ran_as.quantised_share:
        engine.notes.extend(calibration.notes_on(engine.plan))
    return ran_as


def _with_simulation(run: Run, engine: Engine, workload: Workload, trial: Trial) -> Run:
    """Make the calls again on a simulation, if the engine hides its half types."""
    if not trial.target.reduced:  # A half file that is asked for at fp32 cannot be more exact than its own types.
        trial = trial.at(engine.plan.model.holds)
    try:
        if not trial.target.reduced or (twin := engine.simulation()) is None:
            return run
        observed = workload.run_simulated(twin, trial, run.observed)
    except Unsupported as error:
        return replace(run, not_simulated=str(error))
    return replace(run, simulated=Simulated(observed, twin.simulated_as(run.ran_as, trial.precision), trial.recipe))


def _timed(engines: list[Engine], calls: list[timing.Call], *, briefly: bool = False) -> list[Timing]:
    device = engines[0].device
    in_parallel = device == "cpu" and torch.get_num_threads() > 1
    clock = WaitingClock()
    found = timing.measure(calls, device, briefly=briefly)
    loads = [MachineLoad(clock.waiting_share(), in_parallel and engine.on_torch_threads) for engine in engines]
    return list(zip(found, loads, strict=True))


def run_in_turns(model: Model, workload: Workload, trials: list[Trial]) -> tuple[str, list[Timing]]:
    """Time close rivals in turns, in one process. Returns the hardware too."""
    engines = [workload.build(model, trial) for trial in trials]
    calls = list(map(workload.timed_call, engines))
    progress.step("timing them in turns")
    return hardware(trials[0].device), _timed(engines, calls)


def time_briefly(model: Model, workload: Workload, trial: Trial) -> tuple[list[float], str]:
    """Time a build without checking it. Returns the hardware too."""
    progress.step("building")
    call = workload.timed_call(workload.build(model, trial))
    progress.step("timing")
    return timing.measure([call], trial.device, briefly=True)[0], hardware(trial.device)


def _gpu_memory(device: str) -> int:
    """Return the memory in use on the whole GPU, since runtimes hide their pools."""
    free, total = (0, 0) if device == "cpu" else torch.cuda.mem_get_info(device)
    return total - free
