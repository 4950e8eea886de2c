"""Errors that figures for the whole output hide: in one slice, or beneath an offset.

docs/reference/verdicts.md states the rule. Every size here is a root mean square, as a share of the output's scale.

These floors keep rounding from looking like a fault:
- A slice counts as at least a third of the median slice, unless it also varies less, as scores beside pixels do.
- A slice that is mostly zeros or very short counts as the median, unless it is a column too small for chance to
  explain. Likewise, an item that may be quiet by chance counts as the median item.
- Where all values lie in 0..1, a slice's norm counts as at least 0.35 of their range.
- A variation may lose what storing the values in the format costs, and four times what the median slice loses.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch

Axes = tuple[int, ...]  # those that pick a slice out; the slice spans the others

_FEWEST = 8  # values for a variation to be measured
_OFFSET_SHARE = 0.3  # of a slice's limit, for the whole output without its offsets
_LIKELY = 0.35  # of the range of probabilities: a slice whose norm is below it is held to this instead
_NEGLIGIBLE = 1e-6  # what fp32's own rounding leaves where the exact value is zero
_MOST_IN_MEDIAN = 100_000
_MOST_IN_ONE_ROW = 128  # columns; among more, a single value that is small says nothing about its column's unit


@dataclass(frozen=True)
class Allowance:
    share: float  # of a slice's signal
    rounding: float  # of each value: what storing it in the number format may cost
    absolute: float = 0.0  # for each value, in the output's own units


@dataclass
class SliceFault:
    severity: float = 0.0  # the error as a multiple of its allowance
    reason: str = ""


@dataclass
class _Moments:
    """The size and the variation of each slice."""

    size: torch.Tensor
    variation: torch.Tensor  # about the slice's own mean


def worst_fault(want: torch.Tensor, error: torch.Tensor, allowance: Allowance) -> SliceFault:
    """Find the slice that is most wrong. `error` is signed. Both tensors are finite, and zero at mask values."""
    lowest, highest = map(float, want.aminmax())
    scale, shape = max(-lowest, highest), want.shape
    if want.numel() < 2 or not scale:
        return SliceFault()
    slicings: list[Axes] = [(axis,) for axis, size in enumerate(shape) if size > 1]
    if len(shape) > 2 and min(shape[:2]) > 1:
        slicings.append((0, 1))  # one token, or one channel, of one sample
    rows = tuple(range(len(shape) - 1)) if len(shape) in (2, 3) and shape[-1] >= _FEWEST else ()
    signals, errors = (_moments(x, scale, {*slicings, rows}) for x in (want, error))
    nonzero = _sums(want != 0, {axes for axes in slicings if _count(shape, axes) > 1})
    absolute = allowance.absolute / scale + _NEGLIGIBLE
    faults = [SliceFault()]
    for axes in slicings:
        count = _count(shape, axes)
        unlikely = _LIKELY * (1 - lowest / scale) / math.sqrt(count) if lowest >= 0 and highest <= 1 else 0.0
        dense = nonzero[axes] > count / 2 if count > 1 else None
        are_columns = 0 not in axes or len(shape) == 1
        for what, wrong, signal, allowed in _tests(signals[axes], errors[axes], count, dense, are_columns, allowance):
            ratio = wrong / allowed.clamp_(min=allowance.share * unlikely).add_(absolute)
            index, failing = int(ratio.numpy().argmax()), int((ratio > 1).count_nonzero())
            reason = (
                f"is wrong in the slice {_name(shape, axes, index)}, with an RMS error of "
                f"{scale * float(wrong[index]):.3g} on {what} of {scale * float(signal[index]):.3g}"
            )
            if failing > 1:
                reason += f" ({failing:,} of {len(ratio):,} such slices are wrong)"
            faults.append(SliceFault(float(ratio[index]), reason))
    if want.numel() >= _FEWEST:
        faults.append(_beneath_offsets(signals[rows], errors[rows], allowance, absolute, scale))
    return max(faults, key=lambda fault: fault.severity)


def _beneath_offsets(
    rows: _Moments, errors: _Moments, allowance: Allowance, absolute: float, scale: float
) -> SliceFault:
    """Logits share an offset that carries no information, and makes every error look small."""
    size, signal, error = map(_rms, (rows.size, rows.variation, errors.variation))
    if not size > 2 * signal > 2 * _NEGLIGIBLE:
        return SliceFault()
    allowed = math.hypot(_OFFSET_SHARE * allowance.share * signal, allowance.rounding * size) + absolute
    reason = (
        f"has an RMS error of {scale * error:.3g} on a variation of only {scale * signal:.3g}, once "
        f"{'the offset of each row' if len(rows.size) > 1 else 'its offset'} (about {scale * size:.3g}) is taken out"
    )
    return SliceFault(error / allowed, reason)


def _tests(
    signal: _Moments, error: _Moments, count: int, dense: torch.Tensor | None, are_columns: bool, allowance: Allowance
) -> Iterator[tuple[str, torch.Tensor, torch.Tensor, torch.Tensor]]:
    """Yield each test's name for what it measures, and each slice's error, signal and allowed error."""
    floor = torch.tensor(_median(signal.size), dtype=signal.size.dtype)
    # Among many slices of few values, or of mostly zeros, some are small by chance and hold mostly rounding.
    if dense is not None and count >= max(3, math.log2(len(dense))):
        usual = _median(signal.variation)
        # A slice is also small when its mean happens to lie near zero. Only one in a smaller unit varies less too.
        unit = (signal.variation / (usual or 1)).clamp_(max=1)
        floor = torch.where(dense & (signal.variation > _NEGLIGIBLE), floor * unit / 3, floor)
        if count >= _FEWEST:  # where rounding drowns the variation of every slice, none of them is at fault
            noise = float(_sample(error.variation).median())
            allowed = (allowance.share * signal.variation.clamp(min=usual)).clamp_(min=4 * noise)
            yield "a variation", error.variation, signal.variation, allowed.hypot(allowance.rounding * signal.size)
    elif are_columns and (count > 1 or len(signal.size) <= _MOST_IN_ONE_ROW):
        in_own_unit = _in_a_smaller_unit(signal, error, count, float(floor))
        floor = torch.where(in_own_unit if dense is None else in_own_unit & dense, 0, floor)
    yield "a size", error.size, signal.size, signal.size.maximum(floor).mul_(allowance.share)


def _in_a_smaller_unit(signal: _Moments, error: _Moments, count: int, typical: float) -> torch.Tensor:
    """Say which short columns are too small for chance to explain, as a score is beside a box in pixels."""
    chance = len(signal.size) * signal.size / typical
    usual = _median(signal.variation)
    if count > 1 and usual > _NEGLIGIBLE:
        chance = chance * (signal.variation / usual).clamp(max=1) ** (count - 1)
        return (chance < 1e-3) & (signal.size < typical / 20) & (signal.size > _NEGLIGIBLE)
    # One row is weak evidence. A value that is small by chance also has the same error as its large neighbours.
    has_usual_error = (error.size > 2 * signal.size) & (error.size < 8 * _median(error.size))
    return (chance < 0.05) & ~has_usual_error & (signal.size > _NEGLIGIBLE)


def _moments(tensor: torch.Tensor, scale: float, slicings: set[Axes]) -> dict[Axes, _Moments]:
    single = {axes for axes in slicings if _count(tensor.shape, axes) == 1}
    found = {axes: _Moments(tensor.flatten().abs().div_(scale), torch.zeros(1)) for axes in single}
    values = tensor.to(torch.float64, copy=True).div_(scale)  # in fp32, an offset would swamp the variation
    totals = _sums(values, slicings - single)
    for axes, squares in _sums(values.square_(), slicings - single).items():
        mean, power = (x / _count(tensor.shape, axes) for x in (totals[axes], squares))
        found[axes] = _Moments(power.sqrt(), power.sub_(mean.square_()).clamp_(min=0).sqrt_())
    return found


def _sums(tensor: torch.Tensor, slicings: set[Axes]) -> dict[Axes, torch.Tensor]:
    """Sum each slice. Sums are taken from earlier ones where they can be, to pass over the tensor less."""
    known = {tuple(range(tensor.ndim)): tensor}
    for axes in sorted(slicings, key=len, reverse=True):
        source = min((x for kept, x in known.items() if set(axes) <= set(kept)), key=torch.numel)
        summed = [axis for axis in range(tensor.ndim) if axis not in axes]
        known[axes] = source.sum(summed, keepdim=True)
    return {axes: known[axes].flatten() for axes in slicings}


def _count(shape: torch.Size, axes: Axes) -> int:
    """Return the number of values in one slice."""
    return math.prod(size for axis, size in enumerate(shape) if axis not in axes)


def _name(shape: torch.Size, axes: Axes, index: int) -> str:
    place = dict(zip(axes, torch.unravel_index(torch.tensor(index), [shape[axis] for axis in axes]), strict=True))
    return f"[{', '.join(str(int(place[axis])) if axis in place else ':' for axis in range(len(shape)))}]"


def _rms(values: torch.Tensor) -> float:
    return float(values.square().mean().sqrt())


def _median(values: torch.Tensor) -> float:
    """Return the median of the values that are not zero."""
    return float(_sample(values if values.all() else values[values > 0]).median().nan_to_num(0))


def _sample(values: torch.Tensor) -> torch.Tensor:
    return values[:: 1 + len(values) // _MOST_IN_MEDIAN]
