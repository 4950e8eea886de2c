"""Turn inputs, as users give them, into named tensors that fit the model."""

import contextlib
import copy
import inspect
import itertools
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from workbench.core import memory, trees
from workbench.core.arithmetic import FLOAT_FORMATS
from workbench.core.codes import Code, Note
from workbench.core.errors import InputError
from workbench.core.precisions import dtype_name
from workbench.core.signature import Inputs, Spec, bind
from workbench.core.strings import Strings, holds_strings
from workbench.inputs import frames
from workbench.inputs.edge import EdgeCase, with_missing_values
from workbench.inputs.reading import from_file, text
from workbench.inputs.seeded import random
from workbench.loaders.estimator import TableArgument
from workbench.loaders.model import Model
from workbench.loaders.python import TorchModel

_MOST_CALLS = 10_000  # all their inputs and outputs are held in memory


@dataclass
class Sample:
    """The arguments of one call, and what to call it in a message."""

    label: str
    inputs: Inputs
    notes: list[str] = field(default_factory=list)
    optional: bool = False  # an edge case, skipped if the model itself rejects it
    nested: tuple[Any, ...] = ()  # the positional arguments, if they were flattened for a file's sake
    table: Any = None  # the user's own DataFrame or array, which an estimator takes in place of `inputs`


def samples(model: Model, inputs: Any, more_inputs: Sequence[Any] | None) -> tuple[list[Sample], list[str]]:
    """Return a sample for `inputs` and for each of `more_inputs`, with notes on what was done to them."""
    found, notes = [sample(model, inputs, "inputs")], []
    for index, given in enumerate(as_list(more_inputs, "more_inputs")):
        label = f"more_inputs[{index}]" + (f" ({given.label})" if isinstance(given, EdgeCase) else "")
        try:
            found.append(sample(model, given, label))
        except InputError as error:
            if not isinstance(given, EdgeCase):
                raise InputError(f"{label}: {error}") from None
            notes.append(Note(f"Skipped {label}, which the model does not take: {error}", Code.SKIPPED_INPUT))
    return found, list(dict.fromkeys([note for item in found for note in item.notes] + notes))


def missing_values_case(model: Model, found: list[Sample]) -> list[Sample]:
    """Return one more edge case if the samples have some, but none with NaN. `edge_cases` does not know the model."""
    tensors = [x for given in found if given.optional for x in trees.tensors(given.inputs).values()]
    if not tensors or any(x.isnan().any() for x in tensors) or not (case := with_missing_values(found[0].inputs)):
        return []
    return [sample(model, case, f"more_inputs ({case.label})")]


def as_list(given: Any, name: str) -> list[Any]:
    if isinstance(given, torch.Tensor | np.ndarray | Mapping | str | os.PathLike) or trees.is_table(given):
        raise InputError(f"{name} is a list with one entry for each call: wrap this {type(given).__name__} in [...].")
    calls = [] if given is None else list(itertools.islice(given, _MOST_CALLS + 1))
    if len(calls) > _MOST_CALLS:
        raise InputError(f"{name} has more than {_MOST_CALLS:,} calls, or never ends. Pass so much data as a dataset.")
    return calls


def sample(model: Model, given: Any, label: str) -> Sample:
    result = Sample(label, {}, optional=isinstance(given, EdgeCase))
    if given is None:
        given = model.example
    if given is None:
        given = random(model)
        advice = "The inputs are random. Random data says little about int8: pass real inputs to judge it."
        result.notes.append(Note(advice, Code.RANDOM_INPUTS))
    if isinstance(given, str | os.PathLike):
        given = from_file(given, model)
    if model.tokenizer and isinstance(given, list) and given and all(isinstance(item, str) for item in given):
        given = text(given, model)
    lone = given[0] if isinstance(given, tuple) and len(given) == 1 else given
    if model.columns is not None and (trees.is_table(lone) or isinstance(lone, np.ndarray)):
        result.table = lone
    if trees.is_table(lone):
        given = frames.inputs_of(lone, model, result.notes)
    inputs = _named(model, given)
    sizes = [
        x.nbytes
        for x in trees.leaves(inputs).values()
        if isinstance(x, np.ndarray) or getattr(x, "layout", None) == torch.strided
    ]
    memory.require(sum(sizes), "These inputs")  # an expanded view costs nothing until a backend copies it
    if isinstance(given, tuple) and len(given) != len(inputs):
        result.nested = given
    declared = model.signature.specs | model.signature.optional if model.signature else {}
    for name in inputs.keys() & declared.keys():
        if declared[name].text and isinstance(inputs[name], list | str):
            inputs[name] = Strings(inputs[name])

    def convert(path: str, leaf: Any) -> Any:
        spec = declared.get(path)
        if hasattr(leaf, "iloc"):  # a column, or a table for one input
            leaf = leaf.to_numpy()
        if spec and spec.text and isinstance(leaf, np.ndarray | np.generic) and holds_strings(leaf):
            return Strings(leaf)
        if spec and isinstance(leaf, bool | int | float):
            return torch.tensor(leaf, dtype=spec.dtype if type(leaf) is int or spec.dtype in FLOAT_FORMATS else None)
        if not isinstance(leaf, torch.Tensor | np.ndarray | np.generic):
            return leaf
        tensor = leaf.detach() if isinstance(leaf, torch.Tensor) else trees.as_tensor(leaf)
        wanted = spec.dtype if spec else model.fixed_types.get(path, torch.float32)
        if tensor.dtype == torch.float32 and wanted in (torch.float16, torch.bfloat16):
            return tensor.to(wanted)
        if tensor.dtype != torch.float64 or wanted not in FLOAT_FORMATS or wanted == torch.float64:
            return tensor
        if isinstance(leaf, torch.Tensor) and not model.converts_float64:
            return tensor
        converted = f"Input {path!r} was float64, and was converted to {dtype_name(wanted)}."
        result.notes.append(Note(converted, Code.CONVERTED_INPUT))
        return tensor.to(wanted)

    result.inputs = trees.map_leaves(convert, inputs)
    if model.signature:
        model.signature.check(model.signature.flatten(result.inputs))
    elif isinstance(model, TorchModel) and not model.past:
        _check_call(model, result.inputs)
    elif not model.variadic and (unknown := result.inputs.keys() - set(model.names)):
        raise InputError(f"There is no input {min(unknown)!r}. The model takes: {', '.join(model.names)}.")
    return result


def in_either_layout(model: Model, given: Any) -> Model | None:
    """Leave the sizes of the model's pictures open, if they would fit with the channels first or last."""
    if not model.signature:
        return None
    relaxed, specs = copy.copy(model), model.signature.specs
    pictures = {path: Spec(spec.dtype) for path, spec in specs.items() if len(spec.shape or ()) == 4}
    relaxed.signature = replace(model.signature, inputs=model.signature.inputs | pictures)
    try:
        tensors = trees.tensors(sample(relaxed, given, "").inputs)
    except InputError:
        return None

    def fits(path: str) -> bool:
        x = tensors[path]
        return x.ndim == 4 and any(map(specs[path].fits, (x, x.movedim(1, -1), x.movedim(-1, 1))))

    return relaxed if all(map(fits, pictures)) else None


def _named(model: Model, given: Any) -> Inputs:
    if isinstance(given, Mapping):
        order = [name for name in model.names if name in given]
        return {name: given[name] for name in order} | dict(given)
    args = tuple(given) if isinstance(given, tuple) and not hasattr(given, "_fields") else (given,)
    is_flat = model.signature and model.names == list(model.signature.specs)
    if is_flat and not model.has_strings:  # a flat file, given its source's nested inputs
        flat = [leaf for leaf in trees.leaves(args).values() if leaf is not None]
        args = tuple(flat) if len(flat) == len(model.names) else args
    try:
        return bind(model.positional_names(len(args)), args, {})
    except InputError as error:
        raise InputError(f"{error} A tuple is positional; for one tuple argument, pass ((a, b),).") from None


def _check_call(model: TorchModel, inputs: Inputs) -> None:
    function = getattr(model.source, "forward", model.source)
    try:
        signature = inspect.signature(function)
    except ValueError:
        return
    try:
        model.call(signature.bind, inputs)
    except TypeError as error:
        given = ", ".join(inputs) or "nothing"
        takes = ", ".join(signature.parameters)
        raise InputError(f"{model.name} takes ({takes}) and was given ({given}): {error}.") from None


def for_other_model(other: Model, given: Sample) -> Inputs:
    """Name the same inputs for a second model. Inputs that share a name pair by it, and the rest pair in order."""
    # The inputs of a half-precision file are widened for its fp32 original.
    inputs = trees.map_tensors(lambda x: x.float() if x.is_floating_point() and x.itemsize == 2 else x, given.inputs)
    if other.is_estimator:
        return {other.names[0]: TableArgument(other.table_for(inputs, given.table))}
    if other.signature and trees.arrays(inputs).keys() == other.signature.specs.keys():
        flat = {path: leaf for path, leaf in trees.leaves(inputs).items() if path in other.signature.inputs}
        return sample(other, flat, "").inputs
    if given.nested and not inputs.keys() <= set(other.names):
        nested = _named(other, given.nested)
        if len(paths := list(trees.tensors(nested))) == len(inputs):
            nested = trees.with_tensors(nested, map(_paired(inputs, paths).get, paths))
        return sample(other, nested, "").inputs
    if other.signature and other.names == list(other.signature.specs):  # a flat file, for nested inputs
        flat = {path: leaf for path, leaf in trees.leaves(inputs).items() if leaf is not None}
        inputs = flat if len(flat) == len(other.names) else inputs
    return sample(other, _paired(inputs, other.positional_names(len(inputs)), _keywords(other)), "").inputs


def _paired(inputs: Inputs, names: list[str], keywords: Sequence[str] = ()) -> Inputs:
    shared = {name: value for name, value in inputs.items() if name in names or name in keywords}
    rest = [value for name, value in inputs.items() if name not in shared]
    free = [name for name in names if name not in shared]
    if len(rest) > len(free):
        raise InputError(f"Got {len(inputs)} inputs, but the model takes {len(names)}: {', '.join(names)}.")
    return shared | dict(zip(free, rest, strict=False))


def _keywords(model: Model) -> list[str]:
    """Return the arguments that can be passed by name only."""
    if isinstance(model, TorchModel):
        with contextlib.suppress(ValueError):  # written in C
            parameters = inspect.signature(getattr(model.source, "forward", model.source)).parameters
            return [name for name, x in parameters.items() if x.kind == x.KEYWORD_ONLY]
    return [*model.signature.inputs, *model.signature.optional] if model.signature else []


def described(inputs: Inputs) -> dict[str, str]:
    """Return each tensor's type and shape, by its path. An argument that holds no tensor gives its class."""
    parts: dict[str, str] = {}
    for name, value in inputs.items():
        tensors = {path: str(Spec.of(tensor)) for path, tensor in trees.arrays(value, name).items()}
        parts |= tensors or {name: type(value).__name__}
    return parts
