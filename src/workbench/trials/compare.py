"""The main call: a model on several backends and precisions."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Executor
from typing import Any

import torch

from workbench.backends import registry
from workbench.backends.base import Backend
from workbench.core import progress
from workbench.core.errors import WorkbenchError
from workbench.core.precisions import precision_name, precision_of, usual_precisions
from workbench.core.torch_compat import cpu_has_bf16
from workbench.inputs.prompting import as_prompts
from workbench.loaders import load
from workbench.reports.report import Report
from workbench.trials.base_comparison import BaseComparison
from workbench.trials.comparison import Comparison
from workbench.trials.decoding.comparison import DecodingComparison
from workbench.trials.leaders import retime_leaders
from workbench.trials.settings import Settings, settings_among
from workbench.trials.trial import run_trial
from workbench.trials.workload import Trial
from workbench.workers import forkserver


def compare(
    model: Any,
    inputs: Any = None,
    *,
    backends: Sequence[str] | str | None = None,
    precisions: Sequence[str | torch.dtype] | str | torch.dtype | None = None,
    device: str | torch.device | None = None,
    more_inputs: Sequence[Any] | None = (),
    calibration: Any = None,
    reference: Any = None,
    expected: Sequence[Any] | None = None,
    tolerance: float | None = None,
    atol: float | None = None,
    min_sqnr_db: float | None = None,
    accept: Callable[[Any, Any], Any] | None = None,
    timing: bool = True,
    timeout: float = 600,
    executor: Executor | None = None,
    options: dict[str, bool] | None = None,
    task: str | Callable[[Any, Any], Any] | None = None,
    max_drop: float | None = None,
    outputs: Sequence[str | int] | str | None = None,
    max_kl: float | None = None,
    reference_precision: str | torch.dtype = "fp32",
    threads: int | None = None,
) -> Report:
    """Is the model still right on each backend at each precision, and how fast is it there?

    inputs: a tuple is positional, a dict is by name, a path is read, None is random, anything else is one argument.
        A dataset, or its source, is streamed. Prompts are decoded.
    more_inputs: further calls to check; dimensions that vary among all the inputs are built dynamic.
    calibration: for int8_calib; batches, a dataset, a Calibration or its file.
    reference, expected: another model to judge against, or outputs with one entry for each call.
    tolerance, atol, min_sqnr_db: relative to the output's scale, absolute, and signal to noise.
    accept: `(outputs, reference outputs) -> bool`, in place of the numeric test.
    timeout: seconds for each trial.
    options: optimisers to switch off, as `explain` suggests them.
    task: "classification", "embedding", "detection", "segmentation", "transcription", or
        `(outputs, labels) -> a score for each item`. Its metric then decides.
        A hub model's own is taken if there is a dataset.
    max_drop: the share of the reference's metric that may be lost.
    outputs: the names or positions of those to judge.
    max_kl: for prompts, the mean KL divergence from the reference that is allowed, in nats.
    reference_precision: bf16 or fp16, for a model that does not fit in fp32.
    threads: on the CPU, for every backend; by default, as many as torch has.
    """
    settings = Settings(**settings_among(locals()))
    chosen, named = backend_list(backends), precision_list(precisions)
    with progress.bar():
        comparison = comparison_for(model, inputs, settings)
        results = list(comparison.run(trials_for(comparison, chosen, named)))
        report = comparison.report(results, [backend.name for backend in chosen], named)
        retime_leaders(comparison, report)
    comparison.get_ready_for_the_next()
    report._asked = inputs, vars(settings)
    return report


def comparison_for(model: Any, inputs: Any, settings: Settings) -> BaseComparison:
    if settings.executor is None:
        forkserver.get_ready(run_trial.__module__)
    if prompts := as_prompts(inputs, model := load(model), settings.task):
        return DecodingComparison(model, prompts, settings)
    return Comparison(model, inputs, settings)


def _as_list(given: Any, what: str) -> list[Any]:
    if given is None:
        return []
    names = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not names:
        raise WorkbenchError(f"The list of {what} is empty. Leave it out to get the usual ones.")
    return names


def backend_list(given: Any) -> list[Backend]:
    return list(dict.fromkeys(map(registry.find, _as_list(given, "backends"))))


def precision_list(given: Any) -> list[str]:
    return list(dict.fromkeys(map(precision_name, _as_list(given, "precisions"))))


def trials_for(comparison: BaseComparison, backends: list[Backend], precisions: list[str]) -> list[Trial]:
    """Every pair that was named. What was left to the defaults is included only where it can work."""
    model, device = comparison.model, comparison.device

    def possible(backend: Backend, precision: str) -> bool:
        return registry.obstacle(backend, model, precision, device, comparison.decoding) is None

    if not backends:
        quick = [x for x in registry.BACKENDS.values() if x.quick and model.kind in x.formats]
        backends = [backend for backend in quick if possible(backend, "fp32")] or quick or [registry.native(model)]
    usual = usual_precisions(
        gpu=device != "cpu", bf16=cpu_has_bf16(), calibrated=comparison.can_calibrate, decoding=comparison.decoding
    )
    usual = [model.stored_at] if precision_of(model.stored_at).reduced else usual
    # With a reference, the question is whether the file itself is right, and not what else could be built from it.
    is_checked_file = model.is_engine and not comparison.is_own_reference and not precision_of(model.stored_at).reduced
    if is_checked_file or model.holds != model.stored_at:
        usual = [model.first_precision]
    return [
        comparison.trial(backend, precision)
        for backend in backends
        for precision in precisions or [name for name in usual if name == usual[0] or possible(backend, name)]
    ]
