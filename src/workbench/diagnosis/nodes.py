"""The steps of an ONNX file, on one input, are its nodes."""

import os
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from workbench.backends.graph import Graph, Step, Values
from workbench.backends.onnx_conversion import onnx_export, onnx_graph, onnx_rounding, onnx_types
from workbench.backends.onnxruntime.onnx_profile import CPU
from workbench.core import cache, trees
from workbench.diagnosis.steps import Piece, Steps, line_in
from workbench.inputs.arguments import Sample
from workbench.judging.numeric import Deviation
from workbench.loaders.onnx_file import ONNX_TYPES, TORCH_TYPES, OnnxModel
from workbench.recipes.plan import Plan

_HALVES = (torch.float16, torch.bfloat16)
_WEIGHT_TYPES = (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.INT8, ir.DataType.UINT8)


class NodeSteps(Steps, Graph):
    def __init__(self, model: OnnxModel, sample: Sample, judge: Callable[[Any], Deviation]) -> None:
        model = model.with_fixed_draws(model) if model.fixes_draws else model
        self.judge, self.label, self.file = judge, sample.label, model
        # The weights are written once; every piece of the graph refers to that file.
        self._folder = cache.Scratch()
        read = onnx_types.read if model.holds_halves else onnx_graph.read
        source = read(onnx_export.exported(Plan(model, [sample.inputs])))
        self._model = self._as_declared = ir.load(onnx_graph.write(source, self._folder.path / "weights.onnx"))
        given = trees.tensors(sample.inputs)
        if model.holds_halves:  # its true values are those of fp32, and only the pieces keep the half types
            onnx_rounding.widen(source)
            self._model = ir.load(onnx_graph.write(source, self._folder.path / "widened.onnx"))
            given = {name: x.float() if x.dtype in _HALVES else x for name, x in given.items()}
        constants = onnx_graph.constants(self._model.graph)
        self.nodes = {str(node.name): node for node in self._model.graph if not constants.issuperset(node.outputs)}
        inputs = {name: given[name].contiguous() for name in model.input_names}
        self.inputs = {name: name for name in inputs}
        self._last: tuple[Any, Any] = None, None  # the nodes and outputs of the last run, and its session
        self.values = [
            inputs | self._run(list(self.nodes), inputs, [x for n in self.nodes.values() for x in _output_names(n)])
        ]
        self.steps = []
        for name, node in self.nodes.items():
            reads = [str(value.name) for value in onnx_graph.reads(node) if value not in constants]
            if all(key in self.values[0] for key in reads + _output_names(node)):  # sequences cannot be cut at
                source_line = line_in(node.metadata_props.get("pkg.torch.onnx.stack_trace", ""))
                own = [x for value in node.inputs if value in constants for x in _stored(value)]
                self.steps.append(Step(name, node.op_type, _output_names(node), source_line, reads, own))

    def _cut_out(
        self, source: ir.Model, groups: list[list[str]], values: Values, outputs: list[str]
    ) -> tuple[Path, Values]:
        """Write a file with these nodes, and return it with its inputs, which are taken from `values`."""
        graph = source.graph.clone()
        nodes, inputs, feeds = {node.name: node for node in graph}, dict[str, ir.Value](), {}
        for group in groups:
            inside = {key for name in group for key in _output_names(nodes[name])}
            for node in (inner for name in group for inner in onnx_graph.nested(nodes[name])):
                for slot, read in enumerate(node.inputs):
                    if read and read.name in values and read.name not in inside:
                        tensor = feeds[name := f"{read.name}_given"] = _in_type_of(read, values[read.name])
                        node.replace_input_with(slot, inputs.setdefault(name, _declared(name, tensor)))
        graph.inputs.extend(inputs.values())
        piece = ir.convenience.extract(graph, list(inputs.values()), outputs)
        for value in (value for node in piece for value in node.outputs):
            value.shape = None  # a file may declare a wrong one
            if value.name in values and value.dtype not in onnx_types.HALVES:
                value.type = ir.TensorType(ir.DataType(ONNX_TYPES[values[value.name].dtype]))
        path, functions = self._folder.path / f"{uuid.uuid4().hex}.onnx", list(source.functions.values())
        ir.save(ir.Model(piece, ir_version=max(4, source.ir_version), functions=functions), path)
        return path, feeds

    def _run(self, nodes: list[str], values: Values, outputs: list[str]) -> Values:
        """Run the nodes with no optimisation, and return those of `outputs` that are tensors."""
        import onnxruntime

        if not outputs:
            return {}
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.add_session_config_entry("session.disable_prepacking", "1")
        if self._last[0] != (nodes, outputs):
            path, _ = self._cut_out(self._model, [nodes], values, outputs)
            self._last = (nodes, outputs), onnxruntime.InferenceSession(os.fspath(path), options, [CPU])
        feeds = {port.name: values[port.name.removesuffix("_given")] for port in self._last[1].get_inputs()}
        arrays = self._last[1].run(outputs, {name: trees.as_array(x.contiguous()) for name, x in feeds.items()})
        pairs = zip(outputs, arrays, strict=True)
        return {name: trees.as_tensor(x) for name, x in pairs if isinstance(x, np.ndarray) and x.dtype != object}

    def piece(self, groups: list[list[Step]], *, expose: bool = False) -> Piece:
        values, outputs = self.values[0], []
        for group in groups:
            needed = {name for step in self.steps if step not in group for name in step.reads}
            needed.update(self.file.output_names)
            read_inside = {name for step in group for name in step.reads}
            outputs += [x for step in group for x in step.keys if expose or x in needed or x not in read_inside]
        layers = [[step.layer for step in group] for group in groups]
        path, inputs = self._cut_out(self._as_declared, layers, values, outputs)
        model = OnnxModel(path)
        model.keep_alive, model.is_piece = self._folder, True
        return Piece(model, [Sample(self.label, inputs)], [{name: values[name] for name in outputs}])

    def _downstream(self, given: Values) -> tuple[Values, list[str]]:
        """Return the values with these in place, and the nodes that must then run again."""
        values = self.values[0] | {name: x.to(self.values[0][name].dtype) for name, x in given.items()}
        changed, nodes = set(given), []
        for name, node in self.nodes.items():
            made, reads = _output_names(node), (value.name for value in onnx_graph.reads(node))
            if not all(key in values for key in made) or (changed.intersection(reads) and not given.keys() & made):
                nodes.append(name)
                changed.update(made)
        return values, nodes

    def _outputs(self, values: Values) -> Any:
        return self.file.signature.unflatten(values[name] for name in self.file.output_names)

    def _constant_outputs(self) -> list[str]:
        return [name for name in self.file.output_names if name not in self.values[0]]

    def rerun(self, given: Values, steps: list[Step] | None = None) -> tuple[Values, Any]:
        values, nodes = self._downstream(given)
        nodes = nodes if steps is None else [step.layer for step in steps if step.layer in nodes]
        made = [key for name in nodes for key in _output_names(self.nodes[name]) if key in values]
        values |= self._run(nodes, values, made + self._constant_outputs())
        return values, self._outputs(values)

    def effect(self, got: list[Values]) -> Deviation:
        values, nodes = self._downstream(got[0])
        made = {key for name in nodes for key in _output_names(self.nodes[name])}
        try:
            values |= self._run(nodes, values, [x for x in self.file.output_names if x in made or x not in values])
        except Exception as error:  # the wrong value broke the model outright
            return Deviation(str(error), float("inf"))
        return self.judge(self._outputs(values))


def _stored(value: ir.Value | None) -> list[torch.Tensor]:
    """Return the weights that a constant is made from."""
    if value is not None and (tensor := ir.convenience.get_const_tensor(value)) is not None:
        return [torch.tensor(tensor.numpy())] if tensor.dtype in _WEIGHT_TYPES else []
    node = value and value.producer()
    return [weight for read in (node.inputs if node else ()) for weight in _stored(read)]


def _output_names(node: ir.Node) -> list[str]:
    return [value.name for value in node.outputs if value.name]


def _in_type_of(value: ir.Value, tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(TORCH_TYPES[value.dtype]) if value.dtype and value.dtype in onnx_types.HALVES else tensor


def _declared(name: str, tensor: torch.Tensor) -> ir.Value:
    return ir.val(name, ir.DataType(ONNX_TYPES[tensor.dtype]), tuple(tensor.shape))
