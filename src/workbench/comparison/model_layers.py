"""List a model's layers, with the line that calls each and the format of its weights. Nothing is run or copied."""

import dis
import functools
import inspect
import os
import re
from collections.abc import Iterator
from pathlib import Path

import onnx_ir as ir
import torch
from torch import nn

from workbench.backends.base import Backend
from workbench.backends.onnx_conversion import onnx_graph
from workbench.backends.onnx_conversion.weight_uses import weight_uses
from workbench.backends.stored_formats import format_and_bytes
from workbench.core import source_lines
from workbench.core.precisions import BF16, FP16, FP32, precision_of
from workbench.core.recipe import ROOT, Recipe
from workbench.loaders.model import Model
from workbench.loaders.onnx_file import OnnxModel
from workbench.loaders.python import FunctionModule, TorchModel
from workbench.recipes.torch_source import TorchSource
from workbench.recipes.weight_formats import WeightLayer
from workbench.reports.model_layer import ModelLayer

_TORCH = str(Path(torch.__file__).parent) + os.sep
_STORED_AS = {
    ir.DataType.FLOAT: FP32.name,
    ir.DataType.FLOAT16: FP16.name,
    ir.DataType.BFLOAT16: BF16.name,
    ir.DataType.INT8: "int8",
    ir.DataType.UINT8: "int8",
    ir.DataType.INT4: "int4_weights",
    ir.DataType.UINT4: "int4_weights",
}


def model_layers(model: Model, recipe: Recipe, backend: Backend) -> list[ModelLayer]:
    """Return the modules of a torch model or the nodes of an ONNX file. For any other model, the list is empty."""
    if isinstance(model, TorchModel):
        root = model.source if isinstance(model.source, nn.Module) else FunctionModule(model.source)
        return list(_modules(root, model, recipe if recipe.target.converts else Recipe(FP32.name), backend))
    if isinstance(model, OnnxModel) and not model.obstacle:
        converts = recipe.target.converts and recipe.target.repairable and not precision_of(model.holds).reduced
        return list(_nodes(onnx_graph.read(model, typed=False).graph, recipe if converts else None, backend))
    return []


def _modules(root: nn.Module, model: Model, recipe: Recipe, backend: Backend) -> Iterator[ModelLayer]:
    matrices = {name: layer for layer in TorchSource(root, model.call).layers for name in layer.names}
    modules, sources = dict(root.named_modules()), dict[str, str]()
    for path, module in modules.items():
        parent, _, attribute = path.rpartition(".")
        # An item of a container is called where the container is.
        called_at = _first_uses(type(modules[parent])).get(attribute) or sources[parent] if path else ""
        sources[path] = called_at or _first_uses(type(module)).get("", "")
        layer = ModelLayer(path or ROOT, parent, type(module).__name__, source_lines.quoted(sources[path]))
        if matrix := matrices.get(layer.name):
            layer.format, size = format_and_bytes(matrix, recipe, backend)
            layer.size_mb = size / 1e6 if matrix.name == layer.name else 0.0  # A tied weight counts once.
        elif count := sum(weight.numel() for weight in module.parameters(recurse=False)):
            layer.format, layer.size_mb = _other_weights(count, recipe, layer.name)
        yield layer


def _other_weights(count: int, recipe: Recipe, *names: str) -> tuple[str, float]:
    """Return the format and megabytes of weights that are no matrix, such as a norm's. They are never quantised."""
    stored = recipe.target if recipe.target.half and not recipe.keeps_in_fp32(*names) else FP32
    return stored.name, count * stored.bits / 8e6


def _first_uses(kind: type) -> dict[str, str]:
    """Return the `file:line` at which `forward`, or else another method, first reads each attribute.

    The empty name has the line that defines `forward`.
    """
    methods = {name: x for base in reversed(kind.__mro__) for name, x in vars(base).items() if inspect.isfunction(x)}
    names = ["forward", *(name for name in methods if "forward" in name or not name.startswith(("_", "get_", "set_")))]
    return _first_uses_in(tuple(inspect.unwrap(methods[name]) for name in dict.fromkeys(names) if name in methods))


@functools.lru_cache(256)
def _first_uses_in(methods: tuple[object, ...]) -> dict[str, str]:
    found: dict[str, str] = {}
    for method in methods:
        if not inspect.isfunction(method) or (code := method.__code__).co_filename.startswith(_TORCH):
            continue
        if method is methods[0]:
            found[""] = f"{code.co_filename}:{code.co_firstlineno}"
        for step in dis.get_instructions(code):
            if step.opname in ("LOAD_ATTR", "LOAD_METHOD") and step.positions:
                found.setdefault(step.argval, f"{code.co_filename}:{step.positions.lineno}")
    return found


def _nodes(graph: ir.Graph, recipe: Recipe | None, backend: Backend) -> Iterator[ModelLayer]:
    """Without a recipe, the weights stay as they are stored."""
    constants, counted = onnx_graph.constants(graph), set[ir.Value]()
    roles = {use.node: use.role for use in weight_uses(graph) if use.role} if recipe else {}
    for node in (node for node in graph if not constants.issuperset(node.outputs)):
        if not node.name or re.fullmatch(r"node_\w+_\d+", node.name) and not node.metadata_props:
            node.name = f"{node.op_type}:{node.outputs[0].name}"  # as `onnx_graph.read` names it for a build
        names = onnx_graph.layer_names(node)
        parent = "" if names[0] in (ROOT, node.name) else names[0]
        layer = ModelLayer(str(node.name), parent, node.op_type, _traced_line(node))
        stored = {x: x.const_value for read in node.inputs if read in constants for x in _weights(read)}
        if weights := [x for x in stored.values() if x is not None and x.size > 1 and x.dtype in _STORED_AS]:
            largest = max(weights, key=lambda x: x.size)
            layer.format, layer.size_mb = _STORED_AS[largest.dtype], sum(x.nbytes for x in weights) / 1e6
            if node.op_type == "MatMulNBits" and node.attributes.get_int("bits") == 4:
                layer.format = _STORED_AS[ir.DataType.INT4]
            if recipe and (role := roles.get(node)):
                rows = int(largest.shape.numpy()[0])
                matrix = WeightLayer(names, role, rows, largest.size // rows)
                layer.format, size = format_and_bytes(matrix, recipe, backend)
                layer.size_mb = size / 1e6
            elif recipe:
                layer.format, layer.size_mb = _other_weights(sum(x.size for x in weights), recipe, *names)
            if counted.issuperset(stored):
                layer.size_mb = 0.0
            counted.update(stored)
        yield layer


def _weights(constant: ir.Value | None) -> Iterator[ir.Value]:
    """Yield the initializers that a constant is made from, as by a Transpose or a DequantizeLinear."""
    if constant and constant.is_initializer():
        yield constant
    elif constant and (node := constant.producer()):
        for read in node.inputs:
            yield from _weights(read)


def _traced_line(node: ir.Node) -> str:
    """Return the innermost line outside torch in the stack trace that the exporter left, with its text."""
    trace = node.metadata_props.get("pkg.torch.onnx.stack_trace", "")
    frames = re.findall(r'File "(.*?)", line (\d+).*\n\s*(.*)', trace)
    lines = [
        f"{code}  [{Path(file).name}:{number}]"
        for file, number, code in frames
        if not re.search(r"(^|/)(torch|workbench/backends)/|<eval_with_key>", file)
    ]
    return source_lines.quoted(lines[-1]) if lines else ""
