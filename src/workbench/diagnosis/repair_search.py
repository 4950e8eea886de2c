"""The search for the fewest layers to keep in fp32. It runs in a worker."""

import functools
import itertools
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

import torch

from workbench.backends.graph import Values
from workbench.core import progress, trees
from workbench.core.recipe import FP32_WITH_OUTPUTS, ROOT
from workbench.diagnosis.experiments import Experiments, Failure, SearchSetup
from workbench.diagnosis.modules import ModuleSteps, ModuleTree
from workbench.diagnosis.search import Suspect, graph_level, suspects, together, worst_suspect
from workbench.diagnosis.steps import Steps, row_of, size_of
from workbench.judging.numeric import Deviation
from workbench.loaders.model import Model
from workbench.workloads.trial import Trial
from workbench.workloads.worst_calls import Part

Keep = tuple[str, ...]
_BORDER = 4  # how many layers on each side of the cut may trade places


@dataclass(frozen=True)
class Split:
    """The inputs that the search leaves for the final check. With data, its parts take the place of inputs."""

    parts: list[Part]
    held_out: list[int]


@dataclass
class Found:
    trial: Trial
    candidates: int
    unused: list[int]  # the inputs that the search never looked at
    cut_short: bool = False  # by the time limit, so that fewer layers may do


class _OutOfTime(Exception):
    pass


@dataclass
class _Search:
    experiments: Experiments
    deadline: float
    built: bool  # the unrepaired model gave outputs
    parts: list[Part]
    best: Found | Failure = field(default_factory=lambda: Failure("the time ran out"))
    problem: str = "it differs even with every layer in fp32"
    slowest: float = 0.0
    always: Keep = ()  # kept beside the layers that are tried
    overflowing: set[str] = field(default_factory=set)
    tried: dict[Keep, set[int]] = field(default_factory=dict)

    @functools.cached_property
    def tree(self) -> ModuleTree | None:
        experiments = self.experiments
        return ModuleTree(experiments) if experiments.model.is_python else None

    def levels(self) -> Iterator[Steps]:
        """Yield single layers first, and then larger modules, for a fault in the code between layers."""
        experiments, tree, int8 = self.experiments, self.tree, self.experiments.trial.target.quantised
        if tree is None:
            failing = experiments.failing
            judge = functools.partial(experiments.judge.one, precision=experiments.trial.precision, index=failing)
            yield graph_level(experiments.model, experiments.judge.samples[failing], judge)
            return
        if int8:
            yield ModuleSteps(tree, [path for path in tree.sources if _has_matrix(tree.unhooked.get_submodule(path))])
        for height in range(int8, tree.height()):
            yield ModuleSteps(tree, tree.units(height))

    def ranking(self, level: Steps) -> list[Suspect]:
        """The layers whose own error does the most harm come first."""
        if self.experiments.trial.target.half:
            limit = torch.finfo(self.experiments.trial.target.dtype).max
            self.overflowing |= {step.layer for step in level.steps if (row_of(level, step).largest or 0) > limit}
            found = suspects(self.experiments, level, level.steps, most=None)
            if not self.built:
                ran, nothing = {x.step for x in found}, [Values() for _ in level.values]
                found += [Suspect(step, nothing, Deviation(), math.inf) for step in level.steps if step not in ran]
        else:
            steps = [step for step in level.steps if any(weight.ndim > 1 for weight in step.weights)]
            found = [
                x for x in suspects(self.experiments, level, steps, most=None) if x.effect and size_of(x.own) > 1e-5
            ]
        first = worst_suspect(found)  # the one that `explain` would name
        return sorted(found, key=lambda suspect: (suspect is not first, -suspect.effect))

    def trial(self, keep: Keep) -> Trial:
        """A kept layer's output stays in fp32 if it would overflow, or if it goes straight into another kept one."""
        tree, trial, keep = self.tree, self.experiments.trial, self.always + keep
        if tree is None or not trial.target.half:
            return replace(trial, recipe=trial.recipe.raising(keep), is_repair=True)
        with_outputs = (
            path
            for path in keep
            if path in self.overflowing or tree.feeds[path].intersection(keep) or self._feeds_root(path)
        )
        recipe = trial.recipe.raising(keep).with_layers(dict.fromkeys(with_outputs, FP32_WITH_OUTPUTS))
        return replace(trial, recipe=recipe, is_repair=True)

    def _feeds_root(self, path: str) -> bool:
        return bool(self.always and self.tree and path in self.tree.children[""])

    def check_time(self) -> None:
        if time.monotonic() + self.slowest > self.deadline:
            raise _OutOfTime

    def wrong_on(self, keep: Keep) -> set[int]:
        """Return the inputs on which a real build differs."""
        if keep not in self.tried:
            self.check_time()
            progress.task(f"trying {len(keep)} layers in fp32")
            start, trial = time.monotonic(), self.trial(keep)
            wrong = self.experiments.wrong_on(self.parts, recipe=trial.recipe)
            self.slowest = max(self.slowest, time.monotonic() - start)
            if isinstance(wrong, Failure):
                self.problem, wrong = wrong.reason, {-1}
            self.tried[keep] = wrong
        return self.tried[keep]

    def settle(self, level: Steps, ranked: list[Suspect], unused: list[int]) -> Keep | None:
        """Return the smallest set that agrees on all but the `unused` inputs."""

        def agrees(keep: Keep) -> bool:
            return self.wrong_on(keep) <= set(unused)

        def predicted(keep: Keep) -> float:
            self.check_time()
            return level.effect(together([x for x in ranked if x.step.layer not in keep])).severity

        keep = None
        for keep in _shrinking(ranked, agrees, predicted):
            something_left = len(keep) < len(ranked) or (self.experiments.trial.target.half and len(ranked) > 1)
            if not self.wrong_on(keep) and something_left:
                self.best = Found(self.trial(keep), len(ranked), unused)
        return keep

    def run(self, held_out: list[int]) -> None:
        self.among_layers(held_out)
        if isinstance(self.best, Failure) and self.tree and self.experiments.trial.target.half:
            self.with_own_forward(held_out)
        if isinstance(self.best, Failure):
            self.best = Failure(self.problem)

    def with_own_forward(self, held_out: list[int]) -> None:
        """Also keep the outermost `forward` in fp32, for a fault outside every layer."""
        assert self.tree
        outputs = trees.tensors(self.experiments.judge.reference.outputs).values()
        limit = torch.finfo(self.experiments.trial.target.dtype).max
        if any((x.nan_to_num(0, 0, 0).abs() > limit).any() for x in outputs if x.is_floating_point()):
            self.overflowing.add(ROOT)
        self.always, self.tried = (ROOT,), {}
        if not self.tree.children[""]:
            self.problem = "it has no layers, so nothing would be left at this precision"
        elif not self.wrong_on(()):
            self.best = Found(self.trial(()), len(self.tree.units(0)), held_out)
        else:
            self.among_layers(held_out)

    def among_layers(self, held_out: list[int]) -> None:
        for level in self.levels():
            ranked = self.ranking(level)
            keep = self.settle(level, ranked, held_out) if ranked else None
            if keep and self.wrong_on(keep):  # the held-out inputs refute it, so they join the search
                keep = self.settle(level, ranked, [])
            if keep:
                self.problem = "it agrees only with every layer in fp32"
                break


def search(model: Model, setup: SearchSetup, split: Split, seconds: float, built: bool) -> Found | Failure:
    experiments = Experiments.of(model, setup)
    state = _Search(experiments, time.monotonic() + seconds, built, split.parts)
    if experiments.data and built:
        experiments.set_sqnr_threshold()
    try:
        state.run(split.held_out)
    except _OutOfTime:
        return replace(state.best, cut_short=True) if isinstance(state.best, Found) else state.best
    return state.best


def _has_matrix(module: torch.nn.Module) -> bool:
    lookup = isinstance(module, torch.nn.Embedding | torch.nn.EmbeddingBag)
    return not lookup and any(weight.ndim > 1 for weight in module.parameters(recurse=False))


def _shrinking(
    ranked: list[Suspect], agrees: Callable[[Keep], bool], predicted: Callable[[Keep], float]
) -> Iterator[Keep]:
    """Yield ever smaller sets of layers that agree."""
    names = tuple(suspect.step.layer for suspect in ranked)
    # Independent errors add in squares, which predicts how many of the worst must go.
    count = next((n for n in range(1, len(names)) if math.hypot(*(x.effect for x in ranked[n:])) <= 1), len(names))
    failed, stride = 0, 1
    while not agrees(names[:count]):
        if count == len(names):
            return
        failed, count, stride = count, min(len(names), count + stride), 2 * stride
    yield names[:count]
    stride = 1
    while count - failed > 1:
        attempt, stride = max(count - stride, (count + failed) // 2), 2 * stride
        if agrees(names[:attempt]):
            count = attempt
            yield names[:count]
        else:
            failed = attempt
    if count > 1 and (single := next(filter(agrees, [(name,) for name in names[1 : min(count, _BORDER)]]), None)):
        yield single
        return
    # Errors also cancel and conspire, so a set with a gap, or with one layer in place of two, may still do.
    keep: Keep | None = names[:count]
    while keep and len(keep) > 1:
        last, spare = keep[-_BORDER:], [name for name in names if name not in keep][:_BORDER]
        fewer = [tuple(x for x in keep if x != dropped) for dropped in keep[-2 * _BORDER :]]
        fewer += [
            (*(x for x in keep if x not in pair), added) for pair in itertools.combinations(last, 2) for added in spare
        ]
        # The prediction may be wrong, so in the end each layer is left out in a real build.
        each = [tuple(x for x in keep if x != dropped) for dropped in reversed(keep)]
        if keep := next(filter(agrees, sorted(fewer, key=predicted)[:3] + each), None):
            yield keep
