"""A metric's drop against the reference, with a paired 95% interval."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from workbench.reports.metric import Metric

# Few or no changed items give no variance, although a rare loss may have gone unseen. So the interval counts an
# imagined loss and gain of this weight, as Bonett and Price's does. With no change, that is the rule of three.
_UNSEEN = 1.25
_GROUPS = 10


@dataclass
class Estimate:
    metric: Metric
    variance: float = 0.0  # of the drop, times the number of items
    step: float = 0.0  # how far one item that changes can move the drop, times the number of items
    quantile: float = 1.96

    def half_width(self, items: float) -> float:
        return self.quantile * math.sqrt(self.variance / items + 2 * _UNSEEN * (self.step / items) ** 2)

    def finished(self, *, exact: bool, max_drop: float | None = None) -> Metric:
        """`exact` is for the reference itself, which cannot differ on any other item either."""
        metric, width = self.metric, 0.0 if exact else self.half_width(self.metric.items)
        low, high = metric.drop - width, metric.drop + width
        if metric.is_share and metric.reference:
            low, high = max(low, 1 - 1 / metric.reference), min(high, 1.0)
        metric = replace(metric, interval=(min(low, metric.drop), high), max_drop=max_drop)
        if max_drop is not None and not metric.is_settled:
            counts = (int(float(f"{metric.items * 1.1**power:.2g}")) for power in range(1, 100))
            margin = abs(max_drop - metric.drop)
            metric.items_needed = next((x for x in counts if x > metric.items and self.half_width(x) < margin), None)
        return metric


def of_means(name: str, ours: Sequence[float], theirs: Sequence[float], *, is_share: bool = True) -> Estimate:
    """For a metric that is the mean of a score for each item, higher being better."""
    from scipy import stats

    got, want = np.asarray(ours, float), np.asarray(theirs, float)
    metric = _metric(name, float(got.mean()), float(want.mean()), len(want), is_share)
    if not metric.reference or not math.isfinite(metric.drop):
        return Estimate(metric)
    lost, size = want - got, abs(metric.reference)
    residuals = lost - metric.drop * np.sign(metric.reference) * want  # the reference's own mean is uncertain too
    step = max(float(np.abs(lost).max()), float(np.ptp(want)), size)  # an unseen item may lose its whole score
    variance = float(residuals.var(ddof=1)) if len(lost) > 1 else 0.0
    return Estimate(metric, variance / size**2, step / size, float(stats.t.ppf(0.975, max(len(lost) - 1, 1))))


def of_pooled(name: str, measure: Callable[[np.ndarray], tuple[float, float]], count: int) -> Estimate:
    """For a metric of the whole set, such as mAP: a jackknife that leaves out one group of items at a time.

    `measure` takes a mask of the items to count, and gives our value and the reference's.
    """
    from scipy import stats

    metric = _metric(name, *measure(np.ones(count, bool)), count, True)
    groups = min(_GROUPS, count)
    subsets = (np.arange(count) % groups != group for group in range(groups if groups > 1 else 0))
    drops = [_metric(name, *measure(subset), count, True).drop for subset in subsets] or [0.0]
    variance = count * (groups - 1) * float(np.nan_to_num(drops, posinf=0, neginf=0).var())
    return Estimate(metric, variance, 1.0, float(stats.t.ppf(0.975, max(groups - 1, 1))))


def _metric(name: str, value: float, reference: float, items: int, is_share: bool) -> Metric:
    value = value if math.isfinite(value) else -math.inf
    drop = (reference - value) / abs(reference) if reference else 0.0
    return Metric(name, value, reference, drop, (drop, drop), items, is_share)
