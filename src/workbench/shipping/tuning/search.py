"""Which settings are tried, which are dropped, and which race."""

import statistics
from dataclasses import dataclass, replace

import numpy as np
import torch

from workbench.backends.base import Backend
from workbench.comparison.compare import Comparison
from workbench.comparison.trial import time_briefly
from workbench.core import progress
from workbench.core.recipe import Recipe
from workbench.judging.verdict import Evidence, verdict_of
from workbench.reports.result import Result
from workbench.reports.tuning import Setting, Tuning, not_tried
from workbench.shipping.tuning.race import race
from workbench.workers import supervisor
from workbench.workers.worker import Outcome
from workbench.workloads.trial import Trial

_DRIFT = 1.35  # how far a brief timing may be from a long one
_LATER_DRIFT = 1.1  # how far a setting may be behind the best, and still earn another race
_MOST_RIVALS = 4


@dataclass(eq=False)
class _Entry:
    setting: Setting
    trial: Trial
    comparison: Comparison
    checked: bool = False
    raced: bool = False

    @property
    def rate(self) -> float:
        return self.setting.items_per_s or 0.0


class TuningSearch:
    def __init__(
        self,
        comparisons: dict[int, Comparison],
        backends: list[Backend],
        recipes: list[Recipe],
        threads: list[int],
        budget: float | None,
        notes: list[str],
    ) -> None:
        first, self._budget, most = next(iter(comparisons.values())), budget, torch.get_num_threads()
        usual = sorted({most, *(2**power for power in range(most.bit_length()) if first.device == "cpu")})
        self._entries = [
            _Entry(
                Setting(x.backend.name, x.built_with.name, count, size, recipe=x.built_with),
                replace(x, threads=count, briefly=True),
                comparison,
            )
            for size, comparison in comparisons.items()
            for count in reversed(threads or usual)
            for x in comparison.trials(backends, recipes)
        ]
        tried = {x.setting.backend for x in self._entries}
        notes = notes + first.notes
        if not backends:
            notes.append(not_tried(first.device, tried, decoding=first.workload.decodes))
        settings, unit = [x.setting for x in self._entries], "tokens" if first.workload.decodes else "items"
        notes = list(dict.fromkeys(str(note) for note in notes if note))
        self._tuning = Tuning(first.model.name, first.device, budget, settings, notes, unit)

    def run(self) -> Tuning:
        groups: dict[tuple[int, int], list[_Entry]] = {}
        for entry in self._entries:
            groups.setdefault((entry.setting.batch_size, entry.setting.threads), []).append(entry)
        for number, ((size, count), group) in enumerate(groups.items()):
            threads = "1 thread" if count == 1 else f"{count} threads"
            with progress.part(f"batch {size}, {threads}", number, len(groups) + 1):
                self._screen([entry for entry in group if not self._rules_out(entry)])
        with progress.part("the leaders", len(groups), len(groups) + 1):
            while rivals := self._next_rivals():
                self._race(rivals)
        if len({x.hardware for x in self._tuning if x.hardware}) > 1:
            self._tuning.notes.append(
                "The executor's hosts have different hardware, so only one race's timings compare."
            )
        return self._tuning

    def _rules_out(self, entry: _Entry) -> bool:
        """Rule a setting out untried: a larger batch is no quicker, and fewer threads mend no fault of a build."""
        ours = entry.setting
        best = max(
            (x.rate for x in self._entries if x.checked and self._can_win(x) and self._is_well_in_budget(x)), default=0
        )
        for other in (x.setting for x in self._entries if x.trial.label == entry.trial.label):
            if other.batch_size == ours.batch_size and other.status not in ("agrees", "unchecked"):
                ours.reason = f"not tried, since it is not right with {other.threads} threads"
                if other.status in ("unsupported", "unavailable"):
                    ours.status, ours.reason = other.status, other.reason
            elif other.threads == ours.threads and other.batch_size < ours.batch_size and other.latency_ms:
                if self._budget and other.latency_ms > _DRIFT * self._budget:
                    ours.reason = "not tried, since a smaller batch is over the budget"
                elif _DRIFT * 1e3 * ours.batch_size / other.latency_ms < best:
                    ours.reason = "not tried, since it would lose even at the latency of a smaller batch"
            if ours.reason:
                return True
        return False

    def _can_win(self, entry: _Entry) -> bool:
        """Return whether nothing that is known so far rules the setting out."""
        setting = entry.setting
        in_time = not self._budget or (setting.latency_ms or 0) <= _LATER_DRIFT * self._budget
        return bool(entry.rate) and in_time and setting.status == ("agrees" if entry.checked else "unchecked")

    def _is_well_in_budget(self, entry: _Entry) -> bool:
        return not self._budget or 2 * (entry.setting.p99_ms or 0) <= self._budget

    def _screen(self, entries: list[_Entry]) -> None:
        """A check on a dataset or on prompts takes long, so there it waits until a setting leads."""
        if not entries:
            return
        comparison = entries[0].comparison
        if not comparison.workload.streams:
            for entry, result in zip(entries, comparison.run([x.trial for x in entries]), strict=True):
                _take_verdict(entry, result)
                _take_timing(entry.setting, result.samples_ms, result.hardware)
            return
        refusals = {entry: comparison.refusal(entry.trial) for entry in entries}
        tasks = [comparison.task_on(x.trial, x.trial.label, time_briefly) for x in entries if not refusals[x]]
        outcomes = supervisor.run_all(tasks, comparison.settings.executor)
        for entry in entries:
            if (outcome := refusals[entry] or next(outcomes)).failure:
                _take_failure(entry, outcome)
            else:
                _take_timing(entry.setting, *outcome.value)

    def _next_rivals(self) -> list[_Entry]:
        """Return the best setting so far and those that may beat it, or [] once no race is needed."""
        best = [x for x in self._entries if x.setting is self._tuning.best()]
        rivals: list[_Entry] = []
        for entry in sorted(self._entries, key=lambda x: -x.rate):
            bar = best[0].rate / _LATER_DRIFT if best else rivals[0].rate / _DRIFT if rivals else 0
            if entry.raced or entry.rate < bar or len(rivals + best) == _MOST_RIVALS or not self._can_win(entry):
                continue
            if not entry.checked:
                _take_verdict(entry, next(entry.comparison.run([replace(entry.trial, timing=False)])))
            if self._can_win(entry):
                rivals.append(entry)
        if rivals:
            return rivals + best
        # A setting may have lost to a leader that a later race put over the budget.
        left = [x for x in self._entries if x.raced and self._can_win(x) and self._tuning.is_within_budget(x.setting)]
        return [x for x in sorted(left, key=lambda x: -x.rate)[:1] if not x.setting.settled and not best]

    def _race(self, rivals: list[_Entry]) -> None:
        comparison, workloads = rivals[0].comparison, [x.comparison.run_reference() for x in rivals]
        arguments = (
            comparison.setup.frozen.snapshot,
            [(x.trial, x.setting.batch_size) for x in rivals],
            self._budget,
            *workloads,
        )
        outcome = comparison.setup.run(comparison.setup.task("", race, *arguments, per_step=True))
        if outcome.failure and len(rivals) > 1:  # they may not fit in memory together
            for entry in (x for x in rivals if not x.setting.settled):
                self._race([entry])
            return
        for index, entry in enumerate(rivals):
            entry.raced = True
            if outcome.failure:
                _take_failure(entry, outcome)
                continue
            lap = outcome.value[1][index]
            _take_timing(entry.setting, lap.samples, outcome.value[0])
            entry.setting.items_per_s, entry.setting.settled = lap.items_per_s, lap.settled


def _take_verdict(entry: _Entry, result: Result) -> None:
    entry.checked, setting = True, entry.setting
    setting.status, setting.reason, setting.caveat = result.status, str(result.reason), result.caveat


def _take_failure(entry: _Entry, outcome: Outcome) -> None:
    verdict = verdict_of(Evidence(outcome.error))
    entry.checked, entry.setting.status, entry.setting.reason = True, verdict.status, verdict.reason


def _take_timing(setting: Setting, samples: list[float], hardware: str) -> None:
    if samples:
        setting.latency_ms, setting.p99_ms = statistics.median(samples), float(np.percentile(samples, 99))
        setting.items_per_s = 1e3 * setting.batch_size / setting.latency_ms
        setting.calls, setting.hardware = len(samples), hardware
