"""An ONNX Runtime session, called with torch tensors."""

import copy
import ctypes
import functools
import json
import os
import re
from pathlib import Path
from typing import Any

import onnx
import torch

from workbench.backends.engines import cuda_graph
from workbench.backends.engines.engine import Runner, still_cached
from workbench.backends.engines.flat import FlatEngine
from workbench.backends.engines.profiling import KernelTime, MakeCall
from workbench.backends.onnx_conversion import onnx_graph, onnx_weights
from workbench.backends.onnxruntime import onnx_capture, onnx_trace
from workbench.backends.onnxruntime.onnx_decoder import pointer
from workbench.backends.onnxruntime.onnx_profile import CPU, CUDA, SessionProfile
from workbench.core import cache, progress
from workbench.core.codes import Code
from workbench.core.errors import Unavailable, Unsupported, WorkbenchError, one_line
from workbench.core.precisions import precision_of
from workbench.core.signature import Inputs
from workbench.core.strings import Strings
from workbench.loaders.onnx_file import TORCH_TYPES, OnnxModel
from workbench.recipes.plan import Plan
from workbench.reports.ran_as import RanAs

_REMEDY = "install onnxruntime-gpu, and the CUDA and cuDNN that it was built for"


class SessionEngine(FlatEngine):
    """This engine runs, observes and profiles an ONNX file."""

    on_torch_threads = False
    _takes_optional = True
    _behind: tuple[tuple[str, dict[str, Any]], ...] = ()  # providers for the nodes that the first cannot take

    def __init__(self, plan: Plan, file: OnnxModel, provider: str, settings: dict[str, Any]) -> None:
        super().__init__(plan, file.signature)
        file = file if file.path.is_symlink() else file.without_links()  # The runtime follows only the hub's links.
        self.file, self._provider, self._settings = file, provider, settings
        if provider == CUDA:
            # Switching it off also slows half-precision kernels.
            settings["use_tf32"] = int(self.precision != "fp32" and not self.untimed)
        paths = list(self._specs)
        self._feeds = {name: paths.index(name) for name in file.input_names}
        self._graph: Runner | None = None
        self._optimises = plan.options.get("runtime_optimiser", True)
        progress.step("loading into ONNX Runtime")
        if provider == CUDA:
            obstacle = self._capture()
            self.notes.append(cuda_graph.note(obstacle))
        if not self._graph:
            self.session = self._open()
        types = [value.type for value in (*self.session.get_inputs(), *self.session.get_outputs())]
        self._numpy = provider == CPU and not any("bfloat" in kind or "float8" in kind for kind in types)

    def _open(self, profile: str = "", optimised: Path | None = None, **extra: Any) -> Any:
        import onnxruntime as ort

        options = ort.SessionOptions()
        options.log_severity_level = 4  # The runtime's errors also arrive as exceptions.
        options.intra_op_num_threads = self.threads  # By default the runtime takes every core.
        options.enable_profiling, options.profile_file_prefix = bool(profile), profile
        if optimised:
            options.optimized_model_filepath = os.fspath(optimised)
            options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "weights")
        if not self._optimises:
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        providers = [(self._provider, self._settings | extra), *self._behind]
        try:
            with progress.native_stderr():
                session = ort.InferenceSession(
                    os.fspath(still_cached(self.file.path)), options, providers, enable_fallback=False
                )
        except (MemoryError, WorkbenchError):
            raise
        except Exception as error:
            raise _refusal(error, self._provider) from error
        if (active := session.get_providers()[0]) != self._provider:  # A fallback only gives a warning.
            raise Unavailable(f"{self._provider} did not start, and ONNX Runtime fell back to {active}: {_REMEDY}")
        session.disable_fallback()
        return session

    def _capture(self) -> str:
        """Bind fixed buffers for a CUDA graph, or say why not."""
        import onnxruntime as ort

        if self.file.has_strings or any(self.signature.optional.keys() & x.keys() for x in self.plan.inputs):
            return "it has strings or optional inputs"
        inputs = cuda_graph.static_inputs(self.signature, self.device)
        if inputs is None:
            return "its shapes are dynamic"
        graph = onnx.load(self.file.path, format="protobuf", load_external_data=False).graph
        if obstacle := onnx_capture.obstacle_in_file(graph, self.file.input_names):
            return obstacle
        try:
            session = self._open(enable_cuda_graph=1)
        except Unsupported:
            return "some of its nodes run on the CPU"
        if obstacle := onnx_capture.obstacle_in_session(session, graph):
            return obstacle
        values = session.get_outputs()
        outputs = [torch.empty(value.shape, dtype=_dtype(value.type), device=self._place) for value in values]
        binding = self.bind_inputs(session, inputs)
        for value, tensor in zip(values, outputs, strict=True):
            binding.bind_output(value.name, *pointer(tensor))
        uncaptured = ort.RunOptions()
        uncaptured.add_run_config_entry("gpu_graph_id", "-1")
        launch = onnx_capture.GraphLauncher(functools.partial(session.run_with_iobinding, binding), self._place)
        try:
            launch(uncaptured)  # a file may declare the wrong shape for an output, as an exported LSTM does
        except RuntimeError:
            return "it does not run on buffers of the shapes that its file declares"
        launch.capture()
        self.session, self._graph = session, cuda_graph.Replay(launch, inputs, outputs, self._place)
        self.always_copied = tuple(self._specs)
        return ""

    def bind_inputs(self, session: Any, tensors: list[torch.Tensor]) -> Any:
        binding = session.io_binding()
        for name, tensor in self._named(tensors).items():
            binding.bind_input(name, *pointer(tensor))
        return binding

    def _named(self, tensors: list[torch.Tensor]) -> dict[str, Any]:
        named = {name: tensors[index] for name, index in self._feeds.items()}
        if len(tensors) > len(self._specs):
            optional = zip(self.signature.optional, tensors[len(self._specs) :], strict=True)
            named |= {name: tensor for name, tensor in optional if tensor is not None}
        return named

    def _run(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        if self._graph and len(tensors) > len(self._specs):
            raise Unsupported("this engine's CUDA graph was captured without its optional inputs")
        return self._graph(tensors) if self._graph else self._run_on(self.session, tensors)

    def _run_on(self, session: Any, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        if self.file.has_strings:
            return self._run_with_strings(session, tensors)
        if self._numpy:
            feeds = {name: tensor.numpy() for name, tensor in self._named(tensors).items()}
            return [torch.from_numpy(array.view(array.dtype.str)) for array in session.run(None, feeds)]
        binding = self.bind_inputs(session, tensors)
        for name in self.file.output_names:
            binding.bind_output(name, self._place.type, self._place.index or 0)
        if self._place.type == "cuda":
            torch.cuda.current_stream(self._place).synchronize()  # ONNX Runtime has a stream of its own
        session.run_with_iobinding(binding)
        return [self._tensor(value) for value in binding.get_outputs()]

    def _run_with_strings(self, session: Any, tensors: list[torch.Tensor]) -> list[Any]:
        """Strings cannot be bound to a buffer, so everything goes through NumPy, on any device."""
        feeds = {name: (x if isinstance(x, Strings) else x.cpu()).numpy() for name, x in self._named(tensors).items()}
        return [
            Strings.wrapping(x) if x.dtype == object else torch.from_numpy(x.view(x.dtype.str)).to(self._place)
            for x in session.run(None, feeds)
        ]

    def _tensor(self, value: Any) -> torch.Tensor:
        dtype, shape = _dtype(value.data_type()), torch.Size(value.shape())
        if shape.numel() == 0:
            return torch.empty(shape, dtype=dtype, device=self._place)
        if self.device != "cpu":
            return torch.from_dlpack(value).view(dtype)
        memory = (ctypes.c_char * (shape.numel() * dtype.itemsize)).from_address(value.data_ptr())
        return torch.frombuffer(memory, dtype=dtype).reshape(shape).clone()

    def _raise_clearer(self, error: Exception, tensors: list[torch.Tensor]) -> None:
        if (refusal := _refusal(error, self._provider)).code == Code.NO_KERNEL:
            raise refusal from error
        super()._raise_clearer(error, tensors)

    def _with_fixed_draws(self) -> "SessionEngine":
        twin = copy.copy(self)
        twin.open_instead(self.file.with_fixed_draws(self.plan.model))
        return twin

    def open_instead(self, file: OnnxModel) -> None:
        """Run another file that has the same inputs and outputs, with the same settings."""
        self.file, self._graph = file, None
        self.session = self._open()

    def unload(self) -> None:
        self._graph = self.session = self._twin = None

    def observe(self, inputs: Inputs) -> RanAs:
        profile = self._profile(inputs)
        kernels = profile.kernels()
        if precision_of(self.precision).by_layer:
            kernels.weights = onnx_weights.count_weights(onnx_graph.read(self.file, typed=False).graph)
        return profile.placed(kernels.summary(self._provider, self.device, self.precision), self._provider)

    def weight_bytes(self) -> int:
        return self.file.size()

    def _profile(self, inputs: Inputs) -> SessionProfile:
        with cache.Scratch() as folder:
            session = self._open(profile=f"{folder}/profile")
            self._run_on(session, self._ready((), self.prepared_inputs(inputs)))
            return SessionProfile(json.loads(Path(session.end_profiling()).read_bytes()))

    def start_profiling(self, prefix: Path, optimised: Path) -> None:
        """Replace the session with one that writes a profile, and saves its optimised graph."""
        self._graph, self.session = None, self._open(os.fspath(prefix), optimised)

    def kernel_times(self, make_call: MakeCall, calls: int) -> list[KernelTime]:
        return onnx_trace.kernel_times(self, make_call, calls)


def _refusal(error: Exception, provider: str) -> WorkbenchError:
    """This is the one place where ONNX Runtime's error messages are read."""
    message = re.sub(r"\[ONNXRuntimeError] : \d+ : \w+ : |Load model from .*? failed:|\S+\.(cc|h):\d+ ", "", str(error))
    if re.search("Unknown Provider|Failed to load (shared )?library|CUDA failure (35|100)", message):
        return Unavailable(f"{provider} did not start ({one_line(message, 200)}): {_REMEDY}")
    code = Code.NO_KERNEL if "NOT_IMPLEMENTED" in str(error) else Code.UNSUPPORTED
    if unplaced := re.search(r"Provider type for (\w+) node", message):
        message, code = f"no provider has a {unplaced[1]} for its types", Code.NO_KERNEL
    elif "allocate memory" in message:
        code = Code.OUT_OF_MEMORY
    return Unsupported(f"ONNX Runtime cannot take this model: {one_line(message)}", code=code)


def _dtype(name: str) -> torch.dtype:
    return TORCH_TYPES[onnx.TensorProto.DataType.Value(name.removeprefix("tensor(").rstrip(")").upper())]
