"""OpenVINO's performance counters."""

from typing import Any

import onnx_ir as ir

from workbench.backends.engines.profiling import KernelTime, MakeCall
from workbench.backends.onnx_conversion.source_graph import Kernel, layers_of, source_of
from workbench.backends.openvino.ir_file import OpenVinoModel
from workbench.loaders.onnx_file import OnnxModel


def kernel_times(engine: Any, make_call: MakeCall, calls: int) -> list[KernelTime]:
    """A counter holds the mean of every call so far, so the first is taken out."""
    compiled = engine.start_profiling()

    def means() -> dict[str, float]:
        counters = (x for x in engine.request.profiling_info if x.status.name == "EXECUTED")
        return {x.node_name: 1e3 * x.real_time.total_seconds() for x in counters}

    call = make_call()
    earlier = 1 + bool(means())  # decoding has read its prompt by now
    call()
    first = means()
    for _ in range(calls):
        call()
    spent = {
        name: max(0.0, (ms * (calls + earlier) - earlier * first.get(name, 0)) / calls) for name, ms in means().items()
    }
    kernels = []
    for node in compiled.get_runtime_model().get_ordered_ops():
        if (name := node.get_friendly_name()) in spent:
            operator, fused = (node.get_rt_info()[key].astype(str) for key in ("layerType", "originalLayersNames"))
            kernels.append(Kernel(name, operator, [*fused.split(","), name]))
    file = engine.file if isinstance(engine.file, OnnxModel) else None
    has_source = not isinstance(engine.plan.model, OpenVinoModel)
    layers = layers_of(kernels, source_of(engine.plan, file) if has_source else ir.Graph([], [], nodes=[]))
    return [KernelTime(layers[x.name], x.operator, spent[x.name]) for x in kernels] * calls
