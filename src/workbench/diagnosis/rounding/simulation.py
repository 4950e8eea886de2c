"""The fp32 model, in which any linear layers and tables round as they would at a precision. It runs in a worker.

A build for each layer would take hours. What is found here is then checked on the real backend.
"""

import functools
import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass

import torch
from torch import nn

from workbench.backends import registry
from workbench.backends.decoding.decoder import ModuleDecoder
from workbench.backends.decoding.generator import Generator
from workbench.core import progress
from workbench.core.precisions import Precision
from workbench.core.recipe import Recipe
from workbench.judging.divergence import kl
from workbench.loaders.model import Model
from workbench.recipes.plan import WRAPPED
from workbench.recipes.rounding import round_to_nearest
from workbench.recipes.torch_source import TorchSource, as_matrix, is_transposed, token_rows
from workbench.recipes.weight_formats import Format, format_for
from workbench.reports.explanation import Layer
from workbench.workloads.prompts.steps import search_of
from workbench.workloads.prompts.workload import PromptWorkload
from workbench.workloads.trial import Trial

_MOST_PROMPTS = 8
_DRAWS = 2  # backward passes for each prompt
_MOST_CACHED = 4e9  # bytes of weights, above which the rounded copies are not cached


@dataclass(frozen=True)
class RankedLayers:
    layers: list[Layer]  # by the KL divergence that each causes alone, largest first
    measured: int  # how many of them were measured; the rest are estimated
    kl: float  # when all layers round
    kl_without_worst: float


def _rounded(rows: torch.Tensor, to: Format) -> torch.Tensor:
    if to.name.startswith("int"):
        return round_to_nearest(rows, to).values()
    scale = rows.abs().amax(-1, keepdim=True).clamp(min=1e-30) / torch.finfo(torch.float8_e4m3fn).max
    return (rows / scale).to(torch.float8_e4m3fn).float() * scale


def _can_simulate(part: nn.Module, target: Precision) -> bool:
    """A subclass may do more with its weight than one product or one lookup."""
    return type(part) is nn.Linear or is_transposed(part) or (type(part) is nn.Embedding and target.weights_only)


class RoundingSimulation:
    def __init__(self, model: Model, workload: PromptWorkload, trial: Trial) -> None:
        self._workload, self._target = workload, trial.target
        self._engine = workload.build(model, Trial(registry.native(model), Recipe("fp32"), trial.device))
        assert isinstance(self._engine, Generator) and isinstance(self._engine.decoder, ModuleDecoder)
        self.decoder = self._engine.decoder
        module = self.decoder.step_module.get_submodule(WRAPPED)
        self.layers: dict[str, nn.Module] = {}
        self._formats: dict[str, list[Format | None]] = {}  # of each layer: as asked, and when kept
        for weight in TorchSource(module, model.call).layers:
            formats = [format_for(x, weight) for x in (trial.recipe, trial.recipe.raising(weight.names))]
            for path in weight.names if formats[0] or not self._target.quantised else ():
                if _can_simulate(part := module.get_submodule(path), self._target):
                    self.layers[path], self._formats[path] = part, formats
        self.raisable = [path for path, (asked, kept) in self._formats.items() if asked is None or asked != kept]
        if model.size() < _MOST_CACHED:
            self._weight = functools.cache(self._weight)  # type: ignore[method-assign]
        self._rounding: dict[str, bool] = {}  # the layers that round now, and whether each is kept
        self._seen: list[tuple[str, torch.Tensor, torch.Tensor]] | None = None
        for path, layer in self.layers.items():
            layer.register_forward_hook(functools.partial(self._hook, path))
        self.prompts = range(min(_MOST_PROMPTS, len(workload.prompts)))

    def _weight(self, path: str, kept: bool) -> torch.Tensor:
        weight, to = as_matrix(self.layers[path], "weight"), self._formats[path][kept]
        return _rounded(weight, to) if to else weight if kept else weight.to(self._target.dtype).float()

    def _output(self, path: str, x: torch.Tensor, kept: bool) -> torch.Tensor:
        layer, weight = self.layers[path], self._weight(path, kept)
        if isinstance(layer, nn.Embedding):
            return weight[x]
        stored = torch.float32 if kept else self._target.dtype
        if self._target.activations and not kept:
            x = _rounded(token_rows(x), Format(self._target.activations, self._target.bits)).reshape(x.shape)
        return nn.functional.linear(x.to(stored).float(), weight, getattr(layer, "bias", None)).to(stored).float()

    def _hook(self, path: str, _: nn.Module, args: tuple[torch.Tensor, ...], output: torch.Tensor) -> torch.Tensor:
        if self._seen is not None:
            self._seen.append((path, args[0].detach(), output if output.requires_grad else output.requires_grad_()))
            return output.clone()  # the model may change it in place
        return self._output(path, args[0], self._rounding[path]) if path in self._rounding else output

    def _passes(self) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Yield the simulation's logits and the reference's, for each prompt."""
        for number in self.prompts:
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


def rank(model: Model, workload: PromptWorkload, trial: Trial, seconds: float) -> RankedLayers:
    """Estimate every layer's divergence, and measure the largest ones for about `seconds`."""
    simulation = RoundingSimulation(model, workload, trial)
    caused, deadline, measured = simulation.estimates(), time.monotonic() + seconds, 0
    for path in caused:
        if measured >= 3 and time.monotonic() > deadline:
            break
        progress.step(f"rounding {path} alone")
        caused[path], measured = simulation.kl([path]), measured + 1
    kinds = {path: "Embedding" if isinstance(x, nn.Embedding) else "Linear" for path, x in simulation.layers.items()}
    layers = [Layer(path, kinds[path], kl=caused[path]) for path in sorted(caused, key=lambda path: -caused[path])]
    return RankedLayers(layers, measured, simulation.kl(caused), simulation.kl(caused, [x.layer for x in layers[:1]]))
