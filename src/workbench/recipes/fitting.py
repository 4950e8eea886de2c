"""The rounded weights of a model for a recipe. They depend on neither the backend nor the other layers' formats."""

import abc
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from workbench.core import cache, progress
from workbench.core.environment import versions
from workbench.core.fingerprint import fingerprint, own_source
from workbench.core.patches import library_patches
from workbench.core.recipe import GPTQ, Recipe
from workbench.core.signature import Inputs
from workbench.recipes import gptq
from workbench.recipes.rounding import RoundedWeight, round_to_nearest
from workbench.recipes.weight_formats import Format, Role, WeightLayer, format_for

_HESSIAN_BYTES = 400e6  # that one pass over the calibration collects: about one block of a billion-weight model
Report = Callable[[WeightLayer, torch.Tensor], None]  # a layer, and some of its inputs as [rows, layer.columns]


class WeightSource(abc.ABC):
    """A model's weights in floats: those of a torch module, or of an ONNX file."""

    layers: list[WeightLayer]  # in the order in which they run

    @abc.abstractmethod
    def matrix(self, layer: WeightLayer) -> torch.Tensor:
        """Return the weight as [rows, columns]."""

    @abc.abstractmethod
    def watch_inputs(
        self, layers: Sequence[WeightLayer], batches: Sequence[Inputs], device: str, report: Report
    ) -> None:
        """Run the unrounded model, and report what these layers multiply. Those that cannot be watched are left out."""


class RoundedWeights:
    """Rounds each layer when it is asked for, so that only one is in memory. Fitted ones are kept in the cache."""

    def __init__(self, source: WeightSource, recipe: Recipe, identity: str, calibration: Sequence[Inputs] = ()) -> None:
        self.source, self.recipe, self._calibration = source, recipe, calibration
        self.formats = {layer: to for layer in source.layers if (to := format_for(recipe, layer))}
        self._hessians: dict[WeightLayer, torch.Tensor | None] = {}
        self._key = ""
        if recipe.method == GPTQ:
            self._key = fingerprint(GPTQ, identity, list(calibration), library_patches(), versions(), own_source())

    def of(self, layer: WeightLayer) -> RoundedWeight:
        """Return a layer of `formats`, on the CPU. Asking in the order of `formats` takes the fewest passes."""
        to = self.formats[layer]
        if self.recipe.method != GPTQ or layer.role is Role.EMBEDDING:
            return _on_cpu(round_to_nearest(self.source.matrix(layer), to))
        folder = cache.fetch(fingerprint(self._key, layer.names, tuple(to)), lambda x: self._fit(layer, to, x))
        return RoundedWeight(**load_file(folder / "weight"), bits=to.bits)

    def _fit(self, layer: WeightLayer, to: Format, folder: Path) -> None:
        if layer not in self._hessians:
            self._hessians.clear()
            self._hessians = self._collect(self._next_layers(layer))
        progress.step(f"fitting {layer.name} to the calibration")
        matrix, hessian = self.source.matrix(layer), self._hessians.pop(layer)
        fitted = _on_cpu(round_to_nearest(matrix, to) if hessian is None else gptq.fit(matrix, hessian, to))
        save_file({name: getattr(fitted, name) for name in ("codes", "scales", "zero_points")}, folder / "weight")

    def _next_layers(self, first: WeightLayer) -> list[WeightLayer]:
        """Return this layer, and as many of those after it as have room for their Hessians."""
        later = [layer for layer in self.formats if layer.role is not Role.EMBEDDING]
        chosen, size = list[WeightLayer](), 0.0
        for layer in later[later.index(first) :]:
            if (size := size + 4 * layer.columns**2) > _HESSIAN_BYTES and chosen:
                break
            chosen.append(layer)
        return chosen

    def _collect(self, layers: list[WeightLayer]) -> dict[WeightLayer, torch.Tensor | None]:
        device = "cuda" if torch.cuda.is_available() else "cpu"
        hessians: dict[WeightLayer, torch.Tensor | None] = dict.fromkeys(layers)

        def add(layer: WeightLayer, rows: torch.Tensor) -> None:
            rows = rows.to(device, torch.float32)
            hessian = hessians[layer]
            hessians[layer] = rows.T @ rows if hessian is None else hessian.addmm_(rows.T, rows)

        progress.step(f"running the calibration for {layers[0].name}")
        self.source.watch_inputs(layers, self._calibration, device, add)
        return hessians


def _on_cpu(weight: RoundedWeight) -> RoundedWeight:
    codes, scales, zero_points = (x.cpu().contiguous() for x in (weight.codes, weight.scales, weight.zero_points))
    return RoundedWeight(codes, scales, zero_points, weight.bits)
