"""One vector for each item, used to find its neighbours."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.nn.functional import normalize

from workbench.core.tasks import DataNeeds
from workbench.inputs.datasets.base import Batch
from workbench.judging import intervals
from workbench.judging.focus import attention_mask
from workbench.judging.tasks.criterion import Criterion, Row, Scores

_NEIGHBOURS = 10
_FEWEST_FOR_RECALL = 50  # among fewer items, chance alone finds many of the ten
_SAME_DIRECTION = 0.9


class Embedding(Criterion):
    name = "embedding"
    architectures = "^SentenceTransformer$"
    needs = DataNeeds(labels="unused")
    has_class_scores = False
    unlabelled_drops = {"recall_at_10": 0.05, "cosine": 0.001}

    @classmethod
    def is_task_of(cls, config: Mapping[str, Any]) -> bool:
        is_timm_without_a_head = "pretrained_cfg" in config and not config.get("num_classes")
        return is_timm_without_a_head or super().is_task_of(config)

    def answers(self, outputs: Any, batch: Batch) -> Sequence[np.ndarray]:
        """Return unit vectors. A vector for each token is averaged over the tokens that are not padding."""
        found = self.tensors(outputs)
        names = ".*embed(s|dings?)" if any("embed" in path for path in found) else "last_hidden_state"
        names = "sentence_embedding" if "output.sentence_embedding" in found else names
        needs = "one output of [batch, features] or [batch, tokens, features]"
        vectors = self.the_output(outputs, names, lambda x: x.ndim > 1 and x.is_floating_point(), needs).float()
        if vectors.ndim == 3:
            mask = attention_mask(batch.inputs)
            mask = (
                mask if mask is not None and mask.shape == vectors.shape[:2] else torch.ones(vectors.shape[:2]).bool()
            )
            vectors = vectors.masked_fill(~mask[..., None], 0).sum(1)
        return list(normalize(vectors.flatten(1), eps=1e-30).nan_to_num(0, 0, 0).numpy())

    def score(self, answer: np.ndarray, reference: np.ndarray, label: Any, item: int) -> np.ndarray:
        if answer.shape != reference.shape:
            raise self.cannot_read(torch.from_numpy(answer), f"vectors of the reference's {len(reference)} features")
        return answer

    def estimates(self, ours: Scores, theirs: Scores, groups: intervals.Groups) -> list[intervals.Estimate]:
        perfect = [1.0] * len(ours)
        cosine = intervals.of_means("cosine", _cosines(ours, theirs).tolist(), perfect, groups, is_share=False)
        cosine.replaced_at = _FEWEST_FOR_RECALL
        if len(ours) <= _NEIGHBOURS + 1:
            return [cosine]
        recall = intervals.of_means("recall_at_10", _recalls(ours, theirs).tolist(), perfect, groups)
        return [recall, cosine] if len(ours) >= _FEWEST_FOR_RECALL else [cosine, recall]

    def changes(self, ours: Scores, theirs: Scores) -> dict[int, Row]:
        """List the items that lost a neighbour or, if there are too few for that, whose embedding changed direction."""
        cosines, enough = _cosines(ours, theirs).tolist(), len(ours) >= _FEWEST_FOR_RECALL
        rows: list[Row] = [{"cosine": round(cosine, 6), "loss": round(1 - cosine, 6)} for cosine in cosines]
        if not enough:
            return {index: row for index, row in enumerate(rows) if row["loss"] > self.unlabelled_drops["cosine"]}
        return {
            index: {"recall_at_10": recall} | row | {"loss": round(1 - recall + row["loss"] / 100, 6)}
            for index, (recall, row) in enumerate(zip(_recalls(ours, theirs).tolist(), rows, strict=True))
            if recall < 1
        }

    def fault(self, ours: Scores, theirs: Scores, budget: float) -> str:
        if (cosine := _cosines(ours, theirs).mean()) < _SAME_DIRECTION:
            return (
                f"its vectors point elsewhere than the reference's (a mean cosine of {cosine:.2f}), "
                "so the two cannot share an index"
            )
        return ""

    def blind_spot(self, theirs: Scores) -> str:
        if len(theirs) > 1 and all(np.allclose(vector, theirs[0], atol=1e-4) for vector in theirs):
            return "the reference gives every item the same vector"
        return ""

    def is_identical(self, answer: np.ndarray, reference: np.ndarray) -> bool:
        return bool(np.abs(answer - reference).max() <= 1e-4 * np.abs(reference).max())


def _cosines(ours: Scores, theirs: Scores) -> np.ndarray:
    return np.array(
        [1.0 if np.array_equal(a, b) else min(1.0, float(a @ b)) for a, b in zip(ours, theirs, strict=True)]
    )


def _recalls(ours: Scores, theirs: Scores) -> np.ndarray:
    """Return the share of each item's nearest neighbours that are among the reference's, or tie with them."""
    got, want = (torch.from_numpy(np.stack(side)) for side in (ours, theirs))
    found = []
    for rows in torch.arange(len(got)).split(256):
        near, truly = (side[rows] @ side.T for side in (got, want))
        for similarity in (near, truly):
            similarity[range(len(rows)), rows] = -2
        least = truly.topk(_NEIGHBOURS).values[:, -1:] - 1e-6
        found.append((truly.gather(1, near.topk(_NEIGHBOURS).indices) >= least).sum(1).numpy() / _NEIGHBOURS)
    return np.concatenate(found)
