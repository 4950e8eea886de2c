"""A fresh torch module at a plan's precision, on its device."""

import contextlib
import itertools
from typing import Any

import torch
from torch import nn

from workbench import trees
from workbench.backends import torch_int8
from workbench.backends.plan import Plan
from workbench.precisions import HALF, INT8, cpu_fp32_is_exact, float_type, tf32


def prepare(plan: Plan) -> nn.Module:
    module = plan.model.module(plan.device).to(plan.device)
    if plan.model.flat and plan.precision == "fp32":
        return module  # a saved engine keeps the precision that it was saved at
    if plan.precision in HALF and plan.keep:
        _cast_except(module, plan)
    else:
        cast(module, float_type(plan.precision))
    for parameter in module.parameters():
        parameter.requires_grad_(False)
    if plan.precision in INT8:
        torch_int8.quantise(module, plan)
    return module


def cast(module: Any, dtype: torch.dtype) -> None:
    """`module.to(dtype)` would also turn complex weights into real ones."""
    module._apply(lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor)


def arithmetic(device: str, precision: str) -> contextlib.AbstractContextManager[Any]:
    """The context in which fp32 means fp32, and tf32 means TF32."""
    return contextlib.nullcontext() if device == "cpu" and cpu_fp32_is_exact() else tf32(precision == "tf32")


def _cast_except(module: nn.Module, plan: Plan) -> None:
    """Cast all but the kept layers, which convert their inputs up and their outputs back down."""
    half = HALF[plan.precision]
    kept = {path: module.get_submodule(path) for path in plan.keep}
    inside = {part for layer in kept.values() for part in layer.modules()}
    originals = [
        (part, name, tensor.detach())
        for part in inside
        for name, tensor in itertools.chain(part.named_parameters(recurse=False), part.named_buffers(recurse=False))
    ]
    cast(module, half)
    for part, name, tensor in originals:
        setattr(part, name, nn.Parameter(tensor, requires_grad=False) if name in part._parameters else tensor)
    for path, layer in kept.items():
        layer.register_forward_pre_hook(lambda _, *call: trees.cast(call, torch.float32), with_kwargs=True)
        if path not in plan.wide:
            layer.register_forward_hook(lambda _, args, output: trees.cast(output, half))
    if plan.wide:
        for part in module.modules():
            if part not in inside and (part._parameters or not part._modules):
                part.register_forward_pre_hook(lambda _, *call: trees.cast(call, half), with_kwargs=True)
