"""Read a detector's outputs as boxes for each picture. The reference's outputs settle how, for every build."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch

LAYOUTS = (
    "boxes as corners, with scores from 0 to 1 and labels; logits and pred_boxes; [batch, 4 + classes, anchors] with "
    "scores from 0 to 1; or [batch, boxes, 6] with corners, a score and a class"
)
_LEAST_SCORE, _MOST_CANDIDATES, _MOST_SURVIVORS, _SAME_OBJECT = 0.001, 3000, 300, 0.7
_LARGEST_SHARE = 2  # a box may reach beyond the picture; larger coordinates are pixels
_SLACK = 0.01  # by which a quantised score may leave 0..1
UNCOUNTED = -1  # the classes count from 0, and the outputs do not show how many there are
Tensors = Mapping[str, torch.Tensor]
Size = tuple[int, int]  # a picture's height and width
_Columns = tuple[torch.Tensor, torch.Tensor, torch.Tensor]  # one picture's corners, scores and classes


class Boxes(NamedTuple):
    """The boxes of one picture, with the highest score first."""

    corners: np.ndarray  # [boxes, 4]: left, top, right and bottom, as shares of the picture
    scores: np.ndarray
    classes: np.ndarray
    gapless_classes: int = 0  # how many there are, if the model numbers them from 0 with no background or gaps

    def where(self, chosen: np.ndarray) -> "Boxes":
        return Boxes(self.corners[chosen], self.scores[chosen], self.classes[chosen])


@dataclass
class Queries:
    """The `logits` and `pred_boxes` of DETR and its successors."""

    processor: Any  # transformers' own, if the model came with one
    sigmoid: bool  # without a processor: each class has a score of its own, and there is no class for "no object"

    def read(self, tensors: Tensors, sizes: Sequence[Size]) -> list[Boxes] | None:
        if not (pair := _queries(tensors)):
            return None
        logits, centred = (x.float().contiguous() for x in pair)
        if self.processor:
            outputs = {_name(path): x for path, x in tensors.items()} | {"logits": logits, "pred_boxes": centred}
            found = self.processor.post_process_object_detection(SimpleNamespace(**outputs), threshold=_LEAST_SCORE)
            pictures = [(x["boxes"], x["scores"], x["labels"]) for x in found]
        else:
            pictures = list(map(self._without_processor, logits, centred))
        classes = logits.shape[-1] if self.sigmoid else logits.shape[-1] - 1
        return [_best(*columns)._replace(gapless_classes=classes) for columns in pictures]

    def _without_processor(self, logits: torch.Tensor, centred: torch.Tensor) -> _Columns:
        if not self.sigmoid:
            scores, classes = logits.softmax(-1)[:, :-1].max(-1)
            return _corners(centred), scores, classes
        scores, pairs = logits.sigmoid().flatten().topk(len(logits))  # one box may be found as several classes
        return _corners(centred)[pairs // logits.shape[1]], scores, pairs % logits.shape[1]


@dataclass
class Listed:
    """Finished boxes: torchvision's `boxes`, `scores` and `labels`, or one row of six numbers for each box."""

    in_pixels: bool

    def read(self, tensors: Tensors, sizes: Sequence[Size]) -> list[Boxes] | None:
        if (pictures := _listed(tensors)) is None:
            return None
        found = [
            _best(to_shares(corners, size if self.in_pixels else (1, 1)), scores, classes)
            for (corners, scores, classes), size in zip(pictures, sizes, strict=False)
        ]
        return found if _in_columns(tensors) else [x._replace(gapless_classes=UNCOUNTED) for x in found]


@dataclass
class Anchors:
    """An output of [batch, 4 + classes, anchors], with centres and sizes. Many anchors find the same object."""

    in_pixels: bool

    def read(self, tensors: Tensors, sizes: Sequence[Size]) -> list[Boxes] | None:
        if (dense := _dense(tensors)) is None or dense.shape[1] <= 4:
            return None
        return [self._suppressed(rows, size) for rows, size in zip(dense.float(), sizes, strict=False)]

    def _suppressed(self, rows: torch.Tensor, size: Size) -> Boxes:
        from torchvision.ops import batched_nms

        scores, classes = rows[4:].nan_to_num(0).max(0)
        likely = scores.topk(min(len(scores), _MOST_CANDIDATES)).indices
        likely = likely[scores[likely] >= _LEAST_SCORE]
        corners = to_shares(_corners(rows[:4].T[likely]), size if self.in_pixels else (1, 1))
        kept = batched_nms(corners, scores[likely], classes[likely], _SAME_OBJECT)[:_MOST_SURVIVORS]
        return _best(corners[kept], scores[likely][kept], classes[likely][kept])._replace(gapless_classes=len(rows) - 4)


Layout = Queries | Listed | Anchors


def layout_of(batches: list[Tensors], processor: Any, classes: int) -> Layout | None:
    """Return the layout whose rules the reference's values keep, if any. `classes` is 0 if their number is unknown."""
    if all(queries := [_queries(tensors) for tensors in batches]):
        return _layout_of_queries([pair for pair in queries if pair], processor, classes)
    if None not in (lists := [_listed(tensors) for tensors in batches]):
        pictures = [columns for batch in lists for columns in batch or ()]
        if all(_are_finished_boxes(*columns) for columns in pictures):
            corners = torch.cat([corners[scores >= _LEAST_SCORE].float() for corners, scores, _ in pictures])
            return Listed(in_pixels=not len(corners) or _are_pixels(corners))
    dense = [x for x in map(_dense, batches) if x is not None and x.shape[1] > 4]
    if len(dense) < len(batches) or not all(_are_scores(x[:, 4:]) for x in dense):
        return None
    in_pixels = any(_are_pixels(x[:, :4]) for x in dense)
    # With shares, a row for each anchor would also keep the rules. A detector has more anchors than classes.
    return Anchors(in_pixels) if in_pixels or all(x.shape[1] < x.shape[2] for x in dense) else None


def to_shares(corners: torch.Tensor, size: Size) -> torch.Tensor:
    return corners.float().reshape(-1, 4) / torch.tensor(size[::-1]).repeat(2)


def _layout_of_queries(pairs: list[tuple[torch.Tensor, torch.Tensor]], processor: Any, classes: int) -> Queries | None:
    if any(_are_pixels(centred) for _, centred in pairs):
        return None
    last = pairs[0][0].shape[-1] - 1
    if classes:
        return Queries(processor, sigmoid=last < classes)
    # With a softmax, most queries choose the last class, which means no object.
    return Queries(processor, sigmoid=all((logits.argmax(-1) == last).float().mean() < 0.5 for logits, _ in pairs))


def _are_finished_boxes(corners: torch.Tensor, scores: torch.Tensor, classes: torch.Tensor) -> bool:
    """Rows without a score are padding, which may hold anything."""
    real = (scores >= _LEAST_SCORE) & corners.isfinite().all(1)
    # A few doubtful boxes may be inside out. Many are if the numbers are centres and sizes.
    inside_out = (corners[real, 2:] < corners[real, :2]).any(1)
    return _are_scores(scores[real]) and bool(inside_out.sum() <= real.sum() / 10) and not (classes[real] % 1).any()


def _are_scores(values: torch.Tensor) -> bool:
    return not ((values < -_SLACK) | (values > 1 + _SLACK)).any()


def _are_pixels(coordinates: torch.Tensor) -> bool:
    return bool((coordinates.nan_to_num(0, 0, 0) > _LARGEST_SHARE).any())


def _name(path: str) -> str:
    return path.rpartition(".")[2]


def _called(tensors: Tensors, name: str) -> list[torch.Tensor]:
    return [tensor for path, tensor in tensors.items() if _name(path) == name]


def _queries(tensors: Tensors) -> tuple[torch.Tensor, torch.Tensor] | None:
    """Return the logits and the boxes. Any later ones of the same names are those of earlier layers."""
    logits, centred = _called(tensors, "logits") or _called(tensors, "pred_logits"), _called(tensors, "pred_boxes")
    if logits and centred and logits[0].ndim == 3 and centred[0].shape == (*logits[0].shape[:2], 4):
        return logits[0], centred[0]
    return None


def _listed(tensors: Tensors) -> list[_Columns] | None:
    return _in_columns(tensors) or _in_rows(tensors)


def _in_columns(tensors: Tensors) -> list[_Columns] | None:
    lists = [_called(tensors, name) for name in ("boxes", "scores", "labels")]
    if not lists[0] and tensors and len(tensors) % 3 == 0:  # an exported file without names, in torchvision's order
        flat = list(tensors.values())
        lists = [flat[0::3], *sorted([flat[1::3], flat[2::3]], key=lambda x: not x[0].is_floating_point())]
    if all(len(x) == 1 and x[0].ndim > 1 for x in lists):  # padded to one length
        lists = [list(x[0]) for x in lists]
    if lists[0] and len({len(x) for x in lists}) == 1:
        pictures = list(zip(*lists, strict=True))
        if all(a.shape[1:] == (4,) and a.shape[:1] == b.shape == c.shape for a, b, c in pictures):
            return pictures
    return None


def _in_rows(tensors: Tensors) -> list[_Columns] | None:
    if (dense := _dense(tensors)) is not None and dense.shape[2] == 6:
        return [(rows[:, :4], rows[:, 4], rows[:, 5]) for rows in dense]
    return None


def _dense(tensors: Tensors) -> torch.Tensor | None:
    found = [x for x in tensors.values() if x.ndim == 3 and x.is_floating_point() and min(x.shape[1:]) > 0]
    return found[0] if len(found) == 1 else None


def _corners(centred: torch.Tensor) -> torch.Tensor:
    middle, size = centred.float().split(2, -1)
    return torch.cat([middle - size / 2, middle + size / 2], -1)


def _best(corners: torch.Tensor, scores: torch.Tensor, classes: torch.Tensor) -> Boxes:
    scores = scores.float().where(corners.isfinite().all(1), 0).nan_to_num(0)
    order = scores.argsort(descending=True, stable=True)
    order = order[scores[order] >= _LEAST_SCORE]
    return Boxes(corners[order].numpy(), scores[order].numpy(), classes[order].float().round().long().numpy())
