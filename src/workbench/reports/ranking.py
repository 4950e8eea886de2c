"""Each precision has its own limit, so a result may agree although a faster and more accurate one differs."""

from collections.abc import Iterable

from workbench.core.codes import Code
from workbench.reports.result import Result

# These results were rejected for the size of their error. Any other fault makes a result worse, whatever its figures.
_PAST_A_LIMIT = (Code.OUT_OF_TOLERANCE, Code.METRIC_DROP, Code.DIVERGENCE, "")  # format 1 has no codes


def better_rejected(result: Result, others: Iterable[Result]) -> Result | None:
    """Find a result on the same hardware that differs, and is both faster and more accurate than this one."""
    for other in others:
        if other.status != "differs" or other.code not in _PAST_A_LIMIT or other.hardware != result.hardware:
            continue
        if other.latency_ms and other.latency_ms < (result.latency_ms or 0) and _is_more_accurate(other, result):
            return other
    return None


def _is_more_accurate(one: Result, other: Result) -> bool:
    """Compare the task's metric if both have it, and otherwise their signal-to-noise ratios."""
    if other.is_reference:
        return False
    if one.metric and other.metric and one.metric.name == other.metric.name and one.metric.drop != other.metric.drop:
        return one.metric.drop < other.metric.drop
    return one.sqnr_db is not None and other.sqnr_db is not None and one.sqnr_db > other.sqnr_db
