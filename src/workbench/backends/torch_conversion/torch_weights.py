"""fp8 weights and activations for torch backends, each with a scale for every row."""

import inspect
from typing import Any

import torch
from torch import nn

from workbench.backends.torch_conversion.torch_int8 import linear_layers
from workbench.core.recipe import ROOT
from workbench.core.torch_compat import scaled_product
from workbench.recipes.plan import Plan
from workbench.recipes.torch_source import is_transposed
from workbench.recipes.weight_formats import Role, WeightLayer, format_for

_FP8 = torch.float8_e4m3fn
_LEAST_PEAK = 1e-12  # Without it, a row of zeros would become NaN.


def _to_fp8(rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the rows in fp8, and the scale of each."""
    most = torch.finfo(_FP8).max
    scales = rows.abs().amax(1, keepdim=True).float().clamp(min=_LEAST_PEAK) / most
    return (rows / scales).clamp(-most, most).to(_FP8), scales


class Fp8Linear(nn.Linear):
    """The weights are plain tensors, so that AOTInductor can export them. The kernel returns bf16."""

    codes: torch.Tensor
    scales: torch.Tensor

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        rows, shape = input.reshape(-1, input.shape[-1]), (*input.shape[:-1], self.out_features)
        if isinstance(rows.shape[0], int) and rows.shape[0] == 0:
            return input.new_zeros(shape)
        (codes, scales), bias = _to_fp8(rows), None if self.bias is None else self.bias.bfloat16()
        return (
            scaled_product(codes.contiguous(), self.codes.T, scales, self.scales, bias).to(input.dtype).reshape(shape)
        )


def with_plain_linears(module: nn.Module) -> nn.Module:
    """GPT-2's Conv1D is a linear layer with its weight transposed."""
    for layer in filter(is_transposed, module.modules()):
        conv: Any = layer
        conv.__class__, conv.weight = nn.Linear, nn.Parameter(conv.weight.detach().T.contiguous(), False)
        conv.out_features, conv.in_features = conv.weight.shape
    return module


def _chosen_layers(module: nn.Module, plan: Plan) -> dict[str, nn.Linear]:
    """Return the layers that will be quantised, by path."""
    parts: list[Any] = list(with_plain_linears(module).modules())
    heads = [x.get_output_embeddings() for x in parts if hasattr(x, "get_output_embeddings")]
    found = {}
    for path, layer in linear_layers(module).items():
        role = Role.HEAD if layer in heads else Role.LINEAR
        if format_for(plan.recipe, WeightLayer((path or ROOT,), role, layer.out_features, layer.in_features)):
            found[path] = layer
    return found


def quantise(module: nn.Module, plan: Plan) -> None:
    read = _names_beside_weights(module) if getattr(plan.model, "from_transformers", False) else None
    for path, layer in _chosen_layers(module, plan).items():
        original = layer.weight.detach()
        codes, scales = _to_fp8(original)
        layer.register_buffer("codes", codes)
        layer.register_buffer("scales", scales.T.contiguous())
        layer.__class__ = Fp8Linear
        del layer.weight
        # The original stays for code that reads it directly. A large language model cannot spare that memory.
        may_be_read = read is None or not read.isdisjoint(path.split(".")[-2:])
        vars(layer)["weight"] = original if may_be_read else original.new_empty(0)


def _names_beside_weights(module: nn.Module) -> set[str]:
    """Return the attributes that its layers' methods name, in those methods that also name a `weight`."""
    kinds = {
        kind for part in module.modules() for kind in type(part).__mro__ if not kind.__module__.startswith("torch.")
    }
    methods = [x for kind in kinds for name, x in vars(kind).items() if inspect.isfunction(x) and "init" not in name]
    used = [inspect.unwrap(method).__code__.co_names for method in methods]
    return {name for names in used if "weight" in names for name in names}
