"""In one worker, the leading settings take turns until the best has had enough calls for its p99."""

import statistics
from dataclasses import dataclass, field

import numpy as np
import torch

from workbench.comparison import timing
from workbench.core import progress
from workbench.core.devices import hardware
from workbench.loaders.model import Model
from workbench.workloads.base import Workload
from workbench.workloads.trial import Trial

_TURN_S, _SHARED_TURNS, _FIRST_TURNS = 0.1, 10, 3
_BEHIND = 1.1  # A rival is dropped if the leader is this many times as fast in each of its first turns.
_P99_S, _FEWEST_CALLS, _MOST_CALLS = 8, 100, 5000


@dataclass
class Lap:
    """What the race showed of one setting."""

    items: int
    turns: list[list[float]] = field(default_factory=list)  # milliseconds

    @property
    def samples(self) -> list[float]:
        return [ms for turn in self.turns for ms in turn]

    @property
    def rates(self) -> list[float]:
        """The items a second in the turns that it shared with its rivals. Later turns meet different noise."""
        return [1e3 * self.items / statistics.fmean(turn) for turn in self.turns[:_SHARED_TURNS]]

    @property
    def items_per_s(self) -> float:
        return statistics.median(self.rates)

    @property
    def needed(self) -> int:
        return int(np.clip(_P99_S * self.items_per_s / self.items, _FEWEST_CALLS, _MOST_CALLS))

    @property
    def settled(self) -> bool:
        return len(self.turns) >= _SHARED_TURNS and len(self.samples) >= self.needed

    def is_over(self, budget: float | None) -> bool:
        """Return whether so many calls were late that no further calls could bring the p99 within the budget."""
        samples = self.samples
        if budget is None or self.settled:
            return budget is not None and float(np.percentile(samples, 99)) > budget
        return sum(ms > budget for ms in samples) > 0.01 * max(len(samples), self.needed) + 1


def race(
    model: Model, rivals: list[tuple[Trial, int]], budget: float | None, *workloads: Workload
) -> tuple[str, list[Lap]]:
    """Time the rivals, each with its own batch size and workload. Return the hardware and their times."""
    calls, laps, device = [], [Lap(items) for _, items in rivals], rivals[0][0].device
    for (trial, _), workload in zip(rivals, workloads, strict=True):
        progress.step(f"building {trial.label}")
        torch.set_num_threads(trial.threads or 1)
        calls.append(workload.timed_call(workload.build(model, trial)))
        timing.warm_up(calls[-1], device)
    running, last = list(range(len(laps))), None
    while running:
        for index in running:
            progress.step(f"{rivals[index][0].label}, turn {len(laps[index].turns) + 1}")
            torch.set_num_threads(rivals[index][0].threads or 1)
            measure = timing.burst if index == last else timing.turn
            laps[index].turns.append(measure(calls[index], device, _TURN_S, _MOST_CALLS // _SHARED_TURNS))
            last = index
        running = still_running(laps, budget)
    return hardware(device), laps


def still_running(laps: list[Lap], budget: float | None) -> list[int]:
    """Return the rivals that get another turn. A slower one comes back if the leader goes over the budget."""
    able = [index for index, lap in enumerate(laps) if not lap.is_over(budget)]
    if not able:
        return []
    leader = max(able, key=lambda index: laps[index].items_per_s)

    def may_still_lead(lap: Lap) -> bool:
        behind = [theirs > _BEHIND * ours for ours, theirs in zip(lap.rates, laps[leader].rates, strict=False)]
        return len(lap.turns) < _SHARED_TURNS and not (len(behind) >= _FIRST_TURNS and all(behind))

    return [index for index in able if (not laps[index].settled if index == leader else may_still_lead(laps[index]))]
