"""Weights on an integer grid. They are rounded once, here, and each backend only packs these numbers."""

from dataclasses import dataclass

import torch

from workbench.recipes.weight_formats import Format

# Significant bits of a scale. torch's 4-bit kernels hold the scale and its product with the zero point in bf16, which
# has eight, and a zero point takes three of those. So every backend can hold these scales exactly.
_SCALE_BITS = {4: 5, 8: 8}
_SMALLEST_SCALE = 2.0**-100


@dataclass(frozen=True)
class RoundedWeight:
    """A matrix of [outputs, inputs]. Each value is `(code - zero_point) * scale`, with those of its group."""

    codes: torch.Tensor  # uint8, [outputs, inputs]
    scales: torch.Tensor  # fp32 values that bf16 holds exactly, [outputs, groups]
    zero_points: torch.Tensor  # uint8, [outputs, groups]; always 128 at 8 bits, where a row is one group
    bits: int

    @property
    def group(self) -> int:
        return self.codes.shape[1] // self.scales.shape[1]

    def values(self) -> torch.Tensor:
        steps = self.codes.unflatten(1, (-1, self.group)).float() - self.zero_points[..., None]
        return (steps * self.scales[..., None]).flatten(1)


def grid(matrix: torch.Tensor, to: Format) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the scale and the zero point of each group, as floats. Zero itself is always on the grid."""
    groups, levels = matrix.float().unflatten(1, (-1, to.group or matrix.shape[1])), 2**to.bits - 1
    low, high = groups.amin(-1).clamp(max=0), groups.amax(-1).clamp(min=0)
    # The divisors are tensors. CUDA multiplies by a plain number's reciprocal, which breaks ties unlike a CPU.
    if not to.group:
        scales = _with_few_bits(torch.maximum(-low, high) / high.new_tensor(levels // 2), to.bits, up=True)
        return scales, torch.full_like(scales, levels // 2 + 1)
    scales = _with_few_bits((high - low) / high.new_tensor(levels), to.bits, up=False)
    return scales, (levels / 2 - (high + low) / (2 * scales)).round().clamp(0, levels)


def round_to_nearest(matrix: torch.Tensor, to: Format) -> RoundedWeight:
    scales, zero_points = grid(matrix, to)
    steps = matrix.float().unflatten(1, (scales.shape[1], -1)) / scales[..., None]
    codes = steps.round_().add_(zero_points[..., None]).clamp_(0, 2**to.bits - 1).flatten(1)
    return RoundedWeight(codes.to(torch.uint8), scales, zero_points.to(torch.uint8), to.bits)


def _with_few_bits(scales: torch.Tensor, weight_bits: int, *, up: bool) -> torch.Tensor:
    fraction, exponent = torch.frexp(scales.where(scales > 0, 1).clamp(min=_SMALLEST_SCALE))
    fraction = fraction * 2 ** _SCALE_BITS[weight_bits]
    return torch.ldexp(fraction.ceil() if up else fraction.round(), exponent - _SCALE_BITS[weight_bits])
