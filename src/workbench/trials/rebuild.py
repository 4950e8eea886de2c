"""Build the engine of a result again, to time it or to save it."""

from dataclasses import replace
from pathlib import Path

from workbench.backends import registry
from workbench.core import files
from workbench.core.errors import WorkbenchError
from workbench.loaders.model import Model
from workbench.reports.result import Result
from workbench.trials.base_comparison import BaseComparison
from workbench.trials.workload import Trial, Workload
from workbench.workers import supervisor


def trial_of(comparison: BaseComparison, result: Result) -> Trial:
    trial = comparison.trial(registry.find(result.backend), result.precision)
    return replace(trial, keep=tuple(result.repaired_layers), fp32_output_layers=result._fp32_output_layers)


def save_engine(comparison: BaseComparison, result: Result, path: files.PathLike) -> Path:
    """In a worker, from the build that was judged."""
    trial, target = trial_of(comparison, result), Path(path).expanduser().absolute()
    imports = trial.backend.imports(comparison.model, trial.asked)
    task = comparison.task(
        "saving", _save, comparison.frozen[0], comparison.frozen_workload, trial, target, imports=imports
    )
    if (outcome := supervisor.run(task)).status:
        raise WorkbenchError(outcome.reason)
    return files.existing(path)


def _save(model: Model, workload: Workload, trial: Trial, path: Path) -> None:
    workload.build(model, trial).save(path)
