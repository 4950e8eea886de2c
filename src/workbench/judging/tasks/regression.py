"""One number for each item, or several."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from workbench.core.errors import InputError
from workbench.core.tasks import DataNeeds
from workbench.inputs.datasets.base import Batch
from workbench.judging import intervals
from workbench.judging.intervals import Estimate, Groups
from workbench.judging.tasks.criterion import LABELLED_DROP, Criterion, Row, Scores
from workbench.reports.metric import Metric

_ROUNDING = 1e-5  # of the values' size; a smaller error or spread is only fp32's rounding
_CHANGED = 0.01  # of the usual error; an item that moved less is not listed
_ABOVE_CHANCE = 0.9  # of the labels' spread; a reference with a larger error hardly beats a constant
_MOST_POINTS = 400


class _Answer(NamedTuple):
    values: Sequence[float]
    label: Sequence[float] | None


class _Columns(NamedTuple):
    """All the answers, as [item, target]."""

    got: np.ndarray
    want: np.ndarray
    labels: np.ndarray | None
    unit: np.ndarray  # of each target: the reference's RMSE or, without labels, the spread of its answers

    @classmethod
    def of(cls, ours: Scores, theirs: Scores) -> "_Columns":
        """Labels that are the reference's own answers leave it no error to compare with, so they count as none."""
        got, want = (np.array([x.values for x in side]) for side in (ours, theirs))
        least = np.maximum(_ROUNDING * _rms(want), 1e-30)
        if theirs[0].label is not None:
            labels = np.array([x.label for x in theirs])
            if (_rms(want - labels) > least).any():
                return cls(got, want, labels, np.maximum(_rms(want - labels), least))
        return cls(got, want, None, np.maximum(want.std(0), least))

    @property
    def truth(self) -> np.ndarray:
        return self.want if self.labels is None else self.labels

    def losses(self) -> np.ndarray:
        """Return how much further from the truth each item is than with the reference, in usual errors."""
        now, before = (np.abs(side - self.truth) / self.unit for side in (self.got, self.want))
        return np.nan_to_num(now - before, nan=1e30, posinf=1e30).mean(1)


class Regression(Criterion):
    name = "regression"
    architectures = "For(Sequence|Image|Audio)Classification|ForRegression"
    needs = DataNeeds(labels="values", padding_token=True)
    has_class_scores = False
    unlabelled_drops = {"rmse": 0.03}

    @classmethod
    def is_task_of(cls, config: Mapping[str, Any]) -> bool:
        is_named_so = any(name.endswith("ForRegression") for name in config.get("architectures") or ())
        return super().is_task_of(config) and (is_named_so or config.get("problem_type") == "regression")

    def answers(self, outputs: Any, batch: Batch) -> Sequence[list[float]]:
        names, needs = "logits|(regression_)?outputs?|predictions?|variable", "one output with a row for each item"
        values = self.the_output(outputs, names, lambda x: x.ndim > 0 or batch.count == 1, needs)
        values = torch.atleast_1d(values).double()
        return values.reshape(len(values), -1).tolist()

    def score(self, answer: list[float], reference: list[float], label: Any, item: int) -> _Answer:
        if len(answer) != len(reference):
            raise self.cannot_read(torch.tensor(answer), f"the reference's {len(reference)} values for each item")
        if label is None:
            return _Answer(answer, None)
        truth = torch.as_tensor(label, dtype=torch.float64).flatten().tolist()
        if len(truth) != len(reference) or not all(map(math.isfinite, truth)):
            raise InputError(
                f"Item {item} has the label {truth[:8]}, but it needs as many finite numbers as the model "
                f"gives, which is {len(reference)}."
            )
        return _Answer(answer, truth)

    def estimates(self, ours: Scores, theirs: Scores, groups: Groups) -> list[Estimate]:
        """With several targets, each metric is the mean of theirs, as in scikit-learn."""
        got, want, labels, unit = _Columns.of(ours, theirs)
        if labels is None:
            return [_to_reference(np.square((got - want) / unit).mean(1), groups)]
        now, before = got - labels, want - labels

        def error(name: str, value: np.ndarray, reference: np.ndarray) -> Metric:
            both = float(value.mean()), float(reference.mean())
            return intervals.metric_of(name, *both, len(got), False, lower_is_better=True)

        squares = (np.square(now) / unit).mean(1), (np.square(before) / unit).mean(1)
        sizes = np.abs(now).mean(1), np.abs(before).mean(1)
        found = [
            intervals.of_errors(error("rmse", _rms(now), _rms(before)), *squares, groups, is_root=True),
            intervals.of_errors(error("mae", *sizes), *sizes, groups),
        ]
        if labels.std(0).all():
            found.append(_r2(now / labels.std(0), before / labels.std(0), groups))
        return found

    def default_drop(self, metric: str, theirs: Scores) -> float:
        return self.unlabelled_drops[metric] if _Columns.of(theirs, theirs).labels is None else LABELLED_DROP

    def changes(self, ours: Scores, theirs: Scores) -> dict[int, Row]:
        """List the items that moved by over a hundredth of the usual error, each by the target that moved most."""
        columns = _Columns.of(ours, theirs)
        moved, losses = np.nan_to_num(np.abs(columns.got - columns.want) / columns.unit, nan=math.inf), columns.losses()
        rows = {}
        for index in np.flatnonzero(moved.max(1) > _CHANGED).tolist():
            target = int(moved[index].argmax())
            row: Row = {"target": self.class_name(target)} if moved.shape[1] > 1 else {}
            if columns.labels is not None:
                row["label"] = float(columns.labels[index, target])
            row |= {"reference": _plain(columns.want[index, target]), "answer": _plain(columns.got[index, target])}
            rows[index] = row | {"loss": round(float(losses[index]), 6)}
        return rows

    def points(self, ours: Scores, theirs: Scores) -> dict[str, list[float]]:
        """Take the target that lost most, on evenly spread items and on those that lost most."""
        columns = _Columns.of(ours, theirs)
        target = int(_drops(columns).argmax())
        spread = np.arange(0, len(ours), math.ceil(len(ours) / _MOST_POINTS))
        chosen = np.union1d(spread, columns.losses().argsort()[-_MOST_POINTS // 10 :])
        sides = {"answer": columns.got, "reference": columns.want, "label": columns.labels}
        chosen = chosen[np.isfinite(columns.got + columns.want)[chosen, target]]
        return {name: side[chosen, target].tolist() for name, side in sides.items() if side is not None}

    def fault(self, ours: Scores, theirs: Scores, budget: float) -> str:
        """A target in small units must not hide behind the others."""
        drops = _drops(_Columns.of(ours, theirs))
        if len(drops) == 1 or drops.max() <= intervals.EVIDENCE_FACTOR * budget:
            return ""
        name = self.class_name(int(drops.argmax()))
        return f"the mean error is within its budget, but the target {name} alone loses {drops.max():.1%}"

    def blind_spot(self, theirs: Scores) -> str:
        _, want, labels, _ = _Columns.of(theirs, theirs)
        if (want.std(0) <= _ROUNDING * _rms(want)).all():
            return "the reference gives every item the same value"
        if labels is not None and (_rms(want - labels) >= _ABOVE_CHANCE * labels.std(0)).any():
            return "the reference does little better than always giving the labels' mean"
        return ""


def _rms(values: np.ndarray) -> np.ndarray:
    return np.sqrt(np.square(values).mean(0))


def _plain(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None


def _drops(columns: _Columns) -> np.ndarray:
    """Return the drop of each target's RMSE."""
    now, before = (_rms(side - columns.truth) for side in (columns.got, columns.want))
    return np.nan_to_num((now - before) / columns.unit, nan=math.inf)


def _to_reference(squares: np.ndarray, groups: Groups) -> Estimate:
    """Estimate the RMSE against the reference, over the spread of its answers. A bad item is off by that spread."""
    value = math.sqrt(squares.mean()) if np.isfinite(squares).all() else math.inf
    metric = Metric("rmse", value, 0.0, value, (value, value), len(squares), lower_is_better=True)
    if not math.isfinite(value):
        return Estimate(metric)
    found = intervals.paired(metric, squares, squares, groups, intervals.group_size(groups), continuous=True)
    return replace(found, root_offset=0.0)


def _r2(now: np.ndarray, before: np.ndarray, groups: Groups) -> Estimate:
    """Estimate R² from the errors over the labels' spread."""
    got, want = (1 - np.square(side).mean(1) for side in (now, before))
    metric = intervals.metric_of("r2", float(got.mean()), float(want.mean()), len(got), False)
    if not metric.reference or not math.isfinite(metric.drop):
        return Estimate(metric)
    lost = (want - got) / abs(metric.reference)
    return intervals.paired(metric, lost - metric.drop * want / metric.reference, lost, groups, 0.0, continuous=True)
