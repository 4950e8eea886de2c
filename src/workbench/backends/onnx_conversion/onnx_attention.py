"""Replace the separate nodes of attention with ONNX's own Attention operator, which runtimes have fused kernels for."""

import contextlib
import functools
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from workbench.backends.onnx_conversion import attention_pattern, onnx_export, onnx_graph, onnx_types
from workbench.backends.onnx_conversion.attention_pattern import SWAP_LAST_TWO, Attention, Mask
from workbench.backends.onnx_conversion.packing import Builder
from workbench.backends.torch_conversion.torch_attention import FUSED_ATTENTION
from workbench.core.errors import Unsupported
from workbench.loaders.onnx_file import OnnxModel
from workbench.recipes.plan import Plan

_OPSET, _IR_VERSION = 23, 11  # the first that have the operator
_UNMOVED, _SWAP_HEADS_AND_TOKENS = [0, 1, 2, 3], [0, 2, 1, 3]


def fused(plan: Plan, file: OnnxModel) -> OnnxModel:
    """Return the file with its attention fused. A user's own file that is not converted anyway runs as it is."""
    if not applies(plan, file):
        return file
    plan = plan.unconverted() if plan.target.tf32 else plan  # The two run one file.
    return onnx_export.cached_file(plan, "fusing attention", functools.partial(write_fused, file), str(file.path))


def write_fused(file: OnnxModel, plan: Plan, path: Path) -> None:
    model = onnx_types.read(file)
    if attention_pattern.find(model.graph):
        with contextlib.suppress(Unsupported):  # If the opset cannot be raised, `profile` says that it is unfused.
            model = _fuse(onnx_types.read(file, opset=_OPSET))
            model.ir_version = max(model.ir_version, _IR_VERSION)
    (onnx_graph.write_to_ship if plan.target.by_layer else onnx_graph.write)(model, path)


def applies(plan: Plan, file: OnnxModel) -> bool:
    is_users_own = plan.model.kind == "onnx" and not plan.target.reduced
    return plan.options.get(FUSED_ATTENTION, True) and file.has_softmax_between_products and not is_users_own


def _fuse(model: ir.Model) -> ir.Model:
    biases: dict[ir.Value, ir.Value] = {}
    for softmax in [x.softmax for x in attention_pattern.find(model.graph)]:
        found = attention_pattern.around(softmax)  # Its operands may be the outputs of one that was just replaced.
        assert found is not None
        _Replacement(found, biases).insert()
    return RemoveUnusedNodesPass()(model).model


class _Replacement:
    def __init__(self, found: Attention, biases: dict[ir.Value, ir.Value]) -> None:
        """`biases` holds the masks that earlier layers have prepared."""
        assert found.product.graph is not None and found.query.dtype is not None
        self._found, self._biases, self._dtype = found, biases, found.query.dtype
        self._build = Builder(found.product.graph, f"{found.softmax.name}_fused", found.product)

    def insert(self) -> None:
        found = self._found
        key_order = SWAP_LAST_TWO if found.key_is_transposed else _UNMOVED
        operands = [_moved(found.query, _UNMOVED), _moved(found.key, key_order), _moved(found.value, _UNMOVED)]
        if all(order == _SWAP_HEADS_AND_TOKENS and _heads_and_width(value) for value, order in operands):
            result = self._with_tokens_first(*(value for value, _ in operands))
        else:
            query, key, value = (self._transposed(*operand) for operand in operands)
            result = self._attend(query, key, value, self._mask(query, key, tokens_axis=2))
        for node in self._build.nodes:
            node.metadata_props.update(found.softmax.metadata_props)
        old = found.product.outputs[0]
        result.type, result.shape = old.type, old.shape
        ir.convenience.replace_all_uses_with(old, result, replace_graph_outputs=True)
        result.name, old.name = old.name, f"{old.name}_unfused"

    def _with_tokens_first(self, *operands: ir.Value) -> ir.Value:
        """Pass the projections as they are, with the heads joined. That saves four copies of the activations."""
        build, sizes = self._build, [_heads_and_width(x) or (0, 0) for x in operands]
        joined = [
            build.apply("Reshape", x, build.sizes(0, 0, n * width))
            for x, (n, width) in zip(operands, sizes, strict=True)
        ]
        mask = self._mask(operands[0], operands[1], tokens_axis=1)
        result = self._attend(*joined, mask, q_num_heads=sizes[0][0], kv_num_heads=sizes[1][0])
        result = build.apply("Reshape", result, build.sizes(0, 0, *sizes[2]))
        return self._transposed(result, _SWAP_HEADS_AND_TOKENS)  # The runtime cancels it against the model's own.

    def _attend(self, *operands: ir.Value | None, **heads: int) -> ir.Value:
        return self._build.apply("Attention", *filter(None, operands), scale=self._found.scale, **heads)

    def _transposed(self, value: ir.Value, order: list[int]) -> ir.Value:
        return value if order == _UNMOVED else self._build.apply("Transpose", value, perm=order)

    def _mask(self, query: ir.Value, key: ir.Value, tokens_axis: int) -> ir.Value | None:
        """The operator broadcasts a mask over the batch and the heads only."""
        masks, build = self._found.masks, self._build
        if not masks:
            return None
        if len(masks) == 1 and masks[0].is_torchs:
            mask = masks[0].values
        elif len(masks) == 1 and not masks[0].biases:
            mask = self._biases[masks[0].values] = self._biases.get(masks[0].values) or self._bias(masks)
        else:
            mask = self._bias(masks)
        lengths = [x.shape[tokens_axis] if x.shape else None for x in (query, key)]
        given = masks[0].values.shape
        if given is not None and len(given) == 4 and all(map(_same_size, tuple(given)[2:], lengths)):
            return mask
        sizes = [build.apply("Shape", x, start=tokens_axis, end=tokens_axis + 1) for x in (query, key)]
        return build.apply("Expand", mask, build.apply("Concat", build.sizes(1, 1), *sizes, axis=0))

    def _bias(self, masks: list[Mask]) -> ir.Value:
        """Add up the masks. The operator gives zeros for a row of the lowest number, where a softmax gives a mean."""
        build, lowest = self._build, float(ml_dtypes.finfo(self._dtype.numpy()).min)
        parts = []
        for mask in masks:
            biases = (0.0, -np.inf) if mask.is_torchs else mask.biases
            parts.append(build.apply("Where", mask.values, *map(self._number, biases)) if biases else mask.values)
        total = functools.reduce(functools.partial(build.apply, "Add"), parts)
        return build.apply("Where", build.apply("Equal", total, self._number(lowest)), self._number(lowest / 2), total)

    def _number(self, number: float) -> ir.Value:
        return self._build.constant(np.array(number, self._dtype.numpy()))


def _moved(value: ir.Value, order: list[int]) -> tuple[ir.Value, list[int]]:
    """Return the value from before any transposes, and the one order that stands for them and for `order`."""
    while (node := value.producer()) and node.op_type == "Transpose" and "perm" in node.attributes:
        assert node.inputs[0] is not None
        value, order = node.inputs[0], [node.attributes["perm"].as_ints()[axis] for axis in order]
    return value, order


def _heads_and_width(value: ir.Value) -> tuple[int, int] | None:
    heads, width = tuple(value.shape or [None] * 4)[2:]
    return (heads, width) if isinstance(heads, int) and isinstance(width, int) else None


def _same_size(size: object, other: object) -> bool:
    return size == other and getattr(size, "value", size) is not None
