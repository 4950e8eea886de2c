"""ONNX Runtime, on the CPU or with its CUDA provider."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from workbench.backends.base import ATTENTION_FUSION, EXPORT_OPTIMISER, WEIGHTS_ONLY, Backend, Switch
from workbench.backends.decoding.decoder import Decoder
from workbench.backends.engines.engine import Engine, still_cached
from workbench.backends.engines.serving import Serving
from workbench.backends.onnx_conversion import onnx_attention, onnx_graph, onnx_int8, onnx_source, onnx_symmetric
from workbench.backends.onnxruntime.onnx_decoder import OnnxDecoder
from workbench.backends.onnxruntime.onnx_profile import CPU, CUDA
from workbench.backends.onnxruntime.session import SessionEngine
from workbench.backends.onnxruntime.simulation import simulate
from workbench.core.errors import Unavailable, Unsupported
from workbench.core.precisions import precision_of
from workbench.core.signature import METADATA_KEY, Inputs
from workbench.loaders.model import Model
from workbench.loaders.onnx_file import ONNX
from workbench.recipes.plan import Plan
from workbench.reports.ran_as import RanAs

# The two wheels share their files, so removing only one leaves the other broken.
GPU_WHEEL = "pip uninstall onnxruntime onnxruntime-gpu, then pip install onnxruntime-gpu"
_SERVING = """os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
import onnxruntime


def load(path, settings):
    options, provider = onnxruntime.SessionOptions(), settings["provider"]
    options.intra_op_num_threads = settings["threads"]
    if not settings["optimise"]:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    if provider == "CUDAExecutionProvider":
        onnxruntime.preload_dlls()
    session = onnxruntime.InferenceSession(path, options, [(provider, settings["provider_options"])])
    if session.get_providers()[0] != provider:
        sys.exit(f"FAILED: {provider} did not start")
    names = settings.get("inputs") or [port.name for port in session.get_inputs()]
    return lambda arrays: session.run(None, dict(zip(names, arrays)))
"""


def failing_node(message: str) -> tuple[str, str]:
    """Return the name and the operator of the node that stopped a run, if the error gives them."""
    found = re.search(r"while running (\w+) node\. Name:'(.*?)' ", message)
    return (found[2], found[1]) if found else ("", "")


class OrtEngine(SessionEngine):
    file_format = ONNX

    def simulation(self) -> Engine | None:
        return simulate(self, self.file) if self.device == "cpu" else None

    def serving(self) -> Serving:
        settings = {"provider": self._provider, "provider_options": self._settings, "optimise": self._optimises}
        if self.signature.optional and self.plan.inputs:
            given = [name for name in self.signature.optional if self.plan.inputs[0].get(name) is not None]
            settings["inputs"] = [*self.file.input_names, *given]
        package = "onnxruntime" if self._provider == CPU else "onnxruntime-gpu[cuda,cudnn]"
        return Serving([package], settings | {"threads": self.threads}, _SERVING)

    def unsaved_settings(self) -> list[str]:
        advice = onnx_int8.needs(self.plan)
        if self._settings.get("use_tf32") == 0:
            advice.append("give the CUDA provider use_tf32=0")
        if not self._optimises:
            advice.append("set graph_optimization_level to ORT_DISABLE_ALL")
        return advice

    def write_file(self, path: Path) -> None:
        still_cached(self.file.path)
        model = onnx_graph.read(self.file, typed=False)
        model.metadata_props[METADATA_KEY] = replace(self.signature, precision=self.precision).to_json()
        onnx_graph.write_to_ship(model, path)


class SymmetricInt8Engine(OrtEngine):
    """The int8 file for TensorRT. The provider rounds where TensorRT would, and then multiplies in fp32."""

    untimed = "ONNX Runtime only simulates this int8 file, so its speed is not measured. Time it in TensorRT."

    def __init__(self, plan: Plan, provider: str, settings: dict[str, Any]) -> None:
        super().__init__(plan, onnx_source.onnx_model(plan, symmetric=True), provider, settings)

    def observe(self, inputs: Inputs) -> RanAs:
        real = super().observe(inputs)
        if not (share := onnx_symmetric.share_in_int8(onnx_graph.read(self.file, typed=False).graph)):
            return real
        caveat = "simulated" if share >= 0.5 else f"only {share:.0%} in int8; simulated"
        return RanAs(real.provider, real.device, "int8", share, caveat, computed_in=real.dtype)

    def unsaved_settings(self) -> list[str]:
        return ["build it with TensorRT, since ONNX Runtime's CUDA provider only simulates it"]


class OnnxRuntime(Backend):
    name = "onnxruntime"
    quick = exports = True
    precisions = (*Backend.precisions, *WEIGHTS_ONLY, "as_is")
    mixed = (*Backend.mixed, *WEIGHTS_ONLY)
    formats = (*Backend.formats, "onnx")
    requires = ("onnxruntime",)
    switches = (
        ATTENTION_FUSION,
        Switch("runtime_optimiser", "runtime fusion", "Set the session's graph_optimization_level to ORT_DISABLE_ALL"),
        EXPORT_OPTIMISER,
    )
    choices = (onnx_int8.PORTABLE,)
    file_format = ONNX
    references = {"onnx": "ONNX Runtime on the CPU with optimisation off"}
    reference_device = "cpu"

    def check(self, model: Model, precision: str, device: str) -> None:
        super().check(model, precision, device)
        if device == "cpu":
            if precision == "bf16":
                raise Unsupported("ONNX Runtime has no bf16 Add, Mul or MatMul on the CPU")
            return
        require_provider(CUDA, GPU_WHEEL)
        if precision_of(precision).activations and not precision_of(precision).calibrated:
            raise Unsupported(
                "ONNX Runtime's CUDA provider has no int8 convolution or matrix product, and TensorRT takes only"
                " calibrated ranges: int8_calib builds and checks the file for it"
            )

    def build(self, plan: Plan) -> Engine:
        if plan.device != "cpu" and plan.target.calibrated:
            return SymmetricInt8Engine(plan, CUDA, {"device_id": device_index(plan)})
        file = onnx_attention.fused(plan, onnx_source.onnx_model(plan))
        if plan.device == "cpu":
            return OrtEngine(plan, file, CPU, {})
        # Tensor cores want channels last. Plain fp32 does not, and bf16 has no such kernels.
        nhwc = plan.runs_at in ("tf32", "fp16")
        return OrtEngine(plan, file, CUDA, {"device_id": device_index(plan), "prefer_nhwc": int(nhwc)})

    def decoder(self, plan: Plan) -> Decoder:
        plan = replace(plan, decoding=False)  # Its quantised products take fp32 on every device, and never bf16.
        return OnnxDecoder(plan, self.decoding_parts(plan))

    def imports(self, model: Model, precision: str) -> tuple[str, ...]:
        return ("onnxruntime", *onnx_source.imports(model, precision))


def device_index(plan: Plan) -> int:
    return torch.empty(0, device=plan.device).device.index


def require_provider(provider: str, remedy: str) -> None:
    import onnxruntime

    if provider not in onnxruntime.get_available_providers():
        raise Unavailable(f"This ONNX Runtime has no {provider}: {remedy}")
