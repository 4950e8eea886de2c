"""What each layer takes in each format, in bytes and in measured time, and the moves that follow from that."""

import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence

from workbench.backends.base import Backend
from workbench.backends.engines.engine import Engine
from workbench.backends.onnx_conversion.rounded_uses import weights_of
from workbench.backends.stored_formats import format_and_bytes
from workbench.comparison import timing
from workbench.core import progress
from workbench.core.precisions import FP32, INT8_WEIGHTS, precision_of
from workbench.core.recipe import Recipe, covers
from workbench.loaders.model import Model
from workbench.optimizing.harms import Harms
from workbench.optimizing.ladder import HARM_LEFT_AT_8_BITS, Move, by_value
from workbench.recipes.weight_formats import Role, WeightLayer
from workbench.reports.optimization import LayerFormat
from workbench.workloads.base import Workload
from workbench.workloads.trial import Trial

_ROUNDS, _MOST_CALLS, _ROUND_S = 3, 5, 0.1  # of the profiler
_LEAST_SAVING = 0.001  # of the time of all the layers, for one that the profiler could not tell apart


def weight_layers(model: Model, workload: Workload, trial: Trial) -> list[WeightLayer]:
    """List the layers that have a matrix or a kernel. This runs in a worker."""
    return weights_of(workload.plan(model, trial.at(INT8_WEIGHTS.name))).source.layers


def time_saved(model: Model, workload: Workload, trial: Trial) -> dict[str, float]:
    """Return the milliseconds that the trial's precision saves in each layer, against fp32. This runs in a worker."""
    engines = [workload.build(model, x) for x in (trial.at(FP32.name), trial)]
    rounds = []
    for engine in engines:
        timing.warm_up(workload.timed_call(engine), trial.device)
    calls = len(timing.burst(workload.timed_call(engines[-1]), trial.device, _ROUND_S, _MOST_CALLS))
    for number in range(_ROUNDS):
        progress.step(f"round {number + 1} of {_ROUNDS}")
        plain, reduced = (_layer_times(workload, engine, calls) for engine in engines)
        rounds.append({layer: ms - reduced[layer] for layer, ms in plain.items() if layer in reduced})
    return {layer: statistics.median(x.get(layer, 0.0) for x in rounds) for layer in rounds[0]}


def _layer_times(workload: Workload, engine: Engine, calls: int) -> dict[str, float]:
    """Each layer of a fused kernel stands for all of it, since the two precisions may fuse different layers."""
    timing.wait_for_idle_threads()
    with progress.native_stderr():
        kernels = engine.kernel_times(lambda: workload.timed_call(engine), calls)
    found = defaultdict[str, float](float)
    for kernel in kernels:
        for layer in kernel.layers:
            found[layer] += kernel.ms / calls
    return found


def layer_formats(layers: Sequence[WeightLayer], recipe: Recipe, backend: Backend) -> list[LayerFormat]:
    found = ((layer, *format_and_bytes(layer, recipe, backend)) for layer in layers)
    return [LayerFormat(layer.name, name, layer.rows * layer.columns, size / 1e6) for layer, name, size in found]


def moves_for_size(start: Recipe, backend: Backend, layers: Sequence[WeightLayer], harms: Harms) -> list[Move]:
    """A layer at 4 bits goes to 8 first, and from there to fp32. A move's cost is in megabytes."""
    moves, owners = [], {name: layer.name for layer in layers for name in layer.names}
    by_weight = defaultdict[str, float](float)  # A tied weight does harm under each of its names.
    for name, harm in harms.by_layer.items():
        by_weight[owners.get(name, name)] += harm
    for name, harm in by_weight.items():
        inside = [layer for layer in layers if covers(name, layer.name)]
        recipes = [start, *(start.with_layers({name: x}) for x in (_wider(start), FP32.name))]
        now, wider, plain = (sum(format_and_bytes(x, one, backend)[1] for x in inside) / 1e6 for one in recipes)
        if now < wider < plain:
            moves.append(Move(name, _wider(start), harm * (1 - HARM_LEFT_AT_8_BITS), wider - now))
            moves.append(Move(name, FP32.name, harm * HARM_LEFT_AT_8_BITS, plain - wider))
        else:
            moves.append(Move(name, FP32.name, harm, plain - now))
    return by_value(moves)


def leaving_slow_layers(preset: Recipe, layers: Sequence[WeightLayer], saved: Mapping[str, float]) -> Recipe:
    """Keep in fp32 the layers that the lower precision makes no faster."""
    products = [layer for layer in layers if layer.role is not Role.EMBEDDING]
    timed = [layer for layer in products if any(name in saved for name in layer.names)]
    slow = [layer for layer in timed if sum(saved.get(name, 0.0) for name in layer.names) <= 0]
    if len(slow) == len(products):
        return preset
    return preset.with_layers({layer.name: FP32.name for layer in slow})


def moves_for_speed(start: Recipe, saved: Mapping[str, float], harms: Harms) -> list[Move]:
    """A move's cost is in milliseconds. A layer that the profiler did not name is taken to save as much as most."""
    gains = [ms for ms in saved.values() if ms > 0] or [1.0]
    usual, least = statistics.median(gains), _LEAST_SAVING * sum(gains)
    left = {name: harm for name, harm in harms.by_layer.items() if not start.keeps_in_fp32(name)}
    return by_value([Move(x, _wider(start), harm, max(least, saved.get(x, usual))) for x, harm in left.items()])


def moves_for_fewest(start: Recipe, harms: Harms) -> list[Move]:
    return [Move(name, _wider(start), harm) for name, harm in harms.by_layer.items()]


def _wider(recipe: Recipe) -> str:
    return precision_of(recipe.precision).wider or FP32.name
