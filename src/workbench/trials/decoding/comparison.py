"""A comparison of decoding: quality against the reference, and the cache against the build's own uncached pass."""

import copy
import functools
import math
import os
from dataclasses import replace
from typing import Any

from workbench.backends import registry
from workbench.core.codes import Code, Note, code_of
from workbench.core.errors import WorkbenchError
from workbench.core.precisions import FP32, precision_of
from workbench.inputs.prompting import Prompts
from workbench.judging import cache_check, divergence, evidence
from workbench.judging.divergence import Divergence
from workbench.judging.tasks.transcription import word_error_rate
from workbench.loaders.language import rules_of
from workbench.loaders.model import Model
from workbench.reports.decoding import Continuation, Decoding
from workbench.reports.result import Result
from workbench.trials.base_comparison import BaseComparison
from workbench.trials.decoding.trial import Decoded, run_trial
from workbench.trials.decoding.workload import DecodingWorkload, run_reference
from workbench.trials.judge import checkpoint_note, measured, without_outputs
from workbench.trials.reference import reference_name
from workbench.trials.settings import Settings
from workbench.trials.workload import Trial
from workbench.workers import supervisor
from workbench.workers.worker import Outcome

_FOR_A_FORWARD_PASS = (
    "more_inputs",
    "calibration",
    "expected",
    "tolerance",
    "atol",
    "min_sqnr_db",
    "accept",
    "outputs",
)
_UNCHECKED = (Code.NO_EVIDENCE, Code.TOO_FEW_ITEMS, Code.NOT_AS_GENERATE)
_IMPORTS = (
    "transformers.cache_utils",
    "transformers.masking_utils",
    "transformers.generation.utils",
)


class DecodingComparison(BaseComparison):
    decoding = streams = True
    worker_imports = (*BaseComparison.worker_imports, run_trial.__module__, *_IMPORTS)

    def __init__(self, model: Any, prompts: Prompts, settings: Settings) -> None:
        super().__init__(model, settings)
        self.prompts, self.listens = prompts, prompts.reader.feature_extractor is not None
        self.by_words = self.listens and bool(settings.task or prompts.transcripts or settings.max_drop is not None)
        unused = [name for name in _FOR_A_FORWARD_PASS if getattr(settings, name) not in (None, [])]
        unused += ["task"] * (settings.task not in (None, *["transcription"] * self.listens))
        if unused := unused + ["max_drop"] * (settings.max_drop is not None and not self.listens):
            raise WorkbenchError(f"{unused[0]} does not apply to these prompts. Their limit is max_kl.")
        for side in filter(None, (self.model, self.other)):
            if rules_of(side).vocabulary != prompts.reader.rules.vocabulary:
                raise WorkbenchError(
                    f"{side.name} has another vocabulary than the model that the prompts were made for."
                )
        self.notes += prompts.notes
        if prompts.batch_size == 1 and not self.listens:
            self.notes.append(Note("Padding was not checked: that takes a batch_size above 1.", Code.PROMPTS))
        if precision_of(self.model.holds).reduced and not self.other:
            self.notes.append(
                Note(
                    "This file is its own reference. Pass reference= to hold it to its source model.",
                    Code.OWN_REFERENCE,
                )
            )

    @functools.cached_property
    def workload(self) -> DecodingWorkload:
        (frozen, identity), model = self._frozen_reference, self.other or self.model
        arguments = frozen, DecodingWorkload(self.prompts, identity), self.device, self.settings.reference_precision
        imports = [*registry.native(model).imports(model, "fp32"), *_IMPORTS]
        outcome = self.run_reference_task(self.task("the reference", run_reference, *arguments, imports=imports))
        self._check_reference(outcome)
        workload = DecodingWorkload(self.prompts, self.frozen[1])
        failed = workload.expected, Note(f"the reference could not run: {outcome.reason}", Code.NO_REFERENCE), None
        workload.expected, workload.unusable, workload.library_note = outcome.value or failed
        return workload

    @property
    def preparer(self) -> Model:
        model, reader = copy.copy(self.model), self.prompts.reader
        model.tokenizer, model.feature_extractor = reader.tokenizer, reader.feature_extractor
        return model

    @functools.cached_property
    def _wanted(self) -> list[list[int]]:
        return [one.tokens for one in self.workload.expected]

    def _trial_task(self, trial: Trial) -> supervisor.Task:
        task = self.task_on(trial, trial.label, run_trial)
        return replace(task, imports=[*task.imports, *_IMPORTS])

    def _result(self, trial: Trial, outcome: Outcome) -> Result:
        if outcome.status:
            return without_outputs(trial, outcome)
        result, found = measured(trial, outcome), outcome.value.outputs[0]
        result.decoding = Decoding(min(self.prompts.batch_size, len(self.prompts)), found.first_token_ms)
        if unusable := self.workload.unusable:
            return replace(result, reason=str(unusable), code=code_of(unusable))
        result.decoding.continuations = self._continuations(found)
        whole = Divergence.joined(found.divergences)
        limit = self._limit(trial, outcome, whole, result)
        result.metrics = {metric.name: metric for metric in divergence.metrics(whole, limit)}
        quality = divergence.fault(whole, limit, by_default=self.settings.max_kl is None)
        if self.listens:
            quality = self._by_words(trial, result, whole, quality)
        coarse = precision_of(self.settings.reference_precision)  # against which a build's own rounding may not show
        cache = cache_check.fault(found.cache_errors, trial.target, coarse.slice_tolerance / 6 * coarse.reduced)
        result.reason, result.code = cache if cache[0] and quality[1] != Code.NOT_FINITE else quality
        if note := self.workload.library_note:
            if note.code == Code.NOT_AS_GENERATE and not result.reason:
                result.reason, result.code = str(note), note.code
            else:
                result.notes.append(note)
        result.status = "unchecked" if result.code in _UNCHECKED else "differs" if result.reason else "agrees"
        return result

    def _limit(self, trial: Trial, outcome: Outcome, whole: Divergence, result: Result) -> float:
        if self.settings.max_kl is not None:
            return self.settings.max_kl
        limit = trial.target.max_kl
        if self._is_as_published(trial) and whole.kl.mean() > limit and (run := self._as_published(trial, outcome)):
            own = float(Divergence.joined(run.outputs[0].divergences).kl.mean())
            if limit < 2 * own < math.inf:
                result.notes.append(checkpoint_note(trial.precision, f"a KL of {own:.2g}"))
                return 2 * own
        return limit

    def _by_words(self, trial: Trial, result: Result, whole: Divergence, by_kl: tuple[str, str]) -> tuple[str, str]:
        """Add the word error rate, and let it decide if that was asked for."""
        texts = result.texts, result.reference_texts, self.prompts.transcripts
        exact = self._is_the_reference(trial) or not divergence.fault(whole, FP32.max_kl, by_default=True)[0]
        wer, changes, words = word_error_rate(*texts, self.settings.max_drop, exact=exact)
        rows = ({"item": n, "input": self.prompts.sources[n]} | row for n, row in changes.items())
        result.changed_items = sorted(rows, key=lambda row: -row["loss"])
        if not self.by_words:
            result.metrics["wer"] = replace(wer, max_drop=None, has_evidence=True, items_needed=None)
            return by_kl
        result.metrics = {"wer": wer} | result.metrics
        if wer.drop > (wer.max_drop or 0) + 1e-12:
            return f"{wer} in word accuracy, where {100 * (wer.max_drop or 0):g}% is allowed", Code.METRIC_DROP
        if by_kl[1] == Code.NOT_FINITE or (by_kl[0] and (self.settings.max_kl is not None or not words)):
            return by_kl
        if not words:
            return "the reference gets no words right, so any backend would meet the budget", Code.NO_EVIDENCE
        if by_kl[0] and not trial.target.reduced:
            result.notes.append(Note(f"It meets the metric, but {by_kl[0]}.", Code.NUMERIC_FAULT))
        if not wer.has_evidence:
            return evidence.too_few_items(wer), Code.TOO_FEW_ITEMS
        return "", ""

    def _continuations(self, found: Decoded) -> list[Continuation]:
        pieces, parts = (
            self.prompts.reader.pieces,
            (self.prompts.sources, self._wanted, found.divergences, found.tokens),
        )
        return [
            Continuation(
                prompt,
                pieces(want),
                [float(f"{min(x, 1e30):.3g}") for x in one.kl],
                pieces(own),
                len(os.path.commonprefix([want, own])),
            )  # type: ignore[list-item]
            for prompt, want, one, own in zip(*parts, strict=True)
        ]

    @property
    def _reference_name(self) -> str:
        name = reference_name(self.other or self.model, self.device, self.settings.reference_precision)
        return f"{self.other.name} ({name})" if self.other else name

    @property
    def _items_fingerprint(self) -> str | None:
        return self.prompts.items_fingerprint

    def _described(self) -> tuple[dict[str, dict[str, str]], str | None, str | None]:
        prompts = self.prompts
        words = f"{len(prompts):,} in batches of {prompts.batch_size}, each with up to {prompts.new_tokens} new tokens"
        return {"inputs": {"prompts": words}}, prompts.fingerprint, "transcription" if self.by_words else None
