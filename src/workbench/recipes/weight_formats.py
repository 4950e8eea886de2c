"""Which format each layer's weights get. Every backend follows this, so their results can be compared."""

from dataclasses import dataclass
from enum import StrEnum, auto
from typing import NamedTuple

from workbench.core.precisions import INT8_WEIGHTS, precision_of
from workbench.core.recipe import Recipe

_FEWEST_ROWS_AT_4_BITS = 4096  # of an embedding table; a smaller one saves little, and every item reads its rows


class Format(NamedTuple):
    name: str
    bits: int
    group: int | None = None  # how many weights share a scale; None for a whole row


class Role(StrEnum):
    LINEAR = auto()
    CONVOLUTION = auto()
    EMBEDDING = auto()
    HEAD = auto()  # a language model's last layer, with the embedding table if the two are tied


@dataclass(frozen=True)
class WeightLayer:
    """One weight as a matrix. A convolution has a row for each output channel, and a table has one for each entry."""

    names: tuple[str, ...]  # as `explain` and `profile` show them; a tied weight has several
    role: Role
    rows: int
    columns: int

    @property
    def name(self) -> str:
        return self.names[0]


def format_for(recipe: Recipe, layer: WeightLayer) -> Format | None:
    """None leaves the layer in floats. Unless the recipe names them, a head and a small table get at least 8 bits."""
    named = recipe.choice_for(*layer.names)
    target = precision_of(named or recipe.precision)
    if not target.weights or layer.columns < 2:
        return None
    if target.activations:  # fp8 kernels are only for products, and take multiples of 16.
        fits = layer.role in (Role.LINEAR, Role.HEAD) and not layer.rows % 16 and not layer.columns % 16
        return Format(target.weights, target.bits) if fits else None
    is_delicate = layer.role is Role.HEAD or (layer.role is Role.EMBEDDING and layer.rows < _FEWEST_ROWS_AT_4_BITS)
    if target.bits >= INT8_WEIGHTS.bits or layer.columns % 32 or (is_delicate and not named):
        return Format(INT8_WEIGHTS.arithmetic, INT8_WEIGHTS.bits)
    # Small groups are more exact. In a wide product that matters less, and their scales take time to read.
    is_wide = layer.role is Role.LINEAR and layer.columns >= 2048 and not layer.columns % 128
    return Format(target.weights, target.bits, 128 if is_wide else 32)


def stored_bytes(layer: WeightLayer, to: Format | None) -> float:
    """Return about what a layer's weights take in a file, with 16-bit scales."""
    count = layer.rows * layer.columns
    if to is None:
        return 4 * count
    return count * to.bits / 8 + (count / to.group * (2 + to.bits / 8) if to.group else 2 * layer.rows)
