"""A metric's drop against the reference, with a paired 95% interval.

For a mean, the interval is Student's, widened so that it holds when few items changed. For `map` and `miou`, it comes
from a jackknife over ten groups. It assumes independent items, which `recall_at_10` only approximates.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from workbench.reports.metric import Metric

# Few or no changed items give no variance, although a rare loss may have gone unseen. So the interval counts an
# imagined loss and gain of this weight, as Bonett and Price's does. With no change, that is the rule of three.
_UNSEEN = 1.25
_GROUPS = 10
_NORMAL_QUANTILE = 1.96
_CHANCE_OF_NO_LOSS = 0.05
EVIDENCE_FACTOR = 3  # To agree, the data must rule out a true drop of this many times the budget.


@dataclass
class Estimate:
    metric: Metric
    variance: float = 0.0  # of the drop, times the number of items
    step: float = 0.0  # how far one item that changes can move the drop, times the number of items
    quantile: float = _NORMAL_QUANTILE
    has_losses: bool = True  # some item scores lower than with the reference
    replaced_at: int | None = None  # the number of items from which another metric decides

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
        margin = harmful - self.metric.drop
        if margin <= 0 or not max_drop:
            return math.inf
        needed = (self.quantile**2 * self.variance + _NORMAL_QUANTILE**2 * margin * self.step) / margin**2
        if self.has_losses or harmful >= self.step:
            return needed
        return min(needed, math.log(_CHANCE_OF_NO_LOSS) / math.log1p(-harmful / self.step))

    def finished(self, *, exact: bool, max_drop: float | None = None) -> Metric:
        """Return the metric with its budget. `exact` outputs match to fp32's rounding, so few items will do."""
        metric, width = self.metric, 0.0 if exact else self.half_width(self.metric.items)
        low, high = metric.drop - width, metric.drop + width
        if metric.is_share and metric.reference:
            low, high = max(low, 1 - 1 / metric.reference), min(high, 1.0)
        metric = replace(metric, interval=(min(low, metric.drop), high), max_drop=max_drop)
        if max_drop is None or exact:
            return metric
        if metric.drop <= max_drop + 1e-12 and (needed := self.items_for_evidence(max_drop)) > metric.items:
            needed = min(needed, self.replaced_at or math.inf)
            return replace(metric, has_evidence=False, items_needed=rounded_up(needed))
        if not metric.is_settled:
            counts = (int(float(f"{metric.items * 1.1**power:.2g}")) for power in range(1, 100))
            margin = abs(max_drop - metric.drop)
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


def of_means(name: str, ours: Sequence[float], theirs: Sequence[float], *, is_share: bool = True) -> Estimate:
    """Estimate a metric that is the mean of a score for each item, where higher is better."""
    from scipy import stats

    got, want = np.asarray(ours, float), np.asarray(theirs, float)
    metric = _metric(name, float(got.mean()), float(want.mean()), len(want), is_share)
    if not metric.reference or not math.isfinite(metric.drop):
        return Estimate(metric)
    lost, size = want - got, abs(metric.reference)
    residuals = lost - metric.drop * np.sign(metric.reference) * want  # the reference's own mean is uncertain too
    step = max(float(np.abs(lost).max()), float(np.ptp(want)), size)  # an unseen item may lose its whole score
    variance = float(residuals.var(ddof=1)) if len(lost) > 1 else 0.0
    quantile = float(stats.t.ppf(0.975, max(len(lost) - 1, 1)))
    return Estimate(metric, variance / size**2, step / size, quantile, has_losses=bool((lost > 0).any()))


def of_pooled(name: str, measure: Callable[[np.ndarray], tuple[float, float]], count: int) -> Estimate:
    """Estimate a metric of the whole set, such as mAP, by a jackknife that leaves out one group of items at a time.

    `measure` takes a mask of the items to count, and gives our value and the reference's.
    """
    from scipy import stats

    metric = _metric(name, *measure(np.ones(count, bool)), count, True)
    groups = min(_GROUPS, count)
    subsets = (np.arange(count) % groups != group for group in range(groups if groups > 1 else 0))
    drops = [_metric(name, *measure(subset), count, True).drop for subset in subsets] or [0.0]
    variance = count * (groups - 1) * float(np.nan_to_num(drops, posinf=0, neginf=0).var())
    quantile = float(stats.t.ppf(0.975, max(groups - 1, 1)))
    return Estimate(metric, variance, 1.0, quantile, has_losses=max(metric.drop, *drops) > 0)


def _metric(name: str, value: float, reference: float, items: int, is_share: bool) -> Metric:
    value = value if math.isfinite(value) else -math.inf
    drop = (reference - value) / abs(reference) if reference else 0.0
    return Metric(name, value, reference, drop, (drop, drop), items, is_share)
