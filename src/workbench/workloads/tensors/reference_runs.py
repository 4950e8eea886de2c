"""Have workers run the reference on some samples, and make a judge of what they find."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from workbench.backends import registry
from workbench.core import trees
from workbench.core.codes import Code, Note
from workbench.core.errors import InputError, WorkbenchError, one_line
from workbench.core.tasks import task_named
from workbench.inputs.arguments import Sample, for_other_model
from workbench.judging.focus import Focus
from workbench.judging.numeric import Limits
from workbench.workers.worker import Outcome
from workbench.workloads.setup import Setup, check_reference
from workbench.workloads.tensors.judge import Judge
from workbench.workloads.tensors.reference import UNCHECKED_STATE, Reference, keeps_state, run_reference


def for_original(setup: Setup, samples: list[Sample]) -> list[Sample]:
    """Return the inputs as the reference takes them, if it is another model."""
    if not setup.other:
        return samples
    try:
        return [replace(sample, inputs=for_other_model(setup.other, sample)) for sample in samples]
    except InputError as error:
        raise InputError(f"The reference {setup.other.name} does not take these inputs. {error}") from None


@dataclass
class ReferenceRuns:
    setup: Setup
    device: str  # the comparison's, unless the reference fails there
    per_step: bool
    notes: list[str] = field(default_factory=list)
    runtime_refuses: bool = False  # the file's own runtime rejects inputs that have expected outputs

    def run(self, function: Callable[..., Any], samples: list[Sample], *more: Any) -> Outcome:
        """Call `function(original, samples, device, identity, *more)` in a worker."""
        setup = self.setup
        at_precision = functools.partial(function, precision=setup.settings.reference_precision)
        arguments = for_original(setup, samples), self.device, setup.frozen_original.identity, *more
        return setup.run_original(at_precision, *arguments, per_step=self.per_step)

    def judge_for(self, samples: list[Sample], expected: list[Any] | None, limits: Limits, focus: Focus) -> Judge:
        """The judge's samples lack the edge cases that the reference rejects."""
        setup, reference = self.setup, self._reference(samples, expected)
        for outputs in reference.outputs[:1]:
            focus.require(outputs)
        # A number of outputs that depends on the inputs is part of the answer.
        if not setup.is_own_reference and len({len(trees.leaves(outputs)) for outputs in reference.outputs}) == 1:
            lone = next(iter(getattr(setup.model, "output_names", ())), "")
            focus = replace(focus, partly=setup.model.is_engine or setup.original.is_engine, lone_output=lone)
        for label, why in reference.rejected.items():
            self.notes.append(Note(f"Skipped {label}, which the reference rejects: {why}", Code.SKIPPED_INPUT))
        accepted = [sample for sample in samples if sample.label not in reference.rejected]
        embeddings = not all(task_named(x.task).has_class_scores for x in (setup.model, setup.original))
        return Judge(accepted, reference, limits, not setup.is_own_reference, embeddings, focus)

    def _reference(self, samples: list[Sample], expected: list[Any] | None) -> Reference:
        setup, original, outcome = self.setup, self.setup.original, self._first_run(samples)
        reference = outcome.value or Reference.that_failed(outcome.reason)
        if expected is None:
            check_reference(outcome)
        else:  # The model's own run only tells whether it is random, and how noisy.
            raised = outcome.failure is WorkbenchError and not outcome.crashed
            self.runtime_refuses = raised and original.has_editable_graph
            reference = reference.with_outputs(expected)
            reference.stateful |= bool(original.device) and original.declares_state is None  # Nothing can tell.
        if setup.other:
            reference.name = f"{original.name} ({reference.name})"
        if not setup.is_own_reference and not reference.stateful and self._model_keeps_state(samples):
            reference.stateful = True
            if len(samples) == 1:
                reference.notes.append(UNCHECKED_STATE)
        return reference

    def _first_run(self, samples: list[Sample]) -> Outcome:
        """Fall back to the CPU, where a bad index is an error that leaves the process usable."""
        first = self.run(run_reference, samples)
        if self.device == "cpu" or first.code != Code.GPU_ERROR:
            return first
        self.device = "cpu"
        if (second := self.run(run_reference, samples)).code == Code.GPU_ERROR:
            return first
        moved = f"The reference ran on the CPU, since it failed on the GPU: {one_line(first.reason, 200)}"
        self.notes.append(Note(moved, Code.REFERENCE_ON_CPU))
        return second

    def _model_keeps_state(self, samples: list[Sample]) -> bool:
        """This is for a model that is judged against something else. One without state is checked again once warm."""
        setup, model = self.setup, self.setup.model
        if model.stateless or model.device:  # A compiled file could differ from itself through a fault.
            return bool(model.declares_state)
        if not setup.other:
            return False
        arguments = setup.frozen.snapshot, samples[:1], setup.device, setup.frozen.identity
        imports = registry.native(model).imports(model, "fp32")
        return bool(setup.run(setup.task("the model", keeps_state, *arguments, imports=imports)).value)
