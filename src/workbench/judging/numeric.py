"""Do a backend's outputs agree with the reference's?"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from workbench.core import strings, trees
from workbench.core.arithmetic import FLOAT_FORMATS
from workbench.core.codes import Code
from workbench.core.errors import WorkbenchError, one_line
from workbench.core.precisions import FP32, Precision, dtype_name, precision_of
from workbench.judging import answers, items, masks, slices
from workbench.judging.focus import Focus
from workbench.judging.pairing import EVERYTHING, pairs

_NOISE_FACTOR, _MOST_NOISE = 10, 1e-5
_MOST_MASK_ERROR = 5e-2  # of a mask value, where SQNR decides


@dataclass(frozen=True)
class _Bounds:
    """The limits on one float output."""

    tolerance: float | None  # relative to the scale
    atol: float
    least_db: float | None
    slices: slices.Allowance | None
    usual: Precision  # Each item of a batch is held to its limits, unless `slices` is None.


@dataclass(frozen=True)
class Limits:
    """The user's limits. Any that are given replace the defaults, and all that are given must hold."""

    tolerance: float | None = None
    atol: float | None = None
    min_sqnr_db: float | None = None
    accept: Callable[[Any, Any], Any] | None = None

    def __post_init__(self) -> None:
        for name in ("tolerance", "atol", "min_sqnr_db"):
            value = getattr(self, name)
            if value is not None and not (
                hasattr(value, "__float__") and (name == "min_sqnr_db" or value >= 0) and math.isfinite(value)
            ):
                raise WorkbenchError(f"{name} must be a finite number that is not negative, not {value!r}.")
        if self.accept is not None and not callable(self.accept):
            raise WorkbenchError("accept must be a function of (outputs, reference outputs).")

    def resolve(self, precision: str, dtype: torch.dtype, noise: float) -> _Bounds:
        floor = min(_NOISE_FACTOR * noise, _MOST_NOISE)
        # An output that the model itself stores in a coarser format cannot be held to a finer one.
        stored = precision_of(FLOAT_FORMATS.get(dtype, precision))
        usual = max(precision_of(precision), stored, key=lambda x: x.slice_tolerance)
        tolerance, least_db = usual.tolerance, usual.min_sqnr_db
        by_slice = slices.Allowance(usual.slice_tolerance, usual.rounding, floor)
        if self.atol is not None:
            return _Bounds(self.tolerance or 0.0, self.atol, self.min_sqnr_db, None, usual)
        if self.tolerance is None and self.min_sqnr_db is None:
            return _Bounds(tolerance, floor, least_db, by_slice, usual)
        # Tightening a limit must never turn "differs" into "agrees", so only a looser one lifts the test of slices.
        tight = _at_most(self.tolerance, tolerance) or _at_most(least_db, self.min_sqnr_db)
        exact = self.tolerance is not None and not _at_most(FP32.tolerance, self.tolerance)
        return _Bounds(self.tolerance, 0.0 if exact else floor, self.min_sqnr_db, by_slice if tight else None, usual)


def _at_most(low: float | None, high: float | None) -> bool:
    return low is not None and high is not None and low <= high


@dataclass
class Deviation:
    reason: str = ""  # empty if it agrees
    severity: float = 0.0  # the error as a multiple of its allowance; infinite if it has no size
    output: str = ""  # the path of the worst output
    allowance: float | None = None  # for the worst output
    max_error: float | None = None
    relative_error: float | None = None
    sqnr_db: float | None = None
    cosine: float | None = None
    top1_changed: int | None = None
    index: int = field(default=0, compare=False)  # of the worst input
    rms_allowance: float | None = None  # for the worst output, where it is judged by SQNR
    code: str = Code.OUT_OF_TOLERANCE  # of the reason, if there is one


def worst(deviations: list[Deviation]) -> Deviation:
    """Return the worst of each figure, with the reason of the worst failure."""

    def over(pick: Callable[..., Any], name: str) -> Any:
        values = [value for deviation in deviations if (value := getattr(deviation, name)) is not None]
        return pick(values) if values else None

    top = max(deviations, key=lambda x: (bool(x.reason), x.severity, x.max_error is not None), default=Deviation())
    picks: dict[str, Any] = {"max_error": max, "relative_error": max, "sqnr_db": min, "cosine": min}
    picks["top1_changed"] = sum
    figures: dict[str, Any] = {name: over(pick, name) for name, pick in picks.items()}
    if figures["max_error"] == math.inf:
        figures["cosine"] = None
    return replace(top, **figures)


def judge(
    got: Any,
    want: Any,
    precision: str,
    limits: Limits = Limits(),  # noqa: B008
    noise: Mapping[str, float] | None = None,
    *,
    pair_in_order: bool = False,
    focus: Focus = EVERYTHING,
) -> Deviation:
    """Apply the numeric test to the outputs of one call."""
    matched = pairs(got, want, pair_in_order=pair_in_order, focus=focus)
    if matched is None:
        ours, theirs = (", ".join(trees.leaves(side, "output")) or "nothing" for side in (got, want))
        return _mismatched(f"the structure differs: it returns {ours}, and the reference returns {theirs}")
    deviations, scores = [], answers.score_outputs({path: pair[1] for path, pair in matched.items()})
    for path, (ours, theirs) in matched.items():
        found = _judge_leaf(ours, theirs, precision, limits, (noise or {}).get(path, 0.0), focus)
        if path in scores and found.sqnr_db is not None:
            found.top1_changed = answers.changed(_numbers(ours), _numbers(theirs))
        deviations.append(replace(found, output=path, reason=found.reason and f"{path} {found.reason}"))
    deviation = worst(deviations)
    if limits.accept and not deviation.reason:
        accepted = _accepts(limits.accept, got, want)
        deviation.reason = "" if accepted else "accept returned False"
        deviation.severity = min(deviation.severity, 1.0) if accepted else 1.0 + (deviation.relative_error or 0.0)
    return deviation


def _mismatched(reason: str) -> Deviation:
    return Deviation(reason, math.inf, code=Code.MISMATCHED_OUTPUTS)


def _accepts(accept: Callable[[Any, Any], Any], got: Any, want: Any) -> bool:
    try:
        answer = accept(trees.to_host(got), trees.to_host(want))
    except Exception as error:
        raise WorkbenchError(f"accept raised {one_line(error)}") from error
    if isinstance(answer, np.ndarray | np.generic | torch.Tensor) and math.prod(answer.shape) == 1:
        answer = answer.item()
    if not isinstance(answer, bool):
        raise WorkbenchError(one_line(f"accept must return True or False, and it returned {answer!r:.80}."))
    return answer


def as_numbers(leaf: Any) -> torch.Tensor | None:
    """Return a dense tensor in a type that torch can compute with, or None for a leaf that is not numeric."""
    if isinstance(leaf, bool | int | float | complex):
        leaf = torch.tensor(leaf, dtype={float: torch.float64, complex: torch.complex128}.get(type(leaf)))
    return _numbers(leaf) if isinstance(leaf, torch.Tensor) else None


def _numbers(leaf: torch.Tensor) -> torch.Tensor:
    leaf = leaf.detach().cpu()
    leaf = leaf.dequantize() if leaf.is_quantized else leaf.to_dense()
    if leaf.is_complex():
        return torch.view_as_real(leaf.resolve_conj().to(torch.complex128))
    if leaf.is_floating_point():
        return leaf if leaf.dtype == torch.float64 else leaf.float()
    return leaf.long()


def _kind(leaf: Any) -> tuple[bool, bool, bool]:
    dtype = leaf.dtype if isinstance(leaf, torch.Tensor) else torch.tensor(leaf).dtype
    return dtype == torch.bool, dtype.is_complex, dtype.is_floating_point


def _judge_leaf(got: Any, want: Any, precision: str, limits: Limits, noise: float, focus: Focus) -> Deviation:
    if isinstance(got, strings.Strings) and isinstance(want, strings.Strings):
        return Deviation(reason, math.inf) if (reason := strings.difference(got, want)) else Deviation()
    ours, theirs = as_numbers(got), as_numbers(want)
    if ours is None or theirs is None:
        if ours is None and theirs is None and (got == want) is True:
            return Deviation()
        return _mismatched(one_line(f"is {got!r:.80}, and the reference's is {want!r:.80}"))
    if _kind(got) != _kind(want):
        ours_type, theirs_type = (dtype_name(getattr(x, "dtype", type(x).__name__)) for x in (got, want))
        return _mismatched(f"has the dtype {ours_type}, and the reference's has {theirs_type}")
    if ours.shape != theirs.shape:
        return _mismatched(f"has the shape {list(ours.shape)}, and the reference's has {list(theirs.shape)}")
    if not ours.numel():
        return Deviation(max_error=0.0)
    if ours.is_floating_point():
        stored = getattr(got, "dtype", ours.dtype)
        ours = masks.at_the_same_limit(ours, theirs, stored if stored.itemsize == 2 else precision_of(precision).dtype)
        bounds = limits.resolve(precision, getattr(want, "dtype", torch.float32), noise)
        axis = focus.batch_axis(theirs)
        found = _judge_floats(ours, theirs, bounds, axis, decide=not limits.accept)
        if (rows := focus.held_out_rows(theirs)) is not None:
            ours, theirs = (x.index_select(axis, rows) for x in (ours, theirs))
            unseen = _judge_floats(ours, theirs, replace(bounds, slices=None), axis, decide=not limits.accept)
            if unseen.reason:
                unseen.reason += ", among the items that it was not calibrated on"
            return worst([found, unseen])
        return found
    return _judge_integers(ours, theirs, 0 if _kind(want)[0] else limits.atol or 0, decide=not limits.accept)


def _judge_integers(got: torch.Tensor, want: torch.Tensor, atol: float, *, decide: bool) -> Deviation:
    # A difference can overflow in int64, and a small one between huge values is lost in fp64.
    error = (got.double() - want.double()).abs()
    error = error.where(error > 2**53, (got - want).abs().double())
    deviation = Deviation(max_error=float(error.max()), allowance=float(atol))
    if decide and (wrong := error > atol).any():
        rule = f"must be within {atol:g}" if atol >= 1 else "must match exactly"
        deviation.reason, deviation.severity = f"{rule}, but {_worst_element(got, want, wrong, error)}", math.inf
    return deviation


def _judge_floats(
    got: torch.Tensor, want: torch.Tensor, bounds: _Bounds, batch_axis: int, *, decide: bool
) -> Deviation:
    ours, theirs, masked, misplaced, count = got, want, masks.find(want), None, want.numel()
    if masked is not None or not math.isfinite(got.sum() + want.sum()):
        finite = got.isfinite() & want.isfinite()
        misplaced = ~(finite | (got == want) | (got.isnan() & want.isnan()))
        plain = finite if masked is None else finite & ~masked
        ours, theirs, count = got.where(plain, 0), want.where(plain, 0), max(1, int(plain.count_nonzero()))
    error = ours - theirs
    largest, scale = (float(torch.stack(x.aminmax()).abs().max()) for x in (error, theirs))
    signal, noise, length = (_norm(x) for x in (theirs, error, ours))
    sqnr = math.inf if not noise else 20 * (math.log10(signal) - math.log10(noise)) if signal else -math.inf
    relative = largest / scale if scale else math.inf if largest else 0.0
    allowance = None if bounds.tolerance is None else bounds.tolerance * scale + bounds.atol
    deviation = Deviation("", 0.0, "", allowance, largest, relative, sqnr)
    if signal and length:
        deviation.cosine = max(-1.0, min(1.0, float((ours / length).mul_(theirs / signal).sum(dtype=torch.float64))))
    if bounds.least_db is not None:
        deviation.rms_allowance = signal / math.sqrt(count) * 10 ** min(300, -bounds.least_db / 20)
    if misplaced is not None and misplaced.any():
        deviation.reason = f"has NaN or infinity in other places: {_worst_element(got, want, misplaced, misplaced)}"
        deviation.severity = deviation.max_error = deviation.relative_error = math.inf
        deviation.sqnr_db, deviation.cosine, deviation.code = -math.inf, None, Code.NOT_FINITE
        return deviation
    failures = []
    if allowance is not None:
        deviation.severity = largest / allowance if allowance else math.inf if largest else 0.0
        if not largest <= allowance:
            where = _worst_element(got, want, error.abs() > allowance, error.abs())
            failures += [f"is off by {largest:.3g} where {allowance:.3g} is allowed: {where}"]
    if bounds.least_db is not None and largest > bounds.atol:
        deviation.severity = max(deviation.severity, 10 ** min(300, (bounds.least_db - sqnr) / 20))
        if not sqnr >= bounds.least_db:
            where = _worst_element(got, want, None, error.abs())
            failures += [f"has an SQNR of {sqnr:.1f} dB where {bounds.least_db:g} dB is needed: {where}"]
    if masked is not None and (wrong_mask := _judge_masks(got, want, masked, bounds)):
        failures += [wrong_mask]
        deviation.severity = max(deviation.severity, 2.0)
        deviation.max_error = max(largest, float((got - want).abs().nan_to_num(0, 0).max()))
    if bounds.slices and decide and 0 < largest < math.inf:
        fault = slices.worst_fault(theirs, error, bounds.slices)
        item = _worst_item(theirs, error, bounds.usual, bounds.slices.absolute, batch_axis)
        deviation.severity = max(deviation.severity, fault.severity, item.severity)
        if fault.severity > 1:
            failures.append(fault.reason)
        elif item.severity > 1 and not failures:
            failures.append(item.reason)
    deviation.reason = "; it ".join(failures[:1] + failures[1:][-1:]) if decide else ""
    return deviation


def _worst_item(
    want: torch.Tensor, error: torch.Tensor, usual: Precision, absolute: float, axis: int
) -> slices.SliceFault:
    if usual.min_sqnr_db is not None:
        return items.worst_fault(want, error, axis, 10 ** (-usual.min_sqnr_db / 20), absolute, by_peak=False)
    return items.worst_fault(want, error, axis, usual.tolerance or 0.0, absolute, by_peak=True)


def _judge_masks(got: torch.Tensor, want: torch.Tensor, masked: torch.Tensor, bounds: _Bounds) -> str:
    """Each mask value is held to its own magnitude."""
    by_sqnr = None if bounds.least_db is None else min(_MOST_MASK_ERROR, 10 ** min(300, -bounds.least_db / 20))
    share = min(limit for limit in (bounds.tolerance, by_sqnr) if limit is not None)
    excess = ((got - want).abs() - share * want.abs() - bounds.atol).where(masked, 0)
    if not (excess > 0).any():
        return ""
    where = _worst_element(got, want, excess > 0, excess)
    return f"has very large values off by more than {share:g} of their size: {where}"


def _norm(tensor: torch.Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor, dtype=torch.float64))


def _worst_element(got: torch.Tensor, want: torch.Tensor, wrong: torch.Tensor | None, badness: torch.Tensor) -> str:
    flat = int((badness.byte() if badness.dtype == torch.bool else badness).argmax())
    index = [int(i) for i in torch.unravel_index(torch.tensor(flat), got.shape)] if got.ndim else []
    ours, theirs = (
        f"{x:.7g}" if isinstance(x, float) else x for x in (got[tuple(index)].item(), want[tuple(index)].item())
    )
    count = "" if wrong is None else f" ({int(wrong.sum()):,} of {wrong.numel():,} elements differ)"
    return f"at {index} it has {ours} for {theirs}{count}"
