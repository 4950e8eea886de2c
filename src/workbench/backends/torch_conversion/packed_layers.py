"""8-bit and 4-bit weights for torch backends. Each layer keeps its class's behaviour, and reads a packed weight."""

import functools
from typing import Any

import torch
from torch import nn

from workbench.backends.torch_conversion.packed_weights import PackedWeight, pack
from workbench.backends.torch_conversion.rounded import rounded_weights
from workbench.backends.torch_conversion.torch_int8 import read_directly
from workbench.core.recipe import ROOT
from workbench.recipes.plan import Plan
from workbench.recipes.torch_source import is_transposed, weight_attribute


def quantise(module: nn.Module, plan: Plan) -> None:
    weights, uncalled = rounded_weights(plan), read_directly(module)
    parts = {plan.original_name(path) or ROOT: part for path, part in module.named_modules(remove_duplicate=False)}
    for layer in weights.formats:
        owners = list(dict.fromkeys(parts[name] for name in layer.names))
        for_a_product = any(_only_multiplies(part) and part not in uncalled for part in owners)
        packed = pack(weights.of(layer), plan.dtype, plan.device, for_a_product=for_a_product)
        for part in owners:
            _replace_weight(part, packed)


def _only_multiplies(part: nn.Module) -> bool:
    return type(part).forward is nn.Linear.forward or is_transposed(part)


def _replace_weight(part: Any, packed: PackedWeight) -> None:
    attribute, transposed = weight_attribute(part), is_transposed(part)
    part.unpacked_shape, part.packed = tuple(getattr(part, attribute).shape), packed
    delattr(part, attribute)
    part.__class__ = _packed_class(type(part), attribute, transposed)  # type: ignore[arg-type]


def _product(self: Any, input: torch.Tensor) -> torch.Tensor:
    rows, shape = input.reshape(-1, input.shape[-1]), (*input.shape[:-1], self.packed.rows)
    if isinstance(rows.shape[0], int) and rows.shape[0] == 0:  # an exporter cannot branch on a symbolic size
        return input.new_zeros(shape)
    output = self.packed.multiply(rows).reshape(shape)
    return output if self.bias is None else output + self.bias.to(output.dtype)


class _Linear(nn.Linear):
    forward = _product


class _Embedding(nn.Embedding):
    packed: PackedWeight

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return self.packed.look_up(input.flatten()).reshape(*input.shape, self.packed.columns)


class _EmbeddingBag(nn.EmbeddingBag):
    packed: PackedWeight

    def forward(
        self, input: torch.Tensor, offsets: torch.Tensor | None = None, per_sample_weights: torch.Tensor | None = None
    ) -> torch.Tensor:
        """Unpack the rows that are asked for, and pool those. Padding is known only by its place in the whole table."""
        if self.padding_idx is not None or input.is_nested:
            return super().forward(input, offsets, per_sample_weights)
        places = torch.arange(input.numel(), dtype=input.dtype, device=input.device).reshape(input.shape)
        return nn.functional.embedding_bag(
            places,
            self.packed.look_up(input.flatten()),
            offsets,
            mode=self.mode,
            per_sample_weights=per_sample_weights,
            include_last_offset=self.include_last_offset,
        )


_PACKED_FORMS = {nn.Linear: _Linear, nn.Embedding: _Embedding, nn.EmbeddingBag: _EmbeddingBag}


@functools.cache
def _packed_class(kind: type, attribute: str, transposed: bool) -> type:
    """Return a subclass of the same name, whose weight is unpacked when it is read.

    The packed form comes just before torch's own class, so a subclass that calls `super().forward` reaches it.
    """

    def weight(self: Any) -> torch.Tensor:
        values = self.packed.values()
        return values.T if transposed else values.reshape(self.unpacked_shape)

    members: dict[str, Any] = {attribute: property(weight), "__module__": kind.__module__}
    if transposed:
        members["forward"] = _product
    forms = [form for base, form in _PACKED_FORMS.items() if issubclass(kind, base)]
    bases = forms if kind in _PACKED_FORMS else [kind, *forms]
    return type(kind.__name__, tuple(bases), members)
