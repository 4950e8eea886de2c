"""The steps of an ONNX file, on one input, are its nodes."""

import copy
import os
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper

from workbench import cache, trees
from workbench.backends import onnx_export, onnx_graph
from workbench.backends.plan import Plan
from workbench.diagnosis.level import Level, Piece, Step, Values, line_in
from workbench.inputs.arguments import Sample
from workbench.loaders.onnx_file import ONNX_TYPES, OnnxModel
from workbench.trials.verdict import Verdict


class NodeLevel(Level):
    def __init__(self, model: OnnxModel, sample: Sample, judge: Callable[[Any], Verdict]) -> None:
        self.judge, self.label, self.file = judge, sample.label, model
        self.proto = onnx_graph.read(onnx_export.exported(Plan(model, [sample.inputs])))
        graph = self.proto.graph
        weights = {x.name: torch.tensor(numpy_helper.to_array(x)) for x in graph.initializer if x.data_type == x.FLOAT}
        # The weights are written once; every variant of the graph refers to that file.
        self._folder = cache.Scratch()
        onnx_graph.write(self.proto, self._folder.path / "weights.onnx")
        self.constants = onnx_graph.constants(graph)
        given = trees.tensors(sample.inputs)
        self.feeds = {name: trees.as_array(given[name].contiguous()) for name in model.input_names}
        self.nodes = {node.name: node for node in graph.node if not self.constants.issuperset(node.output)}
        names = [name for node in self.nodes.values() for name in node.output if name]
        arrays = self.feeds | dict(zip(names, self._run(list(self.nodes.values()), self.feeds, names), strict=True))
        self.values = [
            {name: trees.as_tensor(x) for name, x in arrays.items() if isinstance(x, np.ndarray) and x.dtype != object}
        ]
        self.steps = []
        for node in self.nodes.values():
            reads, keys = [x for x in onnx_graph.reads(node) if x in arrays], [x for x in node.output if x]
            if all(name in self.values[0] for name in reads + keys):  # sequences cannot be cut at
                trace = next((x.value for x in node.metadata_props if x.key == "pkg.torch.onnx.stack_trace"), "")
                own = [weights[name] for name in node.input if name in weights]
                self.steps.append(Step(node.name, node.op_type, keys, line_in(trace), reads, own))

    def _write(
        self, nodes: list[onnx.NodeProto], inputs: list[onnx.ValueInfoProto], outputs: list[onnx.ValueInfoProto]
    ) -> Path:
        needed = {name for node in nodes for name in onnx_graph.reads(node)} | {value.name for value in outputs}
        needed -= {name for node in nodes for name in node.output}
        for node in reversed(self.proto.graph.node):
            if node.name not in self.nodes and needed.intersection(node.output):  # it makes a constant
                nodes, needed = [node, *nodes], needed | set(onnx_graph.reads(node))
        weights = [tensor for tensor in self.proto.graph.initializer if tensor.name in needed]
        graph = helper.make_graph(nodes, "piece", inputs, outputs, weights)
        model = helper.make_model(graph, opset_imports=self.proto.opset_import, functions=self.proto.functions)
        model.ir_version, path = max(4, self.proto.ir_version), self._folder.path / f"{uuid.uuid4().hex}.onnx"
        path.write_bytes(model.SerializeToString())
        return path

    def _run(self, nodes: list[onnx.NodeProto], feeds: dict[str, np.ndarray], names: list[str]) -> list[Any]:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.add_session_config_entry("session.disable_prepacking", "1")
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), None)
            for name, x in feeds.items()
        ]
        path = self._write(nodes, inputs, [onnx.ValueInfoProto(name=name) for name in names])
        return onnxruntime.InferenceSession(os.fspath(path), options, ["CPUExecutionProvider"]).run(names, feeds)

    def piece(self, groups: list[list[Step]], *, expose: bool = False) -> Piece:
        values, nodes, inputs, outputs = self.values[0], [], {}, []
        for group in groups:
            inside = {key for step in group for key in step.keys}
            read_outside = {name for step in self.steps if step not in group for name in step.reads}
            read_inside = {name for step in group for name in step.reads}
            outputs += [
                x
                for step in group
                for x in step.keys
                if expose or x in read_outside or x not in read_inside or x in self.file.output_names
            ]
            for step in group:
                nodes.append(copy.deepcopy(self.nodes[step.layer]))
                for inner in onnx_graph.nested(nodes[-1]):
                    for slot, name in enumerate(inner.input):
                        if name in step.reads and name not in inside:
                            inner.input[slot] = f"{name}_given"
                            inputs[f"{name}_given"] = values[name]

        def declare(name: str, tensor: torch.Tensor, shape: Any) -> onnx.ValueInfoProto:
            return helper.make_tensor_value_info(name, ONNX_TYPES[tensor.dtype], shape)

        declared = [declare(name, tensor, tensor.shape) for name, tensor in inputs.items()]
        model = OnnxModel(self._write(nodes, declared, [declare(name, values[name], None) for name in outputs]))
        model.keep_alive = self._folder
        return Piece(model, [Sample(self.label, inputs)], [{name: values[name] for name in outputs}])

    def effect(self, got: list[Values]) -> Verdict:
        """Only what lies downstream of the new values is run again."""
        values = self.values[0] | {name: x.to(self.values[0][name].dtype) for name, x in got[0].items()}
        changed, nodes = set(got[0]), []
        for node in self.nodes.values():
            recorded = all(name in values for name in node.output if name)
            if not recorded or changed.intersection(onnx_graph.reads(node)) and not got[0].keys() & set(node.output):
                nodes.append(node)
                changed.update(node.output)
        made = {name for node in nodes for name in node.output}
        wanted = {name for node in nodes for name in onnx_graph.reads(node)} | set(self.file.output_names)
        feeds = {name: trees.as_array(values[name].contiguous()) for name in wanted - made if name in values}
        try:
            outputs = self._run(nodes, feeds, self.file.output_names)
        except Exception as error:  # the wrong value broke the model outright
            return Verdict(str(error), float("inf"))
        return self.judge(self.file.signature.unflatten(trees.from_numpy(outputs)))
