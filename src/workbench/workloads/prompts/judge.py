"""Judge decoding: its quality against the reference, and its cache against the same build's uncached pass."""

import itertools
import math
import os
from dataclasses import dataclass, replace
from typing import Self

from workbench.backends.decoding.file_check import FileCheck
from workbench.core.codes import Code, Note
from workbench.core.precisions import FP32, precision_of
from workbench.inputs.prompting import Prompts
from workbench.judging import cache_check, divergence
from workbench.judging.divergence import Divergence
from workbench.judging.evidence import too_few_items
from workbench.judging.tasks.transcription import word_error_rate
from workbench.judging.verdict import Evidence, present
from workbench.reports.decoding import Continuation, Decoding
from workbench.reports.result import Figures
from workbench.workloads.base import AsPublished
from workbench.workloads.prompts.reference import Continuations
from workbench.workloads.prompts.steps import Decoded
from workbench.workloads.settings import Settings
from workbench.workloads.tensors.judge import checkpoint_note
from workbench.workloads.trial import Trial

_NO_WORDS = Note("the reference gets no words right, so any backend would meet the budget", Code.NO_EVIDENCE)
_FITTED_TO_ALL = Note(
    "it was fitted to every prompt that it was judged on, which proves nothing about others. "
    "Pass more prompts, or other texts as calibration",
    Code.NOT_HELD_OUT,
)


@dataclass(frozen=True)
class PromptJudge:
    max_kl: float | None
    max_drop: float | None
    reference_precision: str
    words_decide: bool  # the word error rate of a speech model decides, and not the divergence

    @classmethod
    def of(cls, prompts: Prompts, settings: Settings) -> Self:
        asks_for_words = bool(settings.task or prompts.transcripts or settings.max_drop is not None)
        words_decide = prompts.reader.takes_sound and asks_for_words
        return cls(settings.max_kl, settings.max_drop, settings.reference_precision, words_decide)

    def evidence(
        self,
        prompts: Prompts,
        wanted: Continuations,
        trial: Trial,
        found: Decoded,
        as_published: AsPublished | None,
        unseen: list[bool],
    ) -> Evidence:
        """`unseen` says for each prompt that the build was not fitted to it. The others can only show a fault."""
        decoding = Decoding(min(prompts.batch_size, len(prompts)), found.first_token_ms)
        if wanted.unusable:
            return Evidence(doubts=present(wanted.unusable), figures=Figures(decoding=decoding))
        decoding.continuations = _continuations(prompts, wanted, found)
        whole = Divergence.joined(found.divergences)
        limit, notes = self._limit(trial, whole, as_published)
        judged = Divergence.joined(list(itertools.compress(found.divergences, unseen)) or found.divergences)
        figures = Figures(decoding=decoding, metrics={x.name: x for x in divergence.metrics(judged, limit)})
        by_default = self.max_kl is None
        by_kl = divergence.fault(judged, limit, by_default=by_default)
        by_kl = by_kl or divergence.fault(whole, limit, by_default=by_default)
        doubts = present(None if any(unseen) else _FITTED_TO_ALL)
        evidence = Evidence(faults=present(by_kl), doubts=doubts, notes=notes + _held_out(unseen), figures=figures)
        if prompts.reader.takes_sound:
            is_exact = trial.equals_reference or not divergence.fault(whole, FP32.max_kl, by_default=True)
            evidence = self._with_words(evidence, prompts, trial, is_exact=is_exact)
        if not by_kl or by_kl.code != Code.NOT_FINITE:
            evidence = replace(evidence, faults=(*present(self._cache_fault(trial, found)), *evidence.faults))
        if not (note := wanted.library_note):
            return evidence
        if note.code == Code.NOT_AS_GENERATE and not evidence.faults and not evidence.doubts:
            return replace(evidence, doubts=(note,))
        return replace(evidence, notes=(*evidence.notes, note))

    def _limit(
        self, trial: Trial, whole: Divergence, as_published: AsPublished | None
    ) -> tuple[float, tuple[str, ...]]:
        """Return the mean divergence that is allowed, and any note on why it is not the usual one."""
        if self.max_kl is not None:
            return self.max_kl, ()
        limit = trial.target.max_kl
        if as_published and whole.kl.mean() > limit and (published := as_published()):
            own = float(Divergence.joined(published.divergences).kl.mean())
            if limit < 2 * own < math.inf:
                return 2 * own, (checkpoint_note(trial.precision, f"a KL of {own:.2g}"),)
        return limit, ()

    def _cache_fault(self, trial: Trial, found: Decoded) -> Note | None:
        reference = precision_of(self.reference_precision)  # Against a half one, a build's own rounding may not show.
        least_rounding = reference.slice_tolerance / 6 if reference.reduced else 0.0
        target = replace(trial.target, activations="int8") if found.quantises_activations else trial.target
        return cache_check.fault(found.cache_errors, target, least_rounding)

    def _with_words(self, by_kl: Evidence, prompts: Prompts, trial: Trial, *, is_exact: bool) -> Evidence:
        """Add the word error rate, and let it decide if that was asked for."""
        figures = by_kl.figures
        texts = figures.texts, figures.reference_texts, prompts.transcripts
        wer, changes, words = word_error_rate(*texts, self.max_drop, exact=is_exact)
        rows = ({"item": number, "input": prompts.sources[number]} | row for number, row in changes.items())
        figures.changed_items = sorted(rows, key=lambda row: -row["loss"])
        if not self.words_decide:
            figures.metrics["wer"] = replace(wer, max_drop=None, has_evidence=True, items_needed=None)
            return by_kl
        figures.metrics = {"wer": wer} | figures.metrics
        if wer.drop > (budget := wer.max_drop or 0) + 1e-12:
            reason = f"{wer} in word accuracy, where {100 * budget:g}% is allowed"
            return replace(by_kl, faults=(Note(reason, Code.METRIC_DROP),))
        if any(fault.code == Code.NOT_FINITE or self.max_kl is not None or not words for fault in by_kl.faults):
            return by_kl
        notes = by_kl.notes
        if not trial.target.reduced:
            notes += tuple(Note(f"It meets the metric, but {fault}.", Code.NUMERIC_FAULT) for fault in by_kl.faults)
        too_few = None if wer.has_evidence else Note(too_few_items(wer), Code.TOO_FEW_ITEMS)
        return replace(by_kl, faults=(), doubts=present(None if words else _NO_WORDS, too_few), notes=notes)


def with_file_check(evidence: Evidence, check: FileCheck) -> Evidence:
    """A wrong tokenizer or setting counts even if the file could not be run. It comes first, as the likely cause."""
    faults, notes = tuple(x.fault for x in check.differences), (*evidence.notes, *check.notes)
    if faults and evidence.error:
        return Evidence(
            faults=faults, notes=(*notes, Note(f"Its logits were not checked: {evidence.error}", Code.PROMPTS))
        )
    doubts = (*evidence.doubts, *present(check.doubt))
    return replace(evidence, faults=(*faults, *evidence.faults), doubts=doubts, notes=notes)


def _held_out(unseen: list[bool]) -> tuple[str, ...]:
    if all(unseen) or not any(unseen):
        return ()
    text = f"It was fitted to {unseen.count(False):,} of the prompts, and judged on the other {unseen.count(True):,}."
    return (Note(text, Code.CALIBRATION),)


def _continuations(prompts: Prompts, wanted: Continuations, found: Decoded) -> list[Continuation]:
    pieces, rows = (
        prompts.reader.pieces,
        zip(prompts.sources, wanted.tokens, found.divergences, found.tokens, strict=True),
    )
    return [
        Continuation(
            prompt,
            pieces(want),
            [float(f"{min(x, 1e30):.3g}") for x in one.kl],
            pieces(own),
            len(os.path.commonprefix([want, own])),
        )
        for prompt, want, one, own in rows
    ]
