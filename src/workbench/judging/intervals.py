"""A metric's drop against the reference, with a paired 95% interval.

For a mean or a ratio, the interval is Student's, widened so that it holds when few items changed. For `map` and `miou`,
it comes from a jackknife over ten folds. It assumes independent items, which `recall_at_10` only approximates, or else
independent groups of them.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from workbench.reports.metric import Metric

# Few or no changed items give no variance, although a rare loss may have gone unseen. So the interval counts an
# imagined loss and gain of this weight, as Bonett and Price's does. With no change, that is the rule of three.
_UNSEEN = 1.25
_FOLDS = 10
_NORMAL_QUANTILE = 1.96
_CHANCE_OF_NO_LOSS = 0.05
EVIDENCE_FACTOR = 3  # To agree, the data must rule out a true drop of this many times the budget.
SEARCH_FACTOR = 2  # To win a search, which picks the boldest build that passes, it must rule out this many times.
# An error has no upper bound, so no number of items rules out every rare fault. The data must rule out those in which
# a bad item adds up to this many times the mean error. For RMSE, that is an error of about three times the usual one.
BAD_ITEM = 3.75
Groups = np.ndarray | None  # the number of each item's group, from 0 and without gaps; None for independent items


class Counts(NamedTuple):
    """How many things were found in one item, how many it truly has, and how many are in both."""

    found: int
    true: int
    right: int


@dataclass
class Estimate:
    metric: Metric
    variance: float = 0.0  # of the drop, times the number of items
    step: float = 0.0  # how far one item that changes can move the drop, times the number of items
    quantile: float = _NORMAL_QUANTILE
    has_losses: bool = True  # some item scores lower than with the reference
    replaced_at: int | None = None  # the number of items from which another metric decides
    bad_item: float = 0.0  # the step that the rule of evidence allows for, if it is larger
    root_offset: float | None = None  # if set, the variance and the steps are those of (root_offset + drop) ** 2

    def _additive(self, drop: float) -> float:
        """Put a drop on the scale on which the items' losses add up."""
        return drop if self.root_offset is None else (self.root_offset + drop) ** 2

    def _as_drop(self, additive: float) -> float:
        return additive if self.root_offset is None else math.sqrt(max(additive, 0)) - self.root_offset

    def half_width(self, items: float) -> float:
        return self.quantile * math.sqrt(self.variance / items + 2 * _UNSEEN * (self.step / items) ** 2)

    def items_for_evidence(self, max_drop: float) -> float:
        """Return how many items with this drop rule out a true drop of `EVIDENCE_FACTOR` times the budget.

        This is a score test: the variance is the one that the larger drop would have, if it came from whole items that
        are lost and that this sample happens to lack. If no item lost anything, the chance of that is known exactly.
        """
        harmful = EVIDENCE_FACTOR * max_drop
        if self.metric.is_share and harmful >= 1:
            return 0
        margin, step = self._additive(harmful) - self._additive(self.metric.drop), max(self.step, self.bad_item)
        if margin <= 0 or not max_drop:
            return math.inf
        needed = (self.quantile**2 * self.variance + _NORMAL_QUANTILE**2 * margin * step) / margin**2
        if self.has_losses or (unseen := self._additive(harmful) - self._additive(0)) >= step:
            return needed
        return min(needed, math.log(_CHANCE_OF_NO_LOSS) / math.log1p(-unseen / step))

    def chance_if(self, true_drop: float) -> float:
        """Return how likely a drop as small as this one would be, by the same score test."""
        if self.metric.is_share and true_drop >= 1:
            return 0.0
        margin, step = self._additive(true_drop) - self._additive(self.metric.drop), max(self.step, self.bad_item)
        if not margin > 0:
            return 1.0
        variance = ((self.quantile / _NORMAL_QUANTILE) ** 2 * self.variance + margin * step) / self.metric.items
        return math.erfc(margin / math.sqrt(2 * variance)) / 2 if variance else 0.0

    def finished(self, *, exact: bool, max_drop: float | None = None) -> Metric:
        """Return the metric with its budget. `exact` outputs match to fp32's rounding, so few items will do."""
        metric, width = self.metric, 0.0 if exact else self.half_width(self.metric.items)
        low, high = (self._as_drop(self._additive(metric.drop) + x) for x in (-width, width))
        if metric.is_share and metric.reference:
            low, high = max(low, 1 - 1 / metric.reference), min(high, 1.0)
        metric = replace(metric, interval=(min(low, metric.drop), max(high, metric.drop)), max_drop=max_drop)
        if max_drop is None or exact:
            return metric
        metric.chance_if_bad = self.chance_if(SEARCH_FACTOR * max_drop)
        if metric.drop <= max_drop + 1e-12 and (needed := self.items_for_evidence(max_drop)) > metric.items:
            needed = min(needed, self.replaced_at or math.inf)
            return replace(metric, has_evidence=False, items_needed=rounded_up(needed))
        if not metric.is_settled:
            counts = (int(float(f"{metric.items * 1.1**power:.2g}")) for power in range(1, 100))
            margin = abs(self._additive(max_drop) - self._additive(metric.drop))
            metric.items_needed = next((x for x in counts if x > metric.items and self.half_width(x) < margin), None)
        return metric


def rounded_up(count: float) -> int | None:
    """Round up to two significant digits."""
    if not math.isfinite(count):
        return None
    unit = 10 ** max(0, len(str(math.ceil(count))) - 2)
    return math.ceil(count / unit) * unit


def fewest_items(max_drop: float) -> float:
    """Return how many items a build needs to agree if it changes no answer of a reference that is always right."""
    return of_means("", [1], [1]).items_for_evidence(max_drop)


def of_means(
    name: str, ours: Sequence[float], theirs: Sequence[float], groups: Groups = None, *, is_share: bool = True
) -> Estimate:
    """Estimate a metric that is the mean of a score for each item, where higher is better."""
    got, want = np.asarray(ours, float), np.asarray(theirs, float)
    metric = metric_of(name, float(got.mean()), float(want.mean()), len(want), is_share)
    if not metric.reference or not math.isfinite(metric.drop):
        return Estimate(metric)
    size = abs(metric.reference)
    lost = (want - got) / size
    residuals = lost - metric.drop * want / metric.reference  # the reference's own mean is uncertain too
    whole_score = max(float(np.ptp(want)) / size, 1.0)
    is_negated_error = want.max() <= 0
    return paired(metric, residuals, lost, groups, whole_score * group_size(groups), continuous=is_negated_error)


def of_f1(name: str, ours: Sequence[Counts], theirs: Sequence[Counts], groups: Groups = None) -> Estimate:
    """Estimate F1 over all the things that the items hold, such as their entities."""
    got, want = (np.array([(2 * x.right, x.found + x.true) for x in side], float) for side in (ours, theirs))
    value, reference = (float(side[:, 0].sum() / max(side[:, 1].sum(), 1)) for side in (got, want))
    metric = metric_of(name, value, reference, len(want), True)
    if not reference:
        return Estimate(metric)

    def influence(side: np.ndarray, f1: float) -> np.ndarray:
        return (side[:, 0] - f1 * side[:, 1]) / (side[:, 1].mean() or 1) / reference

    residuals = (1 - metric.drop) * influence(want, reference) - influence(got, value)
    lost = ((want - got) @ [1, -reference]) / want[:, 0].mean()
    right = totals(want[:, 0], groups)  # The unit that is lost may be the one in which any right answer lies.
    return paired(metric, residuals, lost, groups, float(right @ right / right.sum() / want[:, 0].mean()))


def of_errors(
    metric: Metric, ours: np.ndarray, theirs: np.ndarray, groups: Groups = None, *, is_root: bool = False
) -> Estimate:
    """Estimate a metric that is the mean of an error for each item or, if `is_root`, the root of that mean."""
    if not theirs.any() or not math.isfinite(metric.drop):
        return Estimate(metric)
    got, want = ours / theirs.mean(), theirs / theirs.mean()
    bad_item = BAD_ITEM * group_size(groups) * (2 if is_root else 1)
    found = paired(metric, got - got.mean() * want, got - want, groups, bad_item, continuous=True)
    return replace(found, root_offset=1.0 if is_root else None)


def of_pooled(
    name: str, measure: Callable[[np.ndarray], tuple[float, float]], count: int, groups: Groups = None
) -> Estimate:
    """Estimate a metric of the whole set, such as mAP, by a jackknife that leaves out one fold of items at a time.

    `measure` takes a mask of the items to count, and gives our value and the reference's.
    """
    metric = metric_of(name, *measure(np.ones(count, bool)), count, True)
    units = np.arange(count) if groups is None else groups
    folds = min(_FOLDS, int(units.max()) + 1)
    subsets = (units % folds != fold for fold in range(folds if folds > 1 else 0))
    drops = [metric_of(name, *measure(subset), count, True).drop for subset in subsets] or [0.0]
    variance = count * (folds - 1) * float(np.nan_to_num(drops, posinf=0, neginf=0).var())
    return Estimate(metric, variance, group_size(groups), student(folds), has_losses=max(metric.drop, *drops) > 0)


def paired(
    metric: Metric,
    residuals: np.ndarray,
    lost: np.ndarray,
    groups: Groups,
    bad_item: float,
    *,
    continuous: bool = False,
) -> Estimate:
    """Estimate a drop from what each item lost, and from each item's part in the drop's sampling error.

    `bad_item` is what a spoilt item or group would lose. A `continuous` metric's interval leaves that out, so that it
    narrows with the error, but the rule of evidence still counts it.
    """
    sums, largest = totals(residuals - residuals.mean(), groups), float(np.abs(totals(lost, groups)).max())
    variance = float(sums.var(ddof=1)) * len(sums) / len(lost) if len(sums) > 1 else 0.0
    step = largest if continuous else max(largest, bad_item)
    return Estimate(metric, variance, step, student(len(sums)), has_losses=bool((lost > 0).any()), bad_item=bad_item)


def numbered(names: Sequence[Hashable]) -> Groups:
    """Return the number of each item's group, or None if the items have no groups."""
    numbers = {name: number for number, name in enumerate(dict.fromkeys(names))}
    return None if not numbers or None in numbers else np.array([numbers[name] for name in names])


def totals(values: np.ndarray, groups: Groups) -> np.ndarray:
    return values if groups is None else np.bincount(groups, values)


def group_size(groups: Groups) -> float:
    """Return the size of the group in which an item lies, on average. So many items may go wrong together."""
    return 1.0 if groups is None else float(np.bincount(groups)[groups].mean())


def student(units: int) -> float:
    from scipy.special import stdtrit

    return float(stdtrit(max(units - 1, 1), 0.975))


def metric_of(
    name: str, value: float, reference: float, items: int, is_share: bool, *, lower_is_better: bool = False
) -> Metric:
    """Return a metric with its drop, and no interval yet. A value that is not finite is the worst there is."""
    sign = -1 if lower_is_better else 1
    value = value if math.isfinite(value) else -sign * math.inf
    drop = sign * (reference - value) / abs(reference) if reference else 0.0
    return Metric(name, value, reference, drop, (drop, drop), items, is_share, lower_is_better=lower_is_better)
