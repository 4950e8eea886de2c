"""What a decoding step hands to transformers: a cache over given tensors, and attention that reads it in place."""

from typing import Any

import torch
from torch import nn
from transformers import AttentionInterface, AttentionMaskInterface, cache_utils, masking_utils

_ATTENTION = "workbench_grouped"


class _Layer(cache_utils.StaticLayer):
    def __init__(self, keys: torch.Tensor, values: torch.Tensor, offset: Any, slots: Any, in_place: bool) -> None:
        cache_utils.CacheLayerMixin.__init__(self)
        self.keys, self.values, self.cumulative_length, self.is_initialized = keys, values, offset, True
        self.max_cache_len, self.device, self._slots, self._in_place = keys.shape[2], keys.device, slots, in_place

    def update(self, keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any) -> tuple[torch.Tensor, torch.Tensor]:
        self.keys, self.values = self._written(self.keys, keys), self._written(self.values, values)
        self.cumulative_length = self.cumulative_length + keys.shape[2]
        return self.keys, self.values

    def _written(self, held: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
        if self._in_place:
            return held.index_copy_(2, self._slots, new.to(held.dtype))
        # ScatterElements, which a runtime does in place when its input and its output are one buffer.
        return held.scatter(2, self._slots[:, None].expand_as(new), new.to(held.dtype))


def cache_over(tensors: list[torch.Tensor], offset: Any, slots: Any = None, *, in_place: bool = False) -> Any:
    """`tensors` are each layer's keys and then its values, as [batch, heads, capacity, width]."""
    pairs = zip(tensors[::2], tensors[1::2], strict=True)
    return cache_utils.Cache(layers=[_Layer(*pair, offset, slots, in_place) for pair in pairs])


def tensors_of(cache: Any) -> list[torch.Tensor]:
    return [tensor for layer in cache.layers for tensor in (layer.keys, layer.values)]


def _grouped_attention(
    module: nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    scaling: float | None = None,
    position_bias: torch.Tensor | None = None,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    """The query heads that share a key head become its rows. transformers would repeat the keys, and so copy them."""
    batch, heads, length, width = query.shape
    rows = query.reshape(batch, key.shape[1], -1, width)
    scores = (rows @ key.transpose(2, 3)).float() * (width**-0.5 if scaling is None else scaling)
    if position_bias is not None:
        scores = scores + position_bias.reshape(-1, *scores.shape[1:])
    if attention_mask is not None:
        scores = scores + attention_mask.expand(-1, -1, length, -1).repeat(1, 1, heads // key.shape[1], 1)
    output = scores.softmax(-1).to(value.dtype) @ value
    return output.reshape(batch, heads, length, value.shape[-1]).transpose(1, 2).contiguous(), None


def with_grouped_attention(module: nn.Module) -> nn.Module:
    """Replace torch's own attention with the grouped one. A model with any other attention keeps it."""
    AttentionInterface.register(_ATTENTION, _grouped_attention)
    AttentionMaskInterface.register(_ATTENTION, masking_utils.eager_mask)
    parts: list[Any] = list(module.modules())
    for part in (x for x in parts if hasattr(x, "_can_set_attn_implementation") and x._can_set_attn_implementation()):
        if part.config._attn_implementation == "sdpa":
            part.config._attn_implementation = _ATTENTION
    return module
