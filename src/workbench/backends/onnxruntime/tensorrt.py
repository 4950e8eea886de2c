"""TensorRT, through ONNX Runtime's provider. It follows the provider's documentation, and has never been run."""

import ctypes.util
import functools
import importlib
import importlib.util
import os
import re
import shutil
from pathlib import Path
from typing import Any

import torch

from workbench.backends.base import EXPORT_OPTIMISER, Backend
from workbench.backends.engines.engine import Engine
from workbench.backends.engines.serving import Serving
from workbench.backends.onnx_conversion import onnx_source
from workbench.backends.onnxruntime.backend import GPU_WHEEL, OnnxRuntime, OrtEngine, device_index, require_provider
from workbench.backends.onnxruntime.onnx_profile import CUDA
from workbench.core import cache, trees
from workbench.core.errors import Unavailable, Unsupported
from workbench.core.signature import Inputs
from workbench.loaders.model import Model
from workbench.loaders.onnx_file import OnnxModel
from workbench.recipes.plan import Plan
from workbench.reports.ran_as import RanAs

PROVIDER = "TensorrtExecutionProvider"
_FLAGS = {"fp16": "trt_fp16_enable", "bf16": "trt_bf16_enable", "int8_calib": "trt_int8_enable"}


class TensorRtEngine(OrtEngine):
    def __init__(self, plan: Plan, file: OnnxModel, settings: dict[str, Any], engines: Path) -> None:
        """The provider keeps its compiled engines in the folder `engines`."""
        self._behind = ((CUDA, {"device_id": settings["device_id"], "use_tf32": int(plan.runs_at != "fp32")}),)
        caching = {"trt_engine_cache_enable": True, "trt_engine_cache_path": os.fspath(engines)}
        self.keep_alive: cache.Scratch | None = None
        super().__init__(plan, file, PROVIDER, settings | caching)

    def serving(self) -> Serving:
        raise Unsupported("A tensorrt engine cannot be bundled, since its file is compiled where it is served.")

    def unsaved_settings(self) -> list[str]:
        flags = [f"{name}=True" for name in _FLAGS.values() if self._settings.get(name)]
        return [" with ".join([f"use {PROVIDER}", *flags])]

    def observe(self, inputs: Inputs) -> RanAs:
        """The profile shows one opaque node: which provider ran it, but not in which format."""
        caveat = "precision not observed"
        if self.precision == "fp32" and not _tf32_is_off():
            caveat += "; TF32 is allowed unless NVIDIA_TF32_OVERRIDE=0"
        return self._profile(inputs).placed(RanAs(PROVIDER, self.device, "unknown", caveat=caveat), PROVIDER)


class TensorRt(Backend):
    name = "tensorrt"
    decodes = False
    precisions = ("fp32", "tf32", "fp16", "bf16", "int8_calib", "as_is")
    devices = ("cuda",)
    formats = OnnxRuntime.formats
    requires = ("onnxruntime",)
    switches = (EXPORT_OPTIMISER,)

    def check(self, model: Model, precision: str, device: str) -> None:
        if not importlib.util.find_spec("tensorrt") and not ctypes.util.find_library("nvinfer"):
            raise Unavailable(f"TensorRT is not installed: {_remedy()}")
        super().check(model, precision, device)
        require_provider(PROVIDER, GPU_WHEEL)

    def build(self, plan: Plan) -> Engine:
        version = ctypes.util.find_library("nvinfer")
        if importlib.util.find_spec("tensorrt"):  # importing it loads the libraries that its wheel brings
            version = importlib.import_module("tensorrt").__version__
        file = onnx_source.onnx_model(plan, symmetric=True)
        settings = provider_settings(plan, file) | {"device_id": device_index(plan)}

        def compile_into(folder: Path) -> None:
            engine = TensorRtEngine(plan, file, settings, folder)
            engine(**engine.prepared_inputs(plan.example))

        host = version, torch.cuda.get_device_name(plan.device), _tf32_is_off()
        try:
            compiled = plan.cached("compiling with TensorRT", compile_into, settings, host)
            own = cache.Scratch()  # a shape outside the profile makes the provider rewrite its files
            engine = TensorRtEngine(plan, file, settings, shutil.copytree(compiled, own.path / "engines"))
        except Unavailable as error:
            raise Unavailable(f"TensorRT did not start: {_remedy()}") from error
        engine.keep_alive = own
        return engine

    def imports(self, model: Model, precision: str) -> tuple[str, ...]:
        return onnx_source.imports(model, precision)


def provider_settings(plan: Plan, file: OnnxModel) -> dict[str, Any]:
    """Return the precision, and a shape profile that spans the inputs and is tuned for the first, which is timed."""
    settings: dict[str, Any] = {_FLAGS[plan.runs_at]: True} if plan.runs_at in _FLAGS else {}
    specs, calls = file.signature.specs, [trees.tensors(inputs) for inputs in plan.inputs]
    dynamic = [name for name in file.input_names if not all(isinstance(x, int) for x in specs[name].shape or ())]
    for end, pick in (("min", min), ("opt", lambda sizes: sizes[0]), ("max", max)) if dynamic else ():
        shapes = {name: map(pick, zip(*(call[name].shape for call in calls), strict=True)) for name in dynamic}
        settings[f"trt_profile_{end}_shapes"] = ",".join(f"{k}:{'x'.join(map(str, v))}" for k, v in shapes.items())
    return settings


def _tf32_is_off() -> bool:
    """The provider has no setting for TF32, so only this variable turns it off."""
    return os.environ.get("NVIDIA_TF32_OVERRIDE") == "0"


@functools.cache
def _remedy() -> str:
    """The provider links to one major version of TensorRT, which need not be the newest."""
    package = importlib.util.find_spec("onnxruntime")
    for library in (
        Path(package.origin).parent.glob("capi/*providers_tensorrt.so") if package and package.origin else ()
    ):
        if major := re.search(rb"libnvinfer\.so\.(\d+)", library.read_bytes()):
            return f"pip install tensorrt~={major[1].decode()}.0, on a machine with an NVIDIA GPU"
    return f"{GPU_WHEEL}, then pip install tensorrt in the major version that `workbench doctor` names"
