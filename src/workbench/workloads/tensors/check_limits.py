"""How far another machine's outputs may be from the reference's, in their values and in their answers."""

import math
from typing import Any

import torch

from workbench.core.precisions import FP32, Precision
from workbench.judging import masks
from workbench.judging.numeric import Limits
from workbench.judging.tasks.criterion import binary_threshold

_OTHER_ROUNDING = 3  # times the largest error here, which another machine's rounding may reach
_FEWEST_IN_SLICE = 8
_CHANCE = 1e-3  # how often some item of a batch may be taken for a quiet one, although it is small only by chance
_MORE_CHANGED, _BY_CHANCE = 0.05, 2  # a share and a number of close answers, on top of those that changed here
_TIE = -1  # in place of an answer that is not checked


def allowances(got: torch.Tensor, want: torch.Tensor, judged: torch.Tensor, limits: Limits, target: Precision) -> Any:
    """As in a verdict, small values must not hide behind large ones, so each item and slice has its own limit too."""
    error, masked = (got - want).abs().nan_to_num(0, 0, 0), masks.find(want)
    plain = judged & want.isfinite() & (True if masked is None else ~masked)
    size, own = want.abs().where(plain, 0), _OTHER_ROUNDING * error.where(plain, 0)
    if not size.numel():
        return size
    scale, tolerance = float(size.max()), limits.tolerance or target.tolerance or target.rounding
    absolute = limits.atol or 0
    allowed = torch.full_like(size, max(float(own.max()), tolerance * scale + absolute))
    for axis in (axis for axis, count in enumerate(size.shape) if 1 < count <= size.numel() / _FEWEST_IN_SLICE):
        others = [other for other in range(size.ndim) if other != axis]
        bound = torch.maximum(target.slice_tolerance * size.amax(others, True), own.amax(others, True))
        is_dense = (size > 0).float().mean(others, True) > 0.5  # a slice of mostly zeros may hold only rounding
        allowed = allowed.minimum((bound + 1e-6 * scale + absolute).where(is_dense, math.inf))
    if size.ndim and len(size) > 1 and scale:
        allowed = allowed.minimum(_for_each_item(size, own, tolerance) + absolute)
    return allowed.where(plain, _OTHER_ROUNDING * error + 0.05 * want.abs().nan_to_num(0, 0, 0))


def _for_each_item(size: torch.Tensor, own: torch.Tensor, tolerance: float) -> torch.Tensor:
    """An item of few values, or of mostly zeros, may be small by chance. It then counts as a typical one."""
    rows, errors = size.reshape(len(size), -1), own.reshape(len(size), -1).amax(1)
    (items, values), peaks = rows.shape, rows.amax(1)
    typical = peaks[peaks > 0].median()
    is_quiet = (peaks < typical * (_CHANCE / items) ** (1 / values)) & (rows.count_nonzero(1) > values / 2)
    signals = peaks.where(is_quiet, peaks.clamp(min=typical))
    share = max(tolerance, float((errors / signals).kthvalue(math.ceil(0.9 * items)).values))
    return (torch.maximum(errors, share * signals) + 1e-6 * typical).view(items, *[1] * (size.ndim - 1))


def answers(got: torch.Tensor, want: torch.Tensor, judged: torch.Tensor, target: Precision) -> dict[str, Any]:
    """The reference's answers, how many may change, and the threshold that decides where there is only one score.

    Scores can stay within their allowances and still change most answers, as when they share a large offset.
    """
    threshold = binary_threshold([want])
    ours, theirs = (_by_class(x.double(), threshold) for x in (got, want))
    top = theirs.topk(2)
    lead, peak = top.values[:, 0] - top.values[:, 1], top.values.abs().amax(1)
    is_checked = (lead > 4 * FP32.rounding * peak) & (_by_class(judged.double(), 1) > 0).all(1)
    # Only the error of the scores that lead can change an answer, and a masked score's may be huge.
    leading = torch.cat([top.indices, ours.argmax(1, keepdim=True)], 1)
    error = (ours - theirs).gather(1, leading).abs().nan_to_num(0, 0, 0).amax(1)
    noise = error.clamp(min=error.median()).maximum(target.rounding * peak)
    count, close = int(is_checked.sum()), int((is_checked & (lead <= _OTHER_ROUNDING * noise)).sum())
    changed_here = int((is_checked & (ours.argmax(1) != top.indices[:, 0])).sum())
    most = _OTHER_ROUNDING * changed_here + int(_MORE_CHANGED * count) + _BY_CHANCE
    may_change = min(close, most) + count // 100  # among many places, a few nearly tie even in fp32
    expected = top.indices[:, 0].where(is_checked, _TIE).int().numpy()
    return {"answers": expected, "may_change": may_change, "threshold": threshold}


def _by_class(scores: torch.Tensor, threshold: float) -> torch.Tensor:
    """As [places, classes]. `answers` in check.py reads scores in the same way."""
    scores = scores.reshape(-1, 1) if scores.ndim < 2 else scores.movedim(1 if scores.ndim > 3 else -1, -1)
    scores = scores.flatten(0, -2)
    return torch.cat([torch.full_like(scores, threshold), scores], 1) if scores.shape[1] == 1 else scores
