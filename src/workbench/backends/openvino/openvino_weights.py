"""8-bit and 4-bit weights for OpenVINO, with NNCF."""

import math
import os
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

from workbench.backends.onnx_conversion import onnx_graph, onnx_weights
from workbench.core import cache
from workbench.core.signature import METADATA_KEY
from workbench.loaders.onnx_file import OnnxModel
from workbench.recipes.plan import Plan

_FORMATS = {"u8": "int8", "i8": "int8", "u4": "int4", "i4": "int4", "nf4": "int4", "f4e2m1": "int4"}
_FORMATS |= {"f8e4m3": "fp8", "f8e5m2": "fp8"}
_HALVES = ("f16", "bf16")
_WEIGHTED = ("MatMul", "Convolution", "GroupConvolution", "ConvolutionBackpropData", "LSTMSequence", "GRUSequence")


def quantise(plan: Plan, path: Path, openvino: Any) -> None:
    with mock.patch.dict(os.environ, NNCF_CI="1"):  # This switches NNCF's telemetry off.
        import nncf

    graph, chosen = onnx_weights.products(plan)
    formats = {node.inputs[1].name: found for node, found in chosen.items() if node.inputs[1]}
    with cache.Scratch() as folder:
        file = OnnxModel(onnx_graph.write(graph, folder / "model.onnx"))
        model = openvino.Core().read_model(os.fspath(file.path))
        for found in dict.fromkeys(formats.values()):
            readers = (node for node in model.get_ops() if node.get_type_name() in (*_WEIGHTED, "Gather"))
            others = [x.get_friendly_name() for x in readers if formats.get(_weight(x).get_friendly_name()) != found]
            settings = {"mode": nncf.CompressWeightsMode.INT8_ASYM}
            if found.group:
                settings = {"mode": nncf.CompressWeightsMode.INT4_ASYM, "group_size": found.group, "all_layers": True}
            model = nncf.compress_weights(model, ignored_scope=nncf.IgnoredScope(others, validate=False), **settings)
        model.set_rt_info(replace(file.signature, precision=plan.precision).to_json(), METADATA_KEY)
        openvino.save_model(model, os.fspath(path), compress_to_fp16=False)


def _weight(node: Any, operand: int = 1) -> Any:
    """Return what a product's operand is made from, before any unpacking."""
    source = node.input_value(operand).get_node()
    while source.get_type_name() in ("Convert", "Multiply", "Subtract", "Reshape", "Transpose"):
        source = source.input_value(0).get_node()
    return source


def _experts(product: Any) -> Any:
    """Return the stack of matrices from which a mixture of experts picks an operand of this product; otherwise None."""
    for source in (_weight(product, 0), _weight(product, 1)):
        if source.get_type_name() in ("Gather", "GatherND"):
            stack = _weight(source, 0)
            if stack.get_type_name() == "Constant" and len(stack.get_output_shape(0)) == 3:
                return stack
    return None


def has_integer_operand(product: Any) -> bool:
    sources = _weight(product, 0), _weight(product, 1)
    return any(
        x.get_type_name() == "FakeQuantize" or x.get_output_element_type(0).get_type_name() in ("u8", "i8")
        for x in sources
    )


def has_half_activations(model: Any) -> bool:
    """Say whether any tensor that depends on the inputs is fp16 or bf16. Compressed weights do not count."""
    varying: set[str] = set()
    for node in model.get_ordered_ops():
        if node.get_type_name() == "Parameter" or any(x.get_node().get_name() in varying for x in node.input_values()):
            varying.add(node.get_name())
            if any(port.get_element_type().get_type_name() in _HALVES for port in node.outputs()):
                return True
    return False


def count_weights(model: Any) -> Counter[str]:
    """Count the weights of the convolutions and matrix products, by format; "" is any float."""
    counts = Counter[str]()
    for source in (_experts(node) or _weight(node) for node in model.get_ops() if node.get_type_name() in _WEIGHTED):
        if source.get_type_name() == "Constant":
            port = source.output(0)
            counts[_FORMATS.get(port.get_element_type().get_type_name(), "")] += math.prod(port.get_shape())
    return counts
