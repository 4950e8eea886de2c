"""Do a backend's outputs agree with the reference's?"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from workbench import trees
from workbench.errors import WorkbenchError, one_line
from workbench.precisions import INT8, NAMES, dtype_name

TOLERANCES = {"fp32": 1e-4, "tf32": 1e-2, "fp16": 1e-2, "bf16": 5e-2}  # of the output's scale
INT8_SQNR_DB = 25.0
_NOISE_FACTOR, _MOST_NOISE = 10, 1e-5
_SMALLEST_MASK, _MOST_MASK_LEVELS, _ROUND = 950, 4, ((1, 10), (2, 10), (3, 10), (5, 10), (1, 2))


@dataclass(frozen=True)
class Limits:
    """The user's limits. Any that are given replace the defaults, and all that are given must hold."""

    tolerance: float | None = None
    atol: float | None = None
    min_sqnr_db: float | None = None
    accept: Callable[[Any, Any], Any] | None = None

    def __post_init__(self) -> None:
        for name in ("tolerance", "atol", "min_sqnr_db"):
            value = getattr(self, name)
            if value is not None and not (
                hasattr(value, "__float__") and (name == "min_sqnr_db" or value >= 0) and math.isfinite(value)
            ):
                raise WorkbenchError(f"{name} must be a finite number that is not negative, not {value!r}.")
        if self.accept is not None and not callable(self.accept):
            raise WorkbenchError("accept must be a function of (outputs, reference outputs).")

    def resolve(self, precision: str, dtype: torch.dtype, noise: float) -> tuple[float | None, float, float | None]:
        """The relative tolerance, the absolute allowance and the least SQNR for one output."""
        floor = min(_NOISE_FACTOR * noise, _MOST_NOISE)
        if self.atol is not None:
            return self.tolerance or 0.0, self.atol, self.min_sqnr_db
        if self.tolerance is not None or self.min_sqnr_db is not None:
            strict = self.tolerance is not None and self.tolerance < TOLERANCES["fp32"]
            return self.tolerance, 0.0 if strict else floor, self.min_sqnr_db
        if precision in INT8:
            return None, floor, INT8_SQNR_DB
        # An output that the model itself stores in a coarser format cannot be held to a finer one.
        return max(TOLERANCES[precision], TOLERANCES.get(NAMES.get(dtype, ""), 0.0)), floor, None


@dataclass
class Verdict:
    reason: str = ""  # empty if it agrees
    severity: float = 0.0  # the error as a multiple of its allowance; infinite if it has no size
    output: str = ""  # the path of the worst one
    allowance: float | None = None  # for the worst one
    max_error: float | None = None
    relative_error: float | None = None
    sqnr_db: float | None = None
    cosine: float | None = None
    top1_changed: int | None = None
    index: int = field(default=0, compare=False)  # of the worst input
    rms_allowance: float | None = None  # for the worst one, where it is judged by SQNR


def worst(verdicts: list[Verdict]) -> Verdict:
    """The worst of each figure, with the reason of the worst failure."""

    def over(pick: Callable[..., Any], name: str) -> Any:
        values = [value for verdict in verdicts if (value := getattr(verdict, name)) is not None]
        return pick(values) if values else None

    top = max(verdicts, key=lambda x: (bool(x.reason), x.severity, x.max_error is not None), default=Verdict())
    picks: dict[str, Any] = {
        "max_error": max,
        "relative_error": max,
        "sqnr_db": min,
        "cosine": min,
        "top1_changed": sum,
    }
    return replace(top, **{name: over(pick, name) for name, pick in picks.items()})


def pairs(got: Any, want: Any, *, loose: bool = False) -> dict[str, tuple[Any, Any]] | None:
    """Outputs beside their references, by path. `loose` lets a file's flat outputs meet nested ones, in order."""
    ours, theirs = trees.leaves(trees.from_numpy(got), "output"), trees.leaves(trees.from_numpy(want), "output")
    if ours.keys() == theirs.keys():
        return {path: (ours[path], theirs[path]) for path in theirs}
    ours, theirs = ({path: leaf for path, leaf in side.items() if leaf is not None} for side in (ours, theirs))
    if not loose or len(ours) != len(theirs):
        return None
    spare = iter([leaf for path, leaf in ours.items() if path not in theirs])
    return {path: (ours[path] if path in ours else next(spare), leaf) for path, leaf in theirs.items()}


def judge(
    got: Any,
    want: Any,
    precision: str,
    limits: Limits = Limits(),  # noqa: B008
    noise: Mapping[str, float] | None = None,
    *,
    loose: bool = False,
) -> Verdict:
    """The verdict on the outputs of one call."""
    matched = pairs(got, want, loose=loose)
    if matched is None:
        ours, theirs = (", ".join(trees.leaves(side, "output")) or "nothing" for side in (got, want))
        return Verdict(f"the structure differs: it returns {ours}, and the reference returns {theirs}", math.inf)
    verdicts = []
    for path, (ours, theirs) in matched.items():
        verdicts.append(_judge_leaf(ours, theirs, precision, limits, (noise or {}).get(path, 0.0)))
        verdicts[-1].output, verdicts[-1].reason = path, verdicts[-1].reason and f"{path} {verdicts[-1].reason}"
    verdict = worst(verdicts)
    if limits.accept and not verdict.reason:
        try:
            accepted = bool(limits.accept(trees.to_host(got), trees.to_host(want)))
        except Exception as error:
            raise WorkbenchError(f"accept raised {one_line(error)}") from error
        verdict.reason = "" if accepted else "accept returned False"
        verdict.severity = min(verdict.severity, 1.0) if accepted else 1.0 + (verdict.relative_error or 0.0)
    return verdict


def as_numbers(leaf: Any) -> torch.Tensor | None:
    """A dense tensor, in a type that torch can compute with; None for a leaf that is not numeric."""
    if isinstance(leaf, bool | int | float | complex):
        leaf = torch.tensor(leaf, dtype={float: torch.float64, complex: torch.complex128}.get(type(leaf)))
    if not isinstance(leaf, torch.Tensor):
        return None
    leaf = leaf.detach().cpu()
    leaf = leaf.dequantize() if leaf.is_quantized else leaf.to_dense()
    if leaf.is_complex():
        return torch.view_as_real(leaf.resolve_conj().to(torch.complex128))
    if leaf.is_floating_point():
        return leaf if leaf.dtype == torch.float64 else leaf.float()
    return leaf.long()


def _kind(leaf: Any) -> tuple[bool, bool, bool]:
    dtype = leaf.dtype if isinstance(leaf, torch.Tensor) else torch.tensor(leaf).dtype
    return dtype == torch.bool, dtype.is_complex, dtype.is_floating_point


def _judge_leaf(got: Any, want: Any, precision: str, limits: Limits, noise: float) -> Verdict:
    ours, theirs = as_numbers(got), as_numbers(want)
    if ours is None or theirs is None:
        if ours is None and theirs is None and (got == want) is True:
            return Verdict()
        return Verdict(one_line(f"is {got!r:.80}, and the reference's is {want!r:.80}"), math.inf)
    if _kind(got) != _kind(want):
        ours_type, theirs_type = (dtype_name(getattr(x, "dtype", type(x).__name__)) for x in (got, want))
        return Verdict(f"has the dtype {ours_type}, and the reference's has {theirs_type}", math.inf)
    if ours.shape != theirs.shape:
        return Verdict(f"has the shape {list(ours.shape)}, and the reference's has {list(theirs.shape)}", math.inf)
    if not ours.numel():
        return Verdict(max_error=0.0)
    if not ours.is_floating_point():
        wrong = ours != theirs
        verdict = Verdict(max_error=float((ours.double() - theirs.double()).abs().max()), allowance=0.0)
        if wrong.any() and not limits.accept:
            verdict.reason = f"must match exactly, but {_mismatch(ours, theirs, wrong, wrong)}"
            verdict.severity = math.inf
        return verdict
    return _judge_floats(
        ours, theirs, *limits.resolve(precision, getattr(want, "dtype", torch.float32), noise), not limits.accept
    )


def _judge_floats(
    got: torch.Tensor, want: torch.Tensor, tolerance: float | None, atol: float, least_db: float | None, decide: bool
) -> Verdict:
    finite = got.isfinite() & want.isfinite()
    misplaced = ~(finite | (got == want) | (got.isnan() & want.isnan()))
    masked = masks(want)
    plain = finite & ~masked
    ours, theirs = got.where(plain, 0), want.where(plain, 0)
    error = (ours - theirs).abs()
    largest, scale = float(error.max()), float(theirs.abs().max())
    signal, noise, length = (_norm(x) for x in (theirs, error, ours))
    sqnr = math.inf if not noise else 20 * (math.log10(signal) - math.log10(noise)) if signal else -math.inf
    cosine = float((ours / length * (theirs / signal)).sum(dtype=torch.float64)) if signal and length else None
    relative = largest / scale if scale else math.inf if largest else 0.0
    allowance = None if tolerance is None else tolerance * scale + atol
    verdict = Verdict("", 0.0, "", allowance, largest, relative, sqnr, cosine and max(-1.0, min(1.0, cosine)))
    if least_db is not None:
        verdict.rms_allowance = signal / math.sqrt(max(1, int(plain.sum()))) * 10 ** min(300, -least_db / 20)
    if want.ndim and want.shape[-1] > 1:
        verdict.top1_changed = int((got.argmax(-1) != want.argmax(-1)).sum())
    if misplaced.any():
        verdict.reason = f"has NaN or infinity in other places: {_mismatch(got, want, misplaced, misplaced)}"
        verdict.severity = verdict.max_error = verdict.relative_error = math.inf
        verdict.sqnr_db = -math.inf
        return verdict
    failures = []
    if allowance is not None:
        verdict.severity = largest / allowance if allowance else math.inf if largest else 0.0
        if not largest <= allowance:
            where = _mismatch(got, want, error > allowance, error)
            failures += [f"is off by {largest:.3g} where {allowance:.3g} is allowed: {where}"]
    if least_db is not None and largest > atol:
        verdict.severity = max(verdict.severity, 10 ** min(300, (least_db - sqnr) / 20))
        if not sqnr >= least_db:
            failures += [
                f"has an SQNR of {sqnr:.1f} dB where {least_db:g} dB is needed: {_mismatch(got, want, None, error)}"
            ]
    if masked.any():  # each mask value is held to its own magnitude
        by_sqnr = None if least_db is None else min(TOLERANCES["bf16"], 10 ** min(300, -least_db / 20))
        share = min(limit for limit in (tolerance, by_sqnr) if limit is not None)
        excess = ((got - want).abs() - share * want.abs() - atol).where(masked & finite, 0)
        if (excess > 0).any():
            where = _mismatch(got, want, excess > 0, excess)
            failures += [f"has very large values off by more than {share:g} of their size: {where}"]
            verdict.severity = max(verdict.severity, 2.0)
            verdict.max_error = max(largest, float((got - want).abs().where(finite, 0).max()))
    verdict.reason = failures[0] if failures and decide else ""
    return verdict


def _norm(tensor: torch.Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor, dtype=torch.float64))


def masks(reference: torch.Tensor) -> torch.Tensor:
    """Values like -1e9 that stand far apart from the rest, and so must not set the scale."""
    size = reference.abs().nan_to_num(0, 0, 0)
    top, cut, typical = float(size.max()) if size.numel() else 0.0, math.inf, True
    for _ in range(_MOST_MASK_LEVELS):  # peel one level of values off the top, and look at the gap below it
        if top < _SMALLEST_MASK:
            break
        below = float(size.where(size < 0.95 * top, 0).max())
        # People pick round numbers, or a format's limit, which is nearly a power of two.
        typical &= any(abs(math.remainder(math.log(top / k, base), 1)) < 0.012 for k, base in _ROUND)
        if top > below * (10 if typical else 1e3) and (typical or below):
            cut = 0.95 * top
        top = below
    if top >= 1e6 and (rest := size.where(size < 1e-4 * top, 0)).count_nonzero() > size.numel() / 4:
        gap = float(size.where(size >= 1e-4 * top, math.inf).min())  # huge values of many sizes, above a real signal
        cut = gap if gap > 1e3 * float(rest.max()) else cut
    if cut < math.inf and not (found := size >= cut).all():  # with no rest, they are the signal
        return found
    return torch.zeros_like(reference, dtype=torch.bool)


def _mismatch(got: torch.Tensor, want: torch.Tensor, wrong: torch.Tensor | None, badness: torch.Tensor) -> str:
    flat = int((badness.byte() if badness.dtype == torch.bool else badness).argmax())
    index = [int(i) for i in torch.unravel_index(torch.tensor(flat), got.shape)] if got.ndim else []
    ours, theirs = (
        f"{x:.7g}" if isinstance(x, float) else x for x in (got[tuple(index)].item(), want[tuple(index)].item())
    )
    count = "" if wrong is None else f" ({int(wrong.sum()):,} of {wrong.numel():,} elements differ)"
    return f"at {index} it has {ours} for {theirs}{count}"
