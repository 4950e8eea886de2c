"""What can be made ready for a comparison's trials on a GPU, before their turn."""

from collections.abc import Sequence
from dataclasses import replace

import psutil

from workbench.convert import onnx_source
from workbench.core.devices import cores
from workbench.loaders.model import Model
from workbench.trials.workload import Trial, Workload

KEPT_READY = 2  # workers, for the reference and the first trial of the next comparison
_FEWEST_TRACES = 3  # each starts CUDA anew, which fewer would not pay for
_EXPORT_MEMORY = 10  # times the weights


def spare_workers(model: Model, trials: Sequence[Trial]) -> int:
    """A large model needs the GPU's memory, and takes far longer than CUDA's start."""
    return 0 if model.is_large else max(KEPT_READY, min(len(trials) + 1, cores() - 4))


def exports(model: Model, trials: Sequence[Trial]) -> list[Trial]:
    """One trial for each ONNX file that is needed, if there are several cores for each and enough memory."""
    wanted = [x for x in trials if x.backend.exports and not x.target.quantised and not x.keep and not model.is_engine]
    chosen = list({x.target.dtype: x for x in wanted}.values())
    fits = _EXPORT_MEMORY * model.size() * len(chosen) < psutil.virtual_memory().available
    return chosen if len(trials) > 1 and fits and cores() >= 2 * (len(chosen) + 1) else []


def export(model: Model, workload: Workload, trial: Trial) -> None:
    onnx_source.onnx_model(workload.plan(model, replace(trial, device="cpu")))


def traces(model: Model, trials: Sequence[Trial]) -> list[Trial]:
    """Those that can be built side by side on the GPU, before anything is timed."""
    wanted = [x for x in trials if x.backend.traces and model.kind == "torch" and not model.is_large]
    return wanted if _FEWEST_TRACES <= len(wanted) <= cores() // 4 else []


def trace(model: Model, workload: Workload, trial: Trial) -> None:
    workload.build(model, trial)
