"""A second engine for a half-precision build that this CPU computes in another type, which would hide an overflow."""

import copy
from dataclasses import replace

import onnx_ir as ir

from workbench.backends.decoding.decoder import ExportedDecoder
from workbench.backends.decoding.generator import Generator
from workbench.backends.engines.engine import Engine
from workbench.backends.engines.kernels import Kernels
from workbench.backends.onnx_conversion import onnx_rounding, onnx_types
from workbench.backends.onnx_conversion.onnx_rounding import Types
from workbench.backends.onnxruntime import onnx_profile
from workbench.backends.onnxruntime.backend import OrtEngine
from workbench.backends.openvino.backend import OpenVinoEngine
from workbench.core import progress
from workbench.core.errors import Unsupported
from workbench.core.precisions import precision_of
from workbench.loaders.onnx_file import ONNX_TYPES, OnnxModel
from workbench.recipes.plan import BuildLog
from workbench.reports.ran_as import RanAs

_BF16_CASTS = 13  # the first opset that has them


class Simulation(OrtEngine):
    """It takes the place of `real` in a check, and never in a timing or a saved file."""

    def __init__(self, real: OrtEngine | OpenVinoEngine, model: ir.Model, types: Types) -> None:
        onnx_rounding.require_types(model.graph)
        self._real, self._kernels = real, _kernels(model.graph, types)
        file = onnx_rounding.rounded_file(model, types)
        file.signature = real.signature
        plan = replace(real.plan, options={"runtime_optimiser": False}, log=BuildLog())
        super().__init__(plan, file, onnx_profile.CPU, {})
        self.backend = real.backend

    def in_place_of(self, real: RanAs, precision: str) -> RanAs:
        """What the real engine ran as, with the formats that were simulated."""
        if not precision_of(precision).half:
            return real
        seen = self._kernels.summary(real.provider, real.device, precision)
        if not seen.ran_at_all:
            return replace(real, ran_at_all=False)
        caveat = "; ".join(filter(None, [seen.caveat, "simulated"]))
        return replace(real, dtype=seen.dtype, caveat=caveat, ran_at_all=True, computed_in=real.dtype)


def simulation_of(engine: Engine) -> Engine | None:
    """None if the engine hides no half type. Raises `Unsupported` if it does, and that cannot be simulated."""
    if isinstance(engine, Generator):
        return _of_generator(engine)
    if not isinstance(engine, OrtEngine | OpenVinoEngine) or engine.device != "cpu":
        return None
    file, refused = engine.file, None
    if isinstance(engine, OpenVinoEngine):
        if engine.computes_in_its_types():
            return None
        hinted = precision_of(engine.plan.runs_at)
        refused = hinted if hinted.half else None
    if not isinstance(file, OnnxModel):
        raise Unsupported("this CPU computes an OpenVINO file in another type than its own. Check its ONNX source")
    if not file.has_halves and not refused:
        return None
    progress.step("simulating half precision")
    model = onnx_types.read(file, opset=_BF16_CASTS if refused and not file.has_halves else 0)
    types = onnx_rounding.declared_halves(model.graph)
    if refused and not precision_of(file.stored_at).half:
        types = onnx_rounding.floats_as(model.graph, ir.DataType(ONNX_TYPES[refused.dtype]))
    return Simulation(engine, model, types)


def _of_generator(engine: Generator) -> Generator | None:
    if not isinstance(engine.decoder, ExportedDecoder):
        return None
    parts = engine.decoder.parts()
    simulated = [simulation_of(part) or part for part in parts]
    if simulated == parts:
        return None
    twin = copy.copy(engine)
    twin.decoder = ExportedDecoder(engine.decoder.plan, simulated)
    return twin


def simulated_as(twin: Engine, real: RanAs, precision: str) -> RanAs:
    """`twin` is what `simulation_of` returned for the engine that ran as `real`."""
    part = twin.decoder.parts()[0] if isinstance(twin, Generator) else twin
    return part.in_place_of(real, precision) if isinstance(part, Simulation) else real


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
