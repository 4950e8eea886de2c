"""Time an engine and its baseline in turns, in one worker, until it is clear whether the new one is too slow.

A round is one turn of each. A turn counts as the mean of its calls, less the time in which the calling thread waited
for a core. A median or a minimum would not do: on a busy CPU, they snap to multiples of the scheduler's time slice.
"""

import gc
import time
import uuid
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from workbench.comparison import timing
from workbench.comparison.machine_load import WaitingClock, own_seconds
from workbench.comparison.trial import Timing
from workbench.core import cache, progress
from workbench.core.devices import hardware
from workbench.core.errors import Unsupported
from workbench.loaders import load
from workbench.loaders.model import Model
from workbench.reports.latency import FEWEST_ROUNDS, MachineLoad, paired_ratio
from workbench.workloads.base import Workload
from workbench.workloads.trial import Trial

_TURN_S, _WARM_UP_S, _MOST_IN_TURN = 0.03, 0.005, 1000


@dataclass
class _Side:
    model: Model
    workload: Workload
    trial: Trial
    rounds_ms: list[float] = field(default_factory=list)
    samples_ms: list[float] = field(default_factory=list)
    in_lockstep: bool = False
    scratch: cache.Scratch | None = None  # holds the file that stands in for the model

    def switch_to_saved_file(self) -> None:
        """Go on with the file that this engine would ship as. One that cannot be saved is timed as it is."""
        scratch = cache.Scratch()
        path = scratch.path / f"model{self.trial.backend.suffix(self.model)}"
        try:
            self.workload.build(self.model, self.trial).write(path)
        except Unsupported:
            return
        self.scratch, self.model = scratch, load(path)
        self.workload = replace(self.workload, identity=uuid.uuid4().hex)
        self.trial = replace(self.trial, unchanged=True)

    def new_call(self) -> timing.Call:
        engine = self.workload.build(self.model, self.trial)
        self.in_lockstep = _is_parallel(self.trial.device) and engine.on_torch_threads
        timing.warm_up(call := self.workload.timed_call(engine), self.trial.device)
        return call

    def take_turn(self, call: timing.Call) -> None:
        device = self.trial.device
        if _is_parallel(device):
            timing.wait_for_idle_threads()
        timing.burst(call, device, _WARM_UP_S)  # The caches still hold the other model.
        clock = own_seconds if device == "cpu" else time.perf_counter  # A GPU works on while its caller waits.
        start = clock()
        samples = timing.burst(call, device, _TURN_S, _MOST_IN_TURN)
        self.rounds_ms.append(float(f"{1e3 * (clock() - start) / len(samples):.4g}"))
        self.samples_ms += samples


def _is_parallel(device: str) -> bool:
    return device == "cpu" and torch.get_num_threads() > 1


def time_pair(limit: float, budget_s: float, *builds: Any) -> tuple[str, list[tuple[list[float], Timing]]]:
    """`builds` holds the model, workload and trial of the baseline, and then those of the new version.

    Returns the hardware, and for each of the two its time in each round and the timing of its single calls.
    """
    old, new = _Side(*builds[:3]), _Side(*builds[3:])
    if old.model.is_engine and not new.model.is_engine:  # A loaded file is called in another way, at another cost.
        progress.step("saving the new engine")
        new.switch_to_saved_file()
    waiting: list[float] = []

    def take_turns(sides: list[_Side], fewest: int) -> None:
        progress.step("building")
        turns = [(side, side.new_call()) for side in sides]
        gc.collect()
        end, clock = time.perf_counter() + budget_s / 2, WaitingClock()
        while len(new.rounds_ms) < fewest or (time.perf_counter() < end and not is_settled()):
            progress.step("timing them in turns")
            for side, call in turns:
                side.take_turn(call)
        waiting.append(clock.waiting_share())

    def is_settled() -> bool:
        _, low, high = paired_ratio(old.rounds_ms, new.rounds_ms)
        return not low <= limit < high

    take_turns([old, new], FEWEST_ROUNDS)
    if paired_ratio(old.rounds_ms, new.rounds_ms)[2] > limit:
        # An engine can be unlucky in where its memory and threads lie, so both are built again, in the other order.
        gc.collect()
        take_turns([new, old], len(new.rounds_ms) + (len(new.rounds_ms) if is_settled() else 0))
    timings = [(x.rounds_ms, (x.samples_ms, MachineLoad(max(waiting), x.in_lockstep))) for x in (old, new)]
    return hardware(new.trial.device), list(timings)
