"""ONNX Runtime's profiler. On CUDA, a node's time includes waiting for its kernels."""

import json
import os
from pathlib import Path
from typing import Any

import onnx

from workbench.core import cache
from workbench.engines.profilers import KernelTime, MakeCall
from workbench.engines.profilers.source_graph import Kernel, layers_of, source_of

_WARM_UP = 2


def kernel_times(engine: Any, make_call: MakeCall, calls: int) -> list[KernelTime]:
    """It replaces the engine's session."""
    with cache.Scratch() as folder:
        optimised = folder / "optimised.onnx"
        engine._graph, engine._session = None, engine._open(os.fspath(folder / "profile"), optimised)
        call = make_call()
        for _ in range(_WARM_UP + calls):
            call()
        events = json.loads(Path(engine._session.end_profiling()).read_bytes())
        outputs = {x.name: list(x.output) for x in onnx.load(optimised, load_external_data=False).graph.node}
    since = sorted(x["ts"] for x in events if x["name"] == "model_run")[-calls]
    on_device: dict[str, float] = {}
    for event in (x for x in events if x.get("cat") == "Kernel" and x["ts"] >= since):
        parent = event["args"].get("parent_name", "")
        on_device[parent] = on_device.get(parent, 0) + event["dur"] / calls
    runs, busy_until = [], 0
    for event in sorted((x for x in events if x.get("cat") == "Node"), key=lambda x: (x["ts"], -x["dur"])):
        if event["name"].endswith("_kernel_time") and event["ts"] >= max(since, busy_until):  # not inside a Loop
            spent = on_device.get(event["name"], 0) if on_device else event["dur"]
            runs.append((event["name"].removesuffix("_kernel_time"), event["args"]["op_name"], spent / 1e3))
            busy_until = event["ts"] + event["dur"] - 1
    kernels = {name: Kernel(name, operator, [*outputs.get(name, ()), name]) for name, operator, _ in runs}
    layers = layers_of(list(kernels.values()), source_of(engine._plan, engine._file))
    return [KernelTime(layers[name], operator, ms) for name, operator, ms in runs]
