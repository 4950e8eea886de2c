"""Outputs in another order, and steps such as a softmax or pooling that only one side applies to them."""

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from workbench.core import trees
from workbench.diagnosis.experiments import Failure
from workbench.diagnosis.match_reference.pair import Fault, Outputs, Pair, as_subject
from workbench.judging import numeric, pairing

# What each step is called, and its code.
_POOLING = {
    "": "",
    "masked mean pooling": "({x} * {mask}[..., None]).sum(1) / {mask}.sum(1, keepdim=True)",
    "mean pooling": "{x}.mean(1)",
    "pooling by the first token": "{x}[:, 0]",
    "pooling by the last token": "{x}[:, -1]",
    "max pooling": "{x}.amax(1)",
    "mean pooling over the last axis": "{x}.mean(-1)",
    "mean pooling over the picture": "{x}.mean((2, 3))",
    "flattening": "{x}.flatten(1)",
    "dropping the first axis": "{x}.squeeze(0)",
    "dropping the last axis": "{x}.squeeze(-1)",
    "moving the channels last": "{x}.movedim(1, -1)",
    "moving the channels first": "{x}.movedim(-1, 1)",
}
_SCALING = {
    "": "",
    "a softmax": "{x}.softmax(-1)",
    "a softmax over the channels": "{x}.softmax(1)",
    "a log-softmax": "{x}.log_softmax(-1)",
    "a sigmoid": "{x}.sigmoid()",
    "normalising to unit length": "{x} / {x}.norm(dim=-1, keepdim=True)",
    "normalising the channels to unit length": "{x} / {x}.norm(dim=1, keepdim=True)",
    "an argmax": "{x}.argmax(-1)",
    "an argmax over the channels": "{x}.argmax(1)",
}


@dataclass
class _Match:
    ours: int
    side: str = ""  # the list whose tensor needs the steps: "outputs" or "reference"
    steps: tuple[tuple[str, str], ...] = ()


def find(pair: Pair, outputs: Outputs | Failure) -> list[Fault] | None:
    """Return the faults whose remedies make these outputs agree: [] if they do already, and None if nothing does."""
    if isinstance(outputs, Failure):
        return None
    if not pair.verdict(outputs).reason:
        return []
    first = next(iter(outputs))
    got, want, focus = outputs[first], pair.judge.reference.outputs[first], pair.judge.focus
    ours, theirs = (list(trees.tensors(side, "output")) for side in (got, want))
    usual = pairing.partners(got, want, focus)
    places = {theirs.index(b): ours.index(a) for b, a in usual.items() if a in ours and b in theirs}
    matches: dict[int, _Match] = {}
    for index in places or [theirs.index(path) for path in focus.chosen(dict.fromkeys(theirs))]:
        free = [n for n in range(len(ours)) if all(n != x.ours for x in matches.values())]
        free.sort(key=lambda n: n != places.get(index))
        if match := next(_matches(pair, outputs, free, index), None):
            matches[index] = match
        elif places:
            return None
    faults = _order(pair, matches, places, ours, theirs) + _steps(pair, matches, places)
    return faults if faults and not pair.verdict(outputs, faults).reason else None


def _matches(pair: Pair, outputs: Outputs, free: list[int], theirs: int) -> Iterator[_Match]:
    inputs = trees.tensors(pair.sample.inputs)
    masks = [f"inputs[{path!r}]" for path, x in inputs.items() if x.ndim == 2 and ((x == 0) | (x == 1)).all()]
    masks.sort(key=lambda name: "mask" not in name)
    candidates = [_Match(ours) for ours in free]
    for pooling, scaling in itertools.product(_POOLING.items(), _SCALING.items()):
        for mask in masks if "{mask}" in pooling[1] else [""]:
            steps = tuple((name, code.replace("{mask}", mask)) for name, code in (pooling, scaling) if name)
            candidates += [_Match(ours, side, steps) for ours in free for side in ("outputs", "reference") if steps]
    calls = {
        index: [list(trees.tensors(side).values()) for side in (got, pair.judge.reference.outputs[index])]
        for index, got in outputs.items()
    }
    for match in sorted(candidates, key=lambda x: len(x.steps)):
        with contextlib.suppress(IndexError, RuntimeError):  # the step does not suit this shape or type
            if all(_agrees(pair, index, match, a[match.ours], b[theirs]) for index, (a, b) in calls.items()):
                yield match


def _agrees(pair: Pair, index: int, match: _Match, got: torch.Tensor, want: torch.Tensor) -> bool:
    inputs = trees.tensors(pair.judge.samples[index].inputs)
    focus, place = pair.judge.focus.on(inputs), 0 if match.side == "outputs" else 1
    for device in ("meta", "cpu"):  # the shapes alone rule most steps out
        sides = [got.to(device), want.to(device)]
        scope = {"inputs": {path: x.to(device) for path, x in inputs.items()}, "sides": sides}
        exec("\n".join(_lines(match, f"sides[{place}]")), scope)
        if sides[0].shape != sides[1].shape or sides[0].is_floating_point() != sides[1].is_floating_point():
            return False
    if match.side == "reference" and _spoils(want, sides[1]):
        return False
    ours, theirs = (focus.without_padding("", side) for side in sides)
    # Over an axis of one element, a softmax or an argmax makes any two tensors equal.
    constant = bool(match.steps) and theirs.unique().numel() < 2 and theirs.is_floating_point() and theirs.numel() > 1
    return not constant and not numeric.judge(ours, theirs, pair.holds.name, pair.numeric_limits).reason


def _spoils(before: torch.Tensor, after: torch.Tensor) -> bool:
    """A step must not give the reference the model's NaN, nor change only the few values at which the model errs."""
    if before.isfinite().all() and not after.isfinite().all():
        return True
    if before.shape != after.shape or before.dtype != after.dtype:
        return False
    if (after.isnan() & ~before.isnan()).any():
        return True
    return bool((torch.isclose(before, after, rtol=1e-2, atol=0) & (before != 0)).sum() > before.count_nonzero() / 2)


def _lines(match: _Match, name: str) -> list[str]:
    return [f"{name} = {code.replace('{x}', name)}" for _, code in match.steps]


def _order(
    pair: Pair, matches: dict[int, _Match], places: dict[int, int], ours: list[str], theirs: list[str]
) -> list[Fault]:
    moved = {index: x.ours for index, x in matches.items() if x.ours != places.get(index, x.ours)}
    if not moved:
        return []
    moves = {places[index]: source for index, source in moved.items()}
    moves |= dict(zip(sorted({*moves.values()} - {*moves}), sorted({*moves} - {*moves.values()}), strict=True))
    targets, sources = (", ".join(f"outputs[{n}]" for n in side) for side in (moves, moves.values()))
    right = ", and ".join(
        f"its {ours[source]} is {pair.their_name}'s {theirs[index]}" for index, source in moved.items()
    )
    what = f"The outputs of {pair.name} are in another order: {right}."
    return [Fault("output order", what, after=[f"{targets} = {sources}"])]


def _steps(pair: Pair, matches: dict[int, _Match], places: dict[int, int]) -> list[Fault]:
    words, lines = [], []
    for index, match in matches.items():
        if match.steps:
            names, lacks = " and ".join(name for name, _ in match.steps), match.side == "outputs"
            has, other = (pair.their_name, pair.name) if lacks else (pair.name, pair.their_name)
            words.append(f"{as_subject(has)} ends with {names}, which {other} lacks.")
            lines += _lines(match, f"{match.side}[{places.get(index, match.ours) if lacks else index}]")
    extra = {match.ours: index for index, match in matches.items() if match.side == "reference"}
    return [Fault("postprocessing", " ".join(dict.fromkeys(words)), after=lines, extra_steps=extra)] if lines else []
