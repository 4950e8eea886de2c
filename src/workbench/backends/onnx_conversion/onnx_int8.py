"""int8 for ONNX graphs, with onnxruntime.quantization.

Its defaults are not usable, so: weights are per channel and activations uint8; only layers with weights are
quantised, plus the steps that join convolutions (never attention or its mask); and dynamic int8 leaves
convolutions alone, because they run several times slower that way.

- A product with a vector or a stack of matrices is not quantised, nor is a Gemm with `alpha` or `beta`.
- A tied weight stays in fp32 for its other readers, such as an embedding.
- Layers inside `If` and `Loop` nodes are quantised, except at `int8_calib`.
- The file is right on x86 without VNNI too: calibrated weights keep to 7 bits, and dynamic ones are unsigned.
  Convolution weights are rounded so that each kernel's errors cancel, which wins back about that bit.
"""

import gc
from collections import Counter, defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes.common import LiftConstantsToInitializersPass

from workbench.backends.onnx_conversion import (
    onnx_activations,
    onnx_export,
    onnx_graph,
    onnx_smoothing,
    onnx_symmetric,
    onnx_types,
)
from workbench.backends.onnx_conversion.onnx_graph import weight
from workbench.backends.torch_conversion import export
from workbench.core.errors import InputError
from workbench.core.recipe import ROOT, SMOOTHQUANT, Recipe
from workbench.recipes import calibration
from workbench.recipes.plan import Plan

TABLE = "onnx"
PORTABLE = "portable_int8"  # the name of its option
_OPSET = 13  # the first with per-channel scales
_WEIGHTED = ("Conv", "Gemm", "MatMul")
_JOINING = ("Relu", "Clip", "Add", "MaxPool", "AveragePool", "GlobalAveragePool", "Concat")
MakeQuantiser = Callable[[onnx.ModelProto], Any]  # This holds only names, so the graph can be freed.


def _selection(graph: ir.Graph, recipe: Recipe, *, static: bool) -> list[ir.Node]:
    chosen, from_convolutions = [], set()
    for node in graph if static else graph.all_nodes():  # a calibration cannot look into subgraphs
        if not _takes_floats(node) or recipe.keeps_in_fp32(*onnx_graph.layer_names(node)):
            continue
        weighted = node.op_type in _WEIGHTED and not weight(node.inputs[0]) and _has_plain_weight(node)
        operands = node.inputs[:1] if node.op_type == "Clip" else node.inputs
        joining = node.op_type in _JOINING and all(value in from_convolutions for value in operands)
        if (weighted or joining) and (static or node.op_type in ("Gemm", "MatMul")):
            chosen.append(node)
            if joining or node.op_type == "Conv":
                from_convolutions.add(node.outputs[0])
    return chosen


def _takes_floats(node: ir.Node) -> bool:
    return any(value and value.dtype == ir.DataType.FLOAT for value in node.inputs[:1])


def _has_plain_weight(node: ir.Node) -> bool:
    """Per-channel products need one matrix, not a vector or a stack, and the quantiser drops a Gemm's beta."""
    tensor, unscaled = weight(node.inputs[1]), all(node.attributes.get_float(x, 1) == 1 for x in ("alpha", "beta"))
    return tensor is not None and (node.op_type == "Conv" or (len(tensor.shape) == 2 and unscaled))


def _activations(graph: ir.Graph, nodes: list[ir.Node]) -> dict[ir.Value, list[str]]:
    """Return the activations that these nodes read or write, each with its names in a calibration, which no shape
    affects.
    """
    places: dict[ir.Value, list[str]] = {}
    seen: Counter[str] = Counter()
    for node in (node for node in graph if node.op_type in _WEIGHTED + _JOINING and _takes_floats(node)):
        owner = onnx_graph.owner(node)
        kind = f"{node.name if owner is None else owner}/{'MatMul' if node.op_type == 'Gemm' else node.op_type}"
        slots = {f"input {index}": value for index, value in enumerate(node.inputs)} | {"output": node.outputs[0]}
        for slot, value in slots.items():
            if value and not value.is_initializer():
                places.setdefault(value, []).append(f"{kind} {seen[kind]}/{slot}")
        seen[kind] += 1
    return {value: places[value] for node in nodes for value in (*node.inputs, node.outputs[0]) if value in places}


def _read(plan: Plan) -> ir.Model:
    model = onnx_types.read(onnx_export.exported(plan.unconverted()), opset=_OPSET)
    return LiftConstantsToInitializersPass(size_limit=0)(model).model  # the quantiser takes only those for weights


def _read_for(on_batches: Plan, plan: Plan) -> ir.Model:
    """Return a graph that takes the calibration's batches. If the engine's own does, that saves a second export."""
    if not plan.model.is_python or plan.part_of:
        return _read(on_batches)
    signature = onnx_export.exported(plan.unconverted()).signature
    try:
        for batch in on_batches.inputs:
            signature.check(signature.flatten(on_batches.placed(batch)))
    except InputError:
        return _read(on_batches)
    return _read(plan)


def measure(plan: Plan, method: str) -> calibration.Ranges:
    return _ranges(_read(plan), plan.recipe, plan, method)


def _ranges(model: ir.Model, recipe: Recipe, plan: Plan, method: str) -> calibration.Ranges:
    places = _activations(model.graph, _selection(model.graph, recipe, static=True))
    if not places:
        return {}
    with onnx_activations.watching(model, list(places), plan) as run:
        ranges = calibration.collect(lambda report: run(plan.inputs, report), method)
    return {place: ranges[str(value.name)] for value in places for place in places[value]}


def quantise(plan: Plan, path: Path, *, symmetric: bool, portable: bool) -> None:
    """`symmetric` gives the file that TensorRT takes, and needs a calibration."""
    model = _read(plan)
    if plan.recipe.layers and plan.model.is_python:
        _require_layers(model.graph, plan)
    _smooth(model, plan)
    nodes = _selection(model.graph, plan.recipe, static=plan.target.calibrated)
    _copy_tied_weights(nodes)
    if nodes and symmetric:
        ranges = _calibrated_ranges(plan, model, nodes)
        _balance_convolutions(nodes, 127)
        onnx_symmetric.quantise(model, nodes, ranges)
    elif nodes:
        make = _static(plan, model, nodes, portable) if plan.target.calibrated else _dynamic(nodes, portable)
        proto = ir.to_proto(ir.external_data.load_to_model(model))
        del model, nodes
        gc.collect()  # the graph has cycles, and the quantiser needs the memory
        with export.as_unsupported("ONNX Runtime's quantiser"):
            quantiser = make(proto)
            quantiser.quantize_model()
            quantiser.model.topological_sort()
        model = ir.serde.deserialize_model(quantiser.model.model)
    onnx_graph.write(model, path)


def _smooth(model: ir.Model, plan: Plan) -> None:
    if plan.recipe.method != SMOOTHQUANT:
        return
    on_batches = plan.unconverted(inputs=calibration.batches_for(plan), device="cpu")
    watched = model if plan.part_of else _read_for(on_batches, plan)
    ours, theirs = (_activations(x.graph, _selection(x.graph, plan.recipe, static=True)) for x in (model, watched))
    by_place = {place: value for value, places in theirs.items() for place in places}
    twins = {value: by_place[place] for value, places in ours.items() for place in places if place in by_place}
    nodes = _selection(model.graph, plan.recipe, static=plan.target.calibrated)
    onnx_smoothing.smooth(model, nodes, plan, watched, twins)


def _require_layers(graph: ir.Graph, plan: Plan) -> None:
    """A recipe for a Python model may name its graph's nodes, and its modules, even those that left no node."""
    names = [name for node in graph.all_nodes() for name in onnx_graph.layer_names(node)]
    names += [path or ROOT for path, _ in plan.model.module().named_modules(remove_duplicate=False)]
    plan.recipe.require_layers(names, plan.model.name)


def _calibrated_ranges(plan: Plan, model: ir.Model, nodes: list[ir.Node]) -> dict[ir.Value, list[float]]:
    def measure_for_recipe(on_batches: Plan, method: str) -> calibration.Ranges:
        graph = _read_for(on_batches, plan)
        _smooth(graph, plan)
        return _ranges(graph, plan.recipe, on_batches, method)

    ranges, found = calibration.ranges_for(plan, TABLE, measure_for_recipe), {}
    for value, places in _activations(model.graph, nodes).items():
        if not (known := [ranges[place] for place in places if place in ranges]):
            raise calibration.missing(places[0])
        found[value] = known[0]
    return found


def _balance_convolutions(nodes: list[ir.Node], levels: int) -> None:
    for kernel in {node.inputs[1] for node in nodes if node.op_type == "Conv"}:
        if kernel and kernel.const_value:
            kernel.const_value = ir.tensor(_balanced(kernel.const_value.numpy(), levels))


def _static(plan: Plan, model: ir.Model, nodes: list[ir.Node], narrow: bool) -> MakeQuantiser:
    from onnxruntime import quantization as q
    from onnxruntime.quantization.calibrate import TensorsData

    ranges = _calibrated_ranges(plan, model, nodes)
    data = {value.name: tuple(np.array(end, dtype=np.float32) for end in span) for value, span in ranges.items()}
    _balance_convolutions(nodes, 64 if narrow else 127)
    extra = {"OpTypesToExcludeOutputQuantization": ["Gemm", "MatMul"]}
    types = q.QuantType.QInt8, q.QuantType.QUInt8
    names, kinds = [node.name for node in nodes], sorted({node.op_type for node in nodes})
    biases = _matmul_biases(model.graph, nodes)

    def make(proto: onnx.ModelProto) -> Any:
        q.quant_utils.add_infer_metadata(proto)  # or it would copy the whole model twice, to infer the shapes again
        tensors = TensorsData(q.CalibrationMethod.MinMax, data)
        quantiser = q.QDQQuantizer(proto, True, narrow, *types, tensors, names, [], kinds, extra)
        for bias in biases:
            quantiser.quantize_bias_tensor(*bias)
        return quantiser

    return make


def _dynamic(nodes: list[ir.Node], narrow: bool) -> MakeQuantiser:
    from onnxruntime import quantization as q
    from onnxruntime.quantization.onnx_quantizer import ONNXQuantizer

    names = [f"{node.name}{end}" for node in nodes for end in ("", "_MatMul")]  # A Gemm becomes a MatMul.
    # Unsigned weights are slower but do not saturate, and a transformer cannot spare the eighth bit.
    # With a zero point, signed ones have the same levels, so where they do not saturate the error is the same.
    types = q.QuantType.QUInt8 if narrow else q.QuantType.QInt8, q.QuantType.QUInt8
    mode, extra = q.QuantizationMode.IntegerOps, {"WeightSymmetric": False, "EnableSubgraph": True}

    def make(proto: onnx.ModelProto) -> Any:
        q.quant_utils.add_infer_metadata(proto)
        return ONNXQuantizer(proto, True, False, mode, False, *types, None, names, [], ["MatMul"], extra)

    return make


def _copy_tied_weights(nodes: list[ir.Node]) -> None:
    """A tied weight would otherwise be rounded for every reader, along the first one's channels."""
    readers = defaultdict(list)
    for node in (node for node in nodes if node.op_type in _WEIGHTED):
        readers[node.inputs[1], node.graph, bool(node.attributes.get_int("transB"))].append(node)
    for (value, graph, _), alike in readers.items():
        # In a subgraph, the quantiser finds the weight of a Gemm only among that graph's own.
        if value and value.const_value and (len(value.consumers()) > len(alike) or value.graph is not graph):
            assert graph is not None
            own = onnx_graph.add_weight(graph, value.const_value, f"{alike[0].outputs[0].name}_weight")
            for node in alike:
                node.replace_input_with(1, own)


def _matmul_biases(graph: ir.Graph, nodes: list[ir.Node]) -> list[list[str | None]]:
    """Return the names of each MatMul, the bias added to it, and its operands.

    A shared bias is copied, to take its scale. ONNX Runtime fuses the two into a Gemm. With a float bias, that is
    several times slower than fp32.
    """
    found = []
    for product in (node for node in nodes if node.op_type == "MatMul"):
        matrix = weight(product.inputs[1])
        for add, slot in (use for use in product.outputs[0].uses() if use.node.op_type == "Add"):
            value = add.inputs[1 - slot]
            if not (matrix and value and (bias := weight(value))) or tuple(bias.shape) != tuple(matrix.shape)[1:]:
                continue
            if not np.isfinite(bias.numpy()).all():  # a mask, which no integer can hold
                continue
            if len(value.consumers()) > 1:
                value = onnx_graph.add_weight(graph, bias, f"{add.outputs[0].name}_bias")
                add.replace_input_with(1 - slot, value)
            found.append([x.name for x in (product, value, *product.inputs) if x])
    return found


def _balanced(kernel: np.ndarray, levels: int) -> np.ndarray:
    """Return a convolution's weight on its int8 grid, rounded so that the errors of each kernel and channel cancel.

    Neighbouring activations are alike and mostly positive, so it is the sum of the errors that reaches the output.
    """
    shaped = kernel.reshape(*kernel.shape[:2], -1)
    scale = np.maximum(np.abs(shaped).max((1, 2), keepdims=True), 1e-30) / levels
    exact = shaped / scale
    rounded = exact.round()
    for group in (shaped.shape[2], shaped[0].size):
        error = (exact - rounded).reshape(-1, group)
        excess = error.sum(1, keepdims=True).round()
        nearest_to_halfway = np.argsort(error * -np.sign(excess), axis=1)
        rows, ranks = np.nonzero(np.arange(group) < np.abs(excess))
        rounded.reshape(-1, group)[rows, nearest_to_halfway[rows, ranks]] += np.sign(excess[rows, 0])
    return (rounded.clip(-levels, levels) * scale).reshape(kernel.shape)


def is_portable(plan: Plan) -> bool:
    """Without VNNI, x86 adds pairs of products in 16 bits, which overflow unless signed weights keep to 7 bits."""
    return plan.options.get(PORTABLE, True)


def needs(plan: Plan) -> list[str]:
    """Return what the machine that serves this build must have."""
    saturates = plan.target.activations and not is_portable(plan)
    return ["use a CPU with VNNI, since its int8 sums overflow on other x86 CPUs"] if saturates else []
