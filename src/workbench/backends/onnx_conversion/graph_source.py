"""The weights of an ONNX graph, and what its nodes multiply them with."""

import math
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from onnx_ir.passes.common import RemoveUnusedNodesPass

from workbench.backends.onnx_conversion import onnx_graph
from workbench.backends.onnx_conversion.weight_uses import WeightUse, float_model
from workbench.backends.torch_conversion.export import as_unsupported
from workbench.core import cache, progress, trees
from workbench.core.signature import Inputs
from workbench.loaders.onnx_file import OnnxModel
from workbench.recipes.fitting import Report, WeightSource
from workbench.recipes.plan import Plan
from workbench.recipes.torch_source import patches, token_rows
from workbench.recipes.weight_formats import Role, WeightLayer

_NARROWEST_EMBEDDING = 16  # a narrower table is likely to hold exact values, such as anchors or class priors


class GraphSource(WeightSource):
    """`uses` are those of the plan's `float_model`. Their nodes must stay unchanged for as long as this is used."""

    def __init__(self, plan: Plan, uses: Sequence[WeightUse]) -> None:
        self._plan = plan
        groups = _by_weight(uses)
        table_sizes = {len(x.matrix()) for group in groups for x in group if x.role is Role.EMBEDDING}
        last_product = next((x for x in reversed(uses) if x.role is Role.LINEAR), None)
        self.uses: dict[WeightLayer, list[WeightUse]] = {}
        for group, names in zip(groups, _names_of(groups), strict=True):
            (rows, columns), roles = group[0].matrix().shape, {x.role for x in group if x.role}
            is_head = len(roles) > 1 or (last_product in group and rows in table_sizes)
            self.uses[WeightLayer(names, Role.HEAD if is_head else roles.pop(), rows, columns)] = group
        self.layers = list(self.uses)

    def matrix(self, layer: WeightLayer) -> torch.Tensor:
        return torch.from_numpy(self.uses[layer][0].matrix().copy())

    def watch_inputs(
        self, layers: Sequence[WeightLayer], batches: Sequence[Inputs], device: str, report: Report
    ) -> None:
        """ONNX Runtime runs the graph on the CPU, as far as these layers. It cannot look into a branch or a loop."""
        model = float_model(self._plan)
        nodes = {node.name: node for node in model.graph}
        watched = [(x, use) for x in layers for use in self.uses[x] if use.node.name in nodes and _can_be_watched(use)]
        if not watched:
            return
        operands = [nodes[use.node.name].inputs[0] for _, use in watched]
        model.graph.outputs[:] = [_copy_of(x, model.graph) for x in dict.fromkeys(operands) if x]
        with cache.Scratch() as folder:
            file = OnnxModel(onnx_graph.write(RemoveUnusedNodesPass()(model).model, folder / "exposed.onnx"))
            session = _session(file)
            for number, batch in enumerate(batches, 1):
                progress.step(f"running calibration batch {number:,} of {len(batches):,} for {layers[0].name}")
                given = trees.tensors(batch if self._plan.model.kind == "onnx" else trees.cast(batch, torch.float32))
                values = _run(session, file, given)
                for (layer, use), operand in zip(watched, operands, strict=True):
                    assert operand is not None
                    for rows in _input_rows(use, values[f"{operand.name}_watched"], given.get("attention_mask")):
                        report(layer, rows)


def require_layers(plan: Plan, names: Iterable[str]) -> None:
    """Refuse a pattern that covers none of a graph's layers. A piece of a graph keeps the recipe of the whole."""
    if not (isinstance(plan.model, OnnxModel) and plan.model.is_piece):
        plan.recipe.require_layers(names, plan.model.name)


def _by_weight(uses: Sequence[WeightUse]) -> list[list[WeightUse]]:
    """Group the uses that read one weight. An exporter may have stored a tied table again, transposed, for the head."""
    same: dict[tuple[ir.Value, bool], list[WeightUse]] = {}
    for use in uses:
        same.setdefault((use.stored, use.transposed), []).append(use)
    groups: list[list[WeightUse]] = []
    tables: list[list[WeightUse]] = []
    for group in same.values():
        matrix, roles = group[0].matrix(), {x.role for x in group if x.role}
        is_narrow_table = roles == {Role.EMBEDDING} and matrix.shape[1] < _NARROWEST_EMBEDDING
        if not roles or is_narrow_table or not np.isfinite(matrix).all():
            continue
        if tied := next((x for x in tables if Role.LINEAR in roles and np.array_equal(x[0].matrix(), matrix)), None):
            tied += group
            continue
        groups.append(group)
        if Role.EMBEDDING in roles:
            tables.append(group)
    return groups


def _names_of(groups: list[list[WeightUse]]) -> list[tuple[str, ...]]:
    """Return each weight's names. First comes one that covers no other weight, so that a recipe can choose it alone."""
    names = [dict.fromkeys(x for use in uses if use.role for x in onnx_graph.layer_names(use.node)) for uses in groups]
    covered = Counter(path for own in names for path in {x for name in own for x in _enclosing_paths(name)})
    return [tuple(sorted(own, key=lambda name: covered[name] > 1)) for own in names]


def _enclosing_paths(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[: count + 1]) for count in range(len(parts))]


def _can_be_watched(use: WeightUse) -> bool:
    """Each group of a grouped convolution has other inputs, and so would need a Hessian of its own."""
    return use.role is Role.LINEAR or (use.role is Role.CONVOLUTION and use.node.attributes.get_int("group", 1) == 1)


def _copy_of(value: ir.Value, graph: ir.Graph) -> ir.Value:
    copy = ir.val(f"{value.name}_watched", ir.DataType.FLOAT)
    graph.append(ir.node("Identity", [value], outputs=[copy], name=copy.name))
    return copy


def _session(file: OnnxModel) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # torch works between the runs
    with as_unsupported("ONNX Runtime"):
        return onnxruntime.InferenceSession(os.fspath(file.path), options, ["CPUExecutionProvider"])


def _run(session: Any, file: OnnxModel, given: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    file.signature.check({name: given[name] for name in file.input_names})
    feeds = {name: trees.as_array(given[name].cpu().contiguous()) for name in file.input_names}
    return dict(zip(file.output_names, map(trees.as_tensor, session.run(None, feeds)), strict=True))


def _input_rows(use: WeightUse, given: torch.Tensor, mask: torch.Tensor | None) -> Iterator[torch.Tensor]:
    if use.role is Role.LINEAR:
        yield token_rows(given, mask)
        return
    assert use.stored.const_value is not None
    kernel, settings = use.stored.const_value.shape.numpy()[2:], use.node.attributes
    stride, dilation = (settings.get_ints(name, [1] * len(kernel)) for name in ("strides", "dilations"))
    pads = settings.get_ints("pads", [0] * 2 * len(kernel))
    padding = list(zip(pads[: len(kernel)], pads[len(kernel) :], strict=True))
    if (mode := settings.get_string("auto_pad", "")).startswith("SAME"):
        padding = [_same_padding(*x, mode) for x in zip(given.shape[2:], kernel, stride, dilation, strict=True)]
    yield from patches(given, kernel, stride, dilation, padding)


def _same_padding(size: int, kernel: int, stride: int, dilation: int, mode: str) -> tuple[int, int]:
    total = max(0, (math.ceil(size / stride) - 1) * stride + dilation * (kernel - 1) + 1 - size)
    before = total // 2 if mode == "SAME_UPPER" else total - total // 2
    return before, total - before
