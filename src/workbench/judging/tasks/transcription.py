"""The word error rate of a speech model. It scores whole texts, so it is no `Criterion` of a forward pass."""

from dataclasses import replace
from typing import Any

import numpy as np

from workbench.core.errors import require_extra
from workbench.core.tasks import DataNeeds, TaskSpec
from workbench.judging import intervals
from workbench.judging.tasks.criterion import LABELLED_DROP, Row
from workbench.reports.metric import Metric

_UNLABELLED_DROP = 0.05


class Transcription(TaskSpec):
    name = "transcription"
    only_for = "(of sound files)"
    architectures = "(Whisper|Speech2Text)ForConditionalGeneration"
    needs = DataNeeds(labels="texts", decoding=True)


def _counts(texts: list[str], truths: list[str]) -> np.ndarray:
    """Count each item's wrong words and its true words. Letter case and punctuation do not count."""
    require_extra("jiwer", "audio")
    import jiwer

    plain: Any = jiwer.Compose(
        [jiwer.ToLowerCase(), jiwer.RemovePunctuation(), jiwer.RemoveWhiteSpace(True), jiwer.Strip()]
    )
    found = [jiwer.process_words(plain(truth), plain(text)) for text, truth in zip(texts, truths, strict=True)]
    return np.array(
        [(x.substitutions + x.deletions + x.insertions, x.hits + x.substitutions + x.deletions) for x in found]
    )


def word_error_rate(
    ours: list[str], theirs: list[str], truths: list[str] | None, max_drop: float | None, *, exact: bool
) -> tuple[Metric, dict[int, Row], int]:
    """Return the metric, the items that changed, and how many words there were to get right.

    The drop is that of the word accuracy, 1 - wer, as in MLPerf: a reference with no errors has no relative one.
    """
    got, want = (_counts(side, truths or theirs) for side in (ours, theirs))

    def accuracies(chosen: np.ndarray) -> Any:
        return tuple(float(1 - side[chosen, 0].sum() / max(1, side[chosen, 1].sum())) for side in (got, want))

    budget = max_drop if max_drop is not None else LABELLED_DROP if truths else _UNLABELLED_DROP
    metric = intervals.of_pooled("wer", accuracies, len(ours)).finished(exact=exact, max_drop=budget)
    changes = {
        index: ({"label": truths[index]} if truths else {})
        | {"reference": theirs[index], "answer": ours[index], "loss": int(got[index, 0] - want[index, 0])}
        for index in range(len(ours))
        if ours[index] != theirs[index]
    }
    words = int(want[:, 1].sum()) if metric.reference > 0 else 0
    metric = replace(metric, value=1 - metric.value, reference=1 - metric.reference, lower_is_better=True)
    return metric, changes, words
