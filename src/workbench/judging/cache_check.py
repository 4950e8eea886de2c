"""Hold a build's cached steps against its own uncached pass. Quantisation is on both sides, so it hides nothing.

The limit is 0.1% at fp32, and follows the build's own rounding at lower precisions. The first layer's keys show a
position that is off by one, so they must stay within 2.5%, or within 25% with quantised activations.
"""

from dataclasses import dataclass

import numpy as np
import torch

from workbench.core.codes import Code, Note
from workbench.core.precisions import Precision

EARLY_STEPS = 8  # a shifted position shows most in the first few
_UNCACHED = "those of the same build's uncached pass"


@dataclass
class CacheErrors:
    """The errors of one prompt. The arrays hold a relative error for each step."""

    entries: np.ndarray  # [layer, step]: the keys and values that the steps wrote, against those of one pass
    steps: np.ndarray  # the steps' logits against those of one pass over the same batch
    alone: np.ndarray  # that pass against an uncached one over this prompt alone
    rounding: np.ndarray  # the latter against the reference
    padded: bool


def entry_errors(written: list[torch.Tensor], expected: list[torch.Tensor]) -> np.ndarray:
    """Each tensor is [heads, steps, width], and a layer has two. The first step writes only the prompt."""
    if not written:  # The decoder hides its cache, so only its logits are checked.
        return np.empty((0, 0))

    def error(got: torch.Tensor, want: torch.Tensor) -> torch.Tensor:
        return (got.float() - want.float()).norm(dim=(0, 2)) / want.float().norm(dim=(0, 2)).clamp(min=1e-30)

    errors = torch.stack(list(map(error, written, expected))).nan_to_num(np.inf, np.inf).unflatten(0, (-1, 2)).amax(1)
    return torch.nn.functional.pad(errors, (1, 0)).cpu().numpy()


def _limits(target: Precision, rounding: float) -> tuple[float, float, float]:
    """Return the limits on the logits, on the first layer's entries, and on those of later layers.

    Two passes round their activations differently, and that noise grows with depth. The first layer has seen nothing
    but its own token and position, so it stays exact enough to show a position that is off by one.
    """
    if not target.reduced:
        return 1e-3, 1e-3, 1e-2
    if target.activations:  # their scale may depend on the other tokens of a call
        return max(0.25, 3 * rounding), 0.25, max(0.8, 3 * rounding)
    return max(0.05, rounding * (0.5 if target.wider else 3)), 0.025, max(0.7, rounding)


def _first_step(errors: np.ndarray, limit: float) -> int | None:
    """Return the step at which a run of errors starts. A single step may be noise."""
    if max(errors[1 : 1 + EARLY_STEPS].mean() if len(errors) > 1 else 0, errors.mean()) > limit:
        return int(np.argmax(errors > limit))
    return next((step for step in range(len(errors) - 2) if errors[step : step + 3].min() > 2 * limit), None)


def fault(found: list[CacheErrors], target: Precision, least_rounding: float = 0.0) -> Note | None:
    """Return the reason why the cache or the padding changes the outputs, if either does."""
    rounding = max(least_rounding, float(np.concatenate([x.rounding for x in found]).mean()))
    on_logits, on_first, on_later = _limits(target, rounding)
    for number, one in enumerate(found):
        for layer, errors in enumerate(one.entries):
            if (step := _first_step(errors, on_later if layer else on_first)) is not None:
                off = f"layer {layer}'s keys or values are {errors[step]:.1%} off {_UNCACHED}"
                if abs(errors[step] - 1) < 1e-3:
                    off += ", as when they are not written"
                elif layer == 0:
                    off += ", as when a position is wrong"
                return _cache_fault(step, number, off)
        if (step := _first_step(one.steps, on_logits)) is not None:
            return _cache_fault(step, number, f"its logits are {one.steps[step]:.1%} off {_UNCACHED}")
    for number, one in sorted(enumerate(found), key=lambda pair: pair[1].padded):
        if (step := _first_step(one.alone, on_logits)) is not None:
            off = f"its logits are {one.alone[step]:.1%} off those"
            if not one.padded:
                return _cache_fault(step, number, f"{off} of the same build without a cache")
            reason = (
                f"the cache of a padded batch is at fault from step {step} of prompt {number}: {off} of that prompt "
                "alone, as when position ids or the mask are left out"
            )
            return Note(reason, Code.PADDING_FAULT)
    return None


def _cache_fault(step: int, prompt: int, symptom: str) -> Note:
    return Note(f"the cache is at fault from step {step} of prompt {prompt}: {symptom}", Code.CACHE_FAULT)
