"""The ONNX file for a plan, at any precision."""

import functools
from pathlib import Path

from workbench.backends.onnx_conversion import onnx_cast, onnx_export, onnx_graph, onnx_int8, onnx_types, onnx_weights
from workbench.backends.onnx_conversion.graph_source import require_layers
from workbench.core.precisions import precision_of
from workbench.core.torch_compat import EXPORT_IMPORTS, preload_onnx_exporter
from workbench.loaders.model import Model
from workbench.loaders.onnx_file import OnnxModel
from workbench.recipes.plan import Plan

_PRELOAD_EXPORTER = f"{preload_onnx_exporter.__module__}:{preload_onnx_exporter.__name__}"


def imports(model: Model, precision: str) -> tuple[str, ...]:
    exporter = () if model.kind == "onnx" else (*EXPORT_IMPORTS, _PRELOAD_EXPORTER)
    return (*exporter, "onnxruntime.quantization") if precision_of(precision).activations else exporter


def onnx_model(plan: Plan, *, symmetric: bool = False) -> OnnxModel:
    if plan.target.by_layer:
        optimised = plan.options.get("runtime_optimiser", True)
        pack = functools.partial(onnx_weights.quantise, optimised=optimised)
        return onnx_export.cached_file(plan, "quantising the weights", pack, optimised)
    if plan.recipe.layers and not plan.model.is_python:
        nodes = onnx_types.read(onnx_export.exported(plan.unconverted())).graph.all_nodes()
        require_layers(plan, (name for node in nodes for name in onnx_graph.layer_names(node)))
    if plan.target.quantised:
        quantise = functools.partial(onnx_int8.quantise, symmetric=symmetric, portable=onnx_int8.is_portable(plan))
        return onnx_export.cached_file(plan, "quantising", quantise, symmetric, onnx_int8.is_portable(plan))
    if not plan.target.half:
        return onnx_export.exported(plan.unconverted())
    if plan.model.kind == "onnx":
        return onnx_export.cached_file(plan, f"casting to {plan.precision}", _cast)
    return onnx_export.exported(plan)  # the cast model, so that its own `.float()` calls and `finfo` limits hold


def _cast(plan: Plan, path: Path) -> None:
    model = onnx_types.read(onnx_export.exported(plan.unconverted()), opset=onnx_export.least_opset(plan))
    kept = [str(node.name) for node in model.graph if plan.recipe.keeps_in_fp32(*onnx_graph.layer_names(node))]
    if plan.model.stored_at != plan.precision:  # otherwise its fp32 nodes are those of an earlier repair
        onnx_cast.cast(model, plan.target.dtype, kept)
    onnx_cast.widen_nodes(model, kept)
    onnx_graph.write(model, path)
