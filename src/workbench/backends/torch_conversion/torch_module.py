"""A fresh torch module at a plan's precision, on its device."""

import functools
import itertools
from typing import Any

import torch
from torch import nn

from workbench.backends.torch_conversion import packed_layers, torch_int8, torch_weights
from workbench.backends.torch_conversion.transformers_layers import fit_to_a_fixed_cache
from workbench.core import trees
from workbench.core.precisions import precision_of
from workbench.core.recipe import FP32_WITH_OUTPUTS, ROOT, Recipe
from workbench.core.torch_compat import map_weights
from workbench.recipes.plan import Plan


def prepare(plan: Plan) -> nn.Module:
    module = plan.model.module(plan.device).to(plan.device)
    if plan.decoding:
        fit_to_a_fixed_cache(module)
    if not plan.target.converts:
        return module  # a saved engine keeps the precision that it was saved at
    if plan.recipe.layers and plan.model.is_python and not plan.target.weights_only:
        names = [plan.original_name(path) for path, _ in module.named_modules(remove_duplicate=False) if path]
        plan.whole.recipe.require_layers([ROOT, *names], plan.model.name)
    if plan.recipe.layers and plan.dtype.itemsize == 2 and not plan.target.weights_only:
        _cast_except(module, plan)
    else:
        cast(module, plan.dtype)
    for parameter in module.parameters():
        parameter.requires_grad_(False)
    if plan.target.weights_only:
        packed_layers.quantise(module, plan)
    elif plan.target.by_layer:
        torch_weights.quantise(module, plan)
    elif plan.target.quantised:
        torch_int8.quantise(module, plan)
    elif plan.target.autocast:
        dtype = precision_of(plan.target.arithmetic).dtype
        module.__class__ = _under_autocast(type(module), plan.device.partition(":")[0], dtype)  # type: ignore[arg-type]
    return module


@functools.cache
def _under_autocast(kind: Any, device_type: str, dtype: torch.dtype) -> type:
    """Return a subclass that enters autocast itself, so that an export records it and a saved file keeps it."""

    @functools.wraps(kind.forward)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        with torch.autocast(device_type, dtype):
            return kind.forward(self, *args, **kwargs)

    return type(kind.__name__, (kind,), {"forward": forward, "__module__": kind.__module__})


def cast(module: Any, dtype: torch.dtype) -> None:
    """Cast the float weights. `module.to(dtype)` would also turn complex weights into real ones.

    Rotary frequencies stay in fp32, as transformers loads them: rounded, they would turn late positions the wrong way.
    """
    exact = [x for name, x in module.named_buffers() if name.endswith("inv_freq") and dtype.itemsize < 4]
    exact = exact if any(hasattr(part, "rope_type") for part in module.modules()) else []
    map_weights(module, lambda x: x.to(dtype) if x.is_floating_point() and not any(x is y for y in exact) else x)


def _cast_except(module: nn.Module, plan: Plan) -> None:
    """Cast all but the kept layers, which convert their inputs up and their outputs back down."""
    half = plan.dtype
    kept, root_is_kept = _kept_modules(module, plan.recipe), plan.recipe.keeps_in_fp32(ROOT)
    with_outputs = [path for path in (ROOT, *kept) if plan.recipe.choice_for(path) == FP32_WITH_OUTPUTS]
    inside = {part for layer in kept.values() for part in layer.modules()}
    unchanged = [*inside, module] if root_is_kept else [*inside]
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
        if path not in with_outputs:
            layer.register_forward_hook(lambda _, args, output: trees.cast(output, half))
    called = _called_by(module) if root_is_kept else []
    if with_outputs or called:
        for part in itertools.islice(module.modules(), 1 if root_is_kept else 0, None):
            computes = part in called or list(part.parameters(recurse=False)) or not list(part.children())
            if computes and part not in inside:
                part.register_forward_pre_hook(lambda _, *call: trees.cast(call, half), with_kwargs=True)
    if root_is_kept:
        for part in called:
            part.register_forward_hook(lambda _, args, output: trees.cast(output, torch.float32))
        module.register_forward_pre_hook(lambda _, *call: trees.cast(call, torch.float32), with_kwargs=True)
        if ROOT not in with_outputs:
            module.register_forward_hook(lambda _, args, output: trees.cast(output, half))


def _kept_modules(module: nn.Module, recipe: Recipe, prefix: str = "") -> dict[str, nn.Module]:
    """Return the outermost submodules that stay in fp32 with all that is inside them."""
    kept = {}
    for name, child in module.named_children():
        path, is_container = prefix + name, isinstance(child, nn.ModuleList | nn.ModuleDict)
        if not is_container and all(recipe.keeps_in_fp32(inner) for inner, _ in child.named_modules(prefix=path)):
            kept[path] = child
        else:
            kept |= _kept_modules(child, recipe, f"{path}.")
    return kept


def _called_by(module: nn.Module) -> list[nn.Module]:
    holders = nn.ModuleList | nn.ModuleDict
    return [x for child in module.children() for x in (_called_by(child) if isinstance(child, holders) else [child])]
