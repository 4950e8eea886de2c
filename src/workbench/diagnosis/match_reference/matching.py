"""Names rarely survive an export, so the tensors of two models are matched by their values."""

import functools
import math
from collections import defaultdict
from typing import Any

import torch

from workbench.backends.graph import Values
from workbench.core.precisions import Precision
from workbench.diagnosis.steps import size_of
from workbench.judging import numeric

_SAME_IN_FP32, _SAME_IN_INT8 = 2e-5, 0.15  # of a tensor's largest value, and of its norm
_FIGURES_ONLY = numeric.Limits(tolerance=1e30)


@functools.cache
def _picks(count: int) -> torch.Tensor:
    return torch.randint(count, (256,), generator=torch.Generator().manual_seed(0))


def _sketch(tensor: torch.Tensor) -> torch.Tensor:
    """Return a few of the tensor's values, with the huge ones of masks set to zero."""
    picked = tensor.take(_picks(tensor.numel())).double().nan_to_num(0, 0, 0)
    return picked.where(picked.abs() < 1e4 * max(1.0, float(picked.abs().quantile(0.1))), 0)


def is_float(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point() and value.numel() > 0


def is_telling(value: Any) -> bool:
    """Return whether the value is so varied that it would not match by chance."""
    return is_float(value) and _sketch(value).unique().numel() > 2


class Matcher:
    """An index of the values that the reference computed."""

    def __init__(self, theirs: Values, precision: Precision) -> None:
        self.theirs, self.precision = theirs, precision
        self.same = _SAME_IN_INT8 if precision.quantised else precision.tolerance or 0.0
        self.same = self.same if precision.reduced else _SAME_IN_FP32
        self._sketches: dict[tuple[int, bool], dict[str, torch.Tensor]] = defaultdict(dict)
        for key, value in theirs.items():
            if isinstance(value, torch.Tensor) and value.numel() and not value.is_complex():
                self._sketches[value.numel(), value.is_floating_point()][key] = _sketch(value)

    def distance(self, ours: torch.Tensor, key: str) -> float:
        theirs = self.theirs[key].reshape(ours.shape)
        if torch.equal(ours, theirs):
            return 0.0
        if not ours.is_floating_point():
            return math.inf
        found = numeric.judge(ours, theirs, "fp32", _FIGURES_ONLY)
        return 10 ** min(30, -(found.sqnr_db or 0) / 20) if self.precision.quantised else size_of(found)

    def gaps(self, ours: Any) -> dict[str, float]:
        """Estimate the distance to each tensor of the same size, in the order in which they were computed."""
        if not isinstance(ours, torch.Tensor) or not ours.numel() or ours.is_complex():
            return {}
        sketch, alike = _sketch(ours), self._sketches[ours.numel(), ours.is_floating_point()]
        return {key: float((x - sketch).norm() / x.norm().clamp(min=1e-30)) for key, x in alike.items()}

    def find(self, ours: Any) -> dict[str, float]:
        """Return the keys of the tensors that hold this value, with their distances."""
        near = (key for key, gap in self.gaps(ours).items() if gap <= min(0.5, 1e-2 + 10 * self.same))
        return {key: distance for key in near if (distance := self.distance(ours, key)) <= self.same}


def fit_rows(x: torch.Tensor, y: torch.Tensor, within: float) -> tuple[torch.Tensor, torch.Tensor] | None:
    """Return a scale and a shift for each row that turn `x` into `y`, if the rows are long enough to tell."""
    x, y = x.double(), y.double()
    dx, dy = x - x.mean(1, keepdim=True), y - y.mean(1, keepdim=True)
    scale = (dx * dy).sum(1) / dx.square().sum(1)
    if x.shape[1] < 4 or not ((dy - scale[:, None] * dx).norm(dim=1) <= within * dy.norm(dim=1)).all():
        return None
    return scale, y.mean(1) - scale * x.mean(1)


def by_channel(tensor: torch.Tensor, axis: int) -> torch.Tensor:
    return tensor.movedim(axis, 0).reshape(tensor.shape[axis], -1)
