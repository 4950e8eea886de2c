"""A file that was exported in train mode, or that froze a branch or a size. Each is shown by doing the same again."""

import contextlib
import itertools
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from workbench.backends.graph import Step
from workbench.backends.onnxruntime.backend import failing_node
from workbench.core import trees
from workbench.core.recipe import ROOT
from workbench.core.torch_compat import jit_trace
from workbench.diagnosis import source_search
from workbench.diagnosis.causes import NoDropout
from workbench.diagnosis.experiments import Failure
from workbench.diagnosis.match_reference.pair import Fault, Pair, as_subject
from workbench.diagnosis.match_reference.recording import following
from workbench.diagnosis.steps import users_line
from workbench.inputs.arguments import Sample
from workbench.loaders.model import Model
from workbench.loaders.onnx_file import OnnxModel

_FROZEN = "frozen by tracing"
_MOST_BRANCHES, _MOST_SIZES = 16, 12


def mend_dropout(pair: Pair) -> bool:
    """Go on without the file's train-mode Dropout. It is a fault unless the backend's optimiser removes it."""
    if not isinstance(file := pair.model, OnnxModel) or not file.dropouts:
        return False
    pair.model = file.without_dropout()
    got, without = pair.experiments.outputs(file, pair.experiments.workload), pair.outputs()
    if isinstance(got, Failure) or isinstance(without, Failure) or _reproduces(pair, got[pair.failing], without):
        return False
    what = f"{pair.name} has a Dropout in train mode. Call model.eval() before exporting."
    pair.add(Fault("train mode", what, step=Step(file.dropouts[0] or ROOT, "Dropout", [])))
    return True


def _reproduces(pair: Pair, outputs: Any, ours: dict[int, Any]) -> bool:
    """Return whether these are the model's own wrong outputs on the failing call."""
    return not pair.judge.one(ours[pair.failing], pair.holds.name, pair.failing, trees.to_host(outputs)).reason


def _call(other: Model, module: Any, sample: Sample) -> Any:
    with torch.no_grad():
        return other.call(module, trees.to_host(sample.inputs))


def train_mode(pair: Pair) -> Fault | None:
    if not pair.other or isinstance(ours := pair.outputs(), Failure):
        return None

    def matches(model: Model, module: nn.Module, sample: Sample) -> bool:
        got = _call(model, module, sample)
        return _reproduces(pair, got, ours) if model is pair.other else not pair.verdict({pair.failing: got}).reason

    def fresh_copy_matches(model: Model, sample: Sample) -> bool:
        """If a fresh copy matches in its own mode, the earlier calls matter and the mode does not."""
        return pair.failing > 0 and matches(model, model.module().cpu().float(), sample)

    for model, sample in ((pair.other, pair.their_samples[pair.failing]), (pair.model, pair.sample)):
        if not model.is_python or not (model.training or model is pair.other and _has_statistics(model)):
            continue
        module = model.module().cpu().float().train(not model.training)
        with contextlib.suppress(Exception), NoDropout():  # such as a batch norm on one item
            if matches(model, module, sample) and not fresh_copy_matches(model, sample):
                path, norm = next((x for x in module.named_modules() if _is_norm(x[1])), ("", module))
                what = (
                    f"{pair.name} was exported in train mode: {pair.their_name} gives the same outputs after train()."
                )
                what += " Call model.eval() before exporting."
                if model.training:
                    name = pair.their_name if model is pair.other else pair.name
                    what = f"{as_subject(name)} is in train mode. Call eval() on it."
                pair.faults = [fault for fault in pair.faults if fault.cause != "train mode"]
                return Fault("train mode", what, step=Step(path or ROOT, type(norm).__name__, []))
    return None


def _is_norm(module: nn.Module) -> bool:
    return getattr(module, "running_mean", None) is not None


def _has_statistics(model: Model) -> bool:
    source = getattr(model, "source", None)
    return not isinstance(source, nn.Module) or any(map(_is_norm, source.modules()))


def frozen(pair: Pair, *, probe: bool) -> Fault | None:
    """Find a branch or a size that tracing froze. With `probe`, also try the failing inputs at other sizes."""
    if not pair.other or not pair.model.is_engine or pair.faults:
        return None
    ours = {index: pair.run([sample]) for index, sample in enumerate(pair.judge.samples)}
    ran = {index: got[0] for index, got in ours.items() if not isinstance(got, Failure)}
    if stops := [(index, got) for index, got in ours.items() if isinstance(got, Failure)]:
        pair.failing, failure = stops[0]
        return _baked_shape(pair, failure) if probe else None
    if not pair.other.is_python:
        return None
    good = [pair.their_samples[index] for index, got in ran.items() if not pair.verdict({index: got}).reason]
    if not probe and (fault := _other_branch(pair, ran)):
        return fault
    examples = (theirs for _, theirs in _agreeing_sizes(pair)) if probe else good
    return next(filter(None, (_traced_again(pair, example, ran) for example in itertools.islice(examples, 3))), None)


class _Branches(TorchFunctionMode):
    """A mode that notes each `if` on a tensor, and takes the other branch at one of them."""

    def __init__(self, place: Callable[[], tuple[str, str]], flipped: int) -> None:
        super().__init__()
        self.place, self.flipped, self.seen = place, flipped, list[tuple[str, str]]()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func is not torch.Tensor.__bool__:
            return result
        self.seen.append(self.place())
        return result != (len(self.seen) == self.flipped + 1)


def _other_branch(pair: Pair, ours: dict[int, Any]) -> Fault | None:
    assert pair.other
    module, count = pair.other.module().cpu().float(), 0
    for flipped in range(-1, _MOST_BRANCHES):
        if flipped >= count:
            break
        with contextlib.suppress(Exception), following(module) as place, _Branches(place, flipped) as branches:
            got = _call(pair.other, module, pair.their_samples[pair.failing])
            count = count or len(branches.seen)
            if flipped >= 0 and _reproduces(pair, got, ours):
                what = f"{pair.name} always takes one branch of this `if`:"
                what += f" {pair.their_name} gives the same outputs on that one."
                advice = "Write it with torch.where or torch.cond, and export again."
                layer, source = branches.seen[flipped]
                return Fault(_FROZEN, f"{what} {advice}", step=Step(layer, "if", [], source))
    return None


def _traced_again(pair: Pair, example: Sample, ours: dict[int, Any]) -> Fault | None:
    assert pair.other
    other, module = pair.other, pair.other.module().cpu().float().requires_grad_(False)
    want, given = pair.judge.reference.outputs[pair.failing], pair.their_samples[pair.failing]

    def flat(*tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(trees.tensors(other.call(module, trees.with_tensors(example.inputs, tensors))).values())

    with contextlib.suppress(Exception), warnings.catch_warnings(record=True) as caught, torch.no_grad():
        warnings.simplefilter("always")
        traced = jit_trace(flat, tuple(trees.tensors(trees.to_host(example.inputs)).values()), check_trace=False)
        got = traced(*trees.tensors(trees.to_host(given.inputs)).values())
        if _reproduces(pair, trees.with_tensors(want, got), ours):
            lines = (users_line([(x.filename, x.lineno)]) for x in caught if x.category.__name__ == "TracerWarning")
            what = f"{pair.name} keeps a size, a number or a branch from {example.label}, where it agrees:"
            what += f" {pair.their_name}, traced on that, gives the same wrong outputs."
            what += " Keep sizes and values out of int(), .item() and `if`, and export again."
            source = source_search.frozen_line(other, example, given) or next(filter(None, lines), "")
            return Fault(_FROZEN, what, step=Step(_module_at(pair, source), "", [], source))
    return None


def _module_at(pair: Pair, source: str) -> str:
    return next((step.layer for step in (pair.theirs.steps if pair.theirs else ()) if step.source == source), ROOT)


def _baked_shape(pair: Pair, failure: Failure) -> Fault | None:
    for ours, _ in _agreeing_sizes(pair):
        what = f"{pair.name} leaves a size open, but works only for its example's: it agrees on {ours.label}."
        advice = "Write that size as -1 or keep it out of int(), and export again."
        node, operator = failing_node(failure.reason)
        return Fault(_FROZEN, f"{what} {advice}", step=Step(node or ROOT, operator, []))
    return None


def _agreeing_sizes(pair: Pair) -> Iterator[tuple[Sample, Sample]]:
    """Yield the failing inputs of both sides at each other size at which the two agree."""
    if not pair.other or not isinstance(pair.model, OnnxModel) or not pair.other.shows_layers:
        return
    ours, theirs = pair.sample, pair.their_samples[pair.failing]
    tensors, specs = trees.tensors(ours.inputs), pair.model.signature.specs
    axes = {
        (axis, x.shape[axis])
        for path, x in tensors.items()
        for axis, size in enumerate(specs[path].shape or () if path in specs else ())
        if isinstance(size, str) and axis < x.ndim
    }
    given = [x for sample in pair.judge.samples for x in trees.tensors(sample.inputs).values()]
    constants = pair.model.small_whole_numbers()
    for axis, now in sorted(axes):
        sizes = dict.fromkeys([*(x.shape[axis] for x in given if x.ndim > axis), 1, 2, *constants])
        for size in itertools.islice((size for size in sizes if 0 < size != now), _MOST_SIZES):
            both = _resized(ours, axis, now, size), _resized(theirs, axis, now, size)
            with contextlib.suppress(Exception):  # the reference may not take this size
                if not isinstance(got := pair.run([both[0]]), Failure):
                    [want] = pair.run_reference([both[1]])
                    if not replace(pair.judge, samples=[both[0]]).one(got[0], pair.holds.name, 0, want).reason:
                        yield both


def _resized(sample: Sample, axis: int, now: int, size: int) -> Sample:
    def resize(x: torch.Tensor) -> torch.Tensor:
        return x.index_select(axis, torch.arange(size) % now) if x.ndim > axis and x.shape[axis] == now else x

    return Sample(f"inputs with a size of {size} along axis {axis}", trees.map_tensors(resize, sample.inputs))
