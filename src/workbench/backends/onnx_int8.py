"""int8 for ONNX graphs, with onnxruntime.quantization.

Its defaults are not usable, so: weights are per channel and activations uint8; only layers with weights are
quantised, plus the steps that join convolutions (never attention or its mask); and dynamic int8 leaves
convolutions alone, because they run several times slower that way.
"""

import os
from collections import Counter, defaultdict
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import torch
from onnx import numpy_helper

from workbench import cache, trees
from workbench.backends import calibration, export, onnx_export, onnx_graph
from workbench.backends.plan import Plan
from workbench.loaders.onnx_file import OnnxModel

TABLE = "onnx"
_OPSET = 13  # the first with per-channel scales
_WEIGHTED = ("Conv", "Gemm", "MatMul")
_JOINING = ("Relu", "Clip", "Add", "MaxPool", "AveragePool", "GlobalAveragePool", "Concat")


def _selection(graph: onnx.GraphProto, keep: Collection[str] = (), *, static: bool) -> list[onnx.NodeProto]:
    types, weights = onnx_graph.element_types(graph), {tensor.name: tensor for tensor in graph.initializer}
    chosen, from_convolutions = [], set()
    for node in graph.node:
        if not node.input or types.get(node.input[0]) != onnx.TensorProto.FLOAT or _is_kept(node, keep):
            continue
        weighted = node.op_type in _WEIGHTED and node.input[1] in weights and node.input[0] not in weights
        weighted = weighted and _is_plain(node, weights[node.input[1]])
        operands = node.input[:1] if node.op_type == "Clip" else node.input
        joining = node.op_type in _JOINING and all(name in from_convolutions for name in operands)
        if (weighted or joining) and (static or node.op_type in ("Gemm", "MatMul")):
            chosen.append(node)
            if joining or node.op_type == "Conv":
                from_convolutions.add(node.output[0])
    return chosen


def _is_plain(node: onnx.NodeProto, weight: onnx.TensorProto) -> bool:
    """Per-channel products need one matrix, not a vector or a stack, and the quantiser drops a Gemm's beta."""
    factors = [attribute.f for attribute in node.attribute if attribute.name in ("alpha", "beta")]
    return node.op_type == "Conv" or len(weight.dims) == 2 and all(factor == 1 for factor in factors)


def _is_kept(node: onnx.NodeProto, keep: Collection[str]) -> bool:
    # A convolution that absorbed its batch norm is filed under the norm, and its weight still under the convolution.
    paths = [
        f"{onnx_graph.owner(node)}.",
        *(name.removeprefix("model.") for name in node.input[1:2] if node.op_type == "Conv"),
    ]
    return node.name in keep or any(path.startswith(f"{kept}.") for path in paths for kept in keep)


def _places(graph: onnx.GraphProto) -> dict[str, list[str]]:
    """For each activation, its names in a calibration. Unlike tensor names, they do not depend on the shapes."""
    types, weights = onnx_graph.element_types(graph), {tensor.name for tensor in graph.initializer}
    places: dict[str, list[str]] = {}
    seen: Counter[str] = Counter()
    for node in graph.node:
        if node.op_type in _WEIGHTED + _JOINING and types.get(node.input[0]) == onnx.TensorProto.FLOAT:
            owner = onnx_graph.owner(node)
            kind = f"{node.name if owner is None else owner}/{'MatMul' if node.op_type == 'Gemm' else node.op_type}"
            slots = {f"input {index}": name for index, name in enumerate(node.input)} | {"output": node.output[0]}
            for slot, name in slots.items():
                if name and name not in weights:
                    places.setdefault(name, []).append(f"{kind} {seen[kind]}/{slot}")
            seen[kind] += 1
    return places


def _activations(nodes: list[onnx.NodeProto], places: dict[str, list[str]]) -> list[str]:
    return list(dict.fromkeys(name for node in nodes for name in (*node.input, node.output[0]) if name in places))


def _add_weight(graph: onnx.GraphProto, tensor: onnx.TensorProto, name: str) -> str:
    graph.initializer.append(tensor)  # as a copy
    graph.initializer[-1].name = name
    return name


def _read(plan: Plan) -> onnx.ModelProto:
    model = onnx_graph.read(onnx_export.exported(plan.at("fp32")), opset=_OPSET)
    graph = model.graph
    for node in [node for node in graph.node if node.op_type == "Constant" and node.attribute[0].name == "value"]:
        _add_weight(graph, node.attribute[0].t, node.output[0])  # the quantiser only takes initializers for weights
        graph.node.remove(node)
    return model


def measure(plan: Plan, method: str) -> calibration.Ranges:
    import onnxruntime

    model = _read(plan)
    places = _places(model.graph)
    names = _activations(_selection(model.graph, static=True), places)
    if not names:
        return {}
    onnx_graph.expose(model, names)
    with cache.Scratch() as folder:
        path = onnx_graph.write(model, folder / "exposed.onnx")
        with export.declining("ONNX Runtime"):
            session = onnxruntime.InferenceSession(os.fspath(path), providers=["CPUExecutionProvider"])
        signature, wanted = OnnxModel(path).signature, [value.name for value in session.get_inputs()]

        def run(report: Callable[..., None]) -> None:
            for batch in plan.inputs:
                given = trees.tensors(batch if plan.model.kind == "onnx" else plan.placed(batch))
                signature.check({name: given[name] for name in wanted})
                feeds = {name: trees.as_array(given[name].contiguous()) for name in wanted}
                for name, values in zip(names, session.run(names, feeds), strict=True):
                    report(name, values)

        ranges = calibration.collect(run, method)
    return {place: ranges[name] for name in names for place in places[name]}


def quantise(plan: Plan, path: Path, *, symmetric: bool) -> None:
    """`symmetric` gives signed activations with no zero point, which TensorRT needs."""
    from onnxruntime import quantization as q
    from onnxruntime.quantization.calibrate import TensorsData
    from onnxruntime.quantization.onnx_quantizer import ONNXQuantizer

    model, static = _read(plan), plan.precision == "int8_calib"
    nodes = _selection(model.graph, plan.keep, static=static)
    if not nodes:
        onnx_graph.write(model, path)
        return
    q.quant_utils.add_infer_metadata(model)  # or it would copy the whole model twice, to infer the shapes again
    names, kinds = [node.name for node in nodes], sorted({node.op_type for node in nodes})
    narrow = not symmetric and saturates()
    _own_weights(model.graph, nodes)
    biases = []
    if static:
        ranges, places = calibration.ranges_for(plan, TABLE, measure), _places(model.graph)
        data = {}
        for name in _activations(nodes, places):
            found = next((ranges[place] for place in places[name] if place in ranges), None)
            if found is None:
                raise calibration.missing(places[name][0])
            data[name] = tuple(np.array(end, dtype=np.float32) for end in found)
        kernels = {node.input[1] for node in nodes if node.op_type == "Conv"}
        for tensor in (tensor for tensor in model.graph.initializer if tensor.name in kernels):
            rounded = _balanced(numpy_helper.to_array(tensor), 64 if narrow else 127)
            tensor.CopyFrom(numpy_helper.from_array(rounded, tensor.name))
        extra = {"OpTypesToExcludeOutputQuantization": ["Gemm", "MatMul"], "ActivationSymmetric": symmetric}
        extra["QuantizeBias"] = not symmetric
        activation = q.QuantType.QInt8 if symmetric else q.QuantType.QUInt8
        biases = [] if symmetric else _own_biases(model.graph, nodes)
        tensors = TensorsData(q.CalibrationMethod.MinMax, data)
        make = partial(
            q.QDQQuantizer, model, True, narrow, q.QuantType.QInt8, activation, tensors, names, [], kinds, extra
        )
    else:  # it rewrites each Gemm as a MatMul first
        names += [f"{name}_MatMul" for name in names]
        # Unsigned weights are slower but do not saturate, and a transformer cannot spare the eighth bit.
        # With a zero point, signed ones have the same levels, so the error does not depend on the processor.
        types = q.QuantType.QUInt8 if narrow else q.QuantType.QInt8, q.QuantType.QUInt8
        mode, extra = q.QuantizationMode.IntegerOps, {"WeightSymmetric": False}
        make = partial(ONNXQuantizer, model, True, False, mode, False, *types, None, names, [], ["MatMul"], extra)
    with export.declining("ONNX Runtime's quantiser"):
        quantiser = make()
        for product, bias in biases:
            quantiser.quantize_bias_tensor(product.name, bias, *product.input)
        quantiser.quantize_model()
        quantiser.model.topological_sort()
    onnx_graph.write(quantiser.model.model, path)


def _own_weights(graph: onnx.GraphProto, nodes: list[onnx.NodeProto]) -> None:
    """Copy a tied weight, which would otherwise be rounded for every reader, along the first one's channels."""
    weights, readers, uses = {tensor.name: tensor for tensor in graph.initializer}, _readers(graph), defaultdict(list)
    for node in (node for node in nodes if node.op_type in _WEIGHTED):
        uses[node.input[1], any(x.name == "transB" and x.i for x in node.attribute)].append(node)
    for (name, _), alike in uses.items():
        if readers[name] > len(alike):
            readers[name] -= len(alike)
            own = _add_weight(graph, weights[name], f"{alike[0].output[0]}_weight")
            for node in alike:
                node.input[1] = own


def _readers(graph: onnx.GraphProto) -> Counter[str]:
    return Counter(name for node in graph.node for name in onnx_graph.reads(node))


def _own_biases(graph: onnx.GraphProto, nodes: list[onnx.NodeProto]) -> list[tuple[onnx.NodeProto, str]]:
    """Each MatMul with the bias that is added to it, which is copied if shared, since its scale will be the MatMul's.

    ONNX Runtime fuses the two into a Gemm. With a float bias, that is several times slower than fp32.
    """
    weights, found = {tensor.name: tensor for tensor in graph.initializer}, []
    products = {node.output[0]: node for node in nodes if node.op_type == "MatMul"}
    readers = _readers(graph)
    for node in (node for node in graph.node if node.op_type == "Add"):
        for slot in (0, 1):
            product, bias = products.get(node.input[1 - slot]), weights.get(node.input[slot])
            if not product or not bias or list(bias.dims) != weights[product.input[1]].dims[1:]:
                continue
            if not np.isfinite(numpy_helper.to_array(bias)).all():  # a mask, which no integer can hold
                continue
            if readers[bias.name] > 1:
                readers[bias.name] -= 1
                node.input[slot] = _add_weight(graph, bias, f"{node.output[0]}_bias")
            found.append((product, node.input[slot]))
    return found


def _balanced(weight: np.ndarray, levels: int) -> np.ndarray:
    """A convolution's weight on its int8 grid, rounded so that the errors of each kernel and channel cancel.

    Neighbouring activations are alike and mostly positive, so it is the sum of the errors that reaches the output.
    """
    shaped = weight.reshape(*weight.shape[:2], -1)
    scale = np.maximum(np.abs(shaped).max((1, 2), keepdims=True), 1e-30) / levels
    exact = shaped / scale
    rounded = exact.round()
    for group in (shaped.shape[2], shaped[0].size):
        error = (exact - rounded).reshape(-1, group)
        excess = error.sum(1, keepdims=True).round()
        nearest_to_halfway = np.argsort(error * -np.sign(excess), axis=1)
        rows, ranks = np.nonzero(np.arange(group) < np.abs(excess))
        rounded.reshape(-1, group)[rows, nearest_to_halfway[rows, ranks]] += np.sign(excess[rows, 0])
    return (rounded.clip(-levels, levels) * scale).reshape(weight.shape)


def saturates() -> bool:
    """Without VNNI, x86 adds pairs of 8-bit products in 16 bits, which overflow unless weights keep to 7 bits."""
    return torch.backends.cpu.get_cpu_capability().startswith("AVX") and not torch.cpu._is_vnni_supported()
