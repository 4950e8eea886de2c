"""What is made ready for a comparison's trials on a GPU, before their turn. docs/performance.md has what each gains."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace

import psutil

from workbench.backends.onnx_conversion import onnx_attention, onnx_source
from workbench.comparison.trial import run_trial
from workbench.core.devices import cores
from workbench.core.torch_compat import DISPATCH_IMPORTS
from workbench.loaders.model import Model
from workbench.workers import ahead, supervisor
from workbench.workloads.base import Workload
from workbench.workloads.setup import Setup
from workbench.workloads.trial import Trial

_KEPT_READY = 2  # workers, for the reference and the first trial of the next comparison
_FEWEST_TRACES = 3  # each starts CUDA anew, which fewer would not pay for
_EXPORT_MEMORY = 10  # times the weights
MakeTask = Callable[[Trial, str, Callable[..., None]], supervisor.Task]


def applies(setup: Setup) -> bool:
    """A GPU's host has cores to spare. On the CPU, nothing may run beside a trial."""
    return setup.device != "cpu" and setup.settings.executor is None


def start_workers(setup: Setup, workload: Workload, trials: int = 0) -> None:
    """Have spare workers start CUDA for so many trials, or for a next comparison of the same model."""
    if not applies(setup) or not setup.later_imports:
        return
    # A large model needs the GPU's memory, and takes far longer than CUDA's start.
    count = 0 if setup.model.is_large else max(_KEPT_READY, min(trials + 1, cores() - 4))
    libraries = sorted(setup.frozen.snapshot.libraries | setup.frozen_original.snapshot.libraries)
    imports = [run_trial.__module__, *DISPATCH_IMPORTS, *workload.imports, *setup.later_imports, *libraries]
    ahead.stand_by(count, setup.device, list(dict.fromkeys(imports)))


def building(
    setup: Setup, workload: Workload, trials: Sequence[Trial], task_on: MakeTask
) -> contextlib.AbstractContextManager[None]:
    """Fill the build cache in the background while the first trials run."""
    if not applies(setup) or workload.decodes:
        return contextlib.nullcontext()
    exports = [replace(task_on(x, x.label, _export), threads=1) for x in _exports(setup.model, trials)]
    traces = [replace(task_on(x, x.label, _trace), threads=1) for x in _traces(setup.model, trials)]
    return ahead.building(exports, traces)


def _exports(model: Model, trials: Sequence[Trial]) -> list[Trial]:
    """Pick one trial for each ONNX file that is needed, if there are several cores for each and enough memory."""
    wanted = [
        x for x in trials if x.backend.exports and not x.target.quantised and x.recipe.is_preset and not model.is_engine
    ]
    chosen = list({x.target.dtype: x for x in wanted}.values())
    fits = _EXPORT_MEMORY * model.size() * len(chosen) < psutil.virtual_memory().available
    return chosen if len(trials) > 1 and fits and cores() >= 2 * (len(chosen) + 1) else []


def _export(model: Model, workload: Workload, trial: Trial) -> None:
    plan = workload.plan(model, replace(trial, device="cpu"))
    onnx_attention.fused(plan, onnx_source.onnx_model(plan))


def _traces(model: Model, trials: Sequence[Trial]) -> list[Trial]:
    """Pick the trials that can be built side by side on the GPU, before anything is timed."""
    wanted = [x for x in trials if x.backend.traces and model.is_python and not model.is_large]
    return wanted if _FEWEST_TRACES <= len(wanted) <= cores() // 4 else []


def _trace(model: Model, workload: Workload, trial: Trial) -> None:
    workload.build(model, trial)
