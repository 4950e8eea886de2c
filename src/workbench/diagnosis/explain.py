"""Say where a model goes wrong on a backend, and why."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from workbench.backends import registry
from workbench.comparison.model_layers import model_layers
from workbench.core import progress
from workbench.core.codes import Code, code_of
from workbench.core.recipe import Recipe
from workbench.diagnosis import cache_fault, drift, layer_search, table_rows
from workbench.diagnosis.case import JudgedTrial
from workbench.diagnosis.causes import NO_REMEDY
from workbench.diagnosis.correction.correct import Corrector
from workbench.diagnosis.correction.edits import Edits
from workbench.diagnosis.rounding import ranking
from workbench.loaders.model import Model
from workbench.reports.explanation import Explanation
from workbench.reports.result import Result
from workbench.workloads.tensors.reference_runs import for_original


def explain(
    model: Any, inputs: Any, backend: str, precision: str | torch.dtype | Recipe | None = None, **settings: Any
) -> Explanation:
    """Name the layer at fault, the cause and a remedy. It also takes `compare`'s other arguments."""
    with progress.bar():
        case = JudgedTrial.of(model, inputs, backend, precision, settings)
        for investigate in INVESTIGATIONS:
            if why := investigate(case):
                break
        else:
            notes = [] if case.result.status == "unchecked" else [ranking.TRY_ONE_PASS]
            why = Explanation(cause="unknown", remedy=NO_REMEDY, notes=notes)
    for found in (why, *why.others):
        found.result = case.result
    if isinstance(why.corrector, Edits):
        why.corrector = Corrector(why.corrector, case, inputs, settings)
    if not why.model_layers:  # An explanation of a random reference has that model's layers.
        setup = case.comparison.setup
        layered = setup.original if setup.model.holds_tokenizer else setup.model  # A GGUF file has no graph.
        why.model_layers = model_layers(layered, case.trial.built_with, case.trial.backend)
    return why


def can_explain(model: Model, result: Result, *, has_reference: bool) -> bool:
    """Return whether a search makes sense. A compiled file can only be compared with another model."""
    wrong = result.status in ("differs", "failed", "unsupported") or result.code == Code.RANDOM_REFERENCE
    return wrong and result.code != Code.PRECISION_NOT_RUN and (has_reference or not model.device)


def _nothing_to_search(case: JudgedTrial) -> Explanation | None:
    if case.result.status == "agrees":
        return Explanation(notes=[note for note in case.result.notes if code_of(note) == Code.OTHER_PRECISION])
    if case.result.code == Code.PRECISION_NOT_RUN:
        return layer_search.no_search(case.result.reason)
    return None


def _gguf_file(case: JudgedTrial) -> Explanation | None:
    if not case.comparison.model.holds_tokenizer:
        return None
    from workbench.diagnosis.gguf import causes

    advice = f"Pass the model that {case.comparison.model.name} was converted from as reference=."
    notes = [] if case.comparison.setup.other else [advice]
    return causes.investigate(case) or Explanation(cause="unknown", remedy=NO_REMEDY, notes=notes)


def _decoder_file(case: JudgedTrial) -> Explanation | None:
    """An ONNX decoder is searched on one call of it, which reads the prompt that diverges most."""
    setup, call = case.comparison.setup, case.comparison.workload.worst_step(case.comparison.model, case.result)
    if call is None or case.result.status != "differs":
        return None
    settings = {"reference": setup.other, "device": setup.device, "executor": setup.settings.executor}
    why = explain(setup.model, call, case.trial.backend.name, case.trial.built_with, **settings)
    return replace(why, notes=[*why.notes, "This is about one call, on the worst prompt."]) if why.cause else None


def _random_reference(case: JudgedTrial) -> Explanation | None:
    """Explain a random `reference=` in place of the model, since nothing can be compared with it."""
    setup = case.comparison.setup
    if not (setup.other and case.calls and case.calls.judge.reference.random):
        return None
    first, *more = (sample.inputs for sample in for_original(setup, case.calls.judge.samples))
    backend = registry.native(setup.other).name
    why = explain(setup.other, first, backend, more_inputs=more, device=setup.device, executor=setup.settings.executor)
    return replace(why, notes=[*why.notes, "This is about the reference, which is random."])


# Each investigation returns None if it does not apply to the case. The first explanation is the answer.
INVESTIGATIONS: tuple[Callable[[JudgedTrial], Explanation | None], ...] = (
    _nothing_to_search,
    _gguf_file,
    cache_fault.investigate,
    _decoder_file,
    _random_reference,
    drift.investigate,
    table_rows.investigate,
    layer_search.investigate,
    ranking.investigate,
)
