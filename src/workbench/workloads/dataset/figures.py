"""From the scores on all the data to the figures and notes of a result."""

from collections import Counter
from dataclasses import replace

from workbench.core.codes import Code, Note
from workbench.inputs.datasets.recording import Recording
from workbench.judging import numeric
from workbench.judging.tasks.criterion import Criterion
from workbench.judging.verdict import Evidence
from workbench.reports.result import Figures
from workbench.workloads.dataset.evaluation import Evaluation, Scores
from workbench.workloads.trial import Trial

_CLASSES_KEPT = 20


def with_scores(
    on_samples: Evidence, scores: Scores, evaluation: Evaluation, recording: Recording, trial: Trial, calibrated_on: int
) -> Evidence:
    """Put the evidence of all the data in place of that of the samples. `calibrated_on` counts items left out."""
    evidence, criterion = evaluation.evidence(scores), evaluation.criterion
    metrics, class_losses = evidence.figures.metrics, evidence.figures.class_losses[:_CLASSES_KEPT]
    figures = replace(on_samples.figures, metrics=metrics, class_losses=class_losses)
    numbers = numeric.worst(scores.deviations)
    if scores.deviations and not scores.is_thinned:
        for name in ("max_error", "relative_error", "sqnr_db", "cosine", "top1_changed"):
            setattr(figures, name, getattr(numbers, name))
    figures.worst_batches = [x.index for x in sorted(scores.deviations, key=lambda x: -x.severity) if x.reason]
    notes = [*on_samples.notes, *evidence.notes, *_notes_on_items_left_out(scores, calibrated_on)]
    faults = list(evidence.faults)
    if criterion:  # The task knows what an answer is.
        same = metrics.get("same_answer")
        figures.top1_changed = round(same.drop * same.items) if same else None
    if criterion and figures.metric:
        if calibrated_on:
            figures.metric.reference_on_all = evaluation.reference_on_all()
        figures.points = criterion.points(scores.ours, scores.theirs)
        most_harmed = _list_changes(figures, scores, criterion, recording)
        if most_harmed and Code.NOT_FINITE not in (fault.code for fault in faults):
            figures.worst_batches = most_harmed
        remark = criterion.remark(scores.ours, scores.theirs)
        if remark and faults and faults[0].code == Code.METRIC_DROP:
            faults[0] = Note(f"{faults[0]}. {remark.rstrip('.')}", Code.METRIC_DROP)
        elif remark:
            notes.append(Note(remark, Code.TASK_REMARK))
        inexact = numbers.reason or next(iter(on_samples.faults), "")
        if inexact and not faults and not trial.target.reduced:
            text = f"It meets the metric, but fails the numeric test by more than rounding explains: {inexact}."
            notes.append(Note(text, Code.NUMERIC_FAULT))
    return replace(evidence, faults=tuple(faults), notes=tuple(notes), figures=figures)


def _list_changes(figures: Figures, scores: Scores, criterion: Criterion, recording: Recording) -> list[int]:
    """Fill in the changed items, and return the batches that hold them, the most harmed first."""
    rows = sorted(criterion.changes(scores.ours, scores.theirs).items(), key=lambda pair: -pair[1]["loss"])
    figures.changed_items = [
        {"item": scores.items[position], "input": recording.sources[scores.items[position]]} | row
        for position, row in rows
    ]
    harm = Counter[int]()
    for position, row in rows:
        harm[scores.batches[position]] += max(row["loss"], 0)
    return [batch for batch, _ in harm.most_common()]


def _notes_on_items_left_out(scores: Scores, calibrated_on: int) -> list[str]:
    notes: list[str] = []
    if calibrated_on and scores.items:
        text = f"It was calibrated on {calibrated_on:,} of the items, and judged on the other {len(scores.items):,}."
        notes.append(Note(text, Code.CALIBRATION))
    if scores.unanswered and scores.items:
        text = f"The reference is NaN on {scores.unanswered:,} of the items, so those were left out."
        notes.append(Note(text, Code.NO_EVIDENCE))
    return notes
