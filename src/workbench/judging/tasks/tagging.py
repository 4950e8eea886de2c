"""One tag for each word. Runs of tags make entities, such as the names of people."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from workbench.core.errors import InputError
from workbench.core.tasks import DataNeeds
from workbench.inputs.datasets.base import Batch
from workbench.inputs.datasets.windows import Window, by_item
from workbench.judging import intervals
from workbench.judging.focus import attention_mask
from workbench.judging.tasks import sets
from workbench.judging.tasks.criterion import LABELLED_DROP, Criterion, Row, Scores

_OUTSIDE = "O"
_LEAST_F1 = 0.2  # below this, a broken build may well score as high as the reference
_Entity = tuple[str, int, int]  # its class, its first word, and the word after its last


class _Tags(NamedTuple):
    """The tags in one window of a text."""

    item: int | None  # None until it is scored, if the data comes as tensors
    words: list[str]  # of the whole text
    tags: dict[int, tuple[int, str]]  # by word: how far it is from the window's nearer end, and its tag
    label: list[str] | None = None  # of the whole text


class _Text(NamedTuple):
    position: int  # of its first window
    got: set[_Entity]
    want: set[_Entity]
    truth: set[_Entity]  # the reference's, without labels


class Tagging(Criterion):
    name = "tagging"
    architectures = "ForTokenClassification"
    needs = DataNeeds(labels="tags", texts="words")
    unlabelled_drops = {"f1": 0.03}

    def answers(self, outputs: Any, batch: Batch) -> Sequence[_Tags]:
        """A word has the tag of its first token."""
        scores = self.the_output(outputs, ".*(logit|prob|score).*", lambda x: x.ndim == 3, "[batch, tokens, tags]")
        found = []
        for row, window in zip(scores.argmax(2).tolist(), batch.details or _windows(batch, scores), strict=False):
            if max(window.places, default=-1) >= len(row):
                raise self.cannot_read(outputs, "scores for each token of the inputs")
            last = len(window.places) - 1
            places = enumerate(window.places.items())
            tags = {word: (min(n, last - n), self._tag(row[token])) for n, (token, word) in places}
            found.append(_Tags(window.item, window.text, tags))
        return found

    def _tag(self, label: Any) -> str:
        """Where the model does not name its tags, 0 is outside any entity."""
        if isinstance(label, str):
            return label
        if 0 <= label < len(self.class_names):
            return self.class_names[int(label)]
        return f"I-{int(label)}" if label else _OUTSIDE

    def score(self, answer: _Tags, reference: _Tags, label: Any, item: int) -> _Tags:
        if label is not None:
            given = label if isinstance(label, list) else label.tolist()
            label = [self._tag(x) for x in given if isinstance(x, str) or x >= 0]
            if len(label) != len(reference.words):
                raise InputError(f"Item {item} has {len(reference.words)} words, but {len(label)} tags.")
        return _Tags(item if reference.item is None else reference.item, reference.words, answer.tags, label)

    def estimates(self, ours: Scores, theirs: Scores, groups: intervals.Groups) -> list[intervals.Estimate]:
        texts = _texts(ours, theirs)
        groups = None if groups is None else intervals.numbered([groups[x.position] for x in texts])
        truths = [x.truth for x in texts]
        now, before = sets.counts((x.got for x in texts), truths), sets.counts((x.want for x in texts), truths)
        return [intervals.of_f1("f1", now, before, groups)]

    def default_drop(self, metric: str, theirs: Scores) -> float:
        return self.unlabelled_drops[metric] if theirs[0].label is None else LABELLED_DROP

    def changes(self, ours: Scores, theirs: Scores) -> dict[int, Row]:
        rows = {}
        for position, got, want, truth in (x for x in _texts(ours, theirs) if x.got != x.want):
            item, words, _, label = theirs[position]
            sides = ({} if label is None else {"label": truth}) | {"reference": want, "answer": got}
            rows[position] = {
                "item": item,
                "lost": _listed(want - got, words),
                "added": _listed(got - want, words),
                "loss": sets.wrong_things(got, want, truth),
                "drawing": {"marked": {name: _marked(entities, words) for name, entities in sides.items()}},
            }
        return rows

    def class_losses(self, ours: Scores, theirs: Scores) -> list[Row]:
        """F1 would rise if a class that the labels lack were lost. So there, the reference's entities are the truth."""
        texts = _texts(ours, theirs)
        labelled = {name for x in texts for name, _, _ in x.truth}
        texts = [x._replace(truth=x.truth | {one for one in x.want if one[0] not in labelled}) for x in texts]
        true = [name for x in texts for name, _, _ in x.truth]
        before = [name for x in texts for name, _, _ in x.want & x.truth]
        return sets.recall_losses(true, before, [name for x in texts for name, _, _ in x.got & x.truth])

    def remark(self, ours: Scores, theirs: Scores) -> str:
        texts = _texts(theirs, theirs)
        found = {name for x in texts for name, _, _ in x.want}
        true = {name for x in texts for name, _, _ in x.truth}
        if found - true and true - found:
            only_true, only_found = (", ".join(sorted(names)) for names in (true - found, found - true))
            return f"Only the labels have {only_true}, and only the reference finds {only_found}. Are they named alike?"
        return ""

    def blind_spot(self, theirs: Scores) -> str:
        texts = _texts(theirs, theirs)
        if 2 * sum(len(x.want & x.truth) for x in texts) < _LEAST_F1 * sum(len(x.want) + len(x.truth) for x in texts):
            return "the reference finds hardly any of the labels' entities"
        return ""

    def no_evidence(self, theirs: Scores) -> str:
        return "" if any(x.want for x in _texts(theirs, theirs)) else "the reference finds no entity"


def entities_of(tags: Sequence[str]) -> set[_Entity]:
    """Read tags in the schemes IO, IOB, IOBES and BILOU, as leniently as CoNLL's own scorer and seqeval do."""
    found, name, start, is_closed = set(), "", 0, False
    for index, tag in enumerate([*tags, _OUTSIDE]):
        prefix, kind = (tag[0], tag[2:]) if tag[1:2] == "-" or tag in ("B", "I", "E", "S") else ("I", tag)
        kind = "" if tag == _OUTSIDE else kind or "entity"
        if kind != name or is_closed or prefix in "BSU":
            if name:
                found.add((name, start, index))
            name, start = kind, index
        is_closed = prefix in "ESLU"
    return found


def _windows(batch: Batch, scores: torch.Tensor) -> list[Window]:
    """In tensors, the words are the tokens whose label is not negative or, without labels, all but the padding."""
    mask = attention_mask(batch.inputs)
    counted = torch.ones(scores.shape[:2]).bool() if mask is None else mask
    if batch.labels is not None:
        counted = torch.as_tensor(batch.labels) >= 0
    tokens = [row.nonzero().flatten().tolist() for row in counted]
    return [Window(None, [f"#{n}" for n in row], {token: n for n, token in enumerate(row)}) for row in tokens]


def _texts(ours: Scores, theirs: Scores) -> list[_Text]:
    """Join the windows of each text. A word counts in the window where it has most of its neighbours."""
    texts = []
    for positions in by_item(theirs):
        first = theirs[positions[0]]
        got, want = (entities_of(_joined([side[n] for n in positions])) for side in (ours, theirs))
        texts.append(_Text(positions[0], got, want, want if first.label is None else entities_of(first.label)))
    return texts


def _joined(windows: list[_Tags]) -> list[str]:
    best = [(-1, _OUTSIDE)] * len(windows[0].words)
    for word, found in itertools.chain.from_iterable(window.tags.items() for window in windows):
        if found[0] > best[word][0]:
            best[word] = found
    return [tag for _, tag in best]


def _in_order(entities: set[_Entity]) -> list[_Entity]:
    return sorted(entities, key=lambda entity: entity[1])


def _listed(entities: set[_Entity], words: list[str]) -> str:
    return ", ".join(f"{' '.join(words[start:end])} ({name})" for name, start, end in _in_order(entities))


def _marked(entities: set[_Entity], words: list[str]) -> list[list[str]]:
    pieces, done = [], 0
    for name, start, end in _in_order(entities):
        pieces += [[" ".join(words[done:start]), ""], [" ".join(words[start:end]), name]]
        done = end
    return [piece for piece in [*pieces, [" ".join(words[done:]), ""]] if piece[0]]
