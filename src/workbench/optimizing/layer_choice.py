"""From a preset on one backend to a format for each layer: fit the weights, rank the layers, and climb the ladder."""

from collections.abc import Sequence
from dataclasses import replace

from workbench.backends import registry
from workbench.core.recipe import NEAREST, Recipe, methods_for
from workbench.diagnosis.case import JudgedTrial
from workbench.optimizing import costs, harms, losses
from workbench.optimizing.contest import Contest, Entry
from workbench.optimizing.ladder import Ladder
from workbench.recipes.weight_formats import WeightLayer
from workbench.reports.optimization import SIZE, SPEED

_NEGLIGIBLE = {SIZE: 0.005, SPEED: 0.02}  # the share of the preset's cost that is not worth another build
_SAFER_RUNGS = (3, 9)  # how many times less harm they leave than the boldest rung that will do


class LayerChoice:
    """It keeps what it has measured, so it can be run again after the held-out data has tightened the limit."""

    def __init__(self, contest: Contest, preset: Entry, layers: Sequence[WeightLayer], *, can_fit: bool) -> None:
        self._contest, self._preset, self._layers, self._can_fit = contest, preset, layers, can_fit
        self._backend, self._comparison = preset.backend, contest.search
        self._saved: dict[str, float] | None = None
        self._ladder: Ladder | None = None
        self.problem = ""  # why the layers could not be ranked

    def run(self) -> None:
        start = self._with_best_method()
        if not self._can_choose_layers():
            return
        if self._contest.goal == SPEED:
            start = costs.leaving_slow_layers(start, self._layers, self._time_saved())
        if self._excess(start) <= 1 or self.problem:
            return
        self._ladder = self._ladder or self._rank()
        if self._ladder is None:
            return
        ladder = replace(self._ladder, start=start)
        negligible = _NEGLIGIBLE[self._contest.goal] * self._contest.cost(self._preset)
        passing = list(ladder.climb(self._excess, negligible))
        if passing and losses.counts_items(self._preset.rough):
            self._add_safer_builds(ladder, passing[-1])

    def _excess(self, recipe: Recipe) -> float:
        return self._contest.excess(self._contest.measure(self._backend, recipe))

    def _with_best_method(self) -> Recipe:
        """A fit costs no size and no time, and a task's verdict is the likelier the less noise there is."""
        preset = self._preset
        is_enough = self._contest.excess(preset) <= 1 and not losses.counts_items(preset.rough)
        if is_enough or not self._can_fit or preset.recipe.method != NEAREST:
            return preset.recipe
        recipes = [replace(preset.recipe, method=method) for method in methods_for(preset.recipe.target)]
        entries = [self._contest.measure(self._backend, recipe) for recipe in recipes]
        return min((x for x in entries if x is preset or x.rough.ran_as), key=lambda x: x.noise).recipe

    def _can_choose_layers(self) -> bool:
        is_mixed = self._preset.recipe.precision in self._backend.mixed
        return is_mixed and harms.can_measure(self._comparison.model, decodes=self._comparison.workload.decodes)

    def _time_saved(self) -> dict[str, float]:
        if self._saved is None:
            comparison, trial = self._comparison, self._comparison.trial(self._backend, self._preset.recipe)
            outcome = comparison.setup.run(comparison.task_on(trial, "timing each layer", costs.time_saved))
            self._saved = outcome.value or {}
        return self._saved

    def _rank(self) -> Ladder | None:
        """Every backend packs the same weights, so those are ranked on the one that is quickest to build."""
        comparison, recipe = self._comparison, Recipe(self._preset.recipe.precision)
        native = registry.native(comparison.model)
        backend = native if recipe.target.weights_only and recipe.precision in native.mixed else self._backend
        trial = replace(comparison.trial(backend, recipe), timing=False, stateful=comparison.workload.stateful)
        result = replace(self._preset.rough, worst_batches=self._preset.rough.worst_batches or [0])
        outcome = harms.measure(JudgedTrial(comparison, trial, result))
        if outcome.failure:
            self.problem = outcome.reason
            return None
        start, found = self._preset.recipe, outcome.value
        if self._contest.goal == SIZE:
            return Ladder(start, costs.moves_for_size(start, self._backend, self._layers, found), found)
        start = costs.leaving_slow_layers(start, self._layers, self._time_saved())
        return Ladder(start, costs.moves_for_speed(start, self._time_saved(), found), found)

    def _add_safer_builds(self, ladder: Ladder, count: int) -> None:
        """Give the held-out data steps to go up by, since the boldest rung may have passed by luck."""
        for factor in _SAFER_RUNGS:
            if (safer := ladder.first_within(ladder.harm_left(count) / factor)) < len(ladder.moves):
                self._contest.measure(self._backend, ladder.rung(safer))
        if wider := ladder.start.target.wider:
            self._contest.measure(self._backend, Recipe(wider, method=ladder.start.method))
