"""OpenVINO on the CPU, from the same ONNX file that ONNX Runtime gets."""

import importlib
import os
import re
import sys
import threading
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from workbench.backends.base import ATTENTION_FUSION, EXPORT_OPTIMISER, WEIGHTS_ONLY, Backend
from workbench.backends.decoding.decoder import Decoder, ExportedDecoder
from workbench.backends.decoding.decoding_step import Tensors
from workbench.backends.engines.engine import Engine
from workbench.backends.engines.flat import FlatEngine
from workbench.backends.engines.kernels import Kernels, products_in
from workbench.backends.engines.profiling import KernelTime, MakeCall
from workbench.backends.engines.serving import Serving
from workbench.backends.graph import Graph
from workbench.backends.onnx_conversion import onnx_attention, onnx_int8, onnx_source
from workbench.backends.onnxruntime.simulation import simulate
from workbench.backends.openvino import openvino_trace, openvino_weights
from workbench.backends.openvino.ir_file import OPENVINO, OpenVinoModel
from workbench.backends.openvino.nodes import OpenVinoGraph
from workbench.core import progress, trees
from workbench.core.errors import Unsupported, one_line
from workbench.core.precisions import precision_of
from workbench.core.signature import METADATA_KEY, Inputs, Signature, Spec
from workbench.inputs.arguments import Sample
from workbench.loaders.model import Model
from workbench.loaders.onnx_file import OnnxModel
from workbench.recipes.plan import Plan
from workbench.reports.ran_as import RanAs

_HINTS = {"fp16": "f16", "bf16": "bf16"}
_FORMATS = {"f32": "fp32", "f16": "fp16", "bf16": "bf16", "u8": "int8", "i8": "int8"}
_NOT_IN_NUMPY = {
    "bf16": torch.bfloat16,
    "f8e4m3": torch.float8_e4m3fn,
    "f8e5m2": torch.float8_e5m2,
    "f8e8m0": torch.float8_e8m0fnu,
}
_HEAVY = ("Convolution", "Deconvolution", "FullyConnected", "MatMul", "RNNSeq", "RNNCell", "ScaledDotProductAttention")
_MOVES = ("Input", "Output", "Const", "Reorder", "Convert", "Reshape", "Transpose", "Gather", "Concatenation")
_SERVING = """sys.modules["openvino_telemetry"] = None
import openvino


def load(path, settings):
    compiled = openvino.Core().compile_model(path, "CPU", settings["config"])
    return lambda arrays: list(compiled([arrays[index] for index in settings["inputs"]]).to_tuple())
"""


def runtime() -> Any:
    """Import OpenVINO without its telemetry, which would report the import."""
    if "openvino" not in sys.modules and "openvino_telemetry" not in sys.modules:
        sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
        try:
            importlib.import_module("openvino")
        finally:
            del sys.modules["openvino_telemetry"]
    return importlib.import_module("openvino")


def _types(kind: Any) -> tuple[np.dtype, torch.dtype]:
    """Return the NumPy type that holds an element of this type, and torch's own for it."""
    held = np.dtype(kind.to_dtype().str)
    return held, _NOT_IN_NUMPY.get(kind.get_type_name()) or trees.as_tensor(np.empty(0, held)).dtype


def _formats(ports: list[Any]) -> list[str | None]:
    return [_FORMATS.get(port.get_element_type().get_type_name()) for port in ports]


class OpenVinoEngine(FlatEngine):
    file_format = OPENVINO
    on_torch_threads = False

    def __init__(self, plan: Plan, file: OnnxModel | OpenVinoModel) -> None:
        self.openvino = runtime()
        progress.step("compiling with OpenVINO")
        self._core = self.openvino.Core()
        try:
            self.file = file.without_links()
            self._model = self._core.read_model(os.fspath(self.file.path))
            super().__init__(plan, file.signature or self._own_signature())
            # Left to itself, it picks bf16 wherever the CPU has it.
            self.config = {
                "INFERENCE_PRECISION_HINT": _HINTS.get(self.precision, "f32"),
                "PERFORMANCE_HINT": "LATENCY",
            }
            self.config["INFERENCE_NUM_THREADS"] = str(self.threads)
            self.compiled = self._compile({})
            if self._granted not in (self.precision, "fp32"):  # a CPU without fp16 would take the coarser bf16
                self.config["INFERENCE_PRECISION_HINT"] = "f32"
                self.compiled = self._compile({})
        except RuntimeError as error:
            message = re.sub(r"(Exception from|Check '.*' failed at) \S+:\d+:", "", str(error))
            operators = re.search(
                r"(?:Conversion is failed for|No conversion rule found for operations): (.*)", message
            )
            reason = f"it cannot convert {operators[1]}" if operators else one_line(message)
            raise Unsupported(f"OpenVINO cannot take this model: {reason}") from error
        self.request, self._turn = self.compiled.create_infer_request(), threading.Lock()
        paths, ports = list(self._specs), self.compiled.inputs
        order = list(range(len(paths)))
        if len(ports) != len(paths):  # OpenVINO drops inputs that nothing reads.
            order = [next(i for i, path in enumerate(paths) if path in port.get_names()) for port in ports]
        self.feeds = [(index, port.get_element_type()) for index, port in zip(order, ports, strict=True)]
        self._outputs = [(port, *_types(port.get_element_type())) for port in self.compiled.outputs]

    @property
    def _granted(self) -> str:
        return _FORMATS[self.compiled.get_property("INFERENCE_PRECISION_HINT").get_type_name()]

    def _compile(self, more: dict[str, Any]) -> Any:
        return self._core.compile_model(self._model, "CPU", self.config | more)

    def _own_signature(self) -> Signature:
        inputs = {f"input_{index}": Spec() for index in range(len(self._model.inputs))}
        return Signature(
            list(inputs), inputs, Spec() if len(self._model.outputs) == 1 else (Spec(),) * len(self._model.outputs)
        )

    def _run(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        """Each line counts here: a model's weights push Python out of the processor's caches on every call."""
        feeds = {}
        for port, (index, kind) in enumerate(self.feeds):
            x = tensors[index]
            if x.dtype in _NOT_IN_NUMPY.values():
                feeds[port] = self.openvino.Tensor(
                    x.reshape(-1).view(torch.uint8).numpy(), self.openvino.Shape(x.shape), kind
                )
            else:
                feeds[port] = x.numpy()
        with self._turn:  # a request serves one call at a time
            results = self.request.infer(feeds, share_inputs=True).to_dict()
        return [torch.from_numpy(results[port].view(held)).view(dtype) for port, held, dtype in self._outputs]

    def observe(self, inputs: Inputs) -> RanAs:
        kernels, granted = Kernels(weights=openvino_weights.count_weights(self._model)), self._granted
        heavy = [node for node in self._model.get_ops() if node.get_type_name() in _HEAVY]
        products = {node.get_friendly_name(): products_in(node.get_type_name()) for node in heavy}
        quantised = {node.get_friendly_name() for node in heavy if openvino_weights.has_integer_operand(node)}
        for node in self.compiled.get_runtime_model().get_ops():
            info = node.get_rt_info()
            kind, name = info["layerType"].astype(str), _FORMATS.get(info["runtimePrecision"].astype(str))
            inside = products.keys() & set(info["originalLayersNames"].astype(str).split(","))
            if kind == "Subgraph" and inside:
                # Attention and small layers are fused into one kernel, which reports only the types at its edge.
                # A boolean mask is a byte there too.
                integers = [name for name in _formats(node.inputs()) if name == "int8"][: len(inside & quantised)]
                kernels.products += integers + [granted] * (sum(products[x] for x in inside) - len(integers))
            elif name and kind in _HEAVY:
                kernels.products += [name] * products_in(kind)
            elif name and name != "int8" and kind not in _MOVES:
                kernels.others.append(granted if granted in _HINTS and granted in _formats(node.outputs()) else name)
            elif name:
                kernels.copied.append(name)
        return kernels.summary("openvino", "cpu", self.precision)

    def simulation(self) -> Engine | None:
        if self._computes_in_its_types():
            return None
        if not isinstance(self.file, OnnxModel):
            raise Unsupported("this CPU computes an OpenVINO file in another type than its own. Check its ONNX source")
        hinted = precision_of(self.plan.runs_at)
        return simulate(self, self.file, refused=hinted if hinted.half else None)

    def _with_fixed_draws(self) -> Engine:
        if not isinstance(self.file, OnnxModel):
            return super()._with_fixed_draws()
        twin = OpenVinoEngine(self.plan, self.file.with_fixed_draws(self.plan.model))
        twin.backend = self.backend
        return twin

    def _computes_in_its_types(self) -> bool:
        """The hint decides, whatever the file declares, and a CPU that lacks the hinted type takes another."""
        if self.plan.runs_at in _HINTS:
            return self._granted == self.plan.runs_at
        if isinstance(self.file, OnnxModel):
            return not self.file.has_halves
        return not openvino_weights.has_half_activations(self._model)

    def weight_bytes(self) -> int:
        return self.file.size()

    def start_profiling(self) -> Any:
        """Replace the request with one that counts each kernel's time, and return its compiled model."""
        compiled = self._compile({"PERF_COUNT": True})
        self.request = compiled.create_infer_request()
        self._outputs = [(port, *_types(port.get_element_type())) for port in compiled.outputs]
        return compiled

    def kernel_times(self, make_call: MakeCall, calls: int) -> list[KernelTime]:
        return openvino_trace.kernel_times(self, make_call, calls)

    def serving(self) -> Serving:
        return Serving(["openvino"], {"config": self.config, "inputs": [index for index, _ in self.feeds]}, _SERVING)

    def unsaved_settings(self) -> list[str]:
        """The CPU plugin reads no precision from a file, and loses the mark for exact nodes on those that it fuses."""
        hint = self.config["INFERENCE_PRECISION_HINT"]
        advice = f'pass {{"INFERENCE_PRECISION_HINT": "{hint}"}} to compile_model, or OpenVINO chooses by the CPU'
        return [advice, *onnx_int8.needs(self.plan)]

    def write_file(self, path: Path) -> None:
        if path.suffix != ".xml":
            raise Unsupported("OpenVINO saves an .xml file with a .bin beside it: give a name that ends in .xml.")
        self._model.set_rt_info(replace(self.signature, precision=self.precision).to_json(), METADATA_KEY)
        self.openvino.save_model(self._model, os.fspath(path), compress_to_fp16=False)


class OpenVinoDecoder(ExportedDecoder):
    """Each cache tensor is both an input and an output of the request."""

    def start(self, mask: torch.Tensor, memory: Tensors) -> None:
        super().start(mask, memory)
        self._bound: tuple[Any, int] | None = None  # the shape of the ids, and `keep`

    def step(self, ids: torch.Tensor, offset: int, keep: int = 1) -> torch.Tensor:
        engine: Any = self._parts[0]
        if self._bound != (ids.shape, keep):
            self._inputs, self._bound = self._arguments(ids.clone(), offset, keep), (ids.shape, keep)
            tensors = list(trees.tensors(self._inputs).values())
            for port, (index, _) in enumerate(engine.feeds):
                engine.request.set_input_tensor(
                    port, engine.openvino.Tensor(tensors[index].numpy(), shared_memory=True)
                )
            for port, held in enumerate(self.cache, 1):
                engine.request.set_output_tensor(port, engine.openvino.Tensor(held.numpy(), shared_memory=True))
        self._inputs["input_ids"].copy_(ids)
        self._inputs["offset"].fill_(offset)
        engine.request.start_async()  # `infer` would wrap every output on each call
        engine.request.wait()
        return torch.from_numpy(engine.request.get_output_tensor(0).data)


class OpenVino(Backend):
    name = "openvino"
    quick = True
    precisions = ("fp32", "fp16", "bf16", "int8_calib", *WEIGHTS_ONLY, "as_is")  # Dynamic int8 is only simulated.
    mixed = ("int8_calib", *WEIGHTS_ONLY)
    devices = ("cpu",)
    formats = (*Backend.formats, "onnx", "openvino")
    requires = ("openvino",)
    switches = (ATTENTION_FUSION, EXPORT_OPTIMISER)
    choices = (onnx_int8.PORTABLE,)
    file_format = OPENVINO
    references = {"openvino": "OpenVINO"}

    def check(self, model: Model, precision: str, device: str) -> None:
        super().check(model, precision, device)
        if model.has_strings:
            raise Unsupported("OpenVINO has none of ONNX's operators on strings")

    def decoder(self, plan: Plan) -> Decoder:
        return OpenVinoDecoder(plan, self.decoding_parts(plan))

    def build(self, plan: Plan) -> Engine:
        if isinstance(plan.model, OpenVinoModel):
            return OpenVinoEngine(plan, plan.model)
        if plan.target.by_layer:
            folder = plan.cached(
                "packing the weights", lambda x: openvino_weights.quantise(plan, x / "model.xml", runtime())
            )
            return OpenVinoEngine(plan, OpenVinoModel(folder / "model.xml"))
        if plan.target.half and plan.recipe.layers:
            raise Unsupported("OpenVINO decides for itself which layers of a half-precision model stay in fp32")
        source = plan.unconverted() if plan.target.half else plan  # OpenVINO converts the weights itself.
        return OpenVinoEngine(plan, onnx_attention.fused(source, onnx_source.onnx_model(source)))

    def graph(self, model: Model, sample: Sample) -> Graph | None:
        return OpenVinoGraph(runtime(), model, sample) if isinstance(model, OpenVinoModel) else None

    def imports(self, model: Model, precision: str) -> tuple[str, ...]:
        return (f"{__name__}:runtime", *onnx_source.imports(model, precision))
