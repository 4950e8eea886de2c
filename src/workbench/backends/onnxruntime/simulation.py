"""A second engine for a half-precision build that this CPU computes in another type, which would hide an overflow."""

from dataclasses import replace

import onnx_ir as ir

from workbench.backends.engines.flat import FlatEngine
from workbench.backends.engines.kernels import Kernels
from workbench.backends.onnx_conversion import onnx_rounding, onnx_types
from workbench.backends.onnx_conversion.onnx_rounding import Types
from workbench.backends.onnxruntime import onnx_profile
from workbench.backends.onnxruntime.session import SessionEngine
from workbench.core import progress
from workbench.core.precisions import Precision, precision_of
from workbench.loaders.onnx_file import ONNX_TYPES, OnnxModel
from workbench.recipes.plan import BuildLog
from workbench.reports.ran_as import RanAs

_BF16_CASTS = 13  # the first opset that has them


class Simulation(SessionEngine):
    """A simulation takes the place of `real` in a check, and never in a timing or a saved file."""

    def __init__(self, real: FlatEngine, model: ir.Model, types: Types) -> None:
        onnx_rounding.require_types(model.graph)
        self._real, self._kernels = real, _kernels(model.graph, types)
        file = onnx_rounding.rounded_file(model, types)
        file.signature = real.signature
        plan = replace(real.plan, options={"runtime_optimiser": False}, log=BuildLog())
        super().__init__(plan, file, onnx_profile.CPU, {})
        self.backend = real.backend

    def simulated_as(self, real: RanAs, precision: str) -> RanAs:
        if not precision_of(precision).half:
            return real
        seen = self._kernels.summary(real.provider, real.device, precision)
        if not seen.ran_at_all:
            return replace(real, ran_at_all=False)
        caveat = "; ".join(filter(None, [seen.caveat, "simulated"]))
        return replace(real, dtype=seen.dtype, caveat=caveat, ran_at_all=True, computed_in=real.dtype)


def simulate(real: FlatEngine, file: OnnxModel, refused: Precision | None = None) -> Simulation | None:
    """Return None if there is no half type to simulate. `refused` is one that the runtime was asked for, and lacks."""
    if not file.has_halves and not refused:
        return None
    progress.step("simulating half precision")
    model = onnx_types.read(file, opset=_BF16_CASTS if refused and not file.has_halves else 0)
    types = onnx_rounding.declared_halves(model.graph)
    if refused and not precision_of(file.stored_at).half:
        types = onnx_rounding.floats_as(model.graph, ir.DataType(ONNX_TYPES[refused.dtype]))
    return Simulation(real, model, types)


def _kernels(graph: ir.Graph, types: Types) -> Kernels:
    kernels = Kernels()
    for node in (x for x in graph.all_nodes() if not onnx_types.subgraphs(x) and onnx_profile.computes(x.op_type)):
        if name := next(filter(None, (_format(x, types) for x in node.inputs if x)), ""):
            (kernels.products if onnx_profile.is_product(node.op_type) else kernels.others).append(name)
    kernels.copied = [_format(x, types) for x in graph.outputs]
    return kernels


def _format(value: ir.Value, types: Types) -> str:
    kind = types.get(value, value.dtype)
    return onnx_profile.FORMATS.get(kind.name.lower(), "") if kind and kind.is_floating_point() else ""
