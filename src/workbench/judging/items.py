"""Hold each item of a batch to its own signal, so that a loud item cannot hide the errors of the others.

docs/reference/verdicts.md states the rule.
"""

import math

import torch

from workbench.judging.slices import SliceFault

_ALL_ITEMS = 1.5  # times the precision's limit, for the root mean square of the items' errors
_ONE_ITEM = 3.0  # times the precision's limit, for any one item
_CHANCE = 1e-3  # how often chance may make some item of a healthy batch look quieter or noisier than is allowed for
_ITEMS_SAMPLED, _VALUES_SAMPLED = 64, 4096
_NEGLIGIBLE = 1e-6  # of the output's scale: what fp32's own rounding leaves where the exact value is zero


def worst_fault(
    want: torch.Tensor, error: torch.Tensor, axis: int, limit: float, absolute: float, *, by_peak: bool
) -> SliceFault:
    """Test the error of each item along `axis` against `limit`, as a share of that item's own signal.

    Both are measured by their largest magnitude if `by_peak` is set, as a tolerance is, and otherwise by their root
    mean square, as an SQNR is. `absolute` is allowed on top.
    """
    if want.ndim == 0 or want.shape[axis] < 2:
        return SliceFault()
    lowest, highest = map(float, want.aminmax())
    if lowest >= 0 and highest <= 1 and not by_peak:  # Probabilities are bounded, so no item of them can be loud.
        return SliceFault()
    want, error = (x.movedim(axis, 0).reshape(x.shape[axis], -1) for x in (want, error))
    signal, noise = (_magnitudes(x, by_peak) for x in (want, error))
    if not signal.any():
        return SliceFault()
    items, values = want.shape
    quietest, noisiest = _range_by_chance(items, _values_that_count(want))
    typical = signal[signal > 0].median()
    # An item of few values, or of mostly zeros, may be small by chance. It then counts as a typical one.
    is_quiet = (signal < quietest * typical) & (want.count_nonzero(1) > values / 2)
    held_to = signal.where(is_quiet, signal.clamp(min=typical))
    ratios = noise / (limit * held_to + absolute + _NEGLIGIBLE * max(-lowest, highest))
    overall, worst = float(ratios.square().mean().sqrt()) / _ALL_ITEMS, int(ratios.argmax())
    severity = max(overall, float(ratios[worst]) / max(_ONE_ITEM, 2 * noisiest))
    reason = (
        f"is wrong in item {worst} of the batch, with an error of {float(noise[worst]):.3g} on that item's own "
        f"signal of {float(signal[worst]):.3g} ({int((ratios > 1).sum()):,} of {items:,} items are over the limit)"
    )
    return SliceFault(severity, reason)


def _magnitudes(rows: torch.Tensor, by_peak: bool) -> torch.Tensor:
    if by_peak:
        return torch.maximum(rows.amax(1), -rows.amin(1)).double()
    return torch.linalg.vector_norm(rows, dim=1, dtype=torch.float64) / math.sqrt(rows.shape[1])


def _values_that_count(rows: torch.Tensor) -> float:
    """Return how many of an item's values make up its signal. Where columns differ in unit, only the largest do."""
    sampled = rows[:: math.ceil(len(rows) / _ITEMS_SAMPLED), :: math.ceil(rows.shape[1] / _VALUES_SAMPLED)]
    energy = torch.nn.functional.normalize(sampled.double()).square().sum(0)
    return max(1.0, float((energy.sum().square() / energy.square().sum()).nan_to_num()))


def _range_by_chance(items: int, values: float) -> tuple[float, float]:
    """Return the least and the greatest root mean square that any of so many items of standard normal values has."""
    from scipy.special import chdtri

    tail = _CHANCE / items
    least, greatest = (math.sqrt(chdtri(values, above) / values) for above in (1 - tail, tail))
    return least, greatest
