"""The steps of a torch module, on one input, are the operators of its exported graph."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from workbench.backends.graph import Graph, Step, Values
from workbench.backends.torch_conversion import export
from workbench.core import trees
from workbench.core.recipe import ROOT
from workbench.core.torch_compat import is_dtype_assertion
from workbench.diagnosis.steps import Piece, Steps, in_place_of, line_in
from workbench.inputs.arguments import Sample
from workbench.judging.numeric import Deviation
from workbench.loaders.model import Model
from workbench.loaders.python import TorchModel
from workbench.recipes.plan import Plan
from workbench.workloads.tensors.calls import seed


class _Run(fx.Interpreter):
    def __init__(self, module: fx.GraphModule, replacements: Values) -> None:
        super().__init__(module, garbage_collect_values=False)
        self.replacements = replacements

    def run_node(self, node: fx.Node) -> Any:
        value = super().run_node(node)
        if node.name not in self.replacements:
            return value
        pairs = zip(trees.tensors(self.replacements[node.name]).values(), trees.tensors(value).values(), strict=True)
        return trees.with_tensors(value, [in_place_of(old, new) for new, old in pairs])


class OperatorSteps(Steps, Graph):
    def __init__(self, model: Model, sample: Sample, judge: Callable[[Any], Deviation]) -> None:
        program, self.signature = export.program(Plan(model, [sample.inputs]).unconverted())
        # The graph is made functional, so that no recorded value is changed in place afterwards.
        self.module: Any = program.run_decompositions({}).module(check_guards=False)
        self.judge, self.label = judge, sample.label
        self._given = [x.contiguous() for x in trees.tensors(trees.cast(sample.inputs, torch.float32)).values()]
        graph = self.module.graph
        for node in reversed(graph.nodes):
            if node.target == torch.ops.aten.copy_.default or is_dtype_assertion(node.target):
                node.replace_all_uses_with(node.args[1] if node.users else node)
                graph.erase_node(node)
        placeholders = [node.name for node in graph.nodes if node.op == "placeholder"]
        self.inputs = dict(zip(trees.tensors(sample.inputs), placeholders, strict=False))
        self.nodes: dict[str, fx.Node] = {node.name: node for node in graph.nodes}
        self.values = [self.rerun({})[0]]
        self.steps = [self._step(node, model) for node in graph.nodes if self._computes(node)]

    def _computes(self, node: fx.Node) -> bool:
        return node.op == "call_function" and bool(trees.tensors(self.values[0][node.name]))

    def _step(self, node: fx.Node, model: Model) -> Step:
        paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
        layer = export.module_path(paths[-1]) if paths else ""
        layer = layer or (ROOT if model.is_python else node.name)
        name = (
            "getitem" if node.target is operator.getitem else str(getattr(node.target, "overloadpacket", node.target))
        )
        weights = [self.values[0][x.name] for x in node.all_input_nodes if x.op == "get_attr"]
        reads = [x.name for x in node.all_input_nodes if x.op != "get_attr"]
        source = line_in(node.meta.get("stack_trace") or "")
        return Step(layer, name, [node.name], source, reads, [x for x in weights if isinstance(x, torch.Tensor)])

    def rerun(self, given: Values, steps: list[Step] | None = None) -> tuple[Values, Any]:
        seed(0)
        run = _Run(self.module, given)
        with torch.no_grad():
            outputs = run.run(*self._given, enable_io_processing=False)
        return {node.name: x for node, x in run.env.items()}, self.signature.unflatten(export.as_list(outputs))

    def piece(self, groups: list[list[Step]]) -> Piece:
        graph, holder, values = fx.Graph(), torch.nn.Module(), self.values[0]
        inputs: dict[str, torch.Tensor] = {}
        outputs = {}

        def feed(tensor: torch.Tensor) -> fx.Node:
            inputs[name := f"input_{len(inputs)}"] = tensor.contiguous()
            with graph.inserting_before(next((x for x in graph.nodes if x.op != "placeholder"), None)):
                return graph.placeholder(name)

        def outside(node: fx.Node) -> Any:
            value = values[node.name]
            if node.op != "get_attr":
                return trees.map_tensors(feed, value)
            if isinstance(value, torch.Tensor):
                holder.register_buffer(node.name, value.detach())
            else:
                setattr(holder, node.name, value)
            return graph.get_attr(node.name)

        for group in groups:
            inside, copies = [self.nodes[step.keys[0]] for step in group], dict[fx.Node, Any]()
            for node in inside:
                copies |= {x: outside(x) for x in node.all_input_nodes if x not in copies}
                copies[node] = graph.node_copy(node, copies.__getitem__)
                copies[node].meta = {}
                if not node.users or not set(inside).issuperset(node.users):
                    outputs[node.name] = copies[node]
        graph.output(outputs)
        model = TorchModel(fx.GraphModule(holder, graph).eval(), groups[0][-1].layer)
        return Piece(model, [Sample(self.label, dict(inputs))], [{key: values[key] for key in outputs}])

    def effect(self, got: list[Values]) -> Deviation:
        try:
            outputs = self.rerun(got[0])[1]
        except Exception as error:  # the wrong value broke the model outright
            return Deviation(str(error), float("inf"))
        return self.judge(outputs)
