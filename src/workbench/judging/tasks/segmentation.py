"""One class for each pixel."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.functional import interpolate

from workbench.core.errors import InputError
from workbench.core.tasks import DataNeeds
from workbench.inputs.datasets.base import Batch
from workbench.judging import intervals
from workbench.judging.tasks.criterion import Criterion, Row, Scores, binary_threshold
from workbench.loaders.model import Model
from workbench.loaders.tasks import transformers_config

_WHITE = 255  # ignored as in Pascal VOC and Cityscapes, and so is any negative label


class _Mask(NamedTuple):
    pixels: torch.Tensor  # -1 where the scores are NaN
    classes: int  # 0 if the model gives only the class


class _Pixels(NamedTuple):
    """How many pixels have one class."""

    answered: int
    labelled: int
    both: int


class _Overlap(NamedTuple):
    """How one mask overlaps with its labels, or else with the reference's mask."""

    counts: dict[int, _Pixels]  # by class
    with_white: dict[int, _Pixels] | None  # the same with white as the class 1, for a black and white mask
    changed: float  # the share of pixels that are not the reference's


class Segmentation(Criterion):
    name = "segmentation"
    architectures = "ForSemanticSegmentation"
    needs = DataNeeds(whole_pictures=True)
    _threshold = 0.0
    _ignored = -1  # a further label to ignore, which the model's configuration may name

    def follow(self, model: Model) -> None:
        ignored = getattr(transformers_config(model), "semantic_loss_ignore_index", _WHITE)
        self._ignored = -1 if ignored == _WHITE else ignored

    def _maps(self, outputs: Any) -> torch.Tensor:
        needs = "one output of [batch, classes, height, width] or [batch, height, width]"
        if any(path.endswith(("pred_masks", "masks_queries_logits")) for path in self.tensors(outputs)):
            raise self.cannot_read(outputs, "a score for each class at each pixel, and not a mask for each object")
        maps = self.the_output(outputs, "out|logits|masks?", lambda x: x.ndim in (3, 4), needs)
        return maps[:, None] if maps.ndim == 3 else maps

    def learn(self, reference_outputs: list[Any]) -> None:
        self._threshold = binary_threshold([self._maps(outputs) for outputs in reference_outputs])

    def answers(self, outputs: Any, batch: Batch) -> Sequence[_Mask]:
        """Return a mask for each item, at the size of its labels."""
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
        got, changed = answer.pixels.long(), float((answer.pixels != reference.pixels).float().mean())
        counted, with_white = truth >= 0, None
        if label is not None:
            counted &= (truth != self._ignored) & ((truth != _WHITE) | (reference.classes > _WHITE))
            if (reference.classes or int(reference.pixels.max()) + 1) <= 2 and ((truth == 0) | (truth == _WHITE)).all():
                with_white = _counts(got, (truth == _WHITE).long())
        if reference.classes and (truth[counted] >= reference.classes).any():
            raise InputError(
                f"The mask of item {item} has the class {int(truth[counted].max())}, but the model's are 0 to "
                f"{reference.classes - 1}."
            )
        return _Overlap(_counts(got[counted], truth[counted]), with_white, changed)

    def estimates(self, ours: Scores, theirs: Scores, groups: intervals.Groups) -> list[intervals.Estimate]:
        tables = _tables(ours, theirs)

        def measure(items: np.ndarray) -> tuple[float, float]:
            got, want = _ious(tables, items)
            return (float(got.mean()), float(want.mean())) if len(want) else (0.0, 0.0)

        return [intervals.of_pooled("miou", measure, len(ours), groups)]

    def changes(self, ours: Scores, theirs: Scores) -> dict[int, Row]:
        """List the items in which over a thousandth of the pixels changed."""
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

    def blind_spot(self, theirs: Scores) -> str:
        counts = [(number, x) for item in _counts_by_class(theirs) for number, x in item.items()]
        if len({number for number, x in counts if x.answered}) < 2:
            return "the reference gives every pixel the same class"
        if len({number for number, x in counts if x.labelled}) < 2:
            return "the labels give every pixel the same class"
        return ""


def _counts(got: torch.Tensor, truth: torch.Tensor) -> dict[int, _Pixels]:
    got, truth = got.flatten(), truth.flatten()
    size = int(torch.cat([got, truth, torch.zeros(1).long()]).max()) + 1
    columns = (x.bincount(minlength=size).tolist() for x in (got[got >= 0], truth, truth[got == truth]))
    return {number: _Pixels(*row) for number, row in enumerate(zip(*columns, strict=True)) if any(row)}


def _counts_by_class(overlaps: Scores) -> list[dict[int, _Pixels]]:
    """White is the foreground only if all the masks are black and white. Otherwise it marks ignored pixels."""
    black_and_white = all(x.with_white is not None for x in overlaps)
    return [x.with_white if black_and_white else x.counts for x in overlaps]


def _tables(ours: Scores, theirs: Scores) -> np.ndarray:
    """Return the pixel counts as [ours or theirs, item, class, intersection or union]."""
    sides = _counts_by_class(ours), _counts_by_class(theirs)
    classes = 1 + max((number for side in sides for counts in side for number in counts), default=0)
    tables = np.zeros((2, len(ours), classes, 2), np.int64)
    for side, items in enumerate(sides):
        for item, counts in enumerate(items):
            for number, x in counts.items():
                tables[side, item, number] = x.both, x.answered + x.labelled - x.both
    return tables


def _ious(tables: np.ndarray, items: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return our intersection over union and the reference's, for each class that it or the labels have."""
    both, union = np.moveaxis(tables[:, items].sum(1), -1, 0)
    got, want = (both / np.maximum(union, 1))[:, union[1] > 0]
    return got, want
