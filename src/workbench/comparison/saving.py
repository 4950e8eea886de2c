"""Save the engine of a result, from the build that was judged."""

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from workbench.comparison.compare import Comparison
from workbench.core import files
from workbench.loaders.model import Model
from workbench.reports.result import Result
from workbench.workers import supervisor
from workbench.workloads.base import Workload
from workbench.workloads.trial import Trial


def save_engine(comparison: Comparison, result: Result, path: files.PathLike) -> Path:
    if warning := write_engine(comparison, result, path):
        warnings.warn(warning, stacklevel=3)
    return files.existing(path)


def write_engine(comparison: Comparison, result: Result, path: files.PathLike) -> str:
    """Write the engine, and return any warning about settings that its file cannot hold."""
    place = Path(path).expanduser().absolute()
    return on_this_machine(comparison, result, "saving", _write, place, comparison.setup.source_files())


def on_this_machine(
    comparison: Comparison, result: Result, label: str, function: Callable[..., Any], *more: Any
) -> Any:
    """Call `function(model, workload, trial, *more)` in a worker that is not on the executor, as it writes files."""
    outcome = supervisor.run(comparison.task_on(comparison.trial_of(result), label, function, *more))
    outcome.raise_any_error()
    return outcome.value


def _write(model: Model, workload: Workload, trial: Trial, path: Path, made_from: list[str]) -> str:
    return workload.build(model, trial).write(path, made_from)
