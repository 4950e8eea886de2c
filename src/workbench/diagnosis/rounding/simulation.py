"""The fp32 model, in which any of the linear layers round as they would at a precision. It runs in a worker.

A build for each layer would take hours. What is found here is then checked on the real backend.
"""

import functools
import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import nn

from workbench.backends import registry
from workbench.backends.decoding.decoder import ModuleDecoder
from workbench.backends.decoding.generator import Generator
from workbench.backends.torch_conversion import torch_weights
from workbench.backends.torch_conversion.torch_int8 import linear_layers
from workbench.core import progress
from workbench.core.recipe import Recipe
from workbench.judging.divergence import kl
from workbench.loaders.model import Model
from workbench.recipes.weight_formats import Format
from workbench.reports.explanation import Layer
from workbench.workloads.prompts.steps import search_of
from workbench.workloads.prompts.workload import PromptWorkload
from workbench.workloads.trial import Trial

_MOST_PROMPTS = 8
_DRAWS = 2  # backward passes for each prompt
_MOST_CACHED = 4e9  # bytes of weights, above which the rounded copies are not cached


@dataclass(frozen=True)
class Ranking:
    layers: list[Layer]  # by the KL divergence that each causes alone, largest first
    measured: int  # how many of them were measured; the rest are estimated
    kl: float  # when all layers round
    kl_without_worst: float


def _rounded(x: torch.Tensor, to: Format) -> torch.Tensor:
    groups = x.unflatten(-1, (-1, to.group or x.shape[-1]))
    if to.name.startswith("fp"):
        scale = groups.abs().amax(-1, keepdim=True).clamp(min=1e-30) / torch.finfo(torch.float8_e4m3fn).max
        return ((groups / scale).to(torch.float8_e4m3fn).float() * scale).flatten(-2)
    low, high = groups.aminmax(dim=-1, keepdim=True)
    scale = (high - low).clamp(min=1e-30) / (2**to.bits - 1)
    return (((groups - low) / scale).round() * scale + low).flatten(-2)


class RoundingSimulation:
    def __init__(self, model: Model, workload: PromptWorkload, trial: Trial) -> None:
        self._workload, self._target = workload, trial.target
        self._engine = workload.build(model, Trial(registry.native(model), Recipe("fp32"), trial.device))
        assert isinstance(self._engine, Generator) and isinstance(self._engine.decoder, ModuleDecoder)
        self.decoder = self._engine.decoder
        module = torch_weights.with_plain_linears(self.decoder.step_module.get_submodule("model"))
        self.layers = linear_layers(module)
        self._formats: list[dict[str, Any]] = [{}, {}]  # as asked, and when kept
        if self._target.quantised:
            plans = (replace(self._engine.plan, recipe=trial.recipe.raising(raised)) for raised in ((), self.layers))
            self._formats = [{path: x[1] for path, x in torch_weights.formats(module, plan).items()} for plan in plans]
            self.layers = {path: x for path, x in self.layers.items() if path in self._formats[0]}
        self.raisable = [
            x for x in self.layers if not self._target.quantised or self._formats[0][x] != self._formats[1].get(x)
        ]
        if model.size() < _MOST_CACHED:
            self._weight = functools.cache(self._weight)  # type: ignore[method-assign]
        self._rounding: dict[str, bool] = {}  # the layers that round now, and whether each is kept
        self._seen: list[tuple[str, torch.Tensor, torch.Tensor]] | None = None
        for path, layer in self.layers.items():
            layer.register_forward_hook(functools.partial(self._hook, path))
        self._prompts = range(min(_MOST_PROMPTS, len(workload.prompts)))

    def _weight(self, path: str, kept: bool) -> torch.Tensor:
        weight, to = self.layers[path].weight, self._formats[kept].get(path)
        return _rounded(weight, to) if to else weight if kept else weight.to(self._target.dtype).float()

    def _output(self, path: str, x: torch.Tensor, kept: bool) -> torch.Tensor:
        stored = torch.float32 if kept else self._target.dtype
        if self._target.activations and not kept:
            x = _rounded(x, Format(self._target.activations, self._target.bits))
        return (
            nn.functional.linear(x.to(stored).float(), self._weight(path, kept), self.layers[path].bias)
            .to(stored)
            .float()
        )

    def _hook(self, path: str, _: nn.Module, args: tuple[torch.Tensor, ...], output: torch.Tensor) -> torch.Tensor:
        if self._seen is not None:
            self._seen.append((path, args[0].detach(), output if output.requires_grad else output.requires_grad_()))
            return output.clone()  # the model may change it in place
        return self._output(path, args[0], self._rounding[path]) if path in self._rounding else output

    def _passes(self) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Yield the simulation's logits and the reference's, for each prompt."""
        for number in self._prompts:
            want = self._workload.wanted.expected[number]
            logits = search_of(self._engine, self._workload.prompts, [number]).uncached(torch.tensor([want.tokens]))[0]
            yield logits, want.logits.to(logits.device)

    def kl(self, layers: Collection[str], kept: Collection[str] = ()) -> float:
        """Return the mean divergence when only these layers round."""
        self._rounding = {path: path in kept for path in layers}
        return float(torch.cat([kl(*(x.double().log_softmax(-1) for x in pair)) for pair in self._passes()]).mean())

    def estimates(self) -> dict[str, float]:
        """Estimate each layer's own KL to second order, from a few backward passes. The largest comes first."""
        found, tokens, self._seen = dict.fromkeys(self.layers, 0.0), 0, []
        self.decoder.with_gradients = True
        for logits, _ in self._passes():
            progress.step(f"ranking the layers, after {tokens:,} tokens")
            seen, self._seen, tokens = self._seen, [], tokens + len(logits)
            errors = [self._output(path, x, False) - y.detach() for path, x, y in seen]
            root = logits.detach().softmax(-1).sqrt()
            for _ in range(_DRAWS):  # each direction has the Fisher information as its covariance
                drawn = root * torch.randn_like(root).sign()
                direction = drawn - root**2 * drawn.sum(-1, keepdim=True)
                slopes = torch.autograd.grad(logits, [y for *_, y in seen], direction, True, materialize_grads=True)
                for (path, *_), error, slope in zip(seen, errors, slopes, strict=True):
                    found[path] += float((error * slope).sum(-1).square().sum().nan_to_num(1e30, 1e30)) / (2 * _DRAWS)
        self._seen, self.decoder.with_gradients = None, False
        return {path: found[path] / tokens for path in sorted(found, key=lambda path: -found[path])}


def rank(model: Model, workload: PromptWorkload, trial: Trial, seconds: float) -> Ranking:
    """Estimate every layer's divergence, and measure the largest ones for about `seconds`."""
    simulation = RoundingSimulation(model, workload, trial)
    caused, deadline, measured = simulation.estimates(), time.monotonic() + seconds, 0
    for path in caused:
        if measured >= 3 and time.monotonic() > deadline:
            break
        progress.step(f"rounding {path} alone")
        caused[path], measured = simulation.kl([path]), measured + 1
    layers = [Layer(path, "Linear", kl=caused[path]) for path in sorted(caused, key=lambda path: -caused[path])]
    return Ranking(layers, measured, simulation.kl(caused), simulation.kl(caused, [x.layer for x in layers[:1]]))


def fewest(
    model: Model, workload: PromptWorkload, trial: Trial, share: float, seconds: float
) -> tuple[list[str], list[float]]:
    """Return the layers that can be kept, worst first, and the share of the KL that is left when the first n are.

    The shares are measured on the way to `share`, and interpolated elsewhere.
    """
    simulation, deadline = RoundingSimulation(model, workload, trial), time.monotonic() + seconds
    order = [path for path in simulation.estimates() if path in simulation.raisable]
    left = {count: simulation.kl(simulation.layers, order[:count]) for count in (0, len(order))}
    low, high = 0, len(order)
    while high - low > 1 and time.monotonic() < deadline:
        middle = (low + high) // 2
        progress.step(f"trying {middle} layers {trial.target.kept_as}")
        left[middle] = simulation.kl(simulation.layers, order[:middle])
        low, high = (low, middle) if left[middle] <= share * min(left[0], 1e30) else (middle, high)
    counts = sorted(left)
    shares = [min(left[count], 1e30) / min(left[0] or 1, 1e30) for count in counts]
    return order, np.interp(range(len(order) + 1), counts, shares).tolist()
