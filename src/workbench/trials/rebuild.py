"""Build the engine of a result again, to time it or to save it."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from workbench.backends import registry
from workbench.core import files
from workbench.loaders.model import Model
from workbench.reports.result import Result
from workbench.trials.base_comparison import BaseComparison
from workbench.trials.workload import Trial, Workload
from workbench.workers import supervisor


def trial_of(comparison: BaseComparison, result: Result) -> Trial:
    trial = comparison.trial(registry.find(result.backend), result.precision)
    return replace(trial, keep=tuple(result.repaired_layers), fp32_output_layers=result._fp32_output_layers)


def save_engine(comparison: BaseComparison, result: Result, path: files.PathLike) -> Path:
    if warning := write_engine(comparison, result, path):
        warnings.warn(warning, stacklevel=3)
    return files.existing(path)


def write_engine(comparison: BaseComparison, result: Result, path: files.PathLike) -> str:
    """In a worker, from the build that was judged. Returns any warning."""
    trial, place = trial_of(comparison, result), Path(path).expanduser().absolute()
    return on_engine(comparison, trial, "saving", _write, place, comparison.source_files())


def on_engine(comparison: BaseComparison, trial: Trial, label: str, function: Callable[..., Any], *more: Any) -> Any:
    """`function(model, workload, trial, *more)`, in a worker on this machine."""
    outcome = supervisor.run(comparison.task_on(trial, label, function, *more))
    outcome.raise_any_error()
    return outcome.value


def _write(model: Model, workload: Workload, trial: Trial, path: Path, made_from: list[str]) -> str:
    return workload.build(model, trial)._write(path, made_from)
