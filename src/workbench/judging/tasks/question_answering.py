"""The span of a passage that answers a question."""

import math
import re
import string
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from workbench.core.errors import InputError
from workbench.core.tasks import DataNeeds
from workbench.inputs.datasets.base import Batch, Dataset
from workbench.inputs.datasets.windows import Window, by_item
from workbench.judging import intervals
from workbench.judging.tasks.criterion import Criterion, Row, Scores

_LONGEST_ANSWER = 30  # tokens, as in BERT's own evaluation
_SURROUNDINGS = 60  # characters that are shown on either side of an answer
_LEAST_F1 = 0.2  # random spans reach about half of this
_PUNCTUATION = str.maketrans("", "", string.punctuation)


class _Span(NamedTuple):
    """The best answer in one window of a passage."""

    item: int | None
    question: str
    pieces: tuple[str, str, str]  # what comes before the answer, the answer, and what follows it
    score: float
    no_answer: float  # the score for giving none
    label: list[str] | None = None  # every right answer; none if the passage has none


class _Question(NamedTuple):
    position: int  # of its first window
    got: tuple[str, str, str]
    want: tuple[str, str, str]
    label: list[str] | None

    def measured(self, measure: Any) -> list[float]:
        """Return our score and the reference's, each against the right answer that suits it best."""
        truths = [self.want[1]] if self.label is None else self.label or [""]
        return [max(measure(side[1], truth) for truth in truths) for side in (self.got, self.want)]


class QuestionAnswering(Criterion):
    name = "question_answering"
    architectures = "^(?!Tapas|Blip|Vilt|Lxmert|VisualBert).*ForQuestionAnswering"
    needs = DataNeeds(labels="texts", texts="passages")
    has_class_scores = False
    unlabelled_drops = {"same_answer": 0.05}

    def task_for(self, data: Dataset) -> str | None:
        return self.name if data.has_pairs else None

    def answers(self, outputs: Any, batch: Batch) -> Sequence[_Span]:
        if batch.details is None:
            raise InputError("The task question_answering needs texts: a SQuAD file, or a table with their columns.")
        found = {path: x for path, x in self.tensors(outputs).items() if x.ndim == 2 and x.is_floating_point()}
        named = [x for name in ("start", "end") for path, x in found.items() if name in path.lower()]
        logits = named if len(named) == 2 else list(found.values())
        needed = max(max(window.places, default=0) for window in batch.details)
        if len(logits) != 2 or any(x.shape[1] <= needed for x in logits):
            raise self.cannot_read(outputs, "the scores of an answer's start and of its end, each as [batch, tokens]")
        return list(map(_best_span, batch.details, *(x.float().nan_to_num(-1e30) for x in logits)))

    def score(self, answer: _Span, reference: _Span, label: Any, item: int) -> _Span:
        return answer._replace(label=[label] if isinstance(label, str) else label)

    def estimates(self, ours: Scores, theirs: Scores, groups: intervals.Groups) -> list[intervals.Estimate]:
        questions = _questions(ours, theirs)
        groups = None if groups is None else intervals.numbered([groups[x.position] for x in questions])
        same = [_is_same(x.got[1], x.want[1]) for x in questions]
        found = []
        if theirs[0].label is not None:
            for name, measure in (("f1", _f1), ("exact_match", _is_same)):
                now, before = zip(*(x.measured(measure) for x in questions), strict=True)
                found.append(intervals.of_means(name, now, before, groups))
        return [*found, intervals.of_means("same_answer", same, [1] * len(same), groups)]

    def changes(self, ours: Scores, theirs: Scores) -> dict[int, Row]:
        rows = {}
        for x in (x for x in _questions(ours, theirs) if not _is_same(x.got[1], x.want[1])):
            row: Row = {"item": theirs[x.position].item, "input": theirs[x.position].question}
            if x.label is not None:
                row["label"] = " | ".join(dict.fromkeys(x.label)) or "no answer"
            now, before = x.measured(_f1)
            row |= {"reference": x.want[1], "answer": x.got[1], "loss": round(before - now, 4)}
            rows[x.position] = row | {"drawing": {"marked": {"reference": _marked(x.want), "answer": _marked(x.got)}}}
        return rows

    def blind_spot(self, theirs: Scores) -> str:
        questions = _questions(theirs, theirs)
        if len({x.want[1] for x in questions}) == 1:
            return "the reference gives every question the same answer"
        if sum(x.measured(_f1)[1] for x in questions) < _LEAST_F1 * len(questions):
            return "the reference answers hardly any of the questions rightly"
        return ""


def _best_span(window: Window, starts: torch.Tensor, ends: torch.Tensor) -> _Span:
    tokens, no_answer = list(window.places), float(starts[0] + ends[0])
    question, passage = window.text
    if not tokens:
        return _Span(window.item, question, ("", "", ""), -math.inf, no_answer)
    # Row n holds the scores of the answers that start at token n, by their length.
    later_ends = torch.nn.functional.pad(ends[tokens], (0, _LONGEST_ANSWER - 1), value=-math.inf)
    scores = starts[tokens, None] + later_ends.unfold(0, _LONGEST_ANSWER, 1)
    first, more = divmod(int(scores.argmax()), _LONGEST_ANSWER)
    start, end = window.places[tokens[first]][0], window.places[tokens[first + more]][1]
    pieces = passage[max(0, start - _SURROUNDINGS) : start], passage[start:end], passage[end : end + _SURROUNDINGS]
    return _Span(window.item, question, pieces, float(scores[first, more]), no_answer)


def _questions(ours: Scores, theirs: Scores) -> list[_Question]:
    """Take each question's best window. Giving no answer is allowed only if some question has none, as in SQuAD 2."""
    may_abstain = any(x.label == [] for x in theirs)

    def answer(windows: list[_Span]) -> tuple[str, str, str]:
        best = max(windows, key=lambda window: window.score)
        return ("", "", "") if may_abstain and min(x.no_answer for x in windows) > best.score else best.pieces

    return [
        _Question(at[0], answer([ours[n] for n in at]), answer([theirs[n] for n in at]), theirs[at[0]].label)
        for at in by_item(theirs)
    ]


def _words(text: str) -> list[str]:
    """SQuAD ignores letter case, punctuation and articles."""
    return re.sub(r"\b(a|an|the)\b", " ", text.lower().translate(_PUNCTUATION)).split()


def _is_same(answer: str, truth: str) -> bool:
    return _words(answer) == _words(truth)


def _f1(answer: str, truth: str) -> float:
    found, true = Counter(_words(answer)), Counter(_words(truth))
    return 2 * (found & true).total() / (found + true).total() if found or true else 1.0


def _marked(pieces: tuple[str, str, str]) -> list[list[str]]:
    before, answer, after = pieces
    return [[f"…{before}", ""], [answer, "answer"], [f"{after}…", ""]] if answer else [["no answer", ""]]
