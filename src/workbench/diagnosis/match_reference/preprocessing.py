"""Preprocessing on one side only: a scale, a mean and deviation for each channel, BGR, or another layout.

A first layer with other weights must not pass for it. So any numbers are accepted only where one side can be seen to
apply them before its first layer. Where they are folded into that layer, only the conventional ones are.
"""

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from workbench.backends.graph import Activations, Step
from workbench.core import trees
from workbench.diagnosis.experiments import Failure
from workbench.diagnosis.match_reference import postprocessing
from workbench.diagnosis.match_reference.matching import by_channel, fit_rows, is_float, is_telling
from workbench.diagnosis.match_reference.pair import Fault, Pair, as_subject, with_inputs_mended

_LAYERS = re.compile(r"conv(?!ert)|mm$|matmul|gemm|linear$|norm|mvn|einsum|quantize", re.IGNORECASE)
_LAYOUTS = {"0, 2, 3, 1": "last (NHWC), and these inputs are NCHW", "0, 3, 1, 2": "first (NCHW), and these are NHWC"}
_IMAGENET = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], dtype=torch.float64)
_ONE = torch.ones(1, dtype=torch.float64)


@dataclass(frozen=True)
class _Map:
    """What one side does to an input: it may reverse the channels, and then takes (x - mean) / std."""

    mean: torch.Tensor = 0 * _ONE
    std: torch.Tensor = _ONE
    reverses: bool = False


def layout(pair: Pair) -> Fault | None:
    """Try the other channel layout, if the model does not take the inputs at all."""
    if not isinstance(pair.outputs(), Failure):
        return None
    pictures = [f"inputs[{path!r}]" for path, x in trees.tensors(pair.sample.inputs).items() if x.ndim == 4]
    for order, words in _LAYOUTS.items() if pictures else ():
        lines = [f"{name} = {name}.permute({order}).contiguous()" for name in pictures]
        fault = Fault("preprocessing", f"{pair.name} takes its channels {words}.", lines)
        if not isinstance(pair.outputs(fault), Failure):
            return fault
    return None


def values(pair: Pair) -> Fault | None:
    found: list[Fault] = []
    if isinstance(pair.outputs(), Failure):
        return None
    for position, (path, x) in enumerate(trees.tensors(pair.sample.inputs).items()):
        if is_float(x) and not _first_layer_matches(pair, path, []):
            candidates = {tuple(fault.before): fault for fault in _candidates(pair, position, path, x) if fault.before}
            found += itertools.islice((fault for fault in candidates.values() if _mends(pair, path, fault)), 1)
    what = " ".join(dict.fromkeys(fault.what for fault in found))
    return Fault("preprocessing", what, [line for fault in found for line in fault.before]) if found else None


def _mends(pair: Pair, path: str, fault: Fault) -> bool:
    """Judge the remedy by the first layer if possible, since a later one may have a fault of its own."""
    if (matches := _first_layer_matches(pair, path, [fault])) is not None:
        return matches
    outputs = pair.outputs(fault)
    after = postprocessing.find(pair, outputs)
    return after is not None and 3 * pair.verdict(outputs, after).severity < pair.verdict().severity


def _first_layer_matches(pair: Pair, path: str, faults: list[Fault]) -> bool | None:
    """Return None if the first layers cannot be compared."""
    if not pair.theirs or not pair.ours or pair.matcher.precision.quantised or path not in pair.ours.inputs:
        return None
    key = pair.ours.inputs[path]
    leading = _steps_before_layers(pair.ours, key)
    reached, first = {key, *(key for step in leading for key in step.keys)}, list[Step]()
    for step in pair.ours.steps:  # a bias or a batch norm may be a step of its own
        follows = step not in leading and reached.intersection(step.reads) and (first or step.weights)
        if follows and len(first) < 4 and is_float(pair.ours.values[0][step.keys[0]]):
            first.append(step)
            reached.update(step.keys)
    if not first:
        return None
    given = {key: trees.tensors(with_inputs_mended(pair.sample, faults).inputs)[path]}
    got = pair.ours.rerun(given, leading + first)[0] if faults else pair.ours.values[0]
    return any(is_telling(value := got[step.keys[0]]) and pair.matcher.find(value) for step in first)


def _steps_before_layers(side: Activations, key: str) -> list[Step]:
    """Return the steps before the first layer, which take nothing but this input and constants that were not learnt."""
    values, reached, steps = side.values[0], {key}, []
    for step in side.steps:
        reads = {read for read in step.reads if is_float(values.get(read))}
        made = next(iter(trees.tensors(values[step.keys[0]]).values()))
        learnt = _LAYERS.search(step.operator) or any(weight.requires_grad for weight in step.weights)
        if reads and reached >= reads and not learnt and 4 * made.numel() >= values[key].numel():
            steps.append(step)
            reached.update(step.keys)
    return steps


def _seen_map(side: Activations | None, path: str, position: int, channels: int) -> _Map:
    """Fit a map to the last tensor before the first layer that is still the input, scaled and shifted."""
    keys = side.inputs if side else {}
    if not side or not (key := keys.get(path) or next(itertools.islice(keys.values(), position, None), None)):
        return _Map()
    x = side.values[0][key]
    for step in reversed(_steps_before_layers(side, key)):
        if is_float(y := side.values[0][step.keys[0]]) and y.numel() == x.numel():
            within = 1e-4 if y.itemsize > 2 else 2e-2
            for (ours, theirs), reverses in itertools.product(_alignments(x, y, channels), (False, True)):
                if (fit := fit_rows(ours.flip(0) if reverses else ours, theirs, within)) and fit[0].all():
                    return _Map(-fit[1] / fit[0], 1 / fit[0], reverses)
    return _Map()


def _alignments(x: torch.Tensor, y: torch.Tensor, channels: int) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    yield x.reshape(1, -1), y.reshape(1, -1)
    axes = [[axis for axis in (1, -1, 0) if axis < z.ndim > 0 and z.shape[axis] == channels] for z in (x, y)]
    yield from ((by_channel(x, ours), by_channel(y, theirs)) for ours, theirs in itertools.product(*axes))


def _candidates(pair: Pair, position: int, path: str, x: torch.Tensor) -> Iterator[Fault]:
    axes = sorted(
        {min(1, x.ndim - 1), x.ndim - 1, *([0] if x.ndim == 3 else [])}, key=lambda n: (x.shape[n] != 3, n != 1)
    )
    for axis in axes if x.ndim else ():
        maps = [tuple(_seen_map(side, path, position, x.shape[axis]) for side in (pair.ours, pair.theirs))]
        coloured = x.ndim > 2 and x.shape[axis] == 3
        if axis == axes[0]:
            usual = []
            if x.ndim > 2:
                usual += [_Map(std=255 * _ONE), _Map(_ONE / 2, _ONE / 2), _Map(127.5 * _ONE, 127.5 * _ONE)]
            if coloured:
                usual += [_Map(*_IMAGENET), _Map(*255 * _IMAGENET)]
            maps += [both for one in usual for both in ((maps[0][0], one), (one, maps[0][1]))]
        for ours, theirs in maps:
            yield _fault(pair, path, x, axis, ours, theirs)
            if coloured:
                yield _fault(pair, path, x, axis, replace(ours, reverses=not ours.reverses), theirs)
                yield _fault(pair, path, x, axis, ours, replace(theirs, reverses=not theirs.reverses))


def _fault(pair: Pair, path: str, x: torch.Tensor, axis: int, ours: _Map, theirs: _Map) -> Fault:
    """Do what the reference does, and undo what the model does."""
    name, lines, words = f"inputs[{path!r}]", [], []
    flip, same_order = f"{name} = {name}.flip({axis})", ours.reverses == theirs.reverses
    scale, shift = ours.std / theirs.std, ours.mean - theirs.mean * ours.std / theirs.std
    if _uniform(scale) and (shift.abs() <= 1e-4 * (ours.std.abs() + ours.mean.abs())).all():
        if abs((factor := float(scale.mean())) - 1) > 1e-5:
            change = f"* {factor:.6g}" if abs(factor) > 1 else f"/ {1 / factor:.6g}"
            lines += [f"{name} = {name} {change}"]
            words += [f"{pair.name} takes inputs that are {factor:.6g} times those of {pair.their_name}."]
        if not same_order:
            lines.append(flip)
    else:
        steps = (theirs, pair.their_name, "({0} - mean) / std"), (ours, pair.name, "{0} * std + mean")
        if theirs.reverses:
            lines.append(flip)
        lacking = []
        for one, side, formula in steps:
            if (one.mean.abs() > 1e-5 * one.std.abs()).any() or not _uniform(torch.cat([one.std, _ONE])):
                mean, std = _numbers(one.mean.where(one.mean.abs() > 1e-5 * one.std.abs(), 0)), _numbers(one.std)
                shape = ", ".join(["2, -1", *"1" * (x.ndim - axis - 1)])
                both = f"torch.tensor([{mean}, {std}]).view({shape})" if len(one.std) > 1 else f"{mean}, {std}"
                lines += [f"mean, std = {both}", f"{name} = {formula.format(name)}"]
                numbers = f"a mean of {mean} and a deviation of {std}"
                words += [f"{as_subject(side)} standardises its input with {numbers}."]
            else:
                lacking.append(side)
        if len(lacking) == 1:
            words.append(f"{as_subject(lacking[0])} does not.")
        if ours.reverses:
            lines.append(flip)
    if not same_order:
        words.append(f"{pair.name} takes its colours in the reverse order: BGR where {pair.their_name} takes RGB.")
    return Fault("preprocessing", " ".join(words), lines)


def _uniform(numbers: torch.Tensor) -> bool:
    return torch.allclose(numbers, numbers.mean(), rtol=1e-5, atol=0)


def _numbers(numbers: torch.Tensor) -> str:
    written = ", ".join(f"{x:.6g}" for x in numbers.tolist())
    return f"[{written}]" if len(numbers) > 1 else written
