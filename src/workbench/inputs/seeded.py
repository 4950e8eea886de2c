"""Seeded random inputs, from what a model declares or what its first layer suggests."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from workbench.core import memory, trees
from workbench.core.errors import InputError
from workbench.core.signature import Inputs, Spec
from workbench.loaders import hub, load
from workbench.loaders.model import Model
from workbench.loaders.past_layout import IDS, PastLayout

_PAST_TOKENS = 8


def random(model: Any, *, sizes: Mapping[str, int | Sequence[int]] | None = None, seed: int = 0) -> Inputs:
    """Draw inputs by name. `sizes` maps a dynamic dimension's name to its size, or an input's name to its shape."""
    model, sizes_given, sizes = load(model), bool(sizes), dict(sizes or {})
    declared = model.signature.inputs if model.signature else model.hints or _guess(model, sizes)
    specs = {name: spec for name, spec in declared.items() if isinstance(spec, Spec) or not model.signature}
    if texts := [name for name, spec in specs.items() if spec and spec.text]:
        raise InputError(f"{model.name} takes strings as {texts[0]!r}, which cannot be drawn. Pass inputs.")
    symbols = {size for spec in specs.values() if spec for size in spec.shape or () if isinstance(size, str)}
    if unknown := sizes.keys() - symbols - specs.keys():
        raise InputError(f"sizes names {min(unknown)!r}, but the choices are: {', '.join([*specs, *sorted(symbols)])}.")
    shapes = {name: _shape(model, name, spec, sizes) for name, spec in specs.items()}
    dtypes = {name: spec and spec.dtype or torch.float32 for name, spec in specs.items()}
    counts = {name: math.prod(filter(None, shape)) for name, shape in shapes.items()}  # a zero excuses no other size
    memory.require(sum(counts[name] * dtypes[name].itemsize for name in specs), "Inputs of that size")
    generator = torch.Generator().manual_seed(seed)
    values = declared | {name: _fill(model, name, shapes[name], dtypes[name], generator) for name in specs}
    if model.past and model.is_language_file and not sizes_given:
        return _decoding_step(model.past, values, generator)
    return _nest(values, model)


def _decoding_step(layout: PastLayout, drawn: Inputs, seed: torch.Generator) -> Inputs:
    """The mask and the positions of a decoder's file have to fit its past and its tokens together."""
    ids = drawn[IDS]
    past = [torch.randn(x.shape, generator=seed).to(x.dtype) for x in layout.empty_past(len(ids), _PAST_TOKENS)]
    return layout.call(ids, torch.ones(len(ids), _PAST_TOKENS + ids.shape[1], dtype=torch.long), past)


def _nest(values: dict[str, Any], model: Model) -> Inputs:
    if template := getattr(model, "template", None):
        return trees.map_leaves(lambda path, _: values[path], template)
    return values  # a saved engine finds its inputs by their paths, nested or not


def _guess(model: Model, sizes: Mapping[str, Any]) -> dict[str, Spec | None]:
    """A torch module declares no shapes, but the layer that is defined first usually reads the input."""
    if named := {name: Spec(torch.float32) for name in model.positional_names(len(sizes)) if name in sizes}:
        return dict(named)
    module = model.script() if hasattr(model, "script") else getattr(model, "source", None)
    if hasattr(module, "main_input_name"):
        return hub.hints_for(module)
    name = (model.positional_names(1) or ["input"])[0]
    if size := getattr(module, "pretrained_cfg", {}).get("input_size"):
        return {name: Spec(torch.float32, ("batch", *size))}
    for layer in module.modules() if isinstance(module, nn.Module) else ():
        kind, weight = getattr(layer, "original_name", type(layer).__name__), getattr(layer, "weight", None)
        if isinstance(weight, torch.Tensor):
            if kind == "Embedding":
                return {name: Spec(torch.int64, ("batch", "sequence"))}
            spatial = {"Linear": (), "Conv1d": ("length",), "Conv2d": ("height", "width")}.get(kind)
            if spatial is not None:
                return {name: Spec(torch.float32, ("batch", weight.shape[1] * getattr(layer, "groups", 1), *spatial))}
            break
    return {name: None}


def _shape(model: Model, name: str, spec: Spec | None, sizes: dict[str, Any]) -> tuple[int, ...]:
    if name in sizes and not isinstance(sizes[name], int):
        shape = tuple(sizes[name])
    elif spec is None or spec.shape is None:
        raise InputError(
            f"{model.name} does not say what shape {name!r} has. Pass inputs, or sizes={{{name!r}: shape}}."
        )
    else:
        shape = tuple(_size(model, size, axis, len(spec.shape), sizes) for axis, size in enumerate(spec.shape))
    if not all(isinstance(size, int) and size >= 0 for size in shape):
        raise InputError(f"Sizes are whole numbers from 0 up, but {name!r} would have the shape {list(shape)}.")
    return shape


def _size(model: Model, size: int | str, axis: int, rank: int, sizes: dict[str, Any]) -> int:
    if isinstance(size, int):
        return size
    if size in sizes:
        return sizes[size]
    if axis == 0 or "batch" in size.lower():
        chosen = 2
    elif "channel" in size.lower():
        chosen = 3
    else:
        chosen = 224 if rank == 4 and axis >= 2 and not any(word in size.lower() for word in ("seq", "past")) else 16
    low, high = model.signature.bounds.get(size, (0, chosen)) if model.signature else (0, chosen)
    chosen = max(low, min(chosen, high))
    return chosen if size == "?" else sizes.setdefault(size, chosen)


def _fill(model: Model, name: str, shape: tuple[int, ...], dtype: torch.dtype, seed: torch.Generator) -> torch.Tensor:
    name = name.lower()
    if "mask" in name:
        return torch.ones(shape).to(dtype)
    if dtype.is_floating_point or dtype.is_complex:
        return torch.randn(shape, generator=seed).to(dtype)
    if "position" in name and shape:
        return torch.arange(shape[-1]).expand(shape).to(dtype).contiguous()
    if any(word in name for word in ("token_type", "segment", "offset")):
        return torch.zeros(shape, dtype=dtype)
    count = {torch.uint8: 256, torch.bool: 2}.get(dtype) or _ids(model)
    return torch.randint(count, shape, generator=seed).to(dtype)


def _ids(model: Model) -> int:
    """Return how many ids are safe to draw from."""
    if model.tokenizer is not None:
        return model.tokenizer.vocab_size
    if model.past and model.past.vocabulary:
        return model.past.vocabulary
    source = getattr(model, "source", None)
    tables = source.modules() if isinstance(source, nn.Module) else ()
    return next((table.num_embeddings for table in tables if isinstance(table, nn.Embedding | nn.EmbeddingBag)), 2)
