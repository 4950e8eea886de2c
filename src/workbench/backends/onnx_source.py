"""The ONNX file for a plan, at any precision."""

from dataclasses import replace
from pathlib import Path

from workbench.backends import export, onnx_cast, onnx_export, onnx_graph, onnx_int8
from workbench.backends.base import EXPORT_IMPORTS, Switch
from workbench.backends.plan import Plan
from workbench.loaders.model import Model
from workbench.loaders.onnx_file import OnnxModel
from workbench.precisions import INT8, float_type

EXPORT_OPTIMISER = Switch(
    "export_optimiser", "exporter optimiser", "Export with torch.onnx.export(..., optimize=False)"
)


def imports(model: Model, precision: str) -> tuple[str, ...]:
    exporter = () if model.kind == "onnx" else EXPORT_IMPORTS + onnx_export.IMPORTS
    return exporter + ("onnxruntime.quantization",) * (precision in INT8)


def onnx_model(plan: Plan, *, symmetric: bool = False) -> OnnxModel:
    shared = replace(plan, device="cpu", options={k: v for k, v in plan.options.items() if k == EXPORT_OPTIMISER.name})
    if plan.precision in INT8:

        def quantise(folder: Path) -> None:
            with export.declining("ONNX Runtime's quantiser"):
                onnx_int8.quantise(shared, folder / "model.onnx", symmetric=symmetric)

        path = shared.cached("quantising", quantise, symmetric, onnx_int8.saturates()) / "model.onnx"
    elif plan.precision in ("fp32", "tf32"):
        path = onnx_export.exported(plan.at("fp32"))
    elif plan.model.kind == "onnx":
        path = shared.cached(f"casting to {plan.precision}", lambda folder: _cast(shared, folder)) / "model.onnx"
    else:  # the cast model is exported, so that its own `.float()` calls and `finfo` limits hold
        path = onnx_export.exported(plan)
    return plan.model if isinstance(plan.model, OnnxModel) and path == plan.model.path else OnnxModel(path)


def _cast(plan: Plan, folder: Path) -> None:
    with export.declining(f"The cast to {plan.precision}"):
        model = onnx_graph.read(onnx_export.exported(plan.at("fp32")), opset=22 if plan.precision == "bf16" else 0)
        onnx_cast.cast(model, float_type(plan.precision), plan.keep)
    onnx_graph.write(model, folder / "model.onnx")
