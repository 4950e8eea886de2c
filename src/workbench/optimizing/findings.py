"""From the end of a contest to what `optimize` returns."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from workbench.comparison.compare import Comparison
from workbench.comparison.model_layers import model_layers
from workbench.comparison.saving import save_engine
from workbench.core import files
from workbench.core.codes import Code
from workbench.core.recipe import Recipe
from workbench.optimizing import costs, losses
from workbench.optimizing.contest import Contest, Entry
from workbench.recipes.weight_formats import WeightLayer
from workbench.reports.optimization import SIZE, MeasuredBuild, Optimization, mark_front
from workbench.reports.result import Result
from workbench.reports.wording import figure
from workbench.shipping import bundle


@dataclass(frozen=True)
class _Writer:
    comparison: Comparison

    def save(self, result: Result, path: files.PathLike) -> Path:
        return save_engine(self.comparison, result, path)

    def save_bundle(self, result: Result, folder: files.PathLike) -> Path:
        return bundle.save(self.comparison, result, folder)


def gather(contest: Contest, layers: Sequence[WeightLayer], ending: str, not_tried: list[str]) -> Optimization:
    """`ending` says why the search stopped early, if it did."""
    verdict, leader = contest.verdict, contest.leader
    builds = [_measured(contest, entry) for entry in contest.entries.values()]
    mark_front(builds, contest.goal)
    budget = losses.budget_of(leader.result, contest.settings)
    built_as = leader.recipe if leader.recipe.target.converts else Recipe.preset(verdict.model.holds)
    summary = [_outcome(contest, budget), f"{ending}, so a better build may exist." if ending else ""]
    return Optimization(
        verdict.model.name,
        verdict.device,
        contest.goal,
        leader.result,
        contest.baseline.result,
        builds,
        costs.layer_formats(layers, built_as, leader.backend),
        budget,
        " ".join(filter(None, [*summary, _advice_on_data(contest)])),
        not_tried,
        list(dict.fromkeys(verdict.notes)),
        model_layers=model_layers(verdict.model, leader.recipe, leader.backend),
        writer=_Writer(verdict),
    )


def in_brief(result: Result, goal: str) -> str:
    amount = _amount(result, goal)
    return f"{result.name} ({amount})" if amount else result.name


def _amount(result: Result, goal: str) -> str:
    if goal != SIZE:
        return result.speed
    return "" if result.size_mb is None else f"{figure(result.size_mb)} MB"


def _measured(contest: Contest, entry: Entry) -> MeasuredBuild:
    result = entry.result
    return MeasuredBuild(
        result.backend,
        result.recipe,
        result.status,
        result.size_mb,
        result.latency_ms,
        losses.loss_of(result, contest.settings),
        result.reason or entry.passed_over,
        held_out=entry.held_out is not None,
        is_winner=entry is contest.leader and result.status == "agrees",
    )


def _outcome(contest: Contest, budget: str) -> str:
    result, baseline, goal = contest.leader.result, contest.baseline.result, contest.goal
    if result.status != "agrees":
        return f"Nothing could be searched for, since even {result.name} does not agree: {result.reason}."
    if contest.leader is contest.baseline:
        better = "smaller" if goal == SIZE else "faster"
        found = f"no {better} build was shown to keep the budget, which is {budget}"
        return f"Nothing beats {result.precision}: {found}. The answer is {in_brief(result, goal)}."
    ours, theirs = ((x.size_mb if goal == SIZE else x.latency_ms) for x in (result, baseline))
    gain = ""
    if ours and theirs:
        gain = f" is {theirs / ours:.1f}x as {'small' if goal == SIZE else 'fast'} as {in_brief(baseline, goal)}, and"
    figures = f": {result.metric}" if result.metric else ""
    return f"{in_brief(result, goal)}{gain} keeps the budget of {budget} on the held-out data{figures}."


def _advice_on_data(contest: Contest) -> str:
    """Name a better build that was within the budget, and lacked only evidence."""
    better = [x for x in contest.entries.values() if x.held_out and contest.is_better(x, contest.leader)]
    doubted = [x for x in better if x.lacks_evidence or x.result.code == Code.TOO_FEW_ITEMS]
    if not doubted:
        return ""
    build = in_brief(min(doubted, key=contest.cost).result, contest.goal)
    return f"{build} is within the budget too, but on too few items to be sure: pass more data."
