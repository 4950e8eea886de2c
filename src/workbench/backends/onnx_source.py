"""The ONNX file for a plan, at any precision."""

import functools
from pathlib import Path

from workbench.backends import onnx_cast, onnx_export, onnx_graph, onnx_int8
from workbench.backends.base import EXPORT_IMPORTS
from workbench.backends.plan import Plan
from workbench.loaders.model import Model
from workbench.loaders.onnx_file import OnnxModel
from workbench.precisions import INT8, float_type


def imports(model: Model, precision: str) -> tuple[str, ...]:
    exporter = () if model.kind == "onnx" else EXPORT_IMPORTS + onnx_export.IMPORTS
    return exporter + ("onnxruntime.quantization",) * (precision in INT8)


def onnx_model(plan: Plan, *, symmetric: bool = False) -> OnnxModel:
    if plan.precision in INT8:
        quantise = functools.partial(onnx_int8.quantise, symmetric=symmetric)
        path = onnx_export.cached_file(plan, "quantising", quantise, symmetric, onnx_int8.saturates())
    elif plan.precision in ("fp32", "tf32"):
        path = onnx_export.exported(plan.at("fp32"))
    elif plan.model.kind == "onnx":
        path = onnx_export.cached_file(plan, f"casting to {plan.precision}", _cast)
    else:  # the cast model is exported, so that its own `.float()` calls and `finfo` limits hold
        path = onnx_export.exported(plan)
    return plan.model if isinstance(plan.model, OnnxModel) and path == plan.model.path else OnnxModel(path)


def _cast(plan: Plan, path: Path) -> None:
    model = onnx_graph.read(onnx_export.exported(plan.at("fp32")), opset=22 if plan.precision == "bf16" else 0)
    onnx_cast.cast(model, float_type(plan.precision), plan.keep)
    onnx_graph.write(model, path)
