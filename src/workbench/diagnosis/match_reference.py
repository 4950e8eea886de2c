"""Find where a model departs from another one that was given as its reference.

Names rarely survive an export, so tensors are matched by their values. The culprit is the first step after which
nothing matches any more, and it is confirmed by giving it the reference's value.
"""

import math
from collections import defaultdict
from typing import Any

import torch

from workbench.core import progress, trees
from workbench.core.torch_compat import TorchDispatchMode
from workbench.diagnosis.experiments import Experiments
from workbench.diagnosis.nodes import NodeSteps
from workbench.diagnosis.search import Finding, graph_level, undivided
from workbench.diagnosis.steps import Step, size_of
from workbench.inputs.arguments import Sample
from workbench.judging import verdict
from workbench.loaders.model import Model
from workbench.loaders.onnx_file import OnnxModel
from workbench.trials.reference import reference_engine

_SAME = 2e-5  # of a tensor's scale
_MOST_EXPERIMENTS = 16


class _Record(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.made: list[torch.Tensor] = []
        self.read: dict[int, torch.Tensor] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.read |= {id(x): x for x in trees.tensors(args).values()}
        result = func(*args, **kwargs or {})
        self.made += [x.clone() for x in trees.tensors(result).values()]
        return result


def _activations(model: Model, sample: Sample) -> tuple[dict[str, torch.Tensor], list[torch.Tensor]]:
    """Every tensor that the reference computes, and those that could be its weights."""
    if isinstance(model, OnnxModel):
        level = NodeSteps(model, sample, lambda _: verdict.Verdict())
        return level.values[0], [weight for step in level.steps for weight in step.weights]
    engine = reference_engine(model, [sample], "cpu")
    with _Record() as record:
        engine(**engine._as_engine_inputs(sample.inputs))
    return {f"#{index}": tensor for index, tensor in enumerate(record.made)}, list(record.read.values())


def _sketch(tensor: torch.Tensor) -> torch.Tensor:
    picks = torch.randint(tensor.numel(), (256,), generator=torch.Generator().manual_seed(0))
    return tensor.flatten()[picks].double().nan_to_num(0, 0, 0)


def _distance(ours: torch.Tensor, theirs: torch.Tensor) -> float:
    theirs = theirs.reshape(ours.shape)
    return 0.0 if torch.equal(ours, theirs) else size_of(verdict.judge(ours, theirs, "fp32"))


def _is_among(weight: torch.Tensor, others: list[torch.Tensor]) -> bool:
    """Whatever its layout."""
    alike = (x.detach().float() for x in others if x.numel() == weight.numel() and x.is_floating_point())
    sums = lambda x: torch.stack([x.double().abs().sum(), x.double().relu().sum()])  # noqa: E731
    return any(torch.allclose(sums(weight), sums(other), rtol=1e-6) for other in alike)


def locate(experiments: Experiments, other: Model, other_sample: Sample, failing: int) -> tuple[Finding, str, bool]:
    """The finding, its cause, and whether the reference's value there makes the outputs agree."""
    judge = experiments.judge
    progress.task("recording both models")
    level = graph_level(experiments.model, judge.samples[failing], lambda outputs: judge.one(outputs, "fp32", failing))
    theirs, their_weights = _activations(other, other_sample)
    by_size: dict[tuple[int, bool], list[tuple[torch.Tensor, torch.Tensor]]] = defaultdict(list)
    for tensor in (x for x in theirs.values() if x.numel()):
        by_size[tensor.numel(), tensor.is_floating_point()].append((_sketch(tensor), tensor))

    def counterpart(key: str) -> tuple[float, torch.Tensor] | None:
        ours = level.values[0][key]
        if not isinstance(ours, torch.Tensor) or not (alike := by_size[ours.numel(), ours.is_floating_point()]):
            return None
        sketch = _sketch(ours)
        gaps = sorted(((float((other - sketch).norm()), x) for other, x in alike), key=lambda pair: pair[0])
        nearest = [x for gap, x in gaps[:4] if gap <= 2 * gaps[0][0]]  # the sketch may not tell these apart
        distance, best = min(((_distance(ours, x), x) for x in nearest), key=lambda pair: pair[0])
        if distance > _SAME and key in theirs and theirs[key].shape == ours.shape:
            distance, best = _distance(ours, theirs[key]), theirs[key]
        return distance, best.reshape(ours.shape)

    matches = {step: match for step in level.steps if (match := counterpart(step.keys[0]))}
    cleared: set[str] = set()  # tensors that lead to one that matches
    doubtful: list[Step] = []
    for step in reversed(level.steps):
        same = step in matches and matches[step][0] <= _SAME
        telling = same and matches[step][1].is_floating_point() and _sketch(matches[step][1]).unique().numel() > 2
        if telling or cleared.intersection(step.keys) and step.operator not in ("Shape", "Size"):
            cleared.update(step.reads)
        elif not same and not cleared.intersection(step.keys):
            doubtful.insert(0, step)
    rows = {step: level.row(step) for step in level.steps}
    for step, (distance, _) in matches.items():
        rows[step].accumulated_error = distance if step in doubtful or distance <= _SAME else None
        rows[step].own_error = distance if distance <= _SAME else None

    progress.task("giving each suspect the reference's value")
    tried = {}
    for step in [x for x in doubtful if x in matches][:_MOST_EXPERIMENTS]:
        tried[step] = level.effect([{step.keys[0]: matches[step][1]}])
        if not tried[step].reason:
            break
    if not tried:
        return undivided(experiments), "unknown", False
    confirmed = not list(tried.values())[-1].reason
    # With several faults no single value settles it; the first step that has a namesake, or helps most, is one.
    named = [step for step in tried if step.keys[0] in theirs]
    last = named[0] if named else list(tried)[-1] if confirmed else min(tried, key=lambda step: tried[step].severity)
    segment, needed = [last], set(last.reads)
    for step in reversed(doubtful[: doubtful.index(last)]):
        if needed.intersection(step.keys):
            segment.insert(0, step)
            needed.update(step.reads)
    altered = [step for step in segment if not all(_is_among(weight, their_weights) for weight in step.weights)]
    culprit = altered[0] if altered else last
    rows[culprit].own_error = matches[last][0]
    rows[culprit].effect = level.effect([{}]).severity if confirmed else math.inf
    piece = level.piece([segment])
    piece.want = [piece.want[0] | {last.keys[0]: matches[last][1]}]
    finding = Finding(culprit, piece, level, layers=list(rows.values()))
    return finding, "different weights" if altered else "different operator", not tried[last].reason
