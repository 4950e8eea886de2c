"""The rounded numbers for each weight of an ONNX graph. A Python model's come from its torch layers."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from workbench.backends.onnx_conversion import onnx_graph
from workbench.backends.onnx_conversion.graph_source import GraphSource, require_layers
from workbench.backends.onnx_conversion.weight_uses import WeightUse, float_model, weight_uses
from workbench.backends.torch_conversion.export import module_path
from workbench.backends.torch_conversion.rounded import rounded_weights
from workbench.core.recipe import GPTQ, NEAREST
from workbench.recipes.calibration import batches_for
from workbench.recipes.fitting import RoundedWeights, WeightSource
from workbench.recipes.plan import Plan
from workbench.recipes.rounding import RoundedWeight
from workbench.recipes.weight_formats import WeightLayer

_FOLDING_ERROR = 1e-5  # of a row's largest value; folding a factor into it in fp32 errs by about 1e-7


@dataclass(frozen=True)
class RoundedUses:
    """One rounded weight, and the nodes that read it."""

    uses: list[WeightUse]
    weight: RoundedWeight
    row_factors: np.ndarray | None = None  # [rows, 1]; what the exporter folded into the weight, such as a batch norm


@dataclass(frozen=True)
class _Match:
    layer: WeightLayer
    rows: range  # those that the graph's weight holds: attention stores its query, key and value as one
    factors: bytes  # of each row, in fp32; empty if the rows are unchanged


def weights_of(plan: Plan) -> RoundedWeights:
    """Return the rounded weights of any model. Their `source.layers` are those that a recipe can give a format."""
    if plan.model.is_python:
        return rounded_weights(plan)
    return _of_graph(plan, GraphSource(plan, weight_uses(float_model(plan).graph)))


def rounded_uses(plan: Plan, graph: ir.Graph) -> list[RoundedUses]:
    """Return what the plan's recipe rounds in the graph of its `float_model`."""
    uses, found = weight_uses(graph), list[RoundedUses]()
    if plan.model.is_python:
        of_torch = rounded_weights(plan)
        matches = {use: match for use in uses if (match := _match(use, of_torch.source, plan))}
        found += _of_torch_layers(of_torch, matches)
        uses = [use for use in uses if use not in matches]
    source = GraphSource(plan, uses)
    rounded = _of_graph(plan, source)
    return found + [RoundedUses(source.uses[layer], rounded.of(layer)) for layer in rounded.formats]


def _of_graph(plan: Plan, source: GraphSource) -> RoundedWeights:
    recipe = plan.recipe
    if not plan.model.is_python:
        require_layers(plan, (name for layer in source.layers for name in layer.names))
    if plan.part_of:  # The calibration is for the whole model, and a decoding step takes other inputs.
        recipe = replace(recipe, method=NEAREST)
    return RoundedWeights(source, recipe, f"{plan.identity} graph", batches_for(plan) if recipe.method == GPTQ else ())


def _of_torch_layers(rounded: RoundedWeights, matches: dict[WeightUse, _Match]) -> Iterator[RoundedUses]:
    readers: dict[WeightLayer, dict[_Match, list[WeightUse]]] = {}
    for use, match in matches.items():
        readers.setdefault(match.layer, {}).setdefault(match, []).append(use)
    for layer in (x for x in rounded.formats if x in readers):
        whole = rounded.of(layer)
        for match, uses in readers[layer].items():
            rows = slice(match.rows.start, match.rows.stop)
            part = RoundedWeight(whole.codes[rows], whole.scales[rows], whole.zero_points[rows], whole.bits)
            factors = np.frombuffer(match.factors, np.float32)[:, None] if match.factors else None
            yield RoundedUses(uses, part, factors)


def _match(use: WeightUse, source: WeightSource, plan: Plan) -> _Match | None:
    """Find the torch layer by its values, since the exporter renames what it transposes.

    Names only say which layer to try first, which decides between layers that are copies of each other.
    """
    matrix = use.matrix()
    names = [plan.original_name(x) for x in (module_path(str(use.stored.name)), *onnx_graph.layer_names(use.node))]
    rows, columns = matrix.shape
    candidates = [layer for layer in source.layers if layer.columns == columns and not layer.rows % rows]
    for layer in sorted(candidates, key=lambda x: _likeness(x.names, names), reverse=True):
        whole = source.matrix(layer)
        for start in range(0, layer.rows, rows) if layer.rows <= 3 * rows else ():
            part = whole[start : start + rows]
            if _row_factors(matrix[:1], part[:1].float().cpu().numpy()) is None:
                continue
            if (factors := _row_factors(matrix, part.float().cpu().numpy())) is not None:
                return _Match(layer, range(start, start + rows), factors)
    return None


def _likeness(layer_names: Sequence[str], node_names: Sequence[str]) -> int:
    return max(len(os.path.commonprefix([f"{x}.", f"{y}."])) for x in layer_names for y in node_names)


def _row_factors(scaled: np.ndarray, original: np.ndarray) -> bytes | None:
    """Return what each row was multiplied by: nothing if the two are equal, and None if the rows are no multiples."""
    if np.array_equal(scaled, original):
        return b""
    peaks = np.abs(original).argmax(1)[:, None]
    before, after = (np.take_along_axis(x, peaks, 1) for x in (original, scaled))
    with np.errstate(all="ignore"):
        factors = np.where(before == 0, 1, after / before).astype(np.float32)
        is_multiple = (np.abs(scaled - factors * original) <= _FOLDING_ERROR * np.abs(after)).all()
    return factors.tobytes() if is_multiple else None
