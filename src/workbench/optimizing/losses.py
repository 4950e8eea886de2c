"""Put the results of any workload on two common scales: the share of the budget that is used, and the noise."""

import math

from workbench.core.codes import Code
from workbench.core.precisions import precision_of
from workbench.reports.metric import Metric
from workbench.reports.result import Result
from workbench.workloads.settings import Settings

_JUST_OVER = 1.1  # the least loss of a build that differs, whatever its figures say
_LARGEST_EXPONENT = 100


def deciding_metric(result: Result) -> Metric | None:
    """Return None where the numeric test decides."""
    metric = result.metric
    return metric if metric and metric.decides and metric.max_drop is not None else None


def counts_items(result: Result) -> bool:
    """Say whether a task's metric decides. It moves item by item, so a small sample shows it only roughly."""
    metric = deciding_metric(result)
    return metric is not None and not metric.is_distance


def loss_of(result: Result, settings: Settings) -> float | None:
    """Return the share of its budget that a build uses, or None if it gave nothing to judge."""
    if metric := deciding_metric(result):
        loss: float | None = _share(metric.drop, metric.max_drop or 0.0)
    else:
        loss = _numeric_loss(result, settings)
    if result.status == "differs":
        return math.inf if loss is None else loss if loss > 1 else _JUST_OVER
    return None if loss is None else min(loss, 1.0)


def excess_of(result: Result, settings: Settings, margin: float = 1.0) -> float:
    """Return by what factor the noise must fall for the loss to be within `margin`. At most 1 means that it is."""
    if result.code == Code.PRECISION_NOT_RUN and result.recipe.layers:  # Every layer has been raised.
        return 0.0
    if (loss := loss_of(result, settings)) is None:
        return math.inf
    metric, factor = deciding_metric(result), max(0.0, loss) / margin
    return factor if metric and metric.is_distance else factor * factor


def noise_of(result: Result) -> float:
    """Return a smooth error to which independent layers add: the KL divergence, or noise over signal."""
    if "kl" in result.metrics:
        return result.metrics["kl"].value
    return 0.0 if result.sqnr_db is None else _from_db(-result.sqnr_db, 10)


def budget_of(result: Result, settings: Settings) -> str:
    if not (metric := deciding_metric(result)):
        given = [f"{name}={x:g}" for name in ("min_sqnr_db", "tolerance", "atol") if (x := getattr(settings, name))]
        return f"the numeric test at {', '.join(given)}" if given else "the numeric test"
    if metric.is_distance:
        return "a KL divergence" + (f" of {settings.max_kl:g}" if settings.max_kl else " within the usual limit")
    return f"a drop of {100 * (metric.max_drop or 0):g}% in {metric.name}"


def _numeric_loss(result: Result, settings: Settings) -> float | None:
    if result.max_error is None:
        return None
    target = precision_of(result.precision)
    tolerance, least_db = settings.tolerance, settings.min_sqnr_db
    if tolerance is None and least_db is None and settings.atol is None:
        tolerance, least_db = target.tolerance, target.min_sqnr_db
    shares = [0.0]
    if settings.atol is not None:
        shares.append(_share(result.max_error, result.allowance or settings.atol))
    elif tolerance is not None:
        shares.append(_share(result.relative_error or 0.0, tolerance))
    if least_db is not None and result.sqnr_db is not None:
        shares.append(_from_db(least_db - result.sqnr_db, 20))
    return max(shares)


def _share(used: float, budget: float) -> float:
    if math.isnan(used):
        return math.inf
    return used / budget if budget else math.inf if used > 0 else 0.0


def _from_db(decibels: float, per_decade: int) -> float:
    exponent = decibels / per_decade
    return 10**exponent if exponent < _LARGEST_EXPONENT else math.inf
