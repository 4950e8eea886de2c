"""A model and its original start from the same tensors, and end at different ones: is it the weights, or the steps?"""

import re
from dataclasses import dataclass, replace

import torch

from workbench.backends.graph import Step
from workbench.core.precisions import Precision
from workbench.diagnosis.match_reference.matching import by_channel, fit_rows, is_float
from workbench.diagnosis.match_reference.pair import Fault, Pair

_MOVES = re.compile(
    "view|reshape|transpose|permute|squeeze|expand|flatten|clone|detach|alias|identity|cast|convert$|_to_copy|getitem"
    r"|aten\.t$|quantize",
    re.IGNORECASE,
)
_PRODUCTS = re.compile(r"mm$|matmul|gemm|linear$|^add$", re.IGNORECASE)
_JUMP = 4  # how many times its inputs' error a step of lower precision must make, to be a fault of its own


@dataclass
class Stretch:
    """The steps on each side between the last tensors that match and a pair that should."""

    ours: list[Step]
    theirs: list[Step]
    doubtful: set[Step]  # the others also lead to a tensor that matches
    got: torch.Tensor
    want: torch.Tensor
    error: float
    inherited_error: float


def faults_in(pair: Pair, stretch: Stretch) -> list[tuple[Fault, Step]]:
    """Return the faults in the stretch, each with the model's step at which it is shown."""
    precision = pair.matcher.precision
    if precision.reduced and stretch.error < _JUMP * stretch.inherited_error:
        return []
    if changed := _changed_weights(pair, stretch, precision):
        return [(_weights_fault(pair, _named(pair, ours, theirs)), ours) for ours, theirs in changed]
    ours, theirs = (_computing(side, stretch.doubtful) for side in (stretch.ours, stretch.theirs))
    first = next((step for step in ours if not _weights_of(step)), ours[0] if ours else stretch.ours[-1])
    step = _named(pair, first, next((x for x in theirs if not _weights_of(x)), theirs[0] if theirs else None))
    if precision.reduced and (cause := _rounding(stretch, precision)):
        what = f"{precision.name} is not enough for {step.layer}. Convert again, with that layer left in fp32."
        return [(Fault(cause, what, step=step), first)]
    if ours and theirs and all(_PRODUCTS.search(x.operator) for x in ours + theirs) and any(map(_weights_of, ours)):
        return [(_weights_fault(pair, step), first)]  # the same numbers in another order, as in a transposed matrix
    has, wants = (", ".join(dict.fromkeys(x.operator for x in side)) for side in (ours, theirs))
    if not theirs:
        what = f"At {step.layer}, {pair.name} has {has or first.operator} and {pair.their_name} nothing. Remove it."
    elif _alike(has, wants):
        what = f"Both have {has} at {step.layer}, but with other settings, such as an axis, padding or a constant."
    else:
        what = f"At {step.layer}, {pair.name} has {has or first.operator}, where {pair.their_name} has {wants}."
    return [(Fault("different operator", what, step=step), first)]


def _weights_fault(pair: Pair, step: Step) -> Fault:
    what = f"At {step.layer}, {pair.name} has other weights than {pair.their_name}."
    what += f" Export again from the checkpoint of {pair.their_name}."
    return Fault("different weights", what, step=step)


def _named(pair: Pair, ours: Step, theirs: Step | None) -> Step:
    """Name the step after its torch module, on whichever side has one."""
    if theirs is None or pair.model.is_python or not pair.other or pair.other.is_converted:
        return ours
    return replace(ours, layer=theirs.layer, source=theirs.source)


def _computing(steps: list[Step], doubtful: set[Step]) -> list[Step]:
    steps = [step for step in steps if step in doubtful]
    return [step for step in steps if not _MOVES.search(step.operator) or _weights_of(step)] or steps


def _alike(ours: str, theirs: str) -> bool:
    ours, theirs = (re.sub(r"aten\.|[_\d]", "", x.lower()) for x in (ours, theirs))
    return "," not in ours + theirs and (theirs.startswith(ours) or ours.startswith(theirs))


def _rounding(stretch: Stretch, precision: Precision) -> str | None:
    if stretch.want.isfinite().all() and not stretch.got.isfinite().all():
        return "overflow"
    quantises = any(re.search("[qQ]uantize|Integer|^QLinear|^QGemm", step.operator) for step in stretch.ours)
    return "lost precision" if quantises or (precision.half and stretch.error < 0.1) else None


def _weights_of(step: Step) -> list[torch.Tensor]:
    """Return the step's weights, without the constants that are settings of an operator."""
    kinds = (torch.int8, torch.uint8)
    return [x for x in step.weights if x.numel() > 1 and (x.is_floating_point() or x.dtype in kinds)]


def _changed_weights(pair: Pair, stretch: Stretch, precision: Precision) -> list[tuple[Step, Step]]:
    """Return the pairs of steps whose weights have the same size, and occur nowhere on the other side."""
    assert pair.ours and pair.theirs

    def foreign(steps: list[Step], other: list[Step]) -> list[tuple[Step, torch.Tensor]]:
        known = [weight for step in other for weight in step.weights]
        weights = ((step, x) for step in steps for x in _weights_of(step) if x.ndim > 1 or not precision.quantised)
        return [(step, x) for step, x in weights if not any(_same(x, y, precision) for y in known)]

    ours, theirs = foreign(stretch.ours, stretch.theirs), foreign(stretch.theirs, stretch.ours)
    for conv, weight in (x for x in theirs if x[1].ndim > 1):  # a batch norm may have been folded into it
        norm = next((x for x in stretch.theirs if "batch_norm" in x.operator and conv.keys[0] in x.reads), None)
        folded = next((step for step, x in ours if _proportional(x, weight, 1e-3)), None)
        if norm and folded:
            before = pair.theirs.values[0][conv.keys[0]]
            scaled = is_float(before) and before.shape == stretch.got.shape
            scaled = scaled and bool(fit_rows(by_channel(before, 1), by_channel(stretch.got, 1), 1e-2))
            return [(folded, norm)] if scaled else []
    changed: dict[str, tuple[Step, Step]] = {}
    for step, weight in sorted(ours, key=lambda x: -x[1].numel()):
        if partner := next((x for x in theirs if x[1].numel() == weight.numel()), None):
            theirs = [x for x in theirs if x is not partner]
            if step not in (x for x, _ in changed.values()) and (weight.ndim > 1 or not changed):
                changed.setdefault(partner[0].layer, (step, partner[0]))
    matrices = [[step for step, x in side if x.ndim > 1] for side in (ours, theirs)]  # they may be split or joined
    return list(changed.values()) or ([(matrices[0][0], matrices[1][0])] if all(matrices) else [])


def _same(ours: torch.Tensor, theirs: torch.Tensor, precision: Precision) -> bool:
    if ours.numel() != theirs.numel():
        return False
    if precision.quantised:
        return _proportional(ours, theirs, 0.2)
    ours, theirs = ours.detach().float().squeeze(), theirs.detach().float().squeeze()
    if ours.ndim < 3:  # a matrix may be transposed, and the gates of an LSTM reordered
        ours, theirs = (x.flatten().sort().values for x in (ours, theirs))
    limit = max(4 * precision.rounding, 1e-5) * float(theirs.abs().max())
    return bool((ours.flatten() - theirs.flatten()).abs().max() <= limit)


def _proportional(ours: torch.Tensor, theirs: torch.Tensor, within: float) -> bool:
    """Return whether they are equal but for a scale and a shift for each output channel."""
    if ours.numel() != theirs.numel() or min(ours.ndim, theirs.ndim) < 2:
        return False
    a, b = ([by_channel(x.detach(), axis) for axis in (0, -1)[: 2 if x.ndim == 2 else 1]] for x in (ours, theirs))
    return any(x.shape == y.shape and _correlated(x.float(), y.float(), within) for x in a for y in b)


def _correlated(x: torch.Tensor, y: torch.Tensor, within: float) -> bool:
    """Compare the rows, without the dead channels that trained networks have."""
    x, y = (z - z.mean(1, keepdim=True) for z in (x, y))
    live = (x.norm(dim=1) > 1e-3 * x.norm(dim=1).max()) & (y.norm(dim=1) > 1e-3 * y.norm(dim=1).max())
    return bool(live.any() and (1 - torch.cosine_similarity(x[live], y[live], eps=0).square()).mean() <= within**2)
