"""CUDA graphs in ONNX Runtime. It does not check that a file suits one, and a failed capture leaves CUDA unusable."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import onnx
import torch

_DATA_DEPENDENT = {"NonZero", "Unique", "Compress", "NonMaxSuppression", "If", "Loop", "Scan"}


def obstacle_in_file(graph: onnx.GraphProto, inputs: list[str]) -> str:
    if found := _DATA_DEPENDENT.intersection(node.op_type for node in graph.node):
        return f"{min(found)} depends on the data"
    computed = set(inputs)
    for node in graph.node:
        if node.op_type not in ("Shape", "Size") and computed.intersection(node.input):
            computed.update(filter(None, node.output))
    # Any other output is copied into its buffer, and that copy waits for the GPU.
    if not {value.name for value in graph.output} <= computed.difference(inputs):
        return "an output is a constant or an input"
    return ""


def obstacle_in_session(session: Any, graph: onnx.GraphProto) -> str:
    if not all(isinstance(size, int) for value in session.get_outputs() for size in value.shape):
        return "an output's shape is not fixed"
    # Binding copies such an input to the CPU once, so every replay would see its first value.
    read = {name for node in graph.node for name in node.input}
    for value, memory in zip(session.get_inputs(), session.get_input_memory_infos(), strict=True):
        if value.name in read and memory.name == "Cpu":
            return f"{value.name} is read on the CPU"
    if any(memory.name == "Cpu" for memory in session.get_output_memory_infos()):
        return "an output is computed on the CPU"
    return ""


class GraphLauncher:
    """ONNX Runtime captures a graph for each thread that calls it, and a capture breaks other threads' CUDA calls.

    So all threads launch through one. Only the builder's own goes direct, since a hand-over takes 0.2 ms.
    """

    def __init__(self, run: Callable[[Any], object], place: torch.device) -> None:
        self._run, self._place = run, place
        self._shared, self._this_thread = ThreadPoolExecutor(1, "workbench-cuda-graph"), threading.local()
        self._this_thread.is_builder = True

    def capture(self) -> None:
        self()
        self._shared.submit(self._run, None).result()

    def __call__(self, options: Any = None) -> None:
        torch.cuda.current_stream(self._place).synchronize()  # ONNX Runtime has a stream of its own
        if hasattr(self._this_thread, "is_builder"):
            self._run(options)
        else:
            self._shared.submit(self._run, options).result()
