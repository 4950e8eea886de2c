"""A transformers language model that takes and returns the tensors of its file with past keys and values."""

import inspect
from typing import Any

import torch
from torch import nn

from workbench.core.signature import Inputs
from workbench.loaders.past_layout import BRANCH, IDS, KEEP, LOGITS, MASK, POSITIONS, PastLayout, positions_of

_PROBE_TOKENS, _PROBE_SHIFT = 4, 3


class FileInterface:
    """Two hooks translate the call, so that the layers keep their paths. Any other call passes through unchanged."""

    def __init__(self, module: nn.Module, layout: PastLayout) -> None:
        self._layout, self._cache, self._keep = layout, None, 0
        forwards = (vars(cls)["forward"] for cls in type(module).__mro__ if "forward" in vars(cls))
        self._takes = {name for forward in forwards for name in inspect.signature(forward).parameters}
        module.register_forward_pre_hook(self._before, with_kwargs=True, prepend=True)
        module.register_forward_hook(self._after)

    def _before(self, module: nn.Module, args: tuple[Any, ...], given: Inputs) -> tuple[tuple[Any, ...], Inputs]:
        from transformers import DynamicCache

        if self._layout.past[0] not in given:
            self._cache = None
            return args, given
        cache, ids = DynamicCache(), given[IDS].long()
        past = [given[name] for name in self._layout.past]
        if past[0].shape[2] and bool(given.get(BRANCH, True)):
            for layer, pair in enumerate(zip(past[::2], past[1::2], strict=True)):
                cache.update(*pair, layer)
        inputs = {IDS: ids, MASK: given.get(MASK), "use_cache": True, "return_dict": True}
        inputs["cache" if "cache" in self._takes else "past_key_values"] = cache
        if POSITIONS in self._takes:
            inputs[POSITIONS] = self._positions(module, given)
        self._cache, self._keep = cache, int(given.get(KEEP, 0))
        return (), inputs

    def _positions(self, module: nn.Module, given: Inputs) -> torch.Tensor | None:
        """Where the file takes no positions, return those that give each row the logits that it has alone."""
        if POSITIONS in given:
            return given[POSITIONS].long()
        if MASK not in given:
            return None
        positions, padding = positions_of(given[MASK]), (given[MASK].cumsum(1) == 0).sum(1, keepdim=True)
        if padding.any() and _only_distances_count(module, given[IDS].device):
            positions = positions + padding  # Such a file counts the padding too, which turns its keys and no more.
        return positions[:, -given[IDS].shape[1] :]

    def _after(self, module: nn.Module, args: tuple[Any, ...], outputs: Any) -> Any:
        cache: Any = self._cache
        if cache is None:
            return outputs
        self._cache = None
        present = [tensor for layer in cache.layers for tensor in (layer.keys, layer.values)]
        return {LOGITS: outputs[LOGITS][:, -self._keep :], **dict(zip(self._layout.present, present, strict=False))}


def _only_distances_count(module: nn.Module, device: torch.device) -> bool:
    """Say whether a shift of all the positions leaves the logits as they are, as with rotary embeddings."""
    places = torch.arange(_PROBE_TOKENS, device=device)[None]
    plain, shifted = (
        module(input_ids=places, position_ids=places + shift, use_cache=False, return_dict=True)[LOGITS]
        for shift in (0, _PROBE_SHIFT)
    )
    rounding = max(1e-4, 8 * torch.finfo(plain.dtype).eps)
    return bool((plain - shifted).float().norm() <= rounding * plain.float().norm())
