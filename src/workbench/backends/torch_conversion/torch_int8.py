"""int8 for torch backends: torchao on each nn.Linear, with per-channel weights."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from workbench.core.recipe import ROOT, SMOOTHQUANT
from workbench.recipes import calibration, smoothing
from workbench.recipes.plan import Plan

TABLE = "torch"


class _Int8Linear(nn.Linear):
    """`weight` stays in fp32 for code that reads it directly. It is no parameter, so an export drops it if unread."""

    quantised: nn.Parameter
    divisors: torch.Tensor | None  # SmoothQuant's, for each channel of the input

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        """torchao cannot quantise an empty tensor, nor use a calibrated scale on one of another rank than 2."""
        rows, shape = input.reshape(-1, input.shape[-1]), (*input.shape[:-1], self.out_features)
        if isinstance(rows.shape[0], int) and rows.shape[0] == 0:  # an exporter cannot branch on a symbolic size
            return input.new_zeros(shape)
        rows = rows if self.divisors is None else rows / self.divisors
        return nn.functional.linear(rows, self.quantised, self.bias).reshape(shape)


def read_directly(module: nn.Module) -> set[nn.Module]:
    """Return the layers whose weights attention and the encoder layer's fast path read, without calling them."""
    direct = (nn.MultiheadAttention, nn.TransformerEncoderLayer)
    return {part for parent in module.modules() if isinstance(parent, direct) for part in parent.modules()}


def linear_layers(module: nn.Module) -> dict[str, nn.Linear]:
    uncalled = read_directly(module)
    linear = {path: x for path, x in module.named_modules() if type(x) is nn.Linear and x not in uncalled}
    # Pruning remakes the weight on each call, and torchao cannot scale rows of one element.
    return {path: x for path, x in linear.items() if isinstance(x.weight, nn.Parameter) and x.in_features > 1}


def _watch_inputs(plan: Plan, report: Callable[[str, np.ndarray], None]) -> None:
    """Run the fp32 model on the plan's inputs. A layer that never runs is reported too, with no rows."""

    def hook(path: str, _: nn.Module, args: tuple[torch.Tensor, ...], kwargs: dict[str, torch.Tensor]) -> None:
        report(path, (args[0] if args else kwargs["input"]).detach().numpy())

    module = plan.model.module().float()
    for path, layer in linear_layers(module).items():
        report(path, np.zeros((0, layer.in_features), np.float32))
        layer.register_forward_pre_hook(functools.partial(hook, path), with_kwargs=True)
    with torch.no_grad():
        for batch in plan.inputs:
            plan.model.call(module, plan.placed(batch))


def measure(plan: Plan, method: str, divisors: Mapping[str, np.ndarray] | None = None) -> calibration.Ranges:
    """Return the range of each layer's input, once it is divided by any `divisors`."""

    def run(report: Callable[[str, np.ndarray], None]) -> None:
        _watch_inputs(plan, lambda path, values: report(path, values / divisors[path] if divisors else values))

    return calibration.collect(run, method)


def _divisors(layers: Mapping[str, nn.Linear], plan: Plan) -> dict[str, np.ndarray]:
    """Return what SmoothQuant divides each layer's input by. A decoding step takes those of the model in it."""
    peaks = smoothing.Peaks()
    _watch_inputs(plan.whole.unconverted(inputs=calibration.batches_for(plan), device="cpu"), peaks.add)
    return {
        path: smoothing.divisors(peaks[plan.original_name(path)], layer.weight.abs().amax(0).cpu().numpy())
        for path, layer in layers.items()
    }


def quantise(module: nn.Module, plan: Plan) -> None:
    from torchao import quantization as ao

    layers, ranges = linear_layers(module), None
    divisors = _divisors(layers, plan) if plan.recipe.method == SMOOTHQUANT else {}
    if plan.target.calibrated:
        ranges = calibration.ranges_for(plan, TABLE, functools.partial(measure, divisors=divisors))
    for path, layer in layers.items():
        if plan.recipe.keeps_in_fp32(path or ROOT):
            continue
        config: Any = ao.Int8DynamicActivationInt8WeightConfig(set_inductor_config=False)
        if ranges is not None:
            if path not in ranges:
                raise calibration.missing(path)
            config = _calibrated(ranges[path], plan.device)
        original = layer.weight.detach()
        by_channel = torch.from_numpy(divisors[path]).to(plan.device) if divisors else None
        if by_channel is not None:
            layer.weight = nn.Parameter(original * by_channel, requires_grad=False)
        layer.register_buffer("divisors", by_channel)
        ao.quantize_(layer, config)
        layer.__class__, layer.quantised = _Int8Linear, layer.weight
        del layer.weight
        vars(layer)["weight"] = original


def _calibrated(span: list[float], device: str) -> Any:
    """Quantise with a zero point, since the range after a ReLU or GELU would leave half of the levels unused."""
    from torchao import quantization as ao

    low, high = min(*span, 0.0), max(*span, 0.0)
    scale = (high - low or 1.0) / 255
    return ao.Int8StaticActivationInt8WeightConfig(
        torch.full((1, 1), scale, device=device),
        torch.full((1, 1), round(-low / scale) - 128, dtype=torch.int8, device=device),
        granularity=[ao.PerTensor(), ao.PerRow()],
        act_mapping_type=ao.MappingType.ASYMMETRIC,
        set_inductor_config=False,
    )
