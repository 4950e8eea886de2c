"""A comparison for each batch size."""

from typing import Any

from workbench.comparison.compare import Comparison
from workbench.core.errors import InputError, WorkbenchError
from workbench.workloads import workload_for
from workbench.workloads.settings import Settings

_USUAL_SIZES = (1, 8, 32)


def comparisons_by_size(
    model: Any, inputs: Any, settings: Settings, sizes: list[int]
) -> tuple[dict[int, Comparison], list[str]]:
    """Run the reference at each size. A size that the model or the data rules out only gets a note."""
    given = Comparison.of(model, inputs, settings)
    made: dict[int, Comparison] = {}
    errors: dict[int, InputError] = {}
    notes = list(given.workload.notes)
    for size in sizes or _USUAL_SIZES:
        try:
            comparison = given if size == given.workload.batch_size else _resized(given, size, notes)
            comparison.run_reference()
            made[size] = comparison
        except InputError as error:
            errors[size] = error
    if not made and sizes:
        raise WorkbenchError("Batch size {} cannot be tried: {}".format(*next(iter(errors.items()))))
    if not made:
        given.run_reference()
        made[given.workload.batch_size] = given
    return made, notes + [f"Batch size {size} was not tried: {error}" for size, error in errors.items()]


def _resized(given: Comparison, size: int, notes: list[str]) -> Comparison:
    inputs, more_inputs, new_notes = given.workload.in_batches_of(size)
    setup = given.setup.with_settings(more_inputs=more_inputs)
    workload = workload_for(setup, inputs)
    if workload.batch_size != size:
        raise InputError(f"the first batch of the data has {workload.batch_size} items.")
    notes += new_notes
    return Comparison(setup, workload)
