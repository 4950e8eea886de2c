"""Write a transformers model as a GGUF file, with the weights that its recipe has rounded."""

import functools
import json
from pathlib import Path
from typing import Any

import numpy as np
import torch

from workbench.backends.llamacpp import gguf_writer, layouts, settings, vocabulary
from workbench.backends.llamacpp.entries import ARCHITECTURE, Entries
from workbench.backends.llamacpp.gguf_file import FLOAT_TYPES, GgufModel
from workbench.backends.llamacpp.gguf_writer import BLOCK, NewTensor
from workbench.backends.torch_conversion.rounded import rounded_weights
from workbench.core.errors import Unsupported
from workbench.recipes.fitting import RoundedWeights
from workbench.recipes.plan import Plan
from workbench.recipes.rounding import RoundedWeight
from workbench.recipes.weight_formats import WeightLayer

HEAD = "output.weight"
_FILE_TYPES = {"fp32": 0, "fp16": 1, "int4_weights": 3, "int8_weights": 7, "bf16": 32}  # llama.cpp's own numbers


def written_file(plan: Plan) -> GgufModel:
    config = plan.model.config
    architecture = settings.FAMILIES[config.model_type]
    entries: Entries = {ARCHITECTURE: architecture, "general.name": Path(plan.model.name).name}
    entries |= {"general.file_type": _FILE_TYPES[plan.precision], "general.quantization_version": 2}
    entries |= {f"{architecture}.{key}": value for key, value in settings.written_settings(config).items()}
    entries[f"{architecture}.vocab_size"] = config.vocab_size
    entries |= vocabulary.entries_of(vocabulary.as_published(plan.reader.tokenizer), plan.reader.generation)

    def write(folder: Path) -> None:
        gguf_writer.write(folder / "model.gguf", entries, _tensors(plan, architecture))

    return GgufModel(plan.cached("writing the GGUF file", write, json.dumps(entries)) / "model.gguf")


def _tensors(plan: Plan, architecture: str) -> dict[str, NewTensor]:
    module: Any = plan.model.source  # type: ignore[attr-defined]
    rounded = rounded_weights(plan) if plan.target.quantised else None
    layers = {name: layer for layer in rounded.formats for name in layer.names} if rounded else {}
    half = {precision: name for name, precision in FLOAT_TYPES.items()}.get(plan.precision, "F32")
    tensors: dict[str, NewTensor] = {}
    for path, name in layouts.file_names(module, architecture).items():
        if name is None:
            raise Unsupported(f"llama.cpp's {architecture} has no place for the weight {path}")
        weight, layer = module.get_parameter(path), path.rpartition(".")[0]
        if name == HEAD and weight is module.get_input_embeddings().weight:
            continue  # llama.cpp ties the two where a file has no head.
        layout = layouts.family_layout(architecture, name, module.config)
        if rounded and weight.ndim > 1 and layer in layers:
            tensors[name] = _rounded_tensor(rounded, layers[layer], layout)
        else:
            is_half = weight.ndim > 1 and not plan.recipe.keeps_in_fp32(layer)
            values = functools.partial(floats_of, weight, layout)
            tensors[name] = gguf_writer.in_type(half if is_half else "F32", tuple(weight.shape), values)
    if factors := settings.rope_factors(module.config):
        tensors[settings.ROPE_FACTORS] = factors
    return tensors


def floats_of(weight: torch.Tensor, layout: layouts.Layout) -> np.ndarray:
    return layout.to_file(weight.detach().to("cpu", torch.float32)).contiguous().numpy()


def _rounded_tensor(rounded: RoundedWeights, layer: WeightLayer, layout: layouts.Layout) -> NewTensor:
    shape = layer.rows, layer.columns
    if layer.columns % BLOCK:  # No block type fits, so the rounded values are stored as floats.
        return NewTensor("F32", shape, lambda: floats_of(rounded.of(layer).values(), layout))

    def pack() -> np.ndarray:
        weight = rounded.of(layer)
        codes, scales, zero_points = map(layout.to_file, (weight.codes, weight.scales, weight.zero_points))
        return gguf_writer.packed(RoundedWeight(codes, scales, zero_points, weight.bits))

    return NewTensor("Q8_0" if rounded.formats[layer].bits == 8 else "Q4_1", shape, pack)
