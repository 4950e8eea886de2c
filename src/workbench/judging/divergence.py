"""How far a language model's next-token distributions are from its reference's, on the same tokens."""

import math
from dataclasses import dataclass

import numpy as np
import torch

from workbench.core.codes import Code, Note
from workbench.judging import intervals
from workbench.reports.metric import Metric

_TAIL_FACTOR = 25  # the 99th percentile may be this many times the limit on the mean
# Where every token is about as likely, scrambled logits would have a small KL, so their own error has a limit too.
_MOST_LOGIT_ERROR = 0.7  # as a share of the logits' spread


@dataclass
class Divergence:
    """Each array has an entry for each of the reference's tokens."""

    kl: np.ndarray
    same_top: np.ndarray
    surprise: np.ndarray  # minus the logarithm of that token's probability
    reference_surprise: np.ndarray
    error: np.ndarray  # as `logit_error` gives it

    @classmethod
    def of(
        cls, logits: torch.Tensor, reference: torch.Tensor, tokens: list[int], chosen: list[int], wanted: list[int]
    ) -> "Divergence":
        """`tokens` were fed. `chosen` and `wanted` are those that the two sets of logits lead to."""
        ours, theirs = logits.double().log_softmax(-1), reference.double().log_softmax(-1)
        fed = torch.arange(len(tokens)), torch.tensor(tokens)
        same = np.equal(chosen, wanted)
        surprises = (-x[fed].nan_to_num(-math.inf).numpy() for x in (ours, theirs))
        return cls(kl(ours, theirs).numpy(), same, next(surprises), next(surprises), logit_error(logits, reference))

    @classmethod
    def joined(cls, parts: list["Divergence"]) -> "Divergence":
        return cls(*map(np.concatenate, zip(*(vars(part).values() for part in parts), strict=True)))


def kl(ours: torch.Tensor, theirs: torch.Tensor) -> torch.Tensor:
    """Return the KL divergence in nats, from logarithms of probabilities. NaN counts as infinite."""
    terms = (theirs.exp() * (theirs - ours)).where(theirs > -math.inf, 0)
    return terms.sum(-1).nan_to_num(math.inf, math.inf).clamp(min=0)


def logit_error(logits: torch.Tensor, reference: torch.Tensor) -> np.ndarray:
    """Return each position's error as a share of the reference's spread. An offset is ignored, as in a softmax."""
    usable = reference > -1e4  # a model may mask some tokens out
    ours, theirs = (x.float().where(usable, 0) for x in (logits, reference))
    error, signal = ((x - x.sum(-1, True) / usable.sum(-1, True)) * usable for x in (ours - theirs, theirs))
    return (error.norm(dim=-1) / signal.norm(dim=-1).clamp(min=1e-30)).nan_to_num(math.inf, math.inf).numpy()


def metrics(found: Divergence, limit: float) -> list[Metric]:
    count, mean = len(found.kl), float(found.kl.mean())
    finite = math.isfinite(mean)
    width = 1.96 * float(found.kl.std()) / math.sqrt(count) if finite else 0.0
    tail = float(np.percentile(found.kl, 99)) if finite else math.inf
    ours, theirs = (math.exp(min(700, x.mean())) for x in (found.surprise, found.reference_surprise))
    lost = found.surprise.clip(max=700) - found.reference_surprise
    low, high = (math.expm1(min(700, lost.mean() + sign * 1.96 * lost.std() / math.sqrt(count))) for sign in (-1, 1))
    return [
        Metric("kl", mean, 0.0, mean, (max(0.0, mean - width), mean + width), count, False, limit, is_distance=True),
        Metric("kl_p99", tail, 0.0, tail, (tail, tail), count, False, is_distance=True),
        intervals.of_means("same_top_token", found.same_top.tolist(), [1] * count).finished(exact=not mean),
        Metric("perplexity", ours, theirs, ours / theirs - 1, (low, high), count, False),
    ]


def fault(found: Divergence, limit: float, *, by_default: bool) -> Note | None:
    """Return the reason why the divergence is beyond its limit, if it is."""
    mean, tail, same, _ = (metric.value for metric in metrics(found, limit))
    if not math.isfinite(mean):
        count = int(np.isinf(found.kl).sum())
        return Note(f"its logits are NaN or infinite at {count:,} of {len(found.kl):,} tokens", Code.NOT_FINITE)
    if mean > limit:
        reason = f"its mean KL divergence is {mean:.3g}, where {limit:.3g} is allowed"
    elif tail > _TAIL_FACTOR * limit:
        reason = f"its KL's 99th percentile is {tail:.3g}, where {_TAIL_FACTOR * limit:.3g} is allowed"
    elif by_default and (error := float(found.error.mean())) > _MOST_LOGIT_ERROR:
        reason = f"its logits are off by {error:.0%} of their spread"
    else:
        return None
    tokens = f"on {len(found.kl):,} tokens, with the same top token at {same:.1%} of them"
    return Note(f"{reason}, {tokens}", Code.DIVERGENCE)
