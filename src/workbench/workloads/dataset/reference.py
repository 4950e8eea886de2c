"""Run the reference on every batch of a dataset, in a worker."""

from dataclasses import replace
from typing import Any

from workbench.core.disk_list import DiskList
from workbench.inputs.arguments import Sample, for_other_model
from workbench.loaders.model import Model
from workbench.workloads.dataset.evaluation import Evaluation
from workbench.workloads.tensors.calls import seed
from workbench.workloads.tensors.reference import Reference, first_calls, reference_engine


def run_on_data(
    model: Model,
    samples: list[Sample],
    device: str,
    identity: str,
    evaluation: Evaluation,
    is_other: bool,
    precision: str = "fp32",
) -> tuple[DiskList, str]:
    """Return its answers, and `Reference.blank` for all the batches. `is_other` is for a `reference=`."""
    engine, blank = reference_engine(model, samples, device, precision, identity), list[str]()
    seed(0)
    first_calls(engine, model, samples, Reference(""))  # as each trial does, in case the model keeps state

    def call(_: int, sample: Sample) -> Any:
        one = Reference("")
        first_calls(
            engine, model, [replace(sample, inputs=for_other_model(model, sample)) if is_other else sample], one
        )
        if all(blank):
            one.weigh_evidence(evaluation.focus)
            blank.append(one.blank or one.unusable)
        return one.outputs[0]

    evaluation.record_reference(call)
    return evaluation.expected, blank[-1]
