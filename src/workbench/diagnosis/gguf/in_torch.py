"""The original in torch, with a file's rounded weights. What that loses is rounding, and the rest is the runtime's."""

from dataclasses import dataclass

import torch
from torch import nn

from workbench.backends.llamacpp.gguf_file import FLOAT_TYPES, GgufModel
from workbench.core.precisions import INT8_WEIGHTS
from workbench.diagnosis.gguf.tensors import PairedWeights
from workbench.diagnosis.rounding.simulation import RoundingSimulation
from workbench.loaders.model import Model
from workbench.recipes.torch_source import as_matrix, is_transposed
from workbench.workloads.prompts.workload import PromptWorkload
from workbench.workloads.trial import Trial


@dataclass(frozen=True)
class FileRounding:
    kl: float  # when every layer has the file's weights
    prompts: int  # how many of the first prompts that was measured on
    harms: dict[str, float]  # the estimated KL of each layer alone, the largest first
    tensors: dict[str, str]  # the file's tensor for each layer


class _FileSimulation(RoundingSimulation):
    def __init__(self, original: Model, workload: PromptWorkload, trial: Trial, file: GgufModel) -> None:
        super().__init__(original, workload, trial.at(INT8_WEIGHTS.name))
        self._file, self._paired = file, PairedWeights(original.source, file)  # type: ignore[attr-defined]
        names = {layer: self._paired.names.get(f"{layer}.weight", "") for layer in self.layers}
        self.tensors = {layer: x for layer, x in names.items() if x in self._paired.layouts and x in file.tensors}

    def _weight(self, path: str, kept: bool) -> torch.Tensor:
        own, name = as_matrix(self.layers[path], "weight"), self.tensors.get(path)
        if kept or name is None:
            return own
        weight = self._paired.layouts[name].to_torch(self._paired.stored(name)).to(own.device)
        return weight.T if is_transposed(self.layers[path]) else weight

    def _output(self, path: str, x: torch.Tensor, kept: bool) -> torch.Tensor:
        """Before a product with quantised weights, llama.cpp rounds each block of the activations to 8 bits."""
        type_ = self._file.tensors[self.tensors[path]].type if path in self.tensors else "F32"
        if not kept and type_ not in FLOAT_TYPES and not isinstance(self.layers[path], nn.Embedding):
            blocks = x.unflatten(-1, (-1, 256 if type_.endswith("_K") else 32))
            steps = blocks.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 127
            x = ((blocks / steps).round() * steps).flatten(-2)
        return super()._output(path, x, kept)


def measure(original: Model, workload: PromptWorkload, trial: Trial, file: GgufModel) -> FileRounding:
    simulation = _FileSimulation(original, workload, trial, file)
    harms = {layer: kl for layer, kl in simulation.estimates().items() if layer in simulation.tensors}
    return FileRounding(simulation.kl(simulation.tensors), len(simulation.prompts), harms, simulation.tensors)
