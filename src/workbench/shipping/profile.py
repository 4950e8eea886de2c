"""Measure the time that each layer of an engine takes."""

import statistics
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from workbench.backends import registry
from workbench.backends.engines.profiling import KernelTime, has_unfused_attention
from workbench.comparison import timing
from workbench.comparison.compare import Comparison
from workbench.comparison.model_layers import model_layers
from workbench.core import progress
from workbench.core.codes import Code, Note
from workbench.core.devices import hardware
from workbench.core.errors import Unsupported
from workbench.core.recipe import Recipe, as_recipe
from workbench.loaders.model import Model
from workbench.reports.profile import BETWEEN, LayerTime, Profile
from workbench.workloads.base import Workload
from workbench.workloads.settings import Settings
from workbench.workloads.trial import Trial

_ROUNDS, _ROUND_S, _MOST_CALLS = 5, 0.25, 30
_MOST_EXCESS = 1.15  # The kernels may add up to this many times the latency, before the profiler is blamed.


def profile(
    model: Any,
    inputs: Any = None,
    backend: str = "onnxruntime",
    precision: str | torch.dtype | Recipe | None = None,
    **settings: Any,
) -> Profile:
    """Show where the time of a call, or of one decoding step, goes. It also takes `compare`'s other arguments."""
    chosen, checked = registry.find(backend), Settings.of(settings)
    with progress.bar():
        comparison = Comparison.of(model, inputs, checked)
        trial = comparison.trial(chosen, as_recipe(precision or comparison.model.first_precision))
        if not comparison.refusal(trial):
            comparison.run_reference()
        if refusal := comparison.refusal(trial):
            refusal.raise_any_error()
        outcome = comparison.setup.run(comparison.task_on(trial, "profiling", _measure))
    outcome.raise_any_error()
    return replace(outcome.value, model_layers=model_layers(comparison.model, trial.built_with, chosen))


def _measure(model: Model, workload: Workload, trial: Trial) -> Profile:
    """One engine is timed and another is profiled, in turns, since the machine's speed drifts."""
    progress.step("building")
    plain, watched = (workload.build(model, trial) for _ in range(2))
    call = workload.timed_call(plain)
    timing.warm_up(call, trial.device)
    latencies, rounds, operators = [], [], dict[tuple[str, ...], dict[str, float]]()
    for number in range(_ROUNDS):
        progress.step(f"round {number + 1} of {_ROUNDS}")
        latencies.append(statistics.median(samples := timing.turn(call, trial.device, _ROUND_S)))
        calls = min(_MOST_CALLS, max(3, len(samples)))
        timing.wait_for_idle_threads()
        with progress.native_stderr():
            kernels = watched.kernel_times(lambda: workload.timed_call(watched), calls)
        rounds.append(_for_one_call(kernels, calls))
        for x in kernels:
            spent = operators.setdefault(x.layers, {})
            spent[x.operator] = spent.get(x.operator, 0.0) + x.ms
    rows = [
        LayerTime(list(layers), ms, sorted(spent, key=lambda name: -spent[name]))
        for layers, spent in operators.items()
        if (ms := statistics.median(found.get(layers, 0.0) for found in rounds))
    ]
    if not rows:
        raise Unsupported(f"The profiler saw no operator of {trial.label}.")
    where = model.name, trial.backend.name, trial.built_with.name, hardware(trial.device), torch.get_num_threads()
    if has_unfused_attention(kernels[: len(kernels) // calls]):
        watched.notes.append(Note("Attention ran unfused, as separate products and a softmax.", Code.UNFUSED_ATTENTION))
    found = Profile(*where, statistics.median(latencies), rows, list(dict.fromkeys(map(str, watched.notes))))
    found.batch_size = workload.batch_size
    return _with_overhead(found, plain.ran_as.caveat)


def _for_one_call(kernels: list[KernelTime], calls: int) -> dict[tuple[str, ...], float]:
    runs: dict[tuple[str, ...], list[float]] = {}
    for kernel in kernels:
        runs.setdefault(kernel.layers, []).append(kernel.ms)
    return {
        layers: sum(ms) / calls if len(ms) % calls else float(np.median(np.reshape(ms, (calls, -1)).sum(1)))
        for layers, ms in runs.items()
    }


def _with_overhead(found: Profile, caveat: str) -> Profile:
    """Add a row for the time outside the kernels, and notes on how far the rows can be trusted."""
    notes = list(found.notes)
    if caveat:
        notes.insert(0, f"{found.precision} was asked for, but: {caveat}.")
    if (rest := found.latency_ms - found.total_ms) > 0.02 * found.latency_ms:
        notes.append(f"{BETWEEN} is what is left of a call: Python, checks on the inputs, and launching kernels.")
        return replace(found, rows=[*found.rows, LayerTime([BETWEEN], rest)], notes=notes)
    if found.total_ms > _MOST_EXCESS * found.latency_ms:
        notes.append("The profiler itself slowed the kernels down, so trust the shares more than the milliseconds.")
    return replace(found, notes=notes)
