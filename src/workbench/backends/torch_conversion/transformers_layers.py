"""Forms of transformers' layers that give the same results in an exported graph, or on a cache of fixed size."""

from typing import Any

import torch
from torch import nn


def with_exportable_experts(module: nn.Module) -> nn.Module:
    """Choose transformers' batched form of a mixture of experts. In the others, shapes depend on the routing."""
    parts: list[Any] = list(module.modules())
    for part in parts:
        if hasattr(part, "set_experts_implementation") and part._can_set_experts_implementation():
            part.set_experts_implementation("batched_mm")
    return module


def fit_to_a_fixed_cache(module: nn.Module) -> None:
    """Change the module in place. A second call changes nothing."""
    parts: list[Any] = list(module.modules())
    for part in parts:
        if _has_a_window_of_its_own(part):
            part.bias = torch.ones_like(part.bias)
            part.register_forward_pre_hook(_window_in_the_mask, with_kwargs=True)
        elif getattr(part, "rope_type", None) == "dynamic" and hasattr(part, "original_inv_freq"):
            # Its table grows only beyond the context, where no prompt may go, and that test cannot be exported.
            part.rope_type, part.inv_freq = "default", part.original_inv_freq.clone()


def _has_a_window_of_its_own(layer: Any) -> bool:
    allowed = getattr(layer, "bias", None)
    return getattr(layer, "attention_type", None) == "local" and torch.is_tensor(allowed) and not allowed.all()


def _window_in_the_mask(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
    """GPT-Neo counts its window back from the end of the cache, which in a fixed one is not the newest token."""
    mask, cache = kwargs["attention_mask"], kwargs["layer_past"]
    queries = torch.arange(args[0].shape[1], device=mask.device)
    if cache is not None:
        queries = queries + cache.get_seq_length(layer.layer_id)
    too_old = queries[:, None] - torch.arange(mask.shape[-1], device=mask.device) >= layer.config.window_size
    return args, kwargs | {"attention_mask": mask.masked_fill(too_old, torch.finfo(mask.dtype).min)}
