"""Read a detector's outputs, in any of three layouts, as boxes for each picture."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch

_LEAST_SCORE, _MOST_BOXES, _MOST_CANDIDATES, _SAME_OBJECT = 0.01, 100, 3000, 0.7


class Boxes(NamedTuple):
    """The best first."""

    corners: np.ndarray  # [boxes, 4]: left, top, right and bottom, as shares of the picture
    scores: np.ndarray
    classes: np.ndarray
    gapless_classes: int = 0  # how many there are, if the model numbers them from 0 with no background or gaps

    def where(self, chosen: np.ndarray) -> "Boxes":
        return Boxes(self.corners[chosen], self.scores[chosen], self.classes[chosen])


def read(tensors: Mapping[str, torch.Tensor], sizes: list[tuple[int, int]], sigmoid: bool) -> list[Boxes] | None:
    """`sizes` are the pictures' heights and widths. None if the layout is unknown."""
    by_name: dict[str, list[torch.Tensor]] = {}
    for path, tensor in tensors.items():
        by_name.setdefault(path.rpartition(".")[2], []).append(tensor)
    if "pred_boxes" in by_name and len(logits := by_name.get("logits") or by_name.get("pred_logits", [])) == 1:
        return [_queries(*pair, sigmoid) for pair in zip(logits[0], by_name["pred_boxes"][0], strict=True)]
    lists = [by_name.get(name, []) for name in ("boxes", "scores", "labels")]
    if not lists[0] and len(tensors) == 3 * len(sizes):  # an exported file without names, in torchvision's order
        flat = list(tensors.values())
        lists = [flat[0::3], *sorted([flat[1::3], flat[2::3]], key=lambda x: not x[0].is_floating_point())]
    lists = [list(x[0]) if len(x) == 1 and lists[0][0].ndim == 3 else x for x in lists]  # padded to one length
    if all(len(x) >= len(sizes) for x in lists) and all(x.ndim == 2 and x.shape[1] == 4 for x in lists[0]):
        return [_best(to_shares(box, size), *rest) for size, box, *rest in zip(sizes, *lists, strict=False)]
    dense = [x for x in tensors.values() if x.ndim == 3 and x.is_floating_point() and x.shape[1] > 4]
    if len(dense) == 1:
        return [_anchors(rows.float(), size) for rows, size in zip(dense[0], sizes, strict=False)]
    return None


def to_shares(corners: torch.Tensor, size: tuple[int, int]) -> torch.Tensor:
    return corners.float().reshape(-1, 4) / torch.tensor(size[::-1]).repeat(2)


def _corners(centred: torch.Tensor) -> torch.Tensor:
    middle, size = centred.float().split(2, -1)
    return torch.cat([middle - size / 2, middle + size / 2], -1)


def _queries(logits: torch.Tensor, centred: torch.Tensor, sigmoid: bool) -> Boxes:
    """DETR's last class is "no object". Its successors have none, and score each class by a sigmoid."""
    scores, classes = (logits.float().sigmoid() if sigmoid else logits.float().softmax(-1)[:, :-1]).max(-1)
    return _best(_corners(centred), scores, classes)


def _anchors(rows: torch.Tensor, size: tuple[int, int]) -> Boxes:
    """[4 + classes, anchors], with centres and sizes in pixels or in 0..1. Many anchors find the same object."""
    from torchvision.ops import batched_nms

    scores, classes = rows[4:].nan_to_num(0).max(0)
    likely = scores.topk(min(len(scores), _MOST_CANDIDATES)).indices
    likely = likely[scores[likely] >= _LEAST_SCORE]
    corners = _corners(rows[:4].T[likely])
    corners = to_shares(corners, size) if rows[:4].nan_to_num(0).max() > 2 else corners
    kept = batched_nms(corners, scores[likely], classes[likely], _SAME_OBJECT)
    return _best(corners[kept], scores[likely][kept], classes[likely][kept])._replace(gapless_classes=len(rows) - 4)


def _best(corners: torch.Tensor, scores: torch.Tensor, classes: torch.Tensor) -> Boxes:
    scores = scores.float().where(corners.isfinite().all(1), 0).nan_to_num(0)
    order = scores.argsort(descending=True, stable=True)[:_MOST_BOXES]
    order = order[scores[order] >= _LEAST_SCORE]
    return Boxes(corners[order].numpy(), scores[order].numpy(), classes[order].long().numpy())
