"""TensorRT, through ONNX Runtime's provider."""

import ctypes.util
import importlib
import importlib.util

from workbench.backends import onnx_export, onnx_source
from workbench.backends.base import Backend
from workbench.backends.engine import Engine
from workbench.backends.onnxruntime import OnnxRuntime, OrtEngine, device_index, require_provider
from workbench.backends.plan import Plan
from workbench.backends.ran_as import RanAs
from workbench.errors import Unavailable
from workbench.loaders.model import Model
from workbench.signature import Inputs

PROVIDER = "TensorrtExecutionProvider"
_REMEDY = "pip install tensorrt onnxruntime-gpu, on a machine with an NVIDIA GPU"


class TensorRtEngine(OrtEngine):
    def _observe(self, inputs: Inputs) -> RanAs:
        """The profile shows one opaque node: which provider ran it, but not in which format."""
        seen = super()._observe(inputs)
        elsewhere = [part for part in seen.caveat.split("; ") if "provider" in part]
        return RanAs(PROVIDER, self.device, "unknown", caveat="; ".join(["precision not observed", *elsewhere]))


class TensorRt(Backend):
    name = "tensorrt"
    precisions = ("fp32", "tf32", "fp16", "bf16", "int8_calib")
    devices = ("cuda",)
    formats = OnnxRuntime.formats
    requires = ("onnxruntime",)
    switches = (onnx_export.OPTIMISER,)

    def check(self, model: Model, precision: str, device: str) -> None:
        if not importlib.util.find_spec("tensorrt") and not ctypes.util.find_library("nvinfer"):
            raise Unavailable(f"TensorRT is not installed: {_REMEDY}")
        super().check(model, precision, device)
        require_provider(PROVIDER, _REMEDY)

    def build(self, plan: Plan) -> Engine:
        if importlib.util.find_spec("tensorrt"):
            importlib.import_module("tensorrt")  # loads the libraries that its wheel brings
        if plan.precision == "fp32":
            plan.notes.append("TensorRT may use TF32 at fp32, unless NVIDIA_TF32_OVERRIDE=0 is set before it starts.")
        flags = {"fp16": "trt_fp16_enable", "bf16": "trt_bf16_enable", "int8_calib": "trt_int8_enable"}
        settings = {"device_id": device_index(plan)}
        if plan.precision in flags:
            settings[flags[plan.precision]] = True
        try:
            return TensorRtEngine(plan, onnx_source.onnx_model(plan, symmetric=True), PROVIDER, settings)
        except Unavailable as error:
            raise Unavailable(f"TensorRT did not start: {_REMEDY}") from error

    def imports(self, model: Model, precision: str) -> tuple[str, ...]:
        return onnx_source.imports(model, precision)
