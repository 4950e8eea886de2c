"""A DataFrame as the inputs of one call: one input for each column, or several columns in one input."""

from typing import Any

import numpy as np
import torch

from workbench.core import trees
from workbench.core.codes import Code, Note
from workbench.core.errors import InputError, one_line
from workbench.core.signature import Inputs, Spec
from workbench.core.strings import Strings
from workbench.loaders.estimator import column_called
from workbench.loaders.model import Model


def inputs_of(frame: Any, model: Model, notes: list[str]) -> Inputs:
    """Give each input its columns, in the type that the model declares. `notes` gets what was done to them."""
    if not frame.columns.is_unique:
        raise InputError(f"The table has several columns called {frame.columns[frame.columns.duplicated()][0]!r}.")
    specs = model.signature.specs if model.signature else {model.positional_names(1)[0]: Spec(torch.float32)}
    optional = model.signature.optional if model.signature else {}
    named = {name: [column] for name in specs | optional if (column := column_called(name, frame)) is not None}
    chosen = named | _in_order(frame, model, {name: x for name, x in specs.items() if name not in named}, named)
    return {
        name: _values(frame[chosen[name]], spec, model, notes)
        for name, spec in (specs | optional).items()
        if name in chosen
    }


def _in_order(frame: Any, model: Model, specs: dict[str, Spec], named: dict[str, list[Any]]) -> dict[str, list[Any]]:
    """Deal the other columns out to the inputs that are named after none, if they fill these exactly."""
    taken = {column for columns in named.values() for column in columns}
    in_use = model.columns if model.columns and set(model.columns) <= set(frame.columns) else frame.columns
    free = [column for column in in_use if column not in taken]
    if len(specs) == 1 and not named:
        [(name, spec)] = specs.items()
        if _width(spec) in (None, len(free)):
            return {name: free}
    chosen = {}
    for is_text in (False, True):
        waiting = {name: _width(spec) or 0 for name, spec in specs.items() if spec.text == is_text}
        columns = [column for column in free if _holds_text(frame[column]) == is_text]
        is_misnamed = len(specs) + len(named) > 1 and 1 in waiting.values()  # Its column's place would be a guess.
        if waiting and (sum(waiting.values()) != len(columns) or is_misnamed):
            raise InputError(
                f"The table has no columns that fit the input {min(waiting, key=waiting.__getitem__)!r}. "
                f"The model expects {one_line(model.signature.describe() if model.signature else '')}, "
                f"and the columns are {one_line(', '.join(map(repr, frame.columns)))}."
            )
        for name, width in waiting.items():
            chosen[name], columns = columns[:width], columns[width:]
    return chosen


def _width(spec: Spec) -> int | None:
    if spec.shape is not None and len(spec.shape) < 2:
        return 1
    return spec.shape[1] if spec.shape and isinstance(spec.shape[1], int) else None


def _holds_text(column: Any) -> bool:
    return any(isinstance(cell, str) for cell in column.dropna().head(100))


def _values(part: Any, spec: Spec, model: Model, notes: list[str]) -> torch.Tensor | Strings:
    read = _texts if spec.text else _numbers
    values = np.stack([read(part[column], spec, model, notes) for column in part.columns], 1)
    if spec.shape is not None and len(spec.shape) == 1:
        values = values[:, 0]
    return Strings(values) if spec.text else trees.as_tensor(values).to(spec.dtype or torch.float32)


def _texts(column: Any, spec: Spec, model: Model, notes: list[str]) -> np.ndarray:
    is_missing = column.isna().to_numpy()
    if is_missing.any():
        given = f"A missing text in the column {column.name!r} is given to the file as {model.missing_text!r}."
        notes.append(Note(f"{given} Do the same where you serve it.", Code.CONVERTED_INPUT))
    return np.where(is_missing, model.missing_text, column.astype(object).map(str).to_numpy(object))


def _numbers(column: Any, spec: Spec, model: Model, notes: list[str]) -> np.ndarray:
    if _holds_text(column) or column.dtype.kind in "mM":
        raise InputError(f"The column {column.name!r} does not hold numbers, and {model.name} takes {spec} there.")
    values = column.astype(object).where(column.notna(), np.nan).to_numpy(np.float64)
    if spec.dtype is None or spec.dtype.is_floating_point:
        return values
    if not (np.isfinite(values) & (values == values.round())).all():
        raise InputError(
            f"The column {column.name!r} has missing values or fractions, and {model.name} takes {spec} there."
        )
    return column.to_numpy(np.int64)
