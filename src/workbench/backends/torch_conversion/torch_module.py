"""A fresh torch module at a plan's precision, on its device."""

import itertools
from typing import Any

import torch
from torch import nn

from workbench.backends.torch_conversion import torch_int8, torch_weights
from workbench.backends.torch_conversion.transformers_layers import fit_to_a_fixed_cache
from workbench.core import trees
from workbench.core.torch_compat import map_weights
from workbench.recipes.plan import ROOT, Plan


def prepare(plan: Plan) -> nn.Module:
    module = plan.model.module(plan.device).to(plan.device)
    if plan.decoding:
        fit_to_a_fixed_cache(module)
    if not plan.target.converts:
        return module  # a saved engine keeps the precision that it was saved at
    if plan.target.half and plan.keep:
        _cast_except(module, plan)
    else:
        cast(module, plan.dtype)
    for parameter in module.parameters():
        parameter.requires_grad_(False)
    if plan.target.by_layer:
        torch_weights.quantise(module, plan)
    elif plan.target.quantised:
        torch_int8.quantise(module, plan)
    return module


def cast(module: Any, dtype: torch.dtype) -> None:
    """Cast the float weights. `module.to(dtype)` would also turn complex weights into real ones.

    Rotary frequencies stay in fp32, as transformers loads them: rounded, they would turn late positions the wrong way.
    """
    exact = [x for name, x in module.named_buffers() if name.endswith("inv_freq") and dtype.itemsize < 4]
    exact = exact if any(hasattr(part, "rope_type") for part in module.modules()) else []
    map_weights(module, lambda x: x.to(dtype) if x.is_floating_point() and not any(x is y for y in exact) else x)


def _cast_except(module: nn.Module, plan: Plan) -> None:
    """Cast all but the kept layers, which convert their inputs up and their outputs back down."""
    half = plan.target.dtype
    kept = {path: module.get_submodule(path) for path in plan.keep if path != ROOT}
    inside = {part for layer in kept.values() for part in layer.modules()}
    unchanged = [*inside, module] if ROOT in plan.keep else [*inside]
    originals = [
        (part, name, tensor.detach())
        for part in unchanged
        for name, tensor in itertools.chain(part.named_parameters(recurse=False), part.named_buffers(recurse=False))
    ]
    cast(module, half)
    for part, name, tensor in originals:
        is_parameter = isinstance(getattr(part, name), nn.Parameter)
        setattr(part, name, nn.Parameter(tensor, requires_grad=False) if is_parameter else tensor)
    for path, layer in kept.items():
        layer.register_forward_pre_hook(lambda _, *call: trees.cast(call, torch.float32), with_kwargs=True)
        if path not in plan.fp32_output_layers:
            layer.register_forward_hook(lambda _, args, output: trees.cast(output, half))
    called = _called_by(module) if ROOT in plan.keep else []
    if plan.fp32_output_layers or called:
        for part in itertools.islice(module.modules(), 1 if ROOT in plan.keep else 0, None):
            computes = part in called or list(part.parameters(recurse=False)) or not list(part.children())
            if computes and part not in inside:
                part.register_forward_pre_hook(lambda _, *call: trees.cast(call, half), with_kwargs=True)
    if ROOT in plan.keep:
        for part in called:
            part.register_forward_hook(lambda _, args, output: trees.cast(output, torch.float32))
        module.register_forward_pre_hook(lambda _, *call: trees.cast(call, torch.float32), with_kwargs=True)
        if ROOT not in plan.fp32_output_layers:
            module.register_forward_hook(lambda _, args, output: trees.cast(output, half))


def _called_by(module: nn.Module) -> list[nn.Module]:
    holders = nn.ModuleList | nn.ModuleDict
    return [x for child in module.children() for x in (_called_by(child) if isinstance(child, holders) else [child])]
