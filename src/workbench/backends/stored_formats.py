"""The format that a backend gives a layer's weights under a recipe, and the bytes that they then take."""

from workbench.backends.base import Backend, TorchBackend
from workbench.core.precisions import FP32, INT8_WEIGHTS
from workbench.core.recipe import Recipe
from workbench.recipes.weight_formats import Role, WeightLayer, format_for, stored_bytes


def format_and_bytes(layer: WeightLayer, recipe: Recipe, backend: Backend) -> tuple[str, float]:
    target, count = recipe.target, layer.rows * layer.columns
    if target.by_layer:
        to = format_for(recipe, layer)
        name = FP32.name if to is None else INT8_WEIGHTS.name if to.bits > target.bits else None
        return name or recipe.choice_for(*layer.names) or target.name, backend.stored_bytes(layer, to)
    takes_convolutions = target.calibrated and not isinstance(backend, TorchBackend)
    is_passed_over = layer.role is Role.EMBEDDING or (layer.role is Role.CONVOLUTION and not takes_convolutions)
    if recipe.keeps_in_fp32(*layer.names) or (target.quantised and is_passed_over):
        return FP32.name, stored_bytes(layer, None)
    return target.name, count * target.bits / 8
