"""ONNX Runtime's profiler. On CUDA it sees only the launches, so torch's profiler times the kernels."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch

from workbench.backends.engines import torch_trace
from workbench.backends.engines.profiling import KernelTime, MakeCall
from workbench.backends.engines.torch_trace import Event
from workbench.backends.onnx_conversion.source_graph import Kernel, layers_of, source_of
from workbench.backends.onnxruntime.onnx_profile import CPU
from workbench.core import cache

_WARM_UP = 2
Launch = tuple[float, float]  # when, and for how long its kernel ran, in microseconds


def kernel_times(engine: Any, make_call: MakeCall, calls: int) -> list[KernelTime]:
    with cache.Scratch() as folder:
        optimised = folder / "optimised.onnx"
        engine.start_profiling(folder / "profile", optimised)
        call, launches = make_call(), []
        for _ in range(_WARM_UP + calls if engine.device == "cpu" else _WARM_UP):
            call()
        if engine.device != "cpu":
            launches = _launches(call, calls, engine.device, engine.session.get_profiling_start_time_ns())
        events = json.loads(Path(engine.session.end_profiling()).read_bytes())
        outputs = {x.name: list(x.output) for x in onnx.load(optimised, load_external_data=False).graph.node}
    runs = sorted((x for x in events if x["name"] == "model_run"), key=lambda x: x["ts"])[-calls:]
    nodes, busy_until = [], runs[0]["ts"]
    for event in sorted((x for x in events if x.get("cat") == "Node"), key=lambda x: (x["ts"], -x["dur"])):
        if event["name"].endswith("_kernel_time") and event["ts"] >= busy_until:  # not inside a Loop
            nodes.append(event | {"name": event["name"].removesuffix("_kernel_time")})
            busy_until = event["ts"] + event["dur"] - 1
    spent = on_device(nodes, runs, launches) if launches else [x["dur"] for x in nodes]
    operators = {x["name"]: x["args"]["op_name"] for x in nodes}
    kernels = [Kernel(name, kind, [*outputs.get(name, ()), *name.split("+")]) for name, kind in operators.items()]
    layers = layers_of(kernels, source_of(engine.plan, engine.file))
    return [KernelTime(layers[x["name"]], x["args"]["op_name"], us / 1e3) for x, us in zip(nodes, spent, strict=True)]


def _launches(call: Callable[[], object], calls: int, device: str, start_ns: int) -> list[Launch]:
    """Return the kernel launches, on the clock of a session whose profile began at `start_ns`."""
    trace = torch_trace.trace(call, calls, device, [torch.profiler.ProfilerActivity.CUDA])
    spent = torch_trace.device_times(trace["traceEvents"], "correlation")
    shift = (trace["baseTimeNanoseconds"] - start_ns) / 1e3
    return [
        (x["ts"] + x["dur"] / 2 + shift, spent[x["args"]["correlation"]])
        for x in trace["traceEvents"]
        if x.get("cat") in ("cuda_runtime", "cuda_driver") and x["args"].get("correlation") in spent
    ]


def on_device(nodes: list[Event], runs: list[Event], launches: list[Launch]) -> list[float]:
    """Each launch during a run counts for the nearest node. A node on the CPU keeps its own time."""
    starts = np.array([x["ts"] for x in nodes])
    ends = starts + [x["dur"] for x in nodes]
    spent = [float(x["dur"]) if x["args"].get("provider") == CPU else 0.0 for x in nodes]
    for when, duration in launches:
        if any(x["ts"] <= when <= x["ts"] + x["dur"] for x in runs):
            spent[np.maximum(starts - when, when - ends).argmin()] += duration
    return spent
