"""The places where an ONNX graph reads a float weight, with each weight seen as a matrix."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import LiftConstantsToInitializersPass, RemoveInitializersFromInputsPass

from workbench.backends.onnx_conversion import onnx_export, onnx_graph, onnx_types
from workbench.recipes.plan import Plan
from workbench.recipes.weight_formats import Role

_OPSET, _IR_VERSION = 13, 7  # the first that can cast from bf16


@dataclass(frozen=True, eq=False)
class WeightUse:
    node: ir.Node
    slot: int
    stored: ir.Value  # the initializer, which a product may read through a Transpose
    role: Role | None  # None for a node that is no plain product, convolution or lookup
    transposed: bool = False  # it is stored as [inputs, outputs]

    def matrix(self) -> np.ndarray:
        """Return the weight as [rows, columns], without copying it."""
        assert self.stored.const_value is not None
        array = self.stored.const_value.numpy()
        return array.T if self.transposed else array.reshape(len(array), -1)


def float_model(plan: Plan) -> ir.Model:
    """Read the one cached graph that all recipes start from. Every weight in it is an initializer."""
    model = onnx_types.read(onnx_export.exported(plan.unconverted()), opset=_OPSET)
    model.ir_version = max(model.ir_version, _IR_VERSION)
    RemoveInitializersFromInputsPass()(model)
    return LiftConstantsToInitializersPass(size_limit=0)(model).model


def weight_uses(graph: ir.Graph) -> list[WeightUse]:
    """Return the uses in the order of their nodes, with those inside branches and loops."""
    products = {node: use for node in graph.all_nodes() if (use := _as_product(node))}
    uses = []
    for node in graph.all_nodes():
        if node in products:
            uses.append(products[node])
        elif node.op_type != "Transpose" or not all(x in products for x in node.outputs[0].consumers()):
            stored = {slot: value for slot, value in enumerate(node.inputs) if value and _is_a_weight(value)}
            uses += [WeightUse(node, slot, value, _role(node, slot, value)) for slot, value in stored.items()]
    return uses


def _rank(value: ir.Value) -> int:
    tensor = onnx_graph.weight(value)
    return len(tensor.shape) if tensor is not None and tensor.dtype == ir.DataType.FLOAT and tensor.size else 0


def _is_a_weight(value: ir.Value) -> bool:
    return _rank(value) >= 2


def _role(node: ir.Node, slot: int, value: ir.Value) -> Role | None:
    if (node.domain, node.op_type, slot) == ("", "Conv", 1):
        return Role.CONVOLUTION
    is_lookup = (node.domain, node.op_type, slot) == ("", "Gather", 0) and not node.attributes.get_int("axis")
    return Role.EMBEDDING if is_lookup and _rank(value) == 2 else None


def _as_product(node: ir.Node) -> WeightUse | None:
    """A tied head reads the embedding table through a Transpose."""
    if node.domain or node.op_type not in ("MatMul", "Gemm") or onnx_graph.weight(node.inputs[0]):
        return None
    if node.attributes.get_int("transA") or any(node.attributes.get_float(x, 1) != 1 for x in ("alpha", "beta")):
        return None
    value, transposed = node.inputs[1], not node.attributes.get_int("transB")
    if value and (source := value.producer()) and source.op_type == "Transpose":
        value, transposed = source.inputs[0], transposed ^ (list(source.attributes.get_ints("perm", (1, 0))) == [1, 0])
    return WeightUse(node, 1, value, Role.LINEAR, transposed) if value and _rank(value) == 2 else None
