"""One class for each pixel."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.functional import interpolate

from workbench.core.errors import InputError
from workbench.inputs.datasets.base import Batch
from workbench.judging import intervals
from workbench.judging.tasks.criterion import Criterion, Row, Scores, binary_threshold

_IGNORED = 255  # as in Pascal VOC and Cityscapes; so is any negative label


class _Mask(NamedTuple):
    pixels: torch.Tensor  # -1 where the scores are NaN
    classes: int  # 0 if the model gives only the class


class _Overlap(NamedTuple):
    """With the labels, or else with the reference's mask."""

    counts: dict[int, tuple[int, int]]  # for each class, the pixels in the intersection and in the union
    changed: float  # the share of pixels that are not the reference's
    labelled: bool


class Segmentation(Criterion):
    name = "segmentation"
    _threshold = 0.0

    def _maps(self, outputs: Any) -> torch.Tensor:
        needs = "one output of [batch, classes, height, width] or [batch, height, width]"
        maps = self.the_output(outputs, "out|logits|masks?", lambda x: x.ndim in (3, 4), needs)
        return maps[:, None] if maps.ndim == 3 else maps

    def learn(self, reference_outputs: list[Any]) -> None:
        self._threshold = binary_threshold([self._maps(outputs) for outputs in reference_outputs])

    def answers(self, outputs: Any, batch: Batch) -> Sequence[_Mask]:
        """At the size of the labels."""
        found = []
        for index, scores in enumerate(self._maps(outputs)[: batch.count]):
            size = scores.shape[1:] if batch.labels is None else torch.as_tensor(batch.labels[index]).shape[-2:]
            floats = scores.is_floating_point()
            if size != scores.shape[1:]:
                scores = interpolate(scores[None].float(), size, mode="bilinear" if floats else "nearest")[0]
            if not floats:
                found.append(_Mask(scores[0].short(), 0))
                continue
            top = scores.max(0).indices if len(scores) > 1 else scores[0] > self._threshold
            found.append(_Mask(top.short().masked_fill(scores.isnan().any(0), -1), max(2, len(scores))))
        return found

    def score(self, answer: _Mask, reference: _Mask, label: Any, item: int) -> _Overlap:
        if answer.pixels.shape != reference.pixels.shape:
            raise self.cannot_read(answer.pixels, f"masks of the reference's size, {list(reference.pixels.shape)}")
        truth = reference.pixels.long() if label is None else torch.as_tensor(label).long().view_as(answer.pixels)
        if reference.classes == 2 and not (truth == 1).any():  # a black and white picture
            truth = truth.masked_fill(truth == _IGNORED, 1)
        counted = (truth >= 0) & ((truth != _IGNORED) | (reference.classes > _IGNORED))
        got, truth = answer.pixels[counted].long(), truth[counted]
        if reference.classes and (truth >= reference.classes).any():
            raise InputError(
                f"The mask of item {item} has the class {int(truth.max())}, but the model's are 0 to "
                f"{reference.classes - 1}."
            )
        size = int(torch.cat([got, truth, torch.zeros(1).long()]).max()) + 1
        both, ours, theirs = (x.bincount(minlength=size) for x in (truth[got == truth], got[got >= 0], truth))
        union = ours + theirs - both
        counts = {x: (int(both[x]), int(union[x])) for x in union.nonzero().flatten().tolist()}
        return _Overlap(counts, float((answer.pixels != reference.pixels).float().mean()), label is not None)

    def estimates(self, ours: Scores, theirs: Scores) -> list[intervals.Estimate]:
        tables = _tables(ours, theirs)

        def measure(items: np.ndarray) -> tuple[float, float]:
            got, want = _ious(tables, items)
            return (float(got.mean()), float(want.mean())) if len(want) else (0.0, 0.0)

        return [intervals.of_pooled("miou", measure, len(ours))]

    def changes(self, ours: Scores, theirs: Scores) -> dict[int, Row]:
        """Those in which over a thousandth of the pixels changed."""
        changed = {index: round(x.changed, 5) for index, x in enumerate(ours) if x.changed > 1e-3}
        return {index: {"changed pixels": share, "loss": share} for index, share in changed.items()}

    def class_losses(self, ours: Scores, theirs: Scores) -> list[Row]:
        tables = _tables(ours, theirs)
        got, want = _ious(tables, np.ones(len(ours), bool))
        present = np.flatnonzero(tables[1, :, :, 1].any(0))
        items = np.count_nonzero(tables[1, :, present, 1], axis=1)
        return [
            {"name": self.class_name(present[x]), "items": int(items[x]), "reference": want[x], "value": got[x]}
            for x in np.argsort(got - want)
            if got[x] < want[x]
        ]

    def no_evidence(self, theirs: Scores) -> str:
        if len({number for x in theirs for number in x.counts}) < 2:
            return "the reference gives every pixel the same class"
        return ""


def _tables(ours: Scores, theirs: Scores) -> np.ndarray:
    """[ours or theirs, item, class, intersection or union]."""
    classes = 1 + max((number for x in (*ours, *theirs) for number in x.counts), default=0)
    tables = np.zeros((2, len(ours), classes, 2), np.int64)
    for side, overlaps in enumerate((ours, theirs)):
        for item, overlap in enumerate(overlaps):
            for number, counts in overlap.counts.items():
                tables[side, item, number] = counts
    return tables


def _ious(tables: np.ndarray, items: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Ours and the reference's, for each class that the reference or the labels have."""
    both, union = np.moveaxis(tables[:, items].sum(1), -1, 0)
    got, want = (both / np.maximum(union, 1))[:, union[1] > 0]
    return got, want
