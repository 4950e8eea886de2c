"""The user's own metric of the whole data, with an interval from a paired bootstrap."""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from workbench.core.errors import WorkbenchError, one_line
from workbench.inputs.datasets.base import Batch
from workbench.judging import intervals
from workbench.judging.intervals import Estimate, Groups
from workbench.judging.tasks.criterion import Criterion, Row, Scores
from workbench.judging.tasks.score_forms import AS_THEY_ARE, Form, other_forms

_RESAMPLES, _SPOILINGS, _SHUFFLES = 200, 100, 20
_SPOILT_SHARE = 0.1
_LEAST_COST_OF_SHUFFLING = 0.1  # or the metric could not tell a broken build from a healthy one
_LARGEST_CHANGES = 5  # items whose own effect on the metric is measured
_NUDGE, _FLOAT64_ROUNDING = 1e-7, 1e-13
_CHANGED = 0.01  # of the outputs' spread; an item that moved less is not listed


class _Item(NamedTuple):
    output: np.ndarray
    label: Any


def metric(function: Callable[[Any, Any], Any], *, higher_is_better: bool, name: str | None = None) -> "OwnMetric":
    """Make a `task=` from a function of all the labels and all the outputs, such as one of scikit-learn's metrics.

    function: gets `(labels, outputs)` as NumPy arrays with a row for each item, and returns one number. If it refuses
        a classifier's scores, it gets probabilities or else classes.
    name: of the metric in results; by default, the function's.
    """
    if not callable(function):
        raise WorkbenchError(f"A metric is a function of (labels, outputs), not a {type(function).__name__}.")
    own_name = getattr(getattr(function, "func", function), "__name__", "")
    return OwnMetric(function, higher_is_better, name or (own_name if own_name.isidentifier() else "score"))


class OwnMetric(Criterion):
    def __init__(self, function: Callable[[Any, Any], Any], higher_is_better: bool, name: str) -> None:
        super().__init__()
        self.function, self.higher_is_better, self.name = function, higher_is_better, name
        self._form: Form = AS_THEY_ARE

    def answers(self, outputs: Any, batch: Batch) -> Sequence[np.ndarray]:
        rows = self.the_output(outputs, "logits", lambda x: x.ndim > 0, "one output with a row for each item")
        return list(_as_array(rows.squeeze(1) if rows.shape[1:] == (1,) else rows))

    def score(self, answer: np.ndarray, reference: np.ndarray, label: Any, item: int) -> _Item:
        if label is None:
            raise WorkbenchError(f"The metric {self.name} needs labels, and the data has none.")
        if answer.shape != reference.shape:
            raise self.cannot_read(torch.as_tensor(answer), f"rows of the reference's shape, {list(reference.shape)}")
        return _Item(answer, _as_array(label) if isinstance(label, torch.Tensor) else label)

    def _arrays(self, side: Scores) -> tuple[np.ndarray, np.ndarray]:
        try:
            return np.array([x.label for x in side]), np.array([x.output for x in side])
        except ValueError:
            raise WorkbenchError(f"The metric {self.name} needs labels and outputs of one shape each.") from None

    def _call(self, labels: np.ndarray, outputs: np.ndarray) -> float:
        with warnings.catch_warnings(action="ignore"):
            return float(self.function(labels.copy(), self._form.convert(outputs.copy())))

    def _choose_form(self, labels: np.ndarray, want: np.ndarray) -> float:
        """Settle on the first form of the reference's outputs that the function takes, and return its value."""
        errors = []
        for form in (AS_THEY_ARE, *other_forms(labels, want)):
            self._form = form
            try:
                return self._call(labels, want)
            except Exception as error:
                errors.append(error)
        shapes = f"labels of the shape {list(labels.shape)} and outputs of the shape {list(want.shape)}"
        message = f"On {shapes}, the metric {self.name} raised {one_line(errors[0])}"
        if len(errors) > 1:
            message += f". Given {self._form.description}, it raised {one_line(errors[-1])}"
        raise WorkbenchError(message) from errors[0]

    def remark(self, ours: Scores, theirs: Scores) -> str:
        given = self._form.description
        return given and f"{self.name} does not take the outputs as they are, so it was given {given}."

    def _value(self, labels: np.ndarray, outputs: np.ndarray) -> float:
        """Return NaN where the function fails, as it may on a resample that lacks a class, or on a build's NaN."""
        try:
            return self._call(labels, outputs)
        except Exception:
            return math.nan

    def estimates(self, ours: Scores, theirs: Scores, groups: Groups) -> list[Estimate]:
        (labels, want), got = self._arrays(theirs), self._arrays(ours)[1]
        reference = self._choose_form(labels, want)
        if not math.isfinite(reference):
            raise WorkbenchError(f"The metric {self.name} gives {reference} for the reference.")
        values = self._value(labels, got), reference
        found = intervals.metric_of(self.name, *values, len(want), False, lower_is_better=not self.higher_is_better)
        if not reference or not math.isfinite(found.drop):
            return [Estimate(found)]

        def drop(outputs: np.ndarray, rows: Any = slice(None)) -> float:
            before = reference if isinstance(rows, slice) else self._value(labels[rows], want[rows])
            return self._drop(self._value(labels[rows], outputs[rows]), before)

        units, is_same = np.arange(len(want)) if groups is None else groups, np.array_equal(got, want)
        drops = _finite([] if is_same else [drop(got, rows) for rows in _resamples(units)])
        count = int(units.max()) + 1
        variance = len(want) * float(drops.var()) * count / max(count - 1, 1)
        largest = len(want) * float(np.abs(_finite([drop(x) for x in _largest_changes(got, want, units)])).max())
        # A metric that counts, such as accuracy, does not notice outputs that move a little towards their mean.
        is_continuous = want.dtype.kind == "f" and abs(drop(want + _NUDGE * (want.mean(0) - want))) > _FLOAT64_ROUNDING
        bad_item = intervals.group_size(groups) * (intervals.BAD_ITEM if is_continuous else _spoilt_item(drop, want))
        step = largest if is_continuous else max(largest, bad_item)
        has_losses = bool(found.drop > 0 or (drops > 0).any())
        return [Estimate(found, variance, step, intervals.student(count), has_losses, bad_item=bad_item)]

    def _drop(self, value: float, reference: float) -> float:
        lost = reference - value if self.higher_is_better else value - reference
        return lost / abs(reference) if reference else math.nan

    def changes(self, ours: Scores, theirs: Scores) -> dict[int, Row]:
        """The metric has no value for one item, so the items are listed by how far their outputs moved."""
        (labels, want), got = self._arrays(theirs), self._arrays(ours)[1]
        moved = _moved(got, want) / (float(np.nan_to_num(want.std())) or 1.0)
        return {
            index: {name: _shown(x[index]) for name, x in (("label", labels), ("reference", want), ("answer", got))}
            | {"loss": round(min(float(moved[index]), 1e30), 6)}
            for index in np.flatnonzero(moved > _CHANGED).tolist()
        }

    def blind_spot(self, theirs: Scores) -> str:
        labels, want = self._arrays(theirs)
        reference, random = self._value(labels, want), np.random.default_rng(0)
        drops = _finite(
            [self._drop(self._value(labels, random.permutation(want)), reference) for _ in range(_SHUFFLES)]
        )
        if not reference or drops.mean() > max(3 * drops.std(), _LEAST_COST_OF_SHUFFLING):
            return ""
        return (
            f"{self.name} is hardly worse when the reference's outputs are shuffled. "
            f"Check the labels, and higher_is_better={self.higher_is_better}"
        )


def _as_array(tensor: torch.Tensor) -> np.ndarray:
    return (tensor.double() if tensor.is_floating_point() else tensor).numpy()


def _finite(values: list[float]) -> np.ndarray:
    return np.array([x for x in values if math.isfinite(x)] or [0.0])


def _shown(values: np.ndarray) -> Any:
    if not values.ndim and (values.dtype.kind != "f" or np.isfinite(values)):
        return values.item()
    return np.array2string(values, precision=4, threshold=8)


def _moved(got: np.ndarray, want: np.ndarray) -> np.ndarray:
    distances = np.where(got == want, 0, np.abs(got.astype(float) - want))
    return np.nan_to_num(distances, nan=1e30, posinf=1e30).reshape(len(got), -1).max(1)


def _resamples(units: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the rows of samples that are drawn from the units with replacement."""
    random, count = np.random.default_rng(0), int(units.max()) + 1
    for _ in range(_RESAMPLES):
        draws = np.bincount(random.integers(count, size=count), minlength=count)
        yield np.repeat(np.arange(len(units)), draws[units])


def _largest_changes(got: np.ndarray, want: np.ndarray, units: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the reference's outputs with ours in one unit, for each of the units that moved most."""
    for unit in np.bincount(units, _moved(got, want)).argsort()[-_LARGEST_CHANGES:]:
        mixed = want.copy()
        mixed[units == unit] = got[units == unit]
        yield mixed


def _spoilt_item(drop: Callable[[np.ndarray], float], want: np.ndarray) -> float:
    """Return what one wrong item costs, times the number of items. It is large if a few items carry the metric.

    Random items get another item's output. The variance of the drop over its mean is then the cost of an item, averaged
    with each item's own cost as its weight.
    """
    random, drops = np.random.default_rng(0), []
    for _ in range(_SPOILINGS):
        spoilt, chosen = want.copy(), random.random(len(want)) < _SPOILT_SHARE
        spoilt[chosen] = want[random.integers(len(want), size=chosen.sum())]
        drops.append(drop(spoilt))
    found = _finite(drops)
    cost = len(want) * found.var() / (found.mean() * (1 - _SPOILT_SHARE)) if found.mean() > 0 else 1.0
    return max(float(cost), 1.0)
