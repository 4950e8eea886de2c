"""Has a result's metric fallen since the baseline? docs/reference/gate.md states the rule."""

from workbench.core.codes import Code, Note
from workbench.reports.metric import Metric
from workbench.reports.request import Request
from workbench.reports.result import Result

_NEW_BASELINE = "or save a new baseline if the change is meant"


def same_data(before: Request, after: Request) -> bool:
    """A report of format 2 knows only the batches as the model got them."""
    prints = [(x.items_fingerprint, x.fingerprints.get("data")) for x in (before, after)]
    return any(old and old == new for old, new in zip(*prints, strict=True))


def regressions(before: Result, after: Result | None, old: Request, new: Request) -> list[str]:
    """A worse model agrees with itself, so the metric that decided in the baseline is held against the baseline."""
    if not (baseline := before.metric) or (after is None and before.status == "differs"):
        return []
    metric = after.metrics.get(baseline.name) if after else None
    if metric is None:
        obstacle = _why_it_is_missing(after)
    elif not same_data(old, new):
        obstacle = _why_the_data_differs(old)
    elif metric.is_distance:  # it is measured from this run's own reference, and its limit has decided already
        return []
    elif metric.items != baseline.items and baseline.reference_on_all is None and metric.reference_on_all is None:
        counts = f"it was measured on {baseline.items:,} items, and now on {metric.items:,}"
        obstacle = f"{counts}. Judge the same items as the baseline, {_NEW_BASELINE}"
    else:
        return _fall(before.name, baseline, metric)
    text = f"{before.name} had {baseline.name} {baseline.format(baseline.value)}, which cannot be compared: {obstacle}"
    return [Note(text, Code.NOT_COMPARABLE)]


def _why_it_is_missing(after: Result | None) -> str:
    if after is None:
        return f"this run has no such result. Name its backend and precision, {_NEW_BASELINE}"
    if after.metric:
        return f"this run measured {after.metric.name} instead. Pass the baseline's task and labels, {_NEW_BASELINE}"
    if after.status not in ("agrees", "differs"):
        return f"its status is now {after.status} ({after.reason}). Mend that, {_NEW_BASELINE}"
    return f"this run did not measure it. Pass the baseline's task and data, {_NEW_BASELINE}"


def _why_the_data_differs(old: Request) -> str:
    if old.items_fingerprint:
        return f"the items or their labels are not the same. Run on the baseline's data, {_NEW_BASELINE}"
    return (
        "the data is not the same, or the baseline is from an earlier release, which knows its data only in the same "
        "order, batch size and preprocessing, and by the same argument names. Save a new baseline from the old model"
    )


def _fall(name: str, before: Metric, after: Metric) -> list[str]:
    budget = next((x for x in (after.max_drop, before.max_drop) if x is not None), 0.0)
    # Items that were set aside to calibrate depend on the batches, so the figures are carried over to all the data.
    (old_value, old_reference), (value, reference) = _on_all_items(before), _on_all_items(after)
    if before.reference_on_all is None and before.items == after.items:  # the same ones, in a report of format 2
        value, reference = after.value, after.reference
    if before.drop <= budget:
        checks = [(name, value, old_reference, "the baseline's reference")]
    else:  # it was past its budget already, which is no regression
        checks = [(name, value, old_value, "the baseline")]
    checks.append((f"The reference of {name}", reference, old_reference, "the baseline's reference"))
    for subject, now, was, holder in checks:
        if after.as_score(was) - after.as_score(now) > budget * abs(after.as_score(was)) + 1e-9:
            values = f"{after.format(now)}, against {after.format(was)} for {holder}"
            text = f"{subject} has {after.name} {values}: past its budget of {100 * budget:g}%"
            return [Note(text, Code.METRIC_DROP)]
    return []


def _on_all_items(metric: Metric) -> tuple[float, float]:
    """Return the result's value and the reference's. The first is estimated from its drop if items were set aside."""
    if (whole := metric.reference_on_all) is None:
        return metric.value, metric.reference
    score = metric.as_score(whole)
    return metric.as_score(score - metric.drop * abs(score)), whole  # `as_score` is its own inverse
