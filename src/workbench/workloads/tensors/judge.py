"""The numeric test on all the calls of a workload."""

import math
from dataclasses import dataclass, replace
from typing import Any

from workbench.core.codes import Code, Note
from workbench.core.errors import one_line
from workbench.inputs.arguments import Sample
from workbench.judging import numeric
from workbench.judging.evidence import NOT_HELD_OUT
from workbench.judging.focus import Focus
from workbench.judging.numeric import Deviation, Limits
from workbench.judging.pairing import left_out
from workbench.judging.verdict import Evidence, present
from workbench.reports.result import FIGURES, Figures
from workbench.workloads.tensors.reference import Reference

_MOST_NAMED = 6  # of the other calls that differ


@dataclass(frozen=True)
class Outputs:
    """What an engine returned for the samples."""

    first: list[Any]
    warm: list[Any]  # for the same inputs again, after the warm-up
    copied: list[str] | None  # the inputs of the first call that it had to copy
    scores: Any = None  # on all the batches, if there is a dataset or a task


@dataclass
class Judge:
    """Holds any outputs for these inputs against their reference."""

    samples: list[Sample]
    reference: Reference
    limits: Limits
    external: bool = False  # the reference is another model, or given outputs
    embeddings: bool = False  # the outputs are known to hold no classes
    focus: Focus = Focus()

    def one(self, outputs: Any, precision: str, index: int, want: Any = None) -> Deviation:
        """Judge the outputs of one call. `want` takes the place of the reference's outputs."""
        want = self.reference.outputs[index] if want is None else want
        noise = self.reference.noise[index] if self.reference.noise else None
        pairing: dict[str, Any] = {"pair_in_order": self.external, "focus": self.focus.on(self.samples[index].inputs)}
        found = numeric.judge(outputs, want, precision, self.limits, noise, **pairing)
        found.top1_changed = None if self.embeddings else found.top1_changed
        return replace(found, index=index, reason=found.reason and f"on {self.samples[index].label}, {found.reason}")

    def worst(self, outputs: list[Any], precision: str) -> Deviation:
        """Judge the outputs of every call."""
        each = [self.one(got, precision, index) for index, got in enumerate(outputs)]
        overall = numeric.worst(each)
        if others := [self.samples[one.index].label for one in each if one.reason and one.index != overall.index]:
            named = others if len(others) <= _MOST_NAMED else [*others[:_MOST_NAMED], "…"]
            overall.reason += f". It also differs on {', '.join(named)}"
        return overall

    def evidence(self, outputs: Outputs, precision: str) -> Evidence:
        labels = [sample.label for sample in self.samples]
        figures = Figures(
            all_outputs=outputs.first, references=self.reference.outputs, input_labels=labels, copied=outputs.copied
        )
        if self.reference.unusable:
            return Evidence(doubts=present(self.reference.unusable), figures=figures)
        found = self.worst(outputs.first, precision)
        if not found.reason and outputs.warm and (warm := self.worst(outputs.warm, precision)).reason:
            found = replace(warm, reason=f"once warmed up, {warm.reason}", code=Code.CHANGES_WHEN_WARM)
            figures.all_outputs = outputs.warm + outputs.first[len(outputs.warm) :]
        figures = replace(figures, **{name: getattr(found, name) for name in (*FIGURES, "top1_changed")})
        figures.worst_input, figures.worst_output = found.index, found.output
        figures.focus = self.focus.on(self.samples[found.index].inputs)
        return Evidence(
            faults=present(Note(found.reason, found.code)),
            doubts=present(self.reference.blank, None if self._has_unseen_items() else NOT_HELD_OUT),
            notes=self._notes_on_unpaired(outputs.first[0]),
            figures=figures,
        )

    def allowing_for_checkpoint(self, evidence: Evidence, published: Outputs, precision: str) -> Evidence:
        """It is no fault to be off by up to twice as much as the checkpoint is at its own precision."""
        own = self.worst(published.first, precision)
        if own.reason and self.worst(evidence.figures.all_outputs, precision).severity <= 2 * own.severity < math.inf:
            note = checkpoint_note(precision, f"{own.severity:.2g} times the usual limit")
            return replace(evidence, faults=(), notes=(*evidence.notes, note))
        return evidence

    def change_when_warm(self, outputs: Outputs, precision: str) -> Note | None:
        """Say how the outputs have moved during the warm-up, if they have. A metric is measured before that."""
        for sample, warm, cold in zip(self.samples, outputs.warm, outputs.first, strict=False):
            if moved := numeric.judge(warm, cold, precision, focus=self.focus.on(sample.inputs)).reason:
                reason = f"once warmed up, it no longer gives its own first outputs: on {sample.label}, {moved}"
                return Note(reason, Code.CHANGES_WHEN_WARM)
        return None

    def _has_unseen_items(self) -> bool:
        return not self.focus.calibrated_on or any(any(self.focus.on(x.inputs).unseen) for x in self.samples)

    def _notes_on_unpaired(self, outputs: Any) -> tuple[str, ...]:
        if not self.focus.partly:
            return ()
        sides = zip(("model's", "reference's"), left_out(outputs, self.reference.outputs[0], self.focus), strict=True)
        return tuple(
            Note(
                f"Not compared, for want of a partner: the {side} {one_line(', '.join(paths))}.", Code.UNPAIRED_OUTPUTS
            )
            for side, paths in sides
            if paths
        )


def checkpoint_note(precision: str, distance: str) -> str:
    text = f"The checkpoint is stored in {precision}. Run so in eager, it is itself {distance} from its fp32 cast"
    return Note(f"{text}, and twice that is allowed.", Code.CHECKPOINT_ROUNDING)
