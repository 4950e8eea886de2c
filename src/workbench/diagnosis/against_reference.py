"""The explanation for a model that differs from its `reference=` or `expected=` on any backend."""

from dataclasses import replace

from workbench.backends.base import EXPORT_OPTIMISER
from workbench.core.precisions import AS_IS
from workbench.core.recipe import ROOT
from workbench.diagnosis import causes, reproducer
from workbench.diagnosis.correction.edits import code_of, edits_for
from workbench.diagnosis.experiments import Failure
from workbench.diagnosis.match_reference import Fault, Pair, find_faults
from workbench.diagnosis.match_reference.pair import with_inputs_mended
from workbench.diagnosis.search import Finding
from workbench.reports.explanation import Explanation


def explain_difference(pair: Pair) -> Explanation | None:
    """Explain the difference. Return None if the model itself is right, so that the backend is at fault."""
    if not pair.verdict(at=pair.limits).reason:
        return None
    if not pair.verdict().reason:
        remedy = f"{pair.name} holds {pair.holds.name}, and agrees within those limits: check it at {AS_IS.name}."
        return Explanation(None, ROOT, "lost precision", remedy, reproducer="the file as a whole is the reproducer")
    settled = find_faults(pair)
    if not pair.faults:
        return _unexplained(pair)
    outcome = _outcome(pair) if settled else "That is not all: it still differs, and no further cause was found."
    if settled and outcome and any(fault.cause == "lost state" for fault in pair.faults):
        outcome = f"Apart from the lost state: {outcome[0].lower()}{outcome[1:]}"
    first, *others = (_explanation(pair, fault, outcome, settled=settled) for fault in pair.faults)
    edits = edits_for(pair) if settled else None
    return replace(first, others=others, notes=[] if settled else pair.notes, corrector=edits)


def _unexplained(pair: Pair) -> Explanation | None:
    if isinstance(pair.outputs(), Failure) and not pair.model.is_engine:
        return None
    why = Explanation(None, ROOT, "unknown", causes.NO_REMEDY, reproducer="no layer was found at fault")
    if isinstance(failure := pair.outputs(), Failure):
        return replace(why, notes=[f"{pair.name} does not run on these inputs, on any backend: {failure.reason}"])
    if pair.holds.reduced and pair.theirs and pair.ours:
        gradual = f"No layer makes the error jump: it grows gradually, as rounding to {pair.holds.name} would make it."
        pair.notes.append(f"{gradual} Judge it by a task's metric, or give its original to wb.repair.")
    return replace(why, notes=[f"{pair.name} itself does not give these outputs, on any backend.", *pair.notes])


def _outcome(pair: Pair) -> str:
    """Say what the remedies did when they were tried on the whole model."""
    count, trial = len(pair.faults), pair.experiments.trial
    if any(fault.cause == EXPORT_OPTIMISER.cause for fault in pair.faults):
        return "With this code and a new export, it agrees:"
    if any(fault.layers for fault in pair.faults):
        where = f" on {pair.sample.label}" if len(pair.judge.samples) > 1 else ""
        mended = (
            f"Given the value that {pair.their_name} has there" if count == 1 else f"With all {count} faults mended"
        )
        return f"{mended}, {pair.name} agrees{where}."
    if not any(fault.before or fault.after for fault in pair.faults):
        return ""
    samples = [with_inputs_mended(sample, pair.faults) for sample in pair.judge.samples]
    got = pair.experiments.outputs(pair.model, replace(pair.experiments.workload, samples=samples))
    if pair.verdict(got if isinstance(got, Failure) else dict(enumerate(got)), pair.faults, pair.limits).reason:
        return f"With this code {pair.name} itself agrees, but {trial.label} has a fault of its own:"
    return "With this code, it agrees:"


def _explanation(pair: Pair, fault: Fault, outcome: str, *, settled: bool) -> Explanation:
    what = fault.what if fault.tried and settled else f"{fault.what} {outcome}".strip()
    lines = [what, code_of(pair.faults)] if fault.before or fault.after else [what]
    why = Explanation(None, fault.step.layer, fault.cause, "\n".join(lines), fault.step.operator, fault.step.source)
    why.builds, why.reproducer = pair.experiments.builds, "the model and its reference are the smallest that show it"
    why.layers = fault.layers
    if fault.piece:
        why.reproducer = reproducer.files_or_reason(pair.experiments, Finding(fault.step, fault.piece))
    return why
