"""Run the reference through a stream, in a worker."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from workbench.inputs.arguments import Sample, for_other_model
from workbench.loaders.model import Model
from workbench.workers.worker import Outcome
from workbench.workloads.feedback.wiring import Wiring
from workbench.workloads.setup import Setup
from workbench.workloads.tensors.calls import seed
from workbench.workloads.tensors.reference import Reference, first_calls, reference_engine
from workbench.workloads.tensors.reference_runs import ReferenceRuns


@dataclass(frozen=True)
class Stream:
    samples: list[Sample]  # as the model takes them
    wiring: Wiring
    state_type: torch.dtype | None = None  # for an experiment, a type that the state is rounded to between calls

    def on_reference(self, setup: Setup) -> Outcome:
        """Its value is each call with the reference's own state in it, and the outputs of each."""
        runs = ReferenceRuns(setup, setup.device, per_step=False)
        return runs.run(_run, self.samples[:1], self, setup.other is not None)


def _run(
    model: Model, first: list[Sample], device: str, identity: str, stream: Stream, is_other: bool, precision: str
) -> tuple[list[Sample], list[Any]]:
    """`first` is the first call as the reference takes it. `is_other` is for a `reference=`."""
    engine, reference, calls = reference_engine(model, first, device, precision, identity), Reference(""), []
    seed(0)
    for sample in stream.samples:
        inputs = stream.wiring.fed(sample.inputs, reference.outputs[-1]) if reference.outputs else sample.inputs
        if stream.state_type:
            inputs = stream.wiring.rounded(inputs, stream.state_type)
        calls.append(call := replace(sample, inputs=inputs))
        theirs = replace(call, inputs=for_other_model(model, call)) if is_other else call
        first_calls(engine, model, [theirs], reference)
    return calls, reference.outputs
