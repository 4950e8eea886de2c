"""How much each layer's own error harms the outputs. It is measured in a worker, with no build for each layer."""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import torch

from workbench.backends.graph import Values
from workbench.core import trees
from workbench.core.recipe import ROOT
from workbench.diagnosis.case import JudgedTrial
from workbench.diagnosis.experiments import Experiments, SearchSetup
from workbench.diagnosis.modules import ModuleSteps, ModuleTree
from workbench.diagnosis.rounding.simulation import RoundingSimulation
from workbench.diagnosis.search import Suspect, graph_level, suspects, worst_suspect
from workbench.diagnosis.steps import Steps, row_of, size_of
from workbench.judging.numeric import Deviation
from workbench.loaders.model import Model
from workbench.workers.worker import Outcome
from workbench.workloads.prompts.workload import PromptWorkload
from workbench.workloads.trial import Trial

_LARGEST_EFFECT = 1e15  # stands for an infinite one, so that harms can be added and divided
_LEAST_ERROR = 1e-5  # of a layer that is really quantised


@dataclass(frozen=True)
class Harms:
    by_layer: dict[str, float]  # the worst first; the harms of independent layers add up
    has_larger_units: bool = False  # at the next level, there are larger modules to choose from
    # The rest is for a torch model at half precision.
    overflowing: frozenset[str] = frozenset()  # the layers whose outputs do not fit the half type
    feeds: dict[str, set[str]] = field(default_factory=dict)  # the layers that take each one's output as it is


def measure(case: JudgedTrial, level: int = 0) -> Outcome:
    """The outcome's value is the `Harms`. Level 0 has single layers, and later levels have ever larger modules."""
    comparison = case.comparison
    if comparison.workload.decodes:
        return comparison.setup.run(comparison.task_on(case.trial, "ranking the layers", _by_gradients))
    is_built = case.result.ran_as is not None

    def attempt(setup: SearchSetup) -> Outcome:
        return case.in_worker("ranking the layers", _by_injection, setup, level, is_built, per_step=True)

    return case.search(attempt)


def can_measure(model: Model, *, decodes: bool) -> bool:
    return model.is_python if decodes else model.can_keep_layers


def _by_gradients(model: Model, workload: PromptWorkload, trial: Trial) -> Harms:
    simulation = RoundingSimulation(model, workload, trial)
    return Harms({layer: kl for layer, kl in simulation.estimates().items() if layer in simulation.raisable})


def _by_injection(model: Model, setup: SearchSetup, level: int, is_built: bool) -> Harms:
    """Run each layer alone on the real backend, and inject its error into the reference."""
    experiments, target = Experiments.of(model, setup), setup.trial.target
    if experiments.data and is_built:
        experiments.set_sqnr_threshold()
    if not model.is_python:
        judge = functools.partial(experiments.judge.one, precision=target.name, index=experiments.failing)
        nodes = graph_level(model, experiments.judge.samples[experiments.failing], judge)
        return Harms(_ranked(experiments, nodes, is_built))
    tree = ModuleTree(experiments)
    levels = list(itertools.islice(_levels(tree, setup.trial), level, None)) or [[]]
    steps = ModuleSteps(tree, levels[0])
    harms = Harms(_ranked(experiments, steps, is_built) if steps.steps else {}, len(levels) > 1)
    if not target.half:
        return harms
    limit = torch.finfo(target.dtype).max
    overflowing = {step.layer for step in steps.steps if (row_of(steps, step).largest or 0) > limit}
    outputs = trees.tensors(experiments.judge.reference.outputs).values()
    if any((x.nan_to_num(0, 0, 0).abs() > limit).any() for x in outputs if x.is_floating_point()):
        overflowing.add(ROOT)
    feeds = {path: tree.feeds[path] | ({ROOT} if path in tree.children[""] else set()) for path in harms.by_layer}
    return replace(harms, overflowing=frozenset(overflowing), feeds=feeds)


def _levels(tree: ModuleTree, trial: Trial) -> Iterator[list[str]]:
    """Yield single layers first, and then larger modules, for a fault in the code between layers."""
    target = trial.target
    if target.quantised:
        modules = {path: tree.unhooked.get_submodule(path) for path in tree.sources}
        yield [path for path, x in modules.items() if _has_matrix(x) and (target.weights_only or not _is_table(x))]
    for height in range(1 if target.quantised else 0, tree.height()):
        yield tree.units(height)


def _has_matrix(module: torch.nn.Module) -> bool:
    return any(weight.ndim > 1 for weight in module.parameters(recurse=False))


def _is_table(module: torch.nn.Module) -> bool:
    return isinstance(module, torch.nn.Embedding | torch.nn.EmbeddingBag)


def _ranked(experiments: Experiments, level: Steps, is_built: bool) -> dict[str, float]:
    if experiments.trial.target.half:
        found = suspects(experiments, level, level.steps, most=None)
        if not is_built:  # A layer that cannot run at all does the most harm.
            ran, nothing = {x.step for x in found}, [Values() for _ in level.values]
            found += [Suspect(step, nothing, Deviation(), math.inf) for step in level.steps if step not in ran]
    else:
        steps = [step for step in level.steps if any(weight.ndim > 1 for weight in step.weights)]
        found = suspects(experiments, level, steps, most=None) if steps else []
        found = [x for x in found if x.effect and size_of(x.own) > _LEAST_ERROR]
    first = worst_suspect(found)  # the one that `explain` would name
    found.sort(key=lambda suspect: (suspect is not first, -suspect.effect))
    return {x.step.layer: min(x.effect, _LARGEST_EFFECT) ** 2 for x in found}
