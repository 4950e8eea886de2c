"""The same inputs in batches of each size."""

import contextlib
import copy
from dataclasses import replace
from typing import Any

import torch

from workbench.core import memory, trees
from workbench.core.errors import InputError, WorkbenchError
from workbench.core.signature import Inputs
from workbench.inputs.arguments import samples
from workbench.inputs.datasets import as_dataset
from workbench.inputs.datasets.base import fixed_batch_size
from workbench.inputs.datasets.recording import named_batches
from workbench.inputs.prompting import Prompts, as_prompts
from workbench.loaders import load
from workbench.loaders.model import Model
from workbench.trials.base_comparison import BaseComparison
from workbench.trials.compare import comparison_for
from workbench.trials.comparison import Comparison
from workbench.trials.settings import Settings

_USUAL_SIZES, _MOST_CALLS = (1, 8, 32), 8  # the latter for each of the user's own
_COPIES, _INDEX_BYTES = 3, 16  # that `_rows` holds at once: of each item, and of its row number
_REPEATED = "Where a batch is larger than the inputs, their items are repeated, with float values shrunk by up to 10%."


def comparisons_by_size(
    model: Any, inputs: Any, settings: Settings, sizes: list[int]
) -> tuple[dict[int, BaseComparison], list[str]]:
    """Each with its reference run, and notes. A size that the model or the data rules out is only a note."""
    model, notes = load(model), list[str]()
    given: Any = as_prompts(inputs, model, settings.task) or as_dataset(inputs, for_a_task=settings.task is not None)
    if given is None:
        found, notes = samples(model, inputs, settings.more_inputs)
        given, own = [x.inputs for x in found], _items_in(found[0].inputs)
    else:
        own = given.batch_size or fixed_batch_size(model) or _usual_size(given, model, settings)
    made: dict[int, BaseComparison] = {}
    errors: dict[int, InputError] = {}
    for size in sizes or _USUAL_SIZES:
        try:
            made[size] = _comparison(model, given, settings, size, own, next(iter(made.values()), None), notes)
        except InputError as error:
            errors[size] = error
    if not made and sizes:
        raise WorkbenchError("Batch size {} cannot be tried: {}".format(*next(iter(errors.items()))))
    made = made or {own: _comparison(model, given, settings, own, own, None, notes)}
    return made, notes + [f"Batch size {size} was not tried: {error}" for size, error in errors.items()]


def _usual_size(data: Any, model: Model, settings: Settings) -> int:
    other, task = None if settings.reference is None else load(settings.reference), settings.task or model.task
    with contextlib.closing(named_batches(data, model, task if isinstance(task, str) else None, other)) as batches:  # type: ignore[type-var]
        return next(batches).count


def _comparison(
    model: Model, given: Any, settings: Settings, size: int, own: int, first: BaseComparison | None, notes: list[str]
) -> BaseComparison:
    if isinstance(given, list):
        if size != own and settings.expected is not None:
            raise InputError("expected= holds only for the inputs as they are. Pass reference= instead.")
        calls = given if size == own else [call for inputs in given for call in _in_batches(inputs, size)]
        notes += [_REPEATED] * (size > own and _REPEATED not in notes)
        comparison = comparison_for(model, calls[0], replace(settings, more_inputs=calls[1:]))
    else:
        if isinstance(given, Prompts) and len(given) < size:
            raise InputError(f"there are only {len(given)} prompts.")
        resized = copy.copy(given)
        resized.batch_size = given.batch_size if size == own else size
        comparison = comparison_for(model, resized, settings)
        if isinstance(comparison, Comparison) and (found := _items_in(comparison.samples[0].inputs)) != size:
            raise InputError(f"the first batch of {given.name} has {found} items.")
    if first:
        comparison.frozen = first.frozen
    comparison.workload  # noqa: B018
    return comparison


def _items_in(inputs: Any) -> int:
    return next((len(x) for x in trees.tensors(trees.from_numpy(inputs)).values() if x.ndim), 1)


def _in_batches(inputs: Inputs, size: int) -> list[Inputs]:
    """The batch is the first axis. A tensor with another first size could be indices into it, so it is refused."""
    count, tensors = _items_in(inputs), trees.tensors(inputs)
    for path, tensor in tensors.items():
        if tensor.ndim and len(tensor) not in (count, 1):
            raise InputError(
                f"the inputs share no first axis: it is {count} in the first, and {len(tensor)} in {path}."
            )
    if not count or not any(tensor.ndim for tensor in tensors.values()):
        raise InputError("the inputs have no items to repeat.")
    item_bytes = sum(x.numel() * x.itemsize for x in tensors.values() if x.shape[:1] == (count,)) // count
    memory.require((_COPIES * item_bytes + _INDEX_BYTES) * size, f"A batch of {size:,}")
    starts = range(0, min(count, size * _MOST_CALLS), size)
    return [
        trees.with_tensors(
            inputs, [_rows(path, x, start, size) if x.shape[:1] == (count,) else x for path, x in tensors.items()]
        )
        for start in starts
    ]


def _rows(path: str, tensor: torch.Tensor, start: int, size: int) -> torch.Tensor:
    """Repeats are made unlike each other, or an engine that mixed up the items of a batch would agree."""
    rows = tensor[torch.arange(start, start + size, device=tensor.device) % len(tensor)]
    if rows.is_floating_point() and "mask" not in path and not torch.equal(rows, rows.round()):
        shrunk = 1 - 0.1 * torch.rand(rows[len(tensor) :].shape, generator=torch.Generator().manual_seed(0))
        rows[len(tensor) :] *= shrunk.to(rows)
    return rows
