"""A transformers model as one function of plain tensors, which serves both the prompt and each later token."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from workbench.backends.torch_conversion.torch_attention import FUSED_ATTENTION
from workbench.backends.torch_conversion.transformers_layers import fit_to_a_fixed_cache
from workbench.core.errors import Unsupported, one_line
from workbench.core.signature import Inputs
from workbench.loaders.python import TorchModel
from workbench.recipes.plan import WRAPPED, Plan

Tensors = list[torch.Tensor]
_LOGITS_FOR_ONE_IN = 4  # of the tokens of a calibration; the head is the largest product


class _Wrapper(nn.Module):
    """`model` takes the arguments of `original`, and may be any backend's version of it."""

    def __init__(self, model: Callable[..., Any], original: Any) -> None:
        super().__init__()
        self.model, self.training = model, False
        self.has_encoder = bool(original.config.is_encoder_decoder)
        # A user's subclass may pass its arguments on without naming them.
        forwards = (vars(cls)["forward"] for cls in type(original).__mro__ if "forward" in vars(cls))
        self.takes = {name for forward in forwards for name in inspect.signature(forward).parameters}
        self.cache_name = "cache" if "cache" in self.takes else "past_key_values"

    def first_call(self, inputs: Inputs) -> tuple[Any, Any]:
        """Return the outputs, and the cache that the model filled."""
        from transformers import DynamicCache, EncoderDecoderCache

        cache, given = DynamicCache(), next(iter(inputs.values()))
        if self.has_encoder:
            cache = EncoderDecoderCache(cache, DynamicCache())
            inputs = inputs | {
                "decoder_input_ids": torch.zeros(given.shape[0], 1, dtype=torch.long, device=given.device)
            }
        return self.model(**inputs, **{self.cache_name: cache}, use_cache=True, return_dict=True), cache


class Encoder(_Wrapper):
    def forward(self, **inputs: torch.Tensor) -> Tensors:
        """Return a step's `memory`: the encoder's states, their mask, and each layer's keys and values for them."""
        from workbench.backends.decoding.static_cache import tensors_of

        outputs, cache = self.first_call(inputs)
        states = outputs.encoder_last_hidden_state
        mask = inputs.get("attention_mask", torch.ones_like(states[..., 0], dtype=torch.long))
        return [states, mask.clone(), *(x.contiguous() for x in tensors_of(cache.cross_attention_cache))]


class DecodingStep(_Wrapper):
    in_place = True

    def forward(
        self,
        input_ids: torch.Tensor,
        attention_mask: torch.Tensor,
        offset: torch.Tensor,
        keep: torch.Tensor,
        cache: Tensors,
        memory: Tensors | None = None,
    ) -> dict[str, Any]:
        """Return the logits at the places `keep` of `input_ids`, whose keys and values go into the cache from `offset`
        on.

        The mask spans the cache, and is 0 only at padding. An empty `cache` means a pass without one.
        """
        from transformers import EncoderDecoderCache

        from workbench.backends.decoding.static_cache import cache_over, tensors_of

        slots = torch.arange(input_ids.shape[1], device=input_ids.device) + offset
        positions = (attention_mask.cumsum(1) - 1).clamp(min=0).index_select(1, slots)
        held = own = cache_over(cache, offset[0], slots, in_place=self.in_place) if cache else None
        inputs: Inputs = {"input_ids": input_ids, "attention_mask": attention_mask, "position_ids": positions}
        if memory:
            inputs = {f"decoder_{name}": value for name, value in inputs.items()} | {"encoder_outputs": (memory[0],)}
            inputs |= {"attention_mask": memory[1]} if "input_ids" in self.takes else {}
            held = EncoderDecoderCache(own, cache_over(memory[2:], 1)) if cache else None
        inputs = {name: x for name, x in (inputs | {"logits_to_keep": keep}).items() if name in self.takes}
        logits = self.model(**inputs, **{self.cache_name: held}, use_cache=bool(cache), return_dict=True)["logits"]
        logits = logits if "logits_to_keep" in inputs else logits.index_select(1, keep)
        return {"logits": logits} if self.in_place else {"logits": logits, "present": tensors_of(own)}


class _Wrapped(TorchModel):
    def module(self, device: str = "cpu") -> nn.Module:
        from workbench.backends.decoding.static_cache import with_grouped_attention

        module = super().module(device)
        fit_to_a_fixed_cache(module)
        return with_grouped_attention(module)


def example_call(original: Any) -> Inputs:
    """Return a forward pass that does not depend on the prompts, so that one build serves them all."""
    config = original.config
    if original.main_input_name == "input_features":
        return {"input_features": torch.zeros(2, config.num_mel_bins, 2 * config.max_source_positions)}
    return {"input_ids": torch.ones(2, 7, dtype=torch.long), "attention_mask": torch.ones(2, 7, dtype=torch.long)}


def cache_shapes(wrapper: _Wrapper, inputs: Inputs) -> list[tuple[int, int]]:
    """Return the heads and the width of each tensor in the cache."""
    from workbench.backends.decoding.static_cache import tensors_of

    try:
        with torch.no_grad():
            _, cache = wrapper.first_call({name: x[:1] for name, x in inputs.items()})
        shapes = [(x.shape[1], x.shape[3]) for x in tensors_of(getattr(cache, "self_attention_cache", cache))]
    except (AttributeError, IndexError, ValueError, TypeError) as error:
        raise Unsupported(f"it does not decode with a plain key-value cache: {one_line(error)}") from error
    if not shapes:
        raise Unsupported("it keeps no key-value cache")
    return shapes


def step_plans(plan: Plan) -> list[Plan]:
    """Return plans that export the step, and then the encoder if there is one. Every size that can vary is dynamic."""
    original: Any = plan.model.source  # type: ignore[attr-defined]
    step, encoder = DecodingStep(original, original), Encoder(original, original)
    step.in_place = False
    given = {
        name: x.to(original.device, original.dtype if x.is_floating_point() else None)
        for name, x in plan.example.items()
    }
    with torch.no_grad():
        shapes, memory = cache_shapes(step, given), encoder(**given) if step.has_encoder else []

    def call(batch: int, length: int, capacity: int, kept: int, heard: int) -> Inputs:
        inputs: Inputs = {
            "input_ids": torch.ones(batch, length).long(),
            "attention_mask": torch.ones(batch, capacity).long(),
        }
        inputs |= {"offset": torch.zeros(1).long(), "keep": torch.arange(kept)}
        inputs["cache"] = [torch.zeros(batch, heads, capacity, width) for heads, width in shapes]
        if memory:
            inputs["memory"] = [torch.zeros(batch, heard, memory[0].shape[2]), torch.ones(batch, heard).long()]
            inputs["memory"] += [torch.zeros(batch, x.shape[1], heard, x.shape[3]) for x in memory[2:]]
        return inputs

    longer = {name: torch.cat([x, x]) if x.is_floating_point() else x.repeat(2, 2) for name, x in plan.example.items()}
    parts: list[tuple[_Wrapper, list[Inputs]]] = [(step, [call(2, 5, 11, 3, 7), call(3, 6, 13, 4, 9)])]
    if memory:
        parts.append((encoder, [plan.example, longer]))
    return [_plan_for(plan, *part) for part in parts]


def as_step_call(step: Plan, batch: Inputs) -> Inputs:
    """Return the step's inputs that read a batch of calibration texts into an empty cache."""
    count, length = batch["input_ids"].shape
    cache = [torch.zeros(count, x.shape[1], length, x.shape[3]) for x in step.example["cache"]]
    kept = torch.arange(0, length, _LOGITS_FOR_ONE_IN)
    return batch | {"offset": torch.zeros(1).long(), "keep": kept, "cache": cache}


def _plan_for(plan: Plan, wrapper: _Wrapper, inputs: list[Inputs]) -> Plan:
    model, name = _Wrapped(wrapper, plan.model.name), type(wrapper).__name__
    model.from_transformers = True
    recipe, identity = plan.recipe.inside(WRAPPED), f"{plan.identity} {name}"
    # A step has an attention of its own, which reads the cache in place.
    options = plan.options if isinstance(wrapper, Encoder) else {**plan.options, FUSED_ATTENTION: False}
    return replace(plan, model=model, inputs=inputs, recipe=recipe, options=options, identity=identity, part_of=plan)
