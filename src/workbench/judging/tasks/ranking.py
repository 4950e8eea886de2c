"""One score for each candidate, by which the candidates of a query are put in order."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from workbench.core.errors import InputError, one_line
from workbench.core.tasks import DataNeeds
from workbench.inputs.datasets.base import Batch, Dataset
from workbench.judging import intervals
from workbench.judging.tasks.criterion import Criterion, Row, Scores

_TOP = 10
_MOST_LISTED, _LONGEST_TEXT = 5, 160
_ABOVE_CHANCE = 0.1  # the share of the way from a random order to a perfect one that the reference must go


class _Candidate(NamedTuple):
    score: float
    query: Any
    texts: tuple[str, ...]  # the query's and its own, if it has them
    item: int = 0
    label: float | None = None


class _Query(NamedTuple):
    positions: list[int]
    got: np.ndarray
    want: np.ndarray
    gains: np.ndarray  # the labels or, without them, one over the reference's rank


class Ranking(Criterion):
    name = "ranking"
    architectures = "ForSequenceClassification"
    needs = DataNeeds(labels="values", queries=True, padding_token=True)
    has_class_scores = False

    @classmethod
    def is_task_of(cls, config: Mapping[str, Any]) -> bool:
        return super().is_task_of(config) and set(map(int, config.get("id2label") or {})) == {0}

    def task_for(self, data: Dataset) -> str | None:
        """A model with one score may also be a reward model, or measure how alike two texts are."""
        return self.name if data.has_queries else "regression"

    def answers(self, outputs: Any, batch: Batch) -> Sequence[_Candidate]:
        if batch.groups is None:
            raise InputError(
                "The task ranking needs the query of each item. Name its column with wb.inputs.dataset(group=), "
                "or --group."
            )
        needs = "one output with a score for each item"
        scores = self.the_output(outputs, ".*(logit|prob|score).*", lambda x: x.shape[1:] in ((), (1,), (2,)), needs)
        scores = torch.atleast_1d(scores).double()
        scores = scores[:, 1] - scores[:, 0] if scores.shape[1:] == (2,) else scores.flatten()
        finite = scores.nan_to_num(-1e300, 1e300, -1e300).tolist()
        return list(map(_Candidate, finite, batch.groups, batch.details or [()] * batch.count))

    def score(self, answer: _Candidate, reference: _Candidate, label: Any, item: int) -> _Candidate:
        if label is None:
            return reference._replace(score=answer.score, item=item)
        given = torch.as_tensor(label, dtype=torch.float64).flatten()
        if len(given) != 1 or not 0 <= given[0] < torch.inf:
            raise InputError(f"Item {item} has the label {given.tolist()}, but a relevance is one number from 0 up.")
        return reference._replace(score=answer.score, item=item, label=float(given))

    def estimates(self, ours: Scores, theirs: Scores, groups: intervals.Groups) -> list[intervals.Estimate]:
        """The queries are the items of these metrics, and so they are what is resampled."""
        if not (queries := _queries(ours, theirs)):
            return [intervals.of_means("ndcg_at_10", [0], [0])]
        measures = {"ndcg_at_10": _ndcg} | ({} if theirs[0].label is None else {"mrr": _reciprocal_rank})
        return [
            intervals.of_means(name, [f(x.gains, x.got) for x in queries], [f(x.gains, x.want) for x in queries])
            for name, f in measures.items()
        ]

    def changes(self, ours: Scores, theirs: Scores) -> dict[int, Row]:
        """List each query whose top ten changed, at its first candidate."""
        rows = {}
        for query in _queries(ours, theirs):
            now, before = (np.argsort(-side, kind="stable")[:_TOP] for side in (query.got, query.want))
            if (now == before).all() and len(set(query.got[now])) >= len(set(query.want[before])):
                continue
            candidates = [theirs[position] for position in query.positions]
            value, reference = (round(_ndcg(query.gains, side), 4) for side in (query.got, query.want))
            shown = max(_MOST_LISTED, int((now != before).argmax()) + 2)
            orders = {"reference": before[:shown], "answer": now[:shown]}
            rows[query.positions[0]] = {
                "input": candidates[0].texts[0] if len(candidates[0].texts) > 1 else str(candidates[0].query),
                "reference": reference,
                "answer": value,
                "loss": round(reference - value, 4),
                "drawing": {"lists": {name: [_shown(candidates[n]) for n in order] for name, order in orders.items()}},
            }
        return rows

    def no_evidence(self, theirs: Scores) -> str:
        return "" if _queries(theirs, theirs) else "no query has more than one candidate"

    def blind_spot(self, theirs: Scores) -> str:
        if not (queries := [x for x in _queries(theirs, theirs) if x.gains.any()]):
            return ""
        reached = sum(_ndcg(x.gains, x.want) for x in queries)
        by_chance = sum(_ndcg(x.gains, np.zeros(len(x.gains))) for x in queries)
        if reached - by_chance <= _ABOVE_CHANCE * (len(queries) - by_chance) + 1e-9:
            return "the reference's order is no better than a random one"
        return ""


def _queries(ours: Scores, theirs: Scores) -> list[_Query]:
    """A query with one candidate has no order to get wrong, so it is left out."""
    members = defaultdict(list)
    for position, candidate in enumerate(theirs):
        members[candidate.query].append(position)
    queries = []
    for positions in (x for x in members.values() if len(x) > 1):
        got, want = (np.array([side[n].score for n in positions]) for side in (ours, theirs))
        if theirs[0].label is None:
            gains = 1 / (1 + np.searchsorted(np.sort(-want), -want))
        else:
            gains = np.array([theirs[n].label for n in positions])
        queries.append(_Query(positions, got, want, gains))
    return queries


def _ndcg(gains: np.ndarray, scores: np.ndarray) -> float:
    from sklearn.metrics import ndcg_score

    return float(ndcg_score(gains[None], scores[None], k=_TOP))


def _reciprocal_rank(gains: np.ndarray, scores: np.ndarray) -> float:
    """A relevant candidate comes after the others that have the same score."""
    if not gains.any():
        return 0.0
    return 1 / (1 + int((scores[gains == 0] >= scores[gains > 0].max()).sum()))


def _shown(candidate: _Candidate) -> str:
    text = one_line(candidate.texts[-1], _LONGEST_TEXT) if len(candidate.texts) > 1 else f"item {candidate.item}"
    return f"[relevance {candidate.label:g}] {text}" if candidate.label else text
