"""The builds that `optimize` has measured, and how one of them becomes the best so far."""

import math
from dataclasses import dataclass, replace

from workbench.backends.base import Backend
from workbench.comparison.compare import Comparison
from workbench.comparison.results import result_of
from workbench.comparison.trial import time_briefly
from workbench.core import progress
from workbench.core.recipe import Recipe
from workbench.judging.verdict import Evidence, present, verdict_of
from workbench.optimizing import losses
from workbench.optimizing.held_out_checks import HeldOutChecks
from workbench.reports import latency
from workbench.reports.optimization import SIZE, SPEED
from workbench.reports.result import Result
from workbench.workers.worker import Outcome
from workbench.workloads.trial import Trial

_MARGIN = 0.9  # of the budget, that a build may use on the search's data
_SAFE_LOSS = 0.5  # of the budget: such a build is checked at once, so that there is an answer early
_CLEAR_GAIN = 1.1  # A build that gains less waits for the last checks, by when a better one may have been found.
_TIE = {SIZE: 1.01, SPEED: 1.03}
_TIE_BETWEEN_BACKENDS = 1.03  # Their files hold the same weights in slightly other ways, and may differ much in speed.
_MOST_IN_LINE = 4
_LEAST_STEP = 1 / 3  # of the time that the best build saves; a safer one that saves less is not worth a question first
_MOST_RIVALS = 4  # that are timed in turns
_DRIFT = 1.5  # A build that took so many times as long as another is taken to be slower, without taking turns.
_NOISE_AFTER_REFUSAL = (0.25, 0.5, 0.8)  # the least, the usual and the most that is allowed of the refused build's
_ONLY_TIMED = verdict_of(Evidence(doubts=present("it was only timed, and not judged")))


@dataclass(eq=False)
class Entry:
    backend: Backend
    recipe: Recipe
    rough: Result  # on the search's data
    held_out: Result | None = None
    passed_over: str = ""  # why it did not win, although it agrees on the held-out data
    lacks_evidence: bool = False
    is_only_timed: bool = False

    @property
    def result(self) -> Result:
        return self.held_out or self.rough

    @property
    def noise(self) -> float:
        return losses.noise_of(self.rough)


class Contest:
    """`search` and `verdict` hold different items, and give the same builds."""

    def __init__(self, search: Comparison, verdict: Comparison, goal: str) -> None:
        self.search, self.verdict, self.goal, self.settings = search, verdict, goal, verdict.settings
        self.entries: dict[tuple[Backend, Recipe], Entry] = {}
        self.checks = HeldOutChecks()
        self.most_noise = math.inf  # It falls when the held-out data refuses a build.
        self._last_rivals: set[Entry] = set()  # They have taken turns on the search's data.
        self.baseline: Entry  # plain fp32 on the best backend so far
        self.leader: Entry

    def open(self, backends: list[Backend], plain: Recipe) -> None:
        """Get a first answer: the plain model on the first backend on which it agrees."""
        for backend in backends:
            [result] = self.verdict.run([self.verdict.trial(backend, plain)])
            entry = self.entries[backend, plain] = Entry(backend, plain, result, result)
            if result.status == "agrees":
                self.baseline = self.leader = entry
                return
        self.baseline = self.leader = next(iter(self.entries.values()))

    def time_first_answer(self) -> None:
        """Time it as its rivals will be, since the search's batches may have other shapes than the held-out ones."""
        leader = self.leader
        if self.goal == SPEED and leader.rough is leader.held_out:
            outcome = self._time_briefly(self.search.trial(leader.backend, leader.recipe))
            samples_ms = leader.rough.samples_ms if outcome.failure else outcome.value[0]
            leader.rough = replace(leader.rough, samples_ms=samples_ms)

    def measure(self, backend: Backend, recipe: Recipe) -> Entry:
        """Judge a build on the search's data. For size, time only decides between backends, by their presets."""
        entry = self.entries.get((backend, recipe))
        if entry and not entry.is_only_timed:
            return entry
        progress.stop_if_cancelled()
        trial = replace(self.search.trial(backend, recipe), briefly=True)
        needs_timing = trial.timing and not entry and (self.goal == SPEED or recipe.is_preset)
        [result] = self.search.run([replace(trial, timing=needs_timing)])
        if entry is None:
            return self.entries.setdefault((backend, recipe), Entry(backend, recipe, result))
        entry.rough, entry.is_only_timed = replace(result, samples_ms=entry.rough.samples_ms), False
        return entry

    def time(self, backend: Backend, recipe: Recipe) -> Entry:
        """Time a build without judging it, which takes far less than a pass over the data."""
        trial = self.search.trial(backend, recipe)
        if entry := self.entries.get((backend, recipe)):
            return entry
        if not self.search.workload.streams or self.search.refusal(trial):
            return self.measure(backend, recipe)
        outcome = self._time_briefly(trial)
        if outcome.failure:
            entry = Entry(backend, recipe, result_of(self.search.workload, trial, outcome))
        else:
            rough = Result(backend.name, trial.asked, _ONLY_TIMED.status, _ONLY_TIMED.reason, recipe=trial.built_with)
            rough.samples_ms, rough.hardware = outcome.value
            entry = Entry(backend, recipe, rough, is_only_timed=True)
        return self.entries.setdefault((backend, recipe), entry)

    def _time_briefly(self, trial: Trial) -> Outcome:
        progress.stop_if_cancelled()
        return self.search.setup.run(self.search.task_on(trial, trial.label, time_briefly))

    def judge_fast_builds(self) -> None:
        """Judge the reduced builds that were only timed, from the fastest, for as long as they could win."""
        timed = [x for x in self.entries.values() if x.is_only_timed and x.recipe.target.reduced]
        for entry in sorted(timed, key=self.cost):
            if not self.is_better(self.best_so_far(), entry) and self.is_better(entry, self.leader):
                self.measure(entry.backend, entry.recipe)

    def best_so_far(self) -> Entry:
        """Return the leader, or a better build that the held-out data has yet to judge."""
        return min([self.leader, *self.promising()], key=self.cost)

    def cost(self, entry: Entry) -> float:
        cost = entry.rough.size_mb if self.goal == SIZE else entry.rough.latency_ms
        return math.inf if cost is None else cost

    def excess(self, entry: Entry) -> float:
        """Return the factor by which its noise must fall before it is worth a question to the held-out data."""
        if entry.is_only_timed:  # There is nothing to choose about a plain build, so it goes there at once.
            return math.inf if entry.recipe.target.reduced else 0.0
        margin = _MARGIN if losses.deciding_metric(entry.rough) or self.search is not self.verdict else 1.0
        by_noise = entry.noise / self.most_noise if 0 < self.most_noise < math.inf else 0.0
        return max(losses.excess_of(entry.rough, self.settings, margin), by_noise)

    def is_better(self, entry: Entry, other: Entry) -> bool:
        tie = _TIE[self.goal] if entry.backend is other.backend else _TIE_BETWEEN_BACKENDS
        return self.cost(entry) * tie < self.cost(other)

    def promising(self) -> list[Entry]:
        """Return the unchecked builds that meet the budget on the search's data and beat the leader, the best first."""
        unchecked = [x for x in self.entries.values() if x.held_out is None]
        judged = [x for x in unchecked if x.rough.status in ("agrees", "unchecked")]
        return sorted((x for x in judged if self.excess(x) <= 1 and self.is_better(x, self.leader)), key=self.cost)

    def best_of(self, entries: list[Entry]) -> Entry:
        """Among those that tie at the goal, take the one with clearly less noise, and then the faster."""
        first = min(entries, key=self.cost)
        tied = [x for x in entries if not self.is_better(first, x)]
        least = min(x.noise for x in tied)
        return min((x for x in tied if x.noise <= 1.1 * least), key=lambda x: x.rough.latency_ms or math.inf)

    def check_safe_builds(self) -> None:
        """Check the best build that is all but sure to be accepted, if it is clearly better than the leader."""
        if any(self._is_safe(x) and self.cost(x) * _CLEAR_GAIN < self.cost(self.leader) for x in self.promising()):
            self._time_rivals()
            safe = [x for x in self.promising() if self._is_safe(x)]
            if safe and self.checks.are_open:
                self._check(self.best_of(safe))

    def check_best_builds(self) -> bool:
        """Check the best builds, from the safest to the boldest. Return False if the search has to look again."""
        self._time_rivals()
        is_settled = all(self.checks.are_open and self._check(entry) for entry in self._line_up())
        if plain := [x for x in self.promising() if not x.recipe.target.reduced]:  # These need no evidence.
            self._check(self.best_of(plain))
        return is_settled

    def _is_safe(self, entry: Entry) -> bool:
        if not entry.recipe.target.reduced:
            return True
        loss = losses.loss_of(entry.rough, self.settings) or 0.0
        return not losses.deciding_metric(entry.rough) or (loss <= _SAFE_LOSS and self.checks.would_accept(entry.rough))

    def _line_up(self) -> list[Entry]:
        """The best build may have passed a count of few items by luck, so those with less noise go before it."""
        line, left = list[Entry](), self.promising()
        if self.goal == SPEED:
            gains = {x: self.cost(self.leader) - self.cost(x) for x in left}
            left = [x for x in left if gains[x] >= _LEAST_STEP * max(gains.values())]
        while left and len(line) < _MOST_IN_LINE:
            line.append(best := self.best_of(left))
            left = [x for x in left if losses.counts_items(x.rough) and x.noise < best.noise / 2]
        return line[::-1]

    def _time_rivals(self) -> None:
        """The machine may have been busier for one build than for another."""
        if self.goal != SPEED:
            return
        unchecked = [x for x in self.entries.values() if x.held_out is None and x.rough.samples_ms]
        ranked = sorted([self.leader, *(x for x in unchecked if self.excess(x) <= 1)], key=self.cost)
        rivals = [x for x in ranked[:_MOST_RIVALS] if self.cost(x) <= _DRIFT * self.cost(ranked[0])]
        if len(rivals) > 1 and not self._last_rivals.issuperset(rivals):
            self.search.time_in_turns([x.rough for x in rivals])
            self._last_rivals = set(rivals)

    def _check(self, entry: Entry) -> bool:
        """Judge a build on the held-out data, and make it the leader if it is accepted and is truly better."""
        progress.stop_if_cancelled()
        is_reduced = entry.recipe.target.reduced
        has_met_leader = self.leader is self.baseline and self._last_rivals >= {entry, self.leader}
        takes_turns = self.goal == SPEED and (is_reduced or not has_met_leader)
        [result] = self.verdict.run([replace(self.verdict.trial(entry.backend, entry.recipe), briefly=takes_turns)])
        if not (self.checks.accept(result) if is_reduced else result.status == "agrees"):
            entry.held_out = result
            if result.status == "agrees":
                entry.passed_over = "the held-out data cannot rule out that it loses twice the budget"
                entry.lacks_evidence = True
            if is_reduced and (loss := losses.loss_of(result, self.settings)) is not None:
                self._lower_noise_limit(entry, loss)
            return False
        if takes_turns:
            wins = self._is_faster_in_turns(result)
        else:
            wins = self.goal == SIZE or is_faster(entry.rough, self.leader.rough)
        entry.held_out = result
        if not wins:
            entry.passed_over = "timed in turns, it is no faster than the best so far"
        elif is_reduced:
            self.leader = entry
        else:
            self.leader = self.baseline = entry
        return True

    def _lower_noise_limit(self, refused: Entry, loss: float) -> None:
        least, usual, most = _NOISE_AFTER_REFUSAL
        share = min(max((_MARGIN / loss) ** 2, least), most) if loss > 1 else usual
        self.most_noise = min(self.most_noise, share * refused.noise or math.inf)

    def _is_faster_in_turns(self, result: Result) -> bool:
        others = [x.result for x in dict.fromkeys([self.leader, self.baseline])]
        self.verdict.time_in_turns([result, *others])
        if self.leader is not self.baseline and not is_faster(self.leader.result, self.baseline.result):
            self.leader.passed_over = "timed in turns, it is no faster than the plain model"
            self.leader = self.baseline
        return all(is_faster(result, other) for other in others)


def is_faster(result: Result, other: Result) -> bool:
    return bool(result.samples_ms and other.samples_ms) and not latency.tied(result.samples_ms, other.samples_ms)
