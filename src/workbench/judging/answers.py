"""Which outputs hold a score for each class, so that their largest entry is the model's answer?"""

import re
from collections.abc import Mapping
from typing import Any

import torch

_SCORES = re.compile("logit|prob|softmax", re.IGNORECASE)
_NO_SCORES = re.compile("embed|hidden|feature|pool|box|att(n|ention)|mask", re.IGNORECASE)


def score_outputs(outputs: Mapping[str, Any]) -> list[str]:
    """Return the paths of the outputs that are named as scores, or else of a lone one that looks like scores."""
    floats = {path: x for path, x in outputs.items() if isinstance(x, torch.Tensor) and x.is_floating_point()}
    rows = {path: x for path, x in floats.items() if 1 <= x.ndim <= 3 and x.shape[-1] > 1 and x.numel()}
    rows = {path: x for path, x in rows.items() if not _NO_SCORES.search(path)}
    if named := [path for path in rows if _SCORES.search(path)]:
        return named
    return [path for path, x in rows.items() if len(floats) == 1 and _looks_like_scores(x)]


def _looks_like_scores(output: torch.Tensor) -> bool:
    """Say whether it holds probabilities, or a row for each sample that is not normalised as an embedding is."""
    first = output.reshape(-1, output.shape[-1])[:16].float()

    def all_one(values: torch.Tensor) -> bool:
        return bool(((values - 1).abs() < 1e-2).all())

    if first.min() >= 0 and all_one(first.sum(-1)) or all_one(first.exp().sum(-1)):
        return True
    return output.ndim == 2 and not all_one(first.norm(dim=-1))


def changed(got: torch.Tensor, want: torch.Tensor) -> int:
    """Count the rows that have another top class. One that the reference scores just as high is the same answer."""
    chosen = want.gather(-1, got.argmax(-1, keepdim=True))
    return int((chosen < want.amax(-1, keepdim=True)).sum())
