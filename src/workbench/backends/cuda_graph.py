"""Replay a static-shape engine as one CUDA graph, which removes the cost of launching its kernels."""

import torch

from workbench.backends.engine import Runner
from workbench.signature import Signature


def static_inputs(signature: Signature, device: str) -> list[torch.Tensor] | None:
    """Buffers for the inputs, if every shape is fixed."""
    specs = signature.specs.values()
    if any(spec.shape is None or not all(isinstance(size, int) for size in spec.shape) for spec in specs):
        return None
    return [torch.zeros(spec.shape, dtype=spec.dtype, device=device) for spec in specs]  # type: ignore[arg-type]


def not_captured(reason: str) -> str:
    return f"It runs without a CUDA graph: {reason}."


def capture(run: Runner, inputs: list[torch.Tensor]) -> Runner:
    """`inputs` become the graph's own buffers. Each call's outputs are copied out of it, so they stay valid."""
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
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

    def replay(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        for buffer, tensor in zip(inputs, tensors, strict=True):
            buffer.copy_(tensor)
        graph.replay()
        return [output.clone() for output in outputs]

    return replay
