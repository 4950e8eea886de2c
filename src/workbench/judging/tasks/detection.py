"""Boxes with a class and a score, in any order."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from workbench.core import progress
from workbench.core.errors import InputError
from workbench.core.tasks import DataNeeds
from workbench.inputs.datasets.base import Batch
from workbench.inputs.reading import picture_sizes
from workbench.judging import intervals
from workbench.judging.tasks import boxes
from workbench.judging.tasks.boxes import Boxes
from workbench.judging.tasks.criterion import Criterion, Row, Scores
from workbench.loaders.model import Model
from workbench.loaders.tasks import transformers_config

_CONFIDENT = 0.5  # a box with this score, on either side, needs a partner
_PARTNER = 0.4  # the partner's least score, so that a score that only crosses the threshold is no change
_OVERLAP = 0.75  # intersection over union; COCO's strict threshold
_ROUNDING = 1e-4  # what fp32's rounding may change in a score or in a corner's share of the picture


class _Found(NamedTuple):
    boxes: Boxes
    size: tuple[int, int]


class _Picture(NamedTuple):
    found: Boxes
    truth: Boxes | None  # its scores are 1 for a crowd
    kept: list[int]  # the classes of the confident boxes that have a partner
    lost: list[int]  # the classes of the reference's boxes that have none
    added: list[int]  # the classes of our boxes that have none


class Detection(Criterion):
    name = "detection"
    architectures = "ForObjectDetection"
    needs = DataNeeds(whole_pictures=True, small_batches=True)
    unlabelled_drops = {"matched_boxes": 0.05}
    _processor: Any = None
    _class_count = 0  # as the model itself gives it, where the data's categories may have gaps
    _layout: boxes.Layout | None = None

    def follow(self, model: Model) -> None:
        self._processor = model.processor if hasattr(model.processor, "post_process_object_detection") else None
        self._class_count = len(model.class_names) or getattr(transformers_config(model), "num_labels", 0)

    def learn(self, reference_outputs: list[Any]) -> None:
        self._layout = boxes.layout_of(list(map(self.tensors, reference_outputs)), self._processor, self._class_count)

    def answers(self, outputs: Any, batch: Batch) -> Sequence[_Found]:
        sizes = picture_sizes(batch.inputs) or [(1, 1)] * batch.count
        if self._layout is None or (found := self._layout.read(self.tensors(outputs), sizes)) is None:
            raise self.cannot_read(outputs, boxes.LAYOUTS)
        return [_Found(*pair) for pair in zip(found, sizes, strict=False)]

    def is_identical(self, answer: _Found, reference: _Found) -> bool:
        """Boxes with close scores swap places, and the doubtful ones hold noise that nobody reads."""
        return _has_copies(answer.boxes, reference.boxes) and _has_copies(reference.boxes, answer.boxes)

    def score(self, answer: _Found, reference: _Found, label: Any, item: int) -> _Picture:
        return _Picture(answer.boxes, _truth(label, reference, item), *_match(answer.boxes, reference.boxes))

    def estimates(self, ours: Scores, theirs: Scores, groups: intervals.Groups) -> list[intervals.Estimate]:
        totals = [len(x.kept + x.lost + x.added) for x in ours]
        matched = intervals.of_means("matched_boxes", [len(x.kept) for x in ours], totals, groups)
        matched.metric = replace(matched.metric, value=1 - matched.metric.drop, reference=1.0)
        if theirs[0].truth is None:
            return [matched]
        got, want = map(_average_precision, (ours, theirs))
        return [intervals.of_pooled("map", lambda items: (got(items), want(items)), len(ours), groups), matched]

    def changes(self, ours: Scores, theirs: Scores) -> dict[int, Row]:
        return {
            index: {
                "lost": ", ".join(map(self.class_name, got.lost)),
                "added": ", ".join(map(self.class_name, got.added)),
                "loss": len(got.lost + got.added),
                "reference_boxes": _boxes_to_draw(want.found),
                "boxes": _boxes_to_draw(got.found),
            }
            for index, (got, want) in enumerate(zip(ours, theirs, strict=True))
            if got.lost or got.added
        }

    def class_losses(self, ours: Scores, theirs: Scores) -> list[Row]:
        """Measure each class by the share of the reference's confident boxes that have a partner."""
        kept, lost = (Counter(number for x in ours for number in getattr(x, part)) for part in ("kept", "lost"))
        return [
            {"name": self.class_name(x), "items": kept[x] + n, "reference": 1.0, "value": kept[x] / (kept[x] + n)}
            for x, n in lost.most_common()
        ]

    def no_evidence(self, theirs: Scores) -> str:
        if theirs[0].truth is None and not any(x.kept for x in theirs):
            return f"the reference finds no object with a score of {_CONFIDENT} or more"
        return ""


def _truth(label: Any, reference: _Found, item: int) -> Boxes | None:
    if label is None:
        return None
    try:
        corners, classes = boxes.to_shares(torch.as_tensor(label["boxes"]), reference.size), np.asarray(label["labels"])
    except (KeyError, TypeError, IndexError):
        raise InputError(
            f"The label of item {item} must be a dict of boxes, as corners in pixels, and labels."
        ) from None
    categories, count = label.get("categories", ()), reference.boxes.gapless_classes
    if len(categories) and (count == len(categories) or count == boxes.UNCOUNTED and categories[0] > 0):
        classes = np.searchsorted(categories, classes)
    return Boxes(corners.numpy(), np.asarray(label.get("iscrowd", np.zeros(len(classes)))), classes)


def _match(ours: Boxes, theirs: Boxes) -> tuple[list[int], list[int], list[int]]:
    from scipy.optimize import linear_sum_assignment
    from torchvision.ops import box_iou

    ours, theirs = (side.where(side.scores >= _PARTNER) for side in (ours, theirs))
    overlap = box_iou(torch.from_numpy(ours.corners), torch.from_numpy(theirs.corners)).nan_to_num(0).numpy()
    overlap = np.maximum(overlap, (ours.corners[:, None] == theirs.corners).all(-1))  # a box may have no area
    confident = (ours.scores >= _CONFIDENT)[:, None].astype(int) + (theirs.scores >= _CONFIDENT)
    worth = (overlap >= _OVERLAP) * (ours.classes[:, None] == theirs.classes) * confident
    pairs = [pair for pair in zip(*linear_sum_assignment(worth, maximize=True), strict=True) if worth[pair]]

    def alone(side: Boxes, position: int) -> list[int]:
        paired = np.isin(np.arange(len(side.scores)), [pair[position] for pair in pairs])
        return side.classes[(side.scores >= _CONFIDENT) & ~paired].tolist()

    return [int(theirs.classes[column]) for _, column in pairs], alone(theirs, 1), alone(ours, 0)


def _has_copies(side: Boxes, other: Boxes) -> bool:
    """Say whether each box that counts has a copy of its own on the other side."""
    from scipy.optimize import linear_sum_assignment

    side = side.where(side.scores >= _PARTNER)
    copies = (np.abs(side.corners[:, None] - other.corners) <= _ROUNDING).all(-1)
    copies &= (np.abs(side.scores[:, None] - other.scores) <= _ROUNDING) & (side.classes[:, None] == other.classes)
    return bool(copies[linear_sum_assignment(copies, maximize=True)].sum() == len(side.scores))


def _boxes_to_draw(found: Boxes) -> list[list[float]]:
    return found.corners[found.scores >= _CONFIDENT].astype(float).round(3).tolist()


def _average_precision(pictures: Scores) -> Callable[[np.ndarray], float]:
    """Return COCO's mAP over overlaps of 0.5 to 0.95, as a function of which pictures count."""
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    def as_coco(sides: list[Boxes], score_is: str) -> Any:
        columns = ((side.corners.tolist(), side.scores.tolist(), side.classes.tolist()) for side in sides)
        rows = [(n, *row) for n, side in enumerate(columns) for row in zip(*side, strict=True)]
        coco = COCO()
        coco.dataset = {
            "images": [{"id": number} for number in range(len(sides))],
            "categories": [{"id": number} for number in classes],
            "annotations": [
                {"id": index, "image_id": n, "category_id": kind, "bbox": [x, y, right - x, bottom - y], "area": 1}
                | {score_is: score}
                for index, (n, (x, y, right, bottom), score, kind) in enumerate(rows, 1)
            ],
        }
        coco.createIndex()
        return coco

    classes = sorted({int(number) for x in pictures for number in x.truth.classes})
    with progress.captured():
        sides = as_coco([x.truth for x in pictures], "iscrowd"), as_coco([x.found for x in pictures], "score")
        evaluation = COCOeval(*sides, "bbox")
        evaluation.params.areaRng, evaluation.params.maxDets = [[0, 2]], [100]
        evaluation.evaluate()
    matches = evaluation.evalImgs

    def measure(counted: np.ndarray) -> float:
        evaluation.evalImgs = [x if x and counted[x["image_id"]] else None for x in matches]
        with progress.captured():
            evaluation.accumulate()
        precision = evaluation.eval["precision"]
        return float(precision[precision >= 0].mean()) if (precision >= 0).any() else 0.0

    return measure
