"""From the kernels that a runtime made of an ONNX graph, back to the layers of the model."""

import ast
import re
from dataclasses import dataclass

import onnx_ir as ir

from workbench.backends.engines.profiling import plumbing
from workbench.backends.onnx_conversion import onnx_export, onnx_graph
from workbench.backends.torch_conversion.export import module_path
from workbench.core.recipe import ROOT
from workbench.loaders.onnx_file import OnnxModel
from workbench.recipes.plan import Plan

_PRODUCTS = {"Conv": "Conv", "MatMul": "MatMul|Gemm|FullyConnected", "Gemm": "MatMul|Gemm|FullyConnected"}


@dataclass
class Kernel:
    name: str
    operator: str
    traces: list[str]  # names that may come from the graph's nodes or tensors, perhaps with something appended


def source_of(plan: Plan, file: OnnxModel | None) -> ir.Graph:
    """Return the engine's own file, or the one that it was quantised from, whose nodes still know their modules."""
    return onnx_graph.read(
        file if file and not plan.target.quantised else onnx_export.exported(plan.unconverted())
    ).graph


def layers_of(kernels: list[Kernel], graph: ir.Graph) -> dict[str, tuple[str, ...]]:
    """Return each kernel's layers, by its name. A node that no kernel names was fused into a neighbour."""
    constants = onnx_graph.constants(graph)
    nodes = [node for node in graph if not constants.issuperset(node.outputs)]
    by_name = {str(name): node for node in nodes for name in (node.name, *(x.name for x in node.outputs))}
    working = [kernel for kernel in kernels if not plumbing(kernel.operator)]
    named = {x.name: [node for trace in x.traces if (node := _named(trace, by_name))] for x in working}
    runs_in: dict[ir.Node, str] = {}
    for kernel in working:
        runs_in |= {node: kernel.name for node in named[kernel.name] if node not in runs_in}
    for kernel in working:  # a fused kernel is named after its last node
        waiting = named[kernel.name][:]
        for node in waiting:
            if node.op_type not in kernel.operator and not re.search(
                _PRODUCTS.get(node.op_type, "^$"), kernel.operator
            ):
                earlier = [x for x in node.predecessors() if x not in runs_in and str(x.name) in by_name]
                runs_in |= dict.fromkeys(earlier, kernel.name)
                waiting += earlier
    for node in (node for node in nodes if node not in runs_in):  # or after its first
        if earlier := [x for x in node.predecessors() if x in runs_in]:
            runs_in[node] = runs_in[max(earlier, key=nodes.index)]
    found = {}
    for kernel in kernels:
        members = [node for node in nodes if runs_in.get(node) == kernel.name] or named.get(kernel.name, [])
        found[kernel.name] = plumbing(kernel.operator) or _innermost(members) or (onnx_graph.module_in(kernel.name),)
    return found


def _named(trace: str, by_name: dict[str, ir.Node]) -> ir.Node | None:
    """Return the node with the longest name that the trace starts with."""
    ends = [len(trace), *(found.start() for found in reversed(list(re.finditer(r"[_/:]\D", trace))))]
    return next((by_name[trace[:end]] for end in ends if trace[:end] in by_name), None)


def _innermost(nodes: list[ir.Node]) -> tuple[str, ...]:
    paths = list(dict.fromkeys(path for node in nodes for path in _module_paths(node)))
    inner = [path for path in paths if path and not any(other.startswith(f"{path}.") for other in paths)]
    return (ROOT,) if paths and not inner else tuple(inner)


def _module_paths(node: ir.Node) -> list[str]:
    """The exporter folds a batch norm into its convolution, which then shows only in the name of the weight."""
    if (owner := onnx_graph.owner(node)) is None:
        return [onnx_graph.module_in(str(node.name))]
    may_be_folded = node.op_type == "Conv" or (node.op_type in _PRODUCTS and "BatchNorm" in str(node.metadata_props))
    weight = node.inputs[1] if may_be_folded else None
    if not weight or not (name := str(weight.name)).endswith(".weight"):
        return [owner]
    is_wrapped = ast.literal_eval(node.metadata_props["pkg.torch.onnx.name_scopes"])[1:2] == ["model"]
    return [(module_path(name) if is_wrapped else name).removesuffix(".weight"), owner]
