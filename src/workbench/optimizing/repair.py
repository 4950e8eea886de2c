"""The search of `optimize` from a given backend and precision, for the fewest layers to keep in a wider format."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from workbench.backends import registry
from workbench.comparison.compare import Comparison
from workbench.core import progress
from workbench.core.codes import Code
from workbench.core.errors import WorkbenchError
from workbench.core.precisions import FP32, REPAIRABLE, precision_of
from workbench.core.recipe import ROOT, Recipe, as_recipe
from workbench.diagnosis.case import JudgedTrial
from workbench.loaders import load
from workbench.loaders.model import Model
from workbench.optimizing import costs, harms, losses
from workbench.optimizing.clock import Clock
from workbench.optimizing.contest import is_faster
from workbench.optimizing.ladder import Ladder, Move
from workbench.optimizing.repair_data import Division, divisions
from workbench.optimizing.repaired import Repair
from workbench.reports.result import Result
from workbench.reports.wording import figure

_BEYOND_REPAIR = (Code.CACHE_FAULT, Code.PADDING_FAULT)


def repair(
    model: Any,
    inputs: Any,
    backend: str,
    precision: str | torch.dtype | Recipe,
    *,
    time_limit: float = 60,
    **settings: Any,
) -> Repair:
    """Search for `time_limit` seconds; the final check and timing come on top. Takes `compare`'s other arguments."""
    clock = Clock(time_limit)
    if (model := load(model)).holds_tokenizer:
        from workbench.optimizing.mending import mend

        with progress.bar():
            return mend(JudgedTrial.of(model, inputs, backend, precision, settings), clock)
    if not as_recipe(precision).target.repairable:
        raise WorkbenchError(f"repair keeps layers in fp32, so it is for {', '.join(REPAIRABLE)}. Try wb.explain.")
    with progress.bar():
        case = JudgedTrial.of(model, inputs, backend, precision, settings)
        kept_as = case.trial.target.kept_as
        if case.result.status == "agrees":
            summary = f"It agrees as it is, with no layer kept {kept_as}."
            return _finish(case, case.result, Division.with_nothing_held_out(case), summary)
        if obstacle := _obstacle(case):
            return Repair(case.result, summary=f"No repair was found: {obstacle}.")
        return _search_and_check(case, clock)


def can_repair(model: Model, result: Result) -> bool:
    """Return whether a search makes sense."""
    if result.code in _BEYOND_REPAIR:
        return False
    if model.holds_tokenizer:
        return result.status in ("differs", "failed")
    wrong = result.status == "differs" or (result.status in ("failed", "unsupported") and _is_refused(result))
    return wrong and result.precision in registry.find(result.backend).mixed and model.can_keep_layers


def _is_refused(result: Result) -> bool:
    """One layer may be all that stops a half build: it has no such kernel, or a constant that does not fit."""
    return precision_of(result.precision).half and not (result.ran_as or result.crashed)


def _obstacle(case: JudgedTrial) -> str:
    result, trial, model, calls = case.result, case.trial, case.comparison.model, case.calls
    if result.status != "differs" and not (calls and _is_refused(result) and not calls.judge.reference.unusable):
        return f"it is {result.status} before any layer is kept"
    if calls and not model.can_keep_layers:
        raise WorkbenchError(f"repair needs a Python model or an ONNX file. Export {model.name} to ONNX first.")
    if result.code in _BEYOND_REPAIR or not harms.can_measure(model, decodes=case.comparison.workload.decodes):
        return f"keeping layers {trial.target.kept_as} cannot mend this"
    return "" if trial.asked in trial.backend.mixed else f"{trial.backend.name} cannot choose layers at {trial.asked}"


@dataclass
class _Fewest:
    """The fewest layers found so far that make the build agree on the data of one comparison."""

    case: JudgedTrial
    comparison: Comparison
    ranked: list[harms.Harms]  # for each level that has been measured
    recipe: Recipe | None = None
    summary: str = ""
    problem: str = ""
    results: dict[Recipe, Result] = field(default_factory=dict)

    def run(self) -> None:
        self.results[self.case.trial.recipe] = self.case.result
        self.problem = f"it differs even with every layer {self.case.trial.target.kept_as}"
        self._search(self.case.trial.recipe)
        if self.recipe or not (self.case.calls and self.case.trial.target.half and self.comparison.model.is_python):
            return
        if self.ranked and self.ranked[0].by_layer:  # The fault may be outside every layer.
            self._search(self.case.trial.recipe.with_layers({ROOT: FP32.name}))
        elif self.ranked:
            self.problem = "it has no layers, so nothing would be left at this precision"

    def _search(self, start: Recipe) -> None:
        for found in self._levels():
            ladder = Ladder(start, costs.moves_for_fewest(start, found), found)
            count = None
            for count in ladder.climb(self._excess):
                self._keep(ladder, ladder.moves[:count])
            if count is not None:
                self.problem = f"it agrees only with every layer {start.target.kept_as}"
                for moves in ladder.thin_out(count, self._excess):
                    self._keep(ladder, moves)
                return

    def _levels(self) -> Iterator[harms.Harms]:
        for level in itertools.count():
            if level == len(self.ranked):
                if (outcome := harms.measure(self.case, level)).failure:
                    self.problem = outcome.reason
                    return
                self.ranked.append(outcome.value)
            yield self.ranked[level]
            if not self.ranked[level].has_larger_units:
                return

    def _excess(self, recipe: Recipe) -> float:
        if recipe not in self.results:
            progress.stop_if_cancelled()
            [result] = self.comparison.run([replace(self.case.trial, recipe=recipe, is_repair=True)])
            self.results[recipe] = result
            if not result.ran_as:
                self.problem = result.reason
        return losses.excess_of(self.results[recipe], self.comparison.settings)

    def _keep(self, ladder: Ladder, moves: Sequence[Move]) -> None:
        recipe, count, total = ladder.recipe(moves), len(moves), len(ladder.moves)
        something_is_left = count < total or recipe.target.wider or (recipe.target.half and total > 1)
        if not something_is_left or self.results[recipe].code == Code.PRECISION_NOT_RUN:
            return
        self.recipe = recipe
        self.summary = f"{count} of {total} layers {'stays' if count == 1 else 'stay'} {recipe.target.kept_as}."
        if ROOT in ladder.start.layers:
            self.summary = f"The operators in the model's own forward stay in fp32, and {self.summary}"


def _search_and_check(case: JudgedTrial, clock: Clock) -> Repair:
    """If the held-out inputs refute the first answer, they join the search."""
    ranked = list[harms.Harms]()
    for division in divisions(case):
        search = _Fewest(division.case, division.search, ranked)
        clock.run(search.run)
        if search.recipe is None and division.case is not case and not clock.ran_out:
            ranked.clear()  # The fault may show only on the groups that were held out.
            continue
        if search.recipe is None:
            ending = f" within {clock.limit:g} s" if clock.ran_out else f": {search.problem}"
            return Repair(case.result, summary=f"No repair was found{ending}.")
        trial = replace(case.trial, recipe=search.recipe, is_repair=True, timing=case.comparison.settings.timing)
        [result] = division.verdict.run([replace(trial, batches=division.batches)])
        if result.status != "differs":
            break
    summary = search.summary
    if clock.ran_out:
        summary += f" The time limit of {clock.limit:g} s cut the search short, so fewer may do."
    return _finish(case, result, division, summary)


def _finish(case: JudgedTrial, result: Result, division: Division, summary: str) -> Repair:
    comparison = division.verdict
    fix = Repair(result, result.kept_in_fp32, held_out=division.held_out, summary=summary, comparison=comparison)
    fix.raised_to_8_bits = result.raised_to_8_bits
    if result.status == "unchecked":
        fix.summary += f" The final check could not confirm it: {result.reason}."
    elif result.status != "agrees":
        fix.summary += f" It is not repaired: on the final check it {result.status}."
    elif fix.held_out:
        agrees = "agrees" if case.calls and case.calls.data else "also agrees"
        fix.summary += f" It {agrees} on {', '.join(fix.held_out)}, which the search did not use."
    elif result.is_repair:
        advice = "check it on other data" if comparison.workload.streams else "pass more_inputs to check it on others"
        fix.summary += f" The search used every input: {advice}."
    if comparison.workload.decodes:
        _weigh_against_unrepaired(fix, case)
    elif comparison.settings.timing:
        _time_against_fp32(fix, case, division)
    return fix


def _weigh_against_unrepaired(fix: Repair, case: JudgedTrial) -> None:
    result, first = fix.result, case.result
    if result is first:
        return
    fix.baseline = first
    if result.size_mb and first.size_mb:
        fix.summary += (
            f" Its weights take {figure(result.size_mb, ',.4g')} MB against {figure(first.size_mb, ',.4g')} MB."
        )
    if case.comparison.settings.timing:
        case.comparison.time_in_turns([result, first])
        if first.samples_ms:
            fix.summary += f" It gives {result.speed} against {first.speed}."


def _time_against_fp32(fix: Repair, case: JudgedTrial, division: Division) -> None:
    comparison, result = division.verdict, fix.result
    plain = comparison.trial(case.trial.backend, Recipe(FP32.name))
    [fix.baseline] = comparison.run([replace(plain, batches=division.batches)])
    if fix.baseline.samples_ms and fix.baseline.hardware == result.hardware:
        comparison.time_in_turns([result, fix.baseline])
        if result.samples_ms:
            fix.summary += f" {speed_sentence(result, fix.baseline)}"


def speed_sentence(result: Result, baseline: Result) -> str:
    ours, plain, faster = result.latency_ms or 0, baseline.latency_ms or 0, is_faster(result, baseline)
    verdict = f"{plain / ours:.1f}x as fast as" if faster else "no faster than"
    doubt = ", which the timing cannot tell apart" if not faster and ours < plain else ""
    return f"It is {verdict} fp32 ({figure(ours)} ms against {figure(plain)} ms{doubt})."
