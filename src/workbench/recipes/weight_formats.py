"""Which format each linear layer's weights get. Every backend follows this, so their results can be compared."""

from collections.abc import Collection
from typing import NamedTuple

from workbench.core.precisions import INT8_WEIGHTS, Precision


class Format(NamedTuple):
    name: str
    bits: int
    group: int | None = None  # how many weights share a scale; None for a whole row


def format_for(
    target: Precision, inputs: int, outputs: int, *, head: bool = False, kept: bool = False
) -> Format | None:
    """Return a layer's format, or None to leave it in floats.

    A language model's head, and a layer that no group fits, get 8 bits.
    """
    assert target.weights and INT8_WEIGHTS.weights
    if inputs < 2 or (kept and not target.wider):
        return None
    if target.activations:  # fp8 kernels take multiples of 16
        return None if inputs % 16 or outputs % 16 else Format(target.weights, target.bits)
    # Small groups are more exact. In a wide layer that matters less, and their scales take time to read.
    group = 128 if inputs >= 2048 and not inputs % 128 else None if inputs % 32 else 32
    if not target.wider or head or kept or not group:
        return Format(INT8_WEIGHTS.weights, INT8_WEIGHTS.bits)
    return Format(target.weights, target.bits, group)


def is_inside(path: str, layers: Collection[str]) -> bool:
    return any(f"{path}.".startswith(f"{layer}.") for layer in layers)
