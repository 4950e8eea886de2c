"""What a model is run on, and how its outputs are judged there: tensors, a stream, a dataset or prompts."""

import os
from pathlib import Path
from typing import Any

from workbench.core.errors import InputError
from workbench.inputs import datasets
from workbench.inputs.datasets import as_dataset, tables
from workbench.inputs.datasets.typed_tables import is_frame
from workbench.inputs.prompting import as_prompts, for_a_language_file, is_for_decoding
from workbench.loaders.model import Model
from workbench.workloads.base import Workload
from workbench.workloads.dataset.workload import DatasetWorkload
from workbench.workloads.feedback.workload import FeedbackWorkload
from workbench.workloads.prompts.workload import PromptWorkload
from workbench.workloads.setup import Setup
from workbench.workloads.tensors.workload import TensorWorkload


def workload_for(setup: Setup, inputs: Any) -> Workload:
    """Read and check the inputs. Nothing is run yet."""
    task = setup.settings.task
    if setup.settings.feedback is not None:
        if task is not None or is_for_decoding(inputs) or as_dataset(inputs) is not None:
            raise InputError("feedback goes with plain inputs and more_inputs, and not with a task, data or prompts.")
        return FeedbackWorkload.of(setup, inputs)
    if setup.model.takes_as_prompts(inputs) or (setup.model.is_language_file and is_for_decoding(inputs)):
        return PromptWorkload.of(setup, for_a_language_file(inputs, setup.model, setup.original))
    if prompts := as_prompts(inputs, setup.model, task):
        return PromptWorkload.of(setup, prompts)
    has_no_task = task is None and not (setup.model.task or setup.original.task)
    if has_no_task and _takes_columns_by_name(setup.model) and _names_a_table(inputs):
        inputs = datasets.dataset(inputs, label="")  # No column has to be told apart as the labels.
    if not setup.model.obstacle and not (has_no_task and is_frame(inputs)):
        if (dataset := as_dataset(inputs, for_a_task=task is not None)) is not None:
            return DatasetWorkload.of_dataset(setup, dataset)
        if task is not None:
            return DatasetWorkload.of(setup, inputs)
    return TensorWorkload.of(setup, inputs)


def data_name(inputs: Any) -> str:
    """Return the name of a file, a folder, a dataset or prompts. Tensors in memory have none."""
    if isinstance(inputs, str | os.PathLike):
        return Path(inputs).name
    return inputs.name if isinstance(inputs, datasets.Dataset) or is_for_decoding(inputs) else ""


def _takes_columns_by_name(model: Model) -> bool:
    has_several_inputs = model.signature is not None and len(model.signature.specs) > 1
    return bool(model.columns) or (has_several_inputs and (model.has_strings or model.takes_missing_values))


def _names_a_table(inputs: Any) -> bool:
    return isinstance(inputs, str | os.PathLike) and Path(inputs).suffix.lower() in tables.SUFFIXES
