"""Replay a static-shape engine as one CUDA graph, which removes the cost of launching its kernels."""

import threading
import warnings
from collections.abc import Callable
from typing import Any

import torch

from workbench.backends.engines.engine import Runner
from workbench.core.codes import Code, Note
from workbench.core.signature import Signature
from workbench.core.torch_compat import current_stream_id


def static_inputs(signature: Signature, device: str) -> list[torch.Tensor] | None:
    """Return buffers for the inputs, if every shape is fixed."""
    specs = signature.specs.values()
    if any(spec.shape is None or not all(isinstance(size, int) for size in spec.shape) for spec in specs):
        return None
    return [torch.zeros(spec.shape, dtype=spec.dtype, device=device) for spec in specs]  # type: ignore[arg-type]


def note(obstacle: str) -> str:
    """Return a note on whether the engine runs as a graph, given what prevents that, if anything."""
    if obstacle:
        return Note(f"It runs without a CUDA graph: {obstacle}.", Code.NO_CUDA_GRAPH)
    return Note("It runs as a CUDA graph.", Code.CUDA_GRAPH)


def capture(run: Runner, inputs: list[torch.Tensor]) -> Runner:
    """Capture `run` as a CUDA graph. `inputs` become the graph's own buffers."""
    return Replay(*_captured(run, inputs))


def record(run: Runner, device: str) -> Runner:
    """Capture a function that reads fixed tensors of its own. Each replay overwrites the last one's outputs."""
    with torch.cuda.device(device):
        replay, _, outputs, _ = _captured(run, [])
    return lambda _: replay() or outputs


def _captured(run: Runner, inputs: list[torch.Tensor]) -> tuple[Any, Any, Any, torch.device]:
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode")
        run(inputs)  # loads the kernels
        # A failed capture leaves CUDA unusable, so first find out, harmlessly, whether it would wait for the GPU.
        mode = torch.cuda.get_sync_debug_mode()
        torch.cuda.set_sync_debug_mode("error")
        try:
            run(inputs)
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=side, capture_error_mode="thread_local"):
        outputs = run(inputs)
    return graph.replay, inputs, outputs, side.device


class Replay:
    """Every call goes through the same buffers, so calls from different threads or streams must take turns."""

    def __init__(
        self, launch: Callable[[], object], inputs: list[torch.Tensor], outputs: list[torch.Tensor], place: torch.device
    ) -> None:
        self._launch, self._inputs, self._outputs, self._place = launch, inputs, outputs, place
        self._turn, self._stream = threading.Lock(), -1

    def __call__(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        """The outputs are copied out of the graph, so they stay valid."""
        with self._turn:
            if (stream := current_stream_id(self._place.index)) != self._stream:
                torch.cuda.synchronize(self._place)
                self._stream = stream
            for buffer, tensor in zip(self._inputs, tensors, strict=True):
                buffer.copy_(tensor)
            self._launch()
            return [output.clone() for output in self._outputs]
