"""Find the fastest or the smallest build that is still right: presets first, then a format for each layer."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from workbench.backends import registry
from workbench.backends.base import WEIGHTS_ONLY, Backend, TorchBackend
from workbench.comparison.choices import backend_list, pairs_to_try, recipe_list
from workbench.comparison.compare import Comparison
from workbench.core import progress
from workbench.core.errors import Cancelled, WorkbenchError, unknown
from workbench.core.precisions import precision_of, usual_precisions
from workbench.core.recipe import Recipe
from workbench.core.torch_compat import cpu_has_bf16
from workbench.optimizing import costs, findings, splits
from workbench.optimizing.clock import Clock
from workbench.optimizing.contest import Contest, Entry
from workbench.optimizing.layer_choice import LayerChoice
from workbench.recipes.weight_formats import WeightLayer
from workbench.reports.optimization import GOALS, SPEED, Optimization
from workbench.workloads.settings import Settings

_SHARE_FOR_PRESETS = 0.4  # of the time that is left, after which no further preset is started until the others are done
_LEAST_FOR_CHECKS, _MOST_FOR_CHECKS = 0.2, 0.5  # of the time that is left, kept for the held-out data
_MOST_REFINED = 3  # presets whose layers are chosen one by one
_RAN = ("agrees", "unchecked", "differs")
_FOR_SIZE = (*WEIGHTS_ONLY, "fp16")


def optimize(
    model: Any,
    inputs: Any = None,
    *,
    goal: str = SPEED,
    time_limit: float = 300,
    backends: Sequence[str] | str | None = None,
    precisions: Sequence[str | torch.dtype | Recipe] | str | torch.dtype | Recipe | None = None,
    **settings: Any,
) -> Optimization:
    """Return the best build that agrees on held-out data. It also takes `compare`'s other arguments.

    goal: "speed" or "size". The budget is `max_drop` for a task, `max_kl` for prompts, and otherwise the numeric test.
    time_limit: seconds. Then, or when it is interrupted, it returns the best so far. Plain fp32 is always checked.
    backends, precisions: those to start from, in place of the usual ones.
    """
    if goal not in GOALS:
        raise unknown("goal", goal, GOALS)
    clock, checked = Clock(time_limit), Settings.of(settings)
    if goal == SPEED and not checked.timing:
        raise WorkbenchError('A search for speed has to time its builds. Leave timing=False out, or pass goal="size".')
    chosen, named = backend_list(backends), recipe_list(precisions)
    with progress.bar():
        return _Search(Comparison.of(model, inputs, checked), goal, clock, chosen, named).run()


class _Search:
    def __init__(
        self, whole: Comparison, goal: str, clock: Clock, backends: list[Backend], named: list[Recipe]
    ) -> None:
        setup, workload = whole.setup, whole.workload
        self._clock, self._goal, self._is_named = clock, goal, bool(named)
        self._split = splits.split(
            workload.item_keys(), decodes=workload.decodes, calibrates=workload.calibration is None
        )
        if workload.calibration is None and self._split.search:
            workload.calibration = workload.calibration_from(self._split.calibration or self._split.search)
        self._calibration = workload.calibration
        search = verdict = whole
        if self._split.search:
            search = Comparison(setup, workload.only(self._split.search))
            verdict = Comparison(setup, workload.without(self._split.used))
        self._contest, self._plain = Contest(search, verdict, goal), _plain_recipe(whole)
        self._backends = [backend for backend, _ in pairs_to_try(setup, workload, backends, [self._plain])]
        others = [] if backends else _further_backends(whole, self._plain)
        self._backends += [x for x in others if x.is_searched and x not in self._backends]
        self._presets_left = self._presets(whole, named)
        self._presets_tried: list[Entry] = []
        self._choices: dict[Entry, LayerChoice] = {}
        self._layers: list[WeightLayer] = []
        self._has_chosen_layers = False
        self._others = [x.name for x in others if x not in self._backends and not x.only_decodes]

    def run(self) -> Optimization:
        contest, is_cancelled = self._contest, False
        contest.open(self._backends, self._plain)
        try:
            if contest.leader.result.status == "agrees":
                self._improve()
        except (Cancelled, KeyboardInterrupt):
            is_cancelled = True
        ending = "It was cancelled" if is_cancelled else ""
        if self._clock.left <= 0 and (self._clock.ran_out or self._presets_left) and not is_cancelled:
            ending = f"The time limit of {self._clock.limit:g} s cut the search short"
        found = findings.gather(contest, self._layers, ending, self._not_tried())
        unit = "prompt" if contest.verdict.workload.decodes else "item"
        calibration = self._calibration if found.recipe.needs_calibration else None
        notes = [self._split.sentence(unit), *found.notes]
        return replace(found, notes=notes, seconds=self._clock.elapsed, calibration=calibration)

    def _improve(self) -> None:
        contest, clock = self._contest, self._clock
        for_checks, is_settled = clock.elapsed, False  # The first answer has shown about how long checks take.

        def headline() -> str:
            return f"best so far: {findings.in_brief(contest.leader.result, self._goal)}"

        def explore(work: Callable[[], None]) -> None:
            kept = min(max(for_checks / max(clock.left, 1e-9), _LEAST_FOR_CHECKS), _MOST_FOR_CHECKS)
            clock.run(work, 1 - kept, headline)

        def check() -> None:
            nonlocal is_settled
            is_settled = contest.check_best_builds()

        while True:
            if self._presets_left:
                explore(self._try_presets)
            explore(self._choose_layers)
            clock.run(check, headline=headline)
            is_done = is_settled and self._has_chosen_layers and not self._presets_left
            if is_done or not contest.checks.are_open or clock.left <= 0:
                return

    def _presets(self, whole: Comparison, named: list[Recipe]) -> list[tuple[Backend, Recipe]]:
        """Return the pairs to start from. Those that were named are kept even if they cannot work, to say why."""
        names: Sequence[str] = _FOR_SIZE
        if self._goal == SPEED:
            gpu, decodes = whole.device != "cpu", whole.workload.decodes
            names = usual_precisions(gpu=gpu, bf16=cpu_has_bf16(), calibrated=True, decoding=decodes)
        if precision_of(whole.model.holds).reduced:  # A file that is already reduced can only change its runtime.
            names = []
        usual = [Recipe(x) for x in names if self._calibration is not None or not precision_of(x).calibrated]
        recipes = dict.fromkeys([self._plain, *(named or usual)] if self._goal == SPEED else named or usual)
        pairs = [(backend, recipe) for recipe in recipes for backend in self._backends]
        if self._goal == SPEED and not named:
            pairs.sort(key=lambda pair: self._turn_for_speed(*pair))
        return pairs if named else [pair for pair in pairs if not whole.refusal(whole.trial(*pair))]

    def _turn_for_speed(self, backend: Backend, recipe: Recipe) -> tuple[bool, bool, int, bool]:
        """Plain builds come first, and then those likely to be fast. Only calibrated int8 reaches convolutions."""
        return recipe != self._plain, _is_slow(backend, recipe), recipe.target.bits, not recipe.target.calibrated

    def _try_presets(self) -> None:
        contest, enough = self._contest, (1 - _SHARE_FOR_PRESETS) * self._clock.left
        if not self._layers:
            verdict, trial = contest.verdict, contest.verdict.trial(contest.baseline.backend, self._plain)
            task = verdict.task_on(trial, "listing the layers", costs.weight_layers)
            self._layers = verdict.setup.run(task).value or []
        contest.time_first_answer()
        while self._presets_left:
            backend, recipe = self._presets_left[0]
            if not self._is_needless(backend, recipe):
                build = contest.time if self._goal == SPEED else contest.measure
                self._presets_tried.append(build(backend, recipe))
            del self._presets_left[0]
            if not self._presets_left or self._presets_left[0][1] != recipe:
                contest.judge_fast_builds()
                contest.check_safe_builds()
                if self._clock.left < enough:
                    return

    def _is_needless(self, backend: Backend, recipe: Recipe) -> bool:
        """Some presets are tried only until one build at their precision has run.

        For speed, those are the slow ones. For size, they are the wider formats, in which the backends differ little.
        """
        contest, alike = self._contest, [x.rough for x in self._presets_tried if x.recipe == recipe]
        if self._is_named:
            return False
        if self._goal == SPEED:
            return _is_slow(backend, recipe) and any(x.samples_ms for x in alike)
        if recipe.target.half:
            return contest.leader is not contest.baseline or bool(contest.promising())
        return not recipe.target.wider and any(x.status in ("agrees", "unchecked") for x in alike)

    def _choose_layers(self) -> None:
        """Raising layers only adds cost, so a preset is worth refining only if it is as good as the best so far."""
        contest, self._has_chosen_layers = self._contest, False
        contest.judge_fast_builds()
        judged = [x for x in self._presets_tried if x.rough.status in _RAN and not x.is_only_timed]
        left = [x for x in judged if x.recipe.target.repairable]
        for _ in range(_MOST_REFINED if self._split.search else 0):
            best = contest.best_so_far()
            left = [x for x in left if not contest.is_better(best, x) and contest.is_better(x, contest.baseline)]
            if not left:
                break
            preset = contest.best_of(left)
            can_fit = isinstance(self._calibration, list)
            self._choices.setdefault(preset, LayerChoice(contest, preset, self._layers, can_fit=can_fit)).run()
            left = [x for x in left if x.recipe != preset.recipe]  # Other backends round the same numbers.
        self._has_chosen_layers = True

    def _not_tried(self) -> list[str]:
        contest, sentences = self._contest, []
        if left := [
            f"{x.name} {recipe.name}" for x, recipe in self._presets_left if (x, recipe) not in contest.entries
        ]:
            sentences.append(f"These were not built: {', '.join(left)}.")
        if not self._has_chosen_layers:
            sentences.append("The choice of each layer's format was not finished.")
        for preset, choice in self._choices.items():
            if choice.problem:
                sentences.append(f"The layers of {preset.rough.name} could not be ranked: {choice.problem}.")
        if promising := contest.promising():
            build = findings.in_brief(promising[0].rough, self._goal)
            sentences.append(f"{build} met the budget on the search's data, but was not checked on the held-out data.")
        if self._others and self._goal == SPEED:
            sentences.append(f"These are slow to build, and are tried only if named: {', '.join(self._others)}.")
        return sentences


def _is_slow(backend: Backend, recipe: Recipe) -> bool:
    """Uncompiled torch is slow when quantised: on a CPU without VNNI, one call can take 25 times as long as at fp32."""
    return recipe.target.quantised and isinstance(backend, TorchBackend) and backend.quick


def _plain_recipe(whole: Comparison) -> Recipe:
    """Return fp32, unless the model is a reduced file or is too large for fp32."""
    model, reference = whole.model, whole.settings.reference_precision
    if precision_of(model.stored_at).reduced:
        return Recipe(model.stored_at)
    return Recipe(reference if precision_of(reference).reduced else model.first_precision)


def _further_backends(whole: Comparison, plain: Recipe) -> list[Backend]:
    """Return those that could take the model, and that `compare` does not try by default."""
    further = (backend for backend in registry.BACKENDS.values() if not backend.quick)
    return [backend for backend in further if not whole.refusal(whole.trial(backend, plain))]
