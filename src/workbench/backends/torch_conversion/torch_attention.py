"""Give the attention calls of a traced graph the arguments that torch's fused kernels take.

Those kernels need four dimensions, and a last axis of stride 1 in every operand. The fastest takes no mask at all.
While it is traced, a model often builds a mask that it would leave out in eager, and a broadcast one at that. torch
then falls back to separate products in fp32, and says nothing.
"""

from typing import Any

import torch
from torch import fx
from torch.multiprocessing.reductions import StorageWeakRef

FUSED_ATTENTION = "fused_attention"  # the name of its switch
_OPERANDS = ("query", "key", "value", "attn_mask")
_MOVES = {"expand", "expand_as", "unsqueeze", "squeeze", "slice", "select", "getitem", "index", "view", "reshape"}
_MOVES |= {"permute", "transpose", "repeat", "contiguous", "clone", "alias", "detach", "to", "_to_copy", "bool"}
_ANDS = {"and_", "__and__", "bitwise_and", "logical_and"}
_IN_PLACE = {"setitem", "iadd", "isub", "imul", "iand", "ior", "ixor", "__iand__", "__ior__", "__ixor__", "__setitem__"}


def make_fusable(module: fx.GraphModule) -> None:
    """Change the graph of Dynamo or of torch.export in place. Its results stay the same."""
    for part in (x for x in module.modules() if isinstance(x, fx.GraphModule)):
        calls = [node for node in part.graph.nodes if _name(node) == "scaled_dot_product_attention"]
        if not calls:
            continue
        facts = _Facts(part.graph)
        for call in calls:
            _rewrite(call, facts)
        part.recompile()


def _rewrite(call: fx.Node, facts: "_Facts") -> None:
    given = dict(zip(_OPERANDS, call.args, strict=False)) | dict(call.kwargs)
    operands = {name: x for name in _OPERANDS if isinstance(x := given.get(name), fx.Node)}
    if any(not torch.is_tensor(_value(x)) or _value(x).is_nested for x in (call, *operands.values())):
        return
    mask = operands.get("attn_mask")
    if mask and _value(mask).dtype == torch.bool and facts.is_all_true(mask):
        _set(call, "attn_mask", None)
        del operands["attn_mask"]
    lacks_heads = not given.get("enable_gqa") and all(_value(operands[name]).ndim == 3 for name in _OPERANDS[:3])
    with call.graph.inserting_before(call):
        for name, operand in operands.items():
            if lacks_heads and _value(operand).ndim == 3:
                operand = _apply(call, torch.ops.aten.unsqueeze.default, operand, 1)
            if not _has_dense_rows(_value(operand)):
                operand = _apply(call, torch.ops.aten.clone.default, operand, memory_format=torch.contiguous_format)
            _set(call, name, operand)
    if lacks_heads:
        readers, key = list(call.users), _key(call)
        with _value(call).fake_mode:
            call.meta[key] = _value(call).unsqueeze(1)
        with call.graph.inserting_after(call):
            result = _apply(call, torch.ops.aten.squeeze.dim, call, 1)
        for reader in readers:
            reader.replace_input_with(call, result)


def _has_dense_rows(tensor: torch.Tensor) -> bool:
    stride = tensor.stride(-1) if tensor.ndim else 1
    return isinstance(stride, int) and stride == 1


def _set(call: fx.Node, name: str, operand: fx.Node | None) -> None:
    if name in call.kwargs:
        call.update_kwarg(name, operand)
    else:
        call.update_arg(_OPERANDS.index(name), operand)


def _apply(call: fx.Node, operator: Any, operand: fx.Node, *args: Any, **kwargs: Any) -> fx.Node:
    """Add a node that belongs to the same layer as the call."""
    node = call.graph.call_function(operator, (operand, *args), kwargs)
    node.meta = {key: x for key, x in call.meta.items() if key != "tensor_meta"}
    with _value(operand).fake_mode:
        node.meta[_key(call)] = operator(_value(operand), *args, **kwargs)
    return node


class _Facts:
    """What is true of a tensor for every input and every size. A tensor that is written to anywhere has no facts."""

    def __init__(self, graph: fx.Graph) -> None:
        self._written = {_storage(x) for node in graph.nodes for x in _written_by(node)} - {None}

    def is_all_true(self, node: Any) -> bool:
        name = self._origin(node)
        if name in _MOVES:
            return self.is_all_true(node.args[0])
        if name in _ANDS:
            return all(map(self.is_all_true, node.args))
        if name == "ge" and isinstance(limit := node.args[1], int) and limit <= 0:
            return self._is_position(node.args[0])
        return name in ("ones", "new_ones", "ones_like")

    def _is_position(self, node: Any) -> bool:
        """Say whether it holds only integers that count up from zero or later."""
        if isinstance(node, int):
            return node >= 0
        name = self._origin(node)
        if not name or _value(node).dtype != torch.int64:
            return False
        if name in _MOVES:
            return self._is_position(node.args[0])
        if name == "add" and not node.kwargs:
            return all(map(self._is_position, node.args))
        counts_up = name == "arange" and len(node.args) < 3 and not node.kwargs.keys() & {"start", "step"}
        return counts_up and ((len(node.args) == 1 and "end" not in node.kwargs) or self._is_position(node.args[0]))

    def _origin(self, node: Any) -> str:
        """Return the name of the operator that gave this tensor the values that it still has."""
        is_intact = isinstance(node, fx.Node) and _storage(node) not in {None, *self._written}
        return _name(node) if is_intact else ""


def _written_by(node: fx.Node) -> list[fx.Node]:
    name, schema = _name(node), getattr(node.target, "_schema", None)
    is_method_in_place = name.endswith("_") and not name.endswith("__") and name not in ("and_", "or_", "not_")
    is_opaque = isinstance(node.target, torch._ops.HigherOrderOperator) or node.op == "call_module"
    if is_opaque or "out" in node.kwargs or node.kwargs.get("inplace"):
        return node.all_input_nodes
    if schema.is_mutable if schema else is_method_in_place or name in _IN_PLACE:
        return node.all_input_nodes
    return []


def _name(node: fx.Node) -> str:
    if node.op not in ("call_function", "call_method"):
        return ""
    return str(getattr(node.target, "__name__", node.target)).partition(".")[0]


def _key(node: fx.Node) -> str:
    return "example_value" if "example_value" in node.meta else "val"


def _value(node: fx.Node) -> Any:
    return node.meta.get(_key(node))


def _storage(node: fx.Node) -> StorageWeakRef | None:
    value = _value(node)
    is_dense = torch.is_tensor(value) and value.layout == torch.strided
    return StorageWeakRef(value.untyped_storage()) if is_dense else None
