"""Rounded weights, packed for ONNX Runtime.

- A product becomes a MatMulNBits, which reads the packed weight on every call.
- A lookup gathers packed rows, and unpacks only those. A tied head shares their storage.
- A convolution's weight is unpacked by plain nodes, which the runtime runs once, when it loads the file.
"""

import functools
from pathlib import Path

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from workbench.backends.onnx_conversion import onnx_fusion, onnx_graph, packing
from workbench.backends.onnx_conversion.packing import Builder, two_to_a_byte
from workbench.backends.onnx_conversion.rounded_uses import RoundedUses, rounded_uses
from workbench.backends.onnx_conversion.weight_counts import count_weights as count_weights
from workbench.backends.onnx_conversion.weight_uses import WeightUse, float_model
from workbench.recipes.plan import Plan
from workbench.recipes.weight_formats import Role

_DOMAIN = "com.microsoft"
_INT8_ACTIVATIONS = 4  # MatMulNBits' accuracy_level. Without it, the CPU unpacks the weights to floats on every call
_HALVES_OF_A_BYTE = "halves_of_a_byte"  # the name of a table with the low and the high four bits of each byte
_KEPT_METADATA = ("pkg.torch.onnx.name_scopes",)  # Stack traces and the like would add megabytes to the file.


def quantise(plan: Plan, path: Path, *, optimised: bool) -> None:
    """`optimised` says whether the runtime's optimiser will be on."""
    model = float_model(plan)
    graph, weights = model.graph, rounded_uses(plan, model.graph)
    if optimised:
        weights = onnx_fusion.merge_sibling_products(weights, graph)
        onnx_fusion.divide_by_roots(graph)
    for rounded in weights:
        _PackedWeight(graph, rounded, optimised).replace_uses()
    model.opset_imports.setdefault(_DOMAIN, 1)
    RemoveUnusedNodesPass()(model)
    for node in graph.all_nodes():
        for key in [x for x in node.metadata_props if x not in _KEPT_METADATA]:
            del node.metadata_props[key]
    onnx_graph.write_to_ship(model, path)  # so that its size is that of the file that users save


class _PackedWeight:
    """Its codes are stored once, as [rows, blocks, bytes], which is MatMulNBits' layout."""

    def __init__(self, graph: ir.Graph, rounded: RoundedUses, optimised: bool) -> None:
        self._graph, self._rounded, self._optimised = graph, rounded, optimised
        self._weight, self._at_load = rounded.weight, packing.at_load(graph, rounded)
        self._rows, self._columns = self._weight.codes.shape
        self._block = self._weight.group
        if self._weight.bits == 8 and any(use.role is Role.LINEAR for use in rounded.uses):  # The kernel needs blocks.
            self._block = next((size for size in (128, 64) if not self._columns % size), 32)
        self._padding = -self._columns % self._block
        self._blocks = (self._columns + self._padding) // self._block
        codes = np.pad(self._weight.codes.numpy(), [(0, 0), (0, self._padding)], constant_values=128)
        codes = codes.reshape(self._rows, self._blocks, self._block)
        self._codes = self._at_load.constant(codes if self._weight.bits == 8 else two_to_a_byte(codes))
        self._scales = self._at_load.scales(rounded, tuple(self._weight.scales.shape))

    def replace_uses(self) -> None:
        others = []
        for use in self._rounded.uses:
            if use.role is Role.LINEAR:
                self._replace_product(packing.as_matmul(use.node))
            elif use.role is Role.EMBEDDING:
                self._replace_lookup(use)
            else:
                others.append(use)
        if others:
            matrix = self._unpacked(self._at_load, self._codes, *self._grid)
            packing.read_unpacked(self._at_load, others, self._without_padding(self._at_load, matrix, None))

    @functools.cached_property
    def _zero_points(self) -> ir.Value:
        return self._at_load.constant(two_to_a_byte(self._weight.zero_points.numpy()))

    @functools.cached_property
    def _product_operands(self) -> list[ir.Value]:
        """The CPU's kernel gives zeros if its codes are constants and its scales are not.

        With the optimiser off, the cast of the scales stays in the graph. An Identity then hides the codes too, so
        that such a session is slow and right. A build that is meant for one stores its scales in fp32.
        """
        build, shape = self._at_load, (self._rows, self._blocks)
        if self._optimised:
            operands = [build.apply("Identity", self._codes), self._scales]
            if self._weight.bits == 8:
                operands[1] = build.apply("Expand", self._scales, build.sizes(*shape))
        else:
            factors = 1 if self._rounded.row_factors is None else self._rounded.row_factors
            operands = [self._codes, build.constant(np.broadcast_to(self._weight.scales.numpy() * factors, shape))]
        return operands if self._weight.bits == 8 else [*operands, self._zero_points]

    def _replace_product(self, node: ir.Node) -> None:
        node.resize_inputs(1 + len(self._product_operands))
        for slot, operand in enumerate(self._product_operands, 1):
            node.replace_input_with(slot, operand)
        sizes = {"K": self._columns, "N": self._rows, "bits": self._weight.bits, "block_size": self._block}
        node.domain, node.op_type = _DOMAIN, "MatMulNBits"
        node.attributes.update({key: ir.AttrInt64(key, value) for key, value in sizes.items()})
        node.attributes["accuracy_level"] = ir.AttrInt64("accuracy_level", _INT8_ACTIVATIONS)

    def _replace_lookup(self, use: WeightUse) -> None:
        build, indices = Builder(self._graph, f"{use.node.name}_unpack", use.node), use.node.inputs[1]
        scales, zero_points = self._grid
        codes, scales = build.apply("Gather", self._codes, indices), build.apply("Gather", scales, indices)
        if self._weight.bits == 4:
            zero_points = build.apply("Gather", zero_points, indices)
        rows = self._unpacked(build, codes, scales, zero_points)
        rows = self._without_padding(build, rows, build.apply("Shape", indices))
        use.node.op_type = "Identity"
        use.node.attributes.clear()
        use.node.resize_inputs(1)
        use.node.replace_input_with(0, rows)

    @functools.cached_property
    def _grid(self) -> tuple[ir.Value, ir.Value]:
        """The scales and the zero points in fp32, in shapes that broadcast over the unpacked codes."""
        build = self._at_load
        if self._weight.bits == 8:
            return build.apply("Unsqueeze", self._scales, build.sizes(2)), build.constant(np.array([128], np.float32))
        padded = build.apply("Flatten", self._halves(build, self._zero_points))
        zero_points = build.apply("Slice", padded, build.sizes(0), build.sizes(self._blocks), build.sizes(1))
        axes = build.sizes(2, 3)
        return build.apply("Unsqueeze", self._scales, axes), build.apply("Unsqueeze", zero_points, axes)

    def _unpacked(self, build: Builder, codes: ir.Value, scales: ir.Value, zero_points: ir.Value) -> ir.Value:
        levels = build.in_fp32(codes) if self._weight.bits == 8 else self._halves(build, codes)
        return build.apply("Mul", build.apply("Sub", levels, zero_points), scales)

    def _halves(self, build: Builder, packed: ir.Value) -> ir.Value:
        """Return each byte's two codes as floats, along a new last axis. ONNX's own 4-bit type needs opset 21."""
        if _HALVES_OF_A_BYTE not in self._graph.initializers:
            table = np.array([(byte % 16, byte // 16) for byte in range(256)], np.float32)
            onnx_graph.add_weight(self._graph, ir.tensor(table), _HALVES_OF_A_BYTE)
        indices = build.apply("Cast", packed, to=ir.DataType.INT32)
        return build.apply("Gather", self._graph.initializers[_HALVES_OF_A_BYTE], indices)

    def _without_padding(self, build: Builder, blocks: ir.Value, leading_sizes: ir.Value | None) -> ir.Value:
        """Join each row's blocks. `leading_sizes` is the shape of a lookup's indices, or None for a whole weight."""
        width = build.sizes(self._columns + self._padding)
        rows = build.apply("Reshape", blocks, build.apply("Concat", leading_sizes or build.sizes(-1), width, axis=0))
        if not self._padding:
            return rows
        return build.apply("Slice", rows, build.sizes(0), build.sizes(self._columns), build.sizes(-1))
