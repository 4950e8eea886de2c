"""What a metric's average can hide, and what makes it needless: NaN, a lost class, and outputs that match exactly."""

import math
from typing import Any

import torch

from workbench.core import trees
from workbench.core.codes import Code, Note
from workbench.core.precisions import FP32
from workbench.judging import numeric
from workbench.judging.focus import Focus
from workbench.judging.intervals import EVIDENCE_FACTOR
from workbench.judging.tasks.criterion import Row
from workbench.reports.metric import Metric

FP32_ROUNDING = numeric.Limits(tolerance=FP32.tolerance)
NOT_HELD_OUT = Note(
    "it was calibrated on every item that it was judged on, which proves nothing about others. "
    "Pass more items, or other data as calibration=",
    Code.NOT_HELD_OUT,
)
_USUAL_CLASS_LOSS = 0.1  # the share of a class's items that a healthy build may lose
_FALSE_ALARMS = 1e-3


def thinned(outputs: Any, most: int, focus: Focus) -> Any:
    """Return evenly spaced values of each float output, at most `most` for each item. An item keeps any NaN it has."""

    def thin(path: str, leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor) or leaf.ndim < 2 or not leaf.is_floating_point():
            return leaf
        leaf = part = focus.without_padding(path, leaf)
        while part[:1].numel() > most:
            axis = max(range(1, part.ndim), key=lambda axis: part.shape[axis])
            part = part[(slice(None),) * axis + (slice(None, None, 2),)]
        part = part.clone()
        if part.numel():
            part[~(leaf.flatten(1).amax(1) < math.inf)] = math.nan
        return part

    return trees.map_leaves(thin, outputs, "output")


def _floats(outputs: Any, focus: Focus) -> dict[str, torch.Tensor]:
    found = trees.tensors(outputs, "output")
    return {
        path: focus.without_padding(path, tensor).to_dense()
        for path, tensor in (focus.chosen(found) or found).items()
        if tensor.is_floating_point() and tensor.numel()
    }


def outputs_with_nan(outputs: Any, focus: Focus) -> list[str]:
    return [path for path, tensor in _floats(outputs, focus).items() if tensor.isnan().any()]


def items_without_an_answer(outputs: Any, count: int, focus: Focus) -> list[bool]:
    """Say for each item whether every float output that has a row for it holds NaN there."""
    rows = [x for x in _floats(outputs, focus).values() if x.ndim and len(x) >= count]
    if not rows:
        return [False] * count
    return torch.stack([x[:count].reshape(count, -1).isnan().any(1) for x in rows]).all(0).tolist()


def shows_rounding(outputs: Any, focus: Focus) -> bool:
    """Say whether coarser arithmetic would show in these outputs. Class numbers and saturated scores hide it."""
    for tensor in _floats(outputs, focus).values():
        rows = tensor.double().nan_to_num(0, 0, 0).reshape(len(tensor) if tensor.ndim else 1, -1)
        fractions = (rows - rows.round()).abs().amax(1)
        if (fractions > 1e-2 * min(1.0, float(rows.abs().max()))).double().mean() > 0.9:
            return True
    return False


def lost_classes(losses: list[Row], max_drop: float) -> list[Row]:
    """Pick the classes that lost at least half of what the reference gets right, on too many items to be chance."""
    from scipy.special import bdtrc

    usual = max(_USUAL_CLASS_LOSS, max_drop)

    def is_lost(row: Row) -> bool:
        right, now = (round(row["items"] * row[side]) for side in ("reference", "value"))
        if not right or right - now < max(0.5, EVIDENCE_FACTOR * max_drop) * right:
            return False
        return bool(bdtrc(right - now - 1, right, usual) * len(losses) < _FALSE_ALARMS)

    return list(filter(is_lost, losses))


def too_few_items(metric: Metric) -> str:
    """Give the reason why a metric that is within its budget does not settle the verdict."""
    if not metric.max_drop:
        return "no number of items can show that nothing at all is lost. Give a max_drop above 0"
    count = "1 item" if metric.items == 1 else f"{metric.items:,} items"
    moves = "rises" if metric.lower_is_better and not metric.is_share else "drops"
    return (
        f"{count} cannot rule out that {metric.name} {moves} by {100 * EVIDENCE_FACTOR * metric.max_drop:g}%, "
        f"where {100 * metric.max_drop:g}% is allowed. About {metric.items_needed:,} items would"
    )
