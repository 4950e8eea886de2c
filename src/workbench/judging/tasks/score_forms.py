"""The forms in which a metric may want a classifier's scores. scikit-learn's take probabilities or classes."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from scipy.special import expit, softmax


class Form(NamedTuple):
    description: str
    convert: Callable[[np.ndarray], np.ndarray]


AS_THEY_ARE = Form("", lambda scores: scores)


def other_forms(labels: np.ndarray, scores: np.ndarray) -> Iterator[Form]:
    """Yield the forms of the reference's scores, the finest first. There are none unless the labels are classes."""
    if scores.dtype.kind != "f" or labels.dtype.kind not in "biuf" or scores.ndim > 2:
        return
    are_probabilities = bool(((scores >= 0) & (scores <= 1)).all())
    if labels.shape == scores.shape and np.isin(labels, (0, 1)).all():  # each score is for a class of its own
        each = AS_THEY_ARE.convert if are_probabilities else expit
        yield Form("the probabilities", each)
        yield Form("1 where the probability is above a half, and otherwise 0", lambda x: (each(x) > 0.5).astype(int))
    elif labels.ndim == 1 and scores.ndim == 2 and np.isin(labels, range(scores.shape[1])).all():

        def shares(x: np.ndarray) -> np.ndarray:
            return x if are_probabilities else softmax(x, 1)

        if scores.shape[1] == 2:
            yield Form("the probability of class 1", lambda x: shares(x)[:, 1])
        yield Form("the probabilities", shares)
        yield Form("the class with the highest score", lambda x: x.argmax(1))
