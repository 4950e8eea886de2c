"""Explain a classical model that differs from its reference by what the wrong rows of its table have in common."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from workbench.core import trees
from workbench.core.errors import WorkbenchError, one_line
from workbench.core.precisions import FP32, precision_of
from workbench.core.signature import Inputs
from workbench.core.strings import Strings
from workbench.diagnosis.case import JudgedTrial
from workbench.diagnosis.causes import NO_REMEDY
from workbench.diagnosis.layer_search import no_search
from workbench.inputs.arguments import for_other_model
from workbench.judging.pairing import pairs
from workbench.loaders.model import Model
from workbench.reports.explanation import Explanation
from workbench.workloads.tensors.batches import items_in
from workbench.workloads.tensors.calls import call
from workbench.workloads.tensors.reference import reference_engine, run_reference
from workbench.workloads.worst_calls import WorstCalls

_MOST_CATEGORIES = 200
_BY_CHANCE = 0.01
_STAND_INS = (0.0, -1e30, 1e30)  # for NaN: zero, and values that take the left or the right branch of every split


def investigate(case: JudgedTrial) -> Explanation | None:
    setup, model = case.comparison.setup, case.comparison.model
    is_classical = model.has_strings or model.takes_missing_values or setup.original.is_estimator
    if case.calls is None:
        return None
    if is_classical and case.result.status == "differs" and case.calls.judge.external:
        other = setup.other.portable() if setup.other and setup.settings.executor else setup.other
        outcome = case.in_worker("explaining", _examine, case.calls, other)
        case.check_search(outcome)
        if outcome.value:
            return outcome.value
    optional = model.signature.optional if model.signature else {}
    if model.has_strings or any(optional.keys() & sample.inputs.keys() for sample in case.calls.samples):
        return no_search("a file cannot be taken apart where it has strings, or is given optional inputs")
    return None


def _examine(model: Model, calls: WorstCalls, other: Model | None) -> Explanation | None:
    """Return None if the file itself is right, so that the backend is at fault, or if its layers can be compared."""
    rows = _Rows(model, calls, other)
    if rows.agrees(rows.got):
        return None
    if rows.wrong.any():
        for experiment in (_missing_values, _rounded_inputs, _categories):
            if why := experiment(rows):
                return replace(why, reproducer="the file and the rows that differ are the smallest that show it")
    if not (other and other.is_estimator or model.has_strings):
        return None
    notes = [f"{model.name} itself does not give these outputs, on any backend."]
    if rows.wrong.any():
        first = ", ".join(map(str, np.flatnonzero(rows.wrong)[:5]))
        notes.append(f"{rows.count} differ, among them {first}. No missing value or category accounts for them.")
    return Explanation(cause="unknown", remedy=NO_REMEDY, notes=notes)


class _Rows:
    """The worst call, on the file's own runtime with no optimiser."""

    def __init__(self, model: Model, calls: WorstCalls, other: Model | None) -> None:
        self.judge, self.failing, self.other = calls.judge, calls.failing, other
        self.sample, self.want = self.judge.samples[self.failing], self.judge.reference.outputs[self.failing]
        self.engine, self.precision = reference_engine(model, [self.sample], "cpu"), precision_of(model.holds)
        self.got = self.run(self.sample.inputs)
        self.wrong = self.wrong_in(self.got)
        self.count = f"{self.wrong.sum():,} of the {len(self.wrong):,} rows of {self.sample.label}"

    def run(self, inputs: Inputs) -> Any:
        """Return the outputs, or None if the file rejects these inputs."""
        try:
            return call(self.engine, replace(self.sample, inputs=inputs))
        except WorkbenchError:
            return None

    def agrees(self, got: Any, want: Any = None) -> bool:
        return got is not None and not self.judge.one(got, self.precision.name, self.failing, want).reason

    def agrees_on(self, inputs: Inputs, table: Any) -> bool:
        """Say whether the file agrees with its reference when both get other data."""
        if self.other is None:
            return False
        try:
            theirs = for_other_model(self.other, replace(self.sample, inputs=inputs, table=table))
            [want] = run_reference(self.other, [replace(self.sample, inputs=theirs)], "cpu", thorough=False).outputs
        except WorkbenchError:
            return False
        return self.agrees(self.run(inputs), want)

    def wrong_in(self, got: Any) -> np.ndarray:
        """Say for each row whether any output is off there. None is, if the outputs have no row for each."""
        wrong = np.zeros(items_in(self.sample.inputs), bool)
        tolerance = self.judge.limits.tolerance or self.precision.tolerance or FP32.tolerance or 0
        for pair in (pairs(got, self.want, pair_in_order=True, focus=self.judge.focus) or {}).values():
            ours, theirs = map(np.asarray, pair)
            if ours.shape != theirs.shape or ours.shape[:1] != wrong.shape:
                continue
            off = ours != theirs
            if ours.dtype.kind == theirs.dtype.kind == "f":
                scale = np.abs(theirs[np.isfinite(theirs)]).max(initial=0)
                off = ~np.isclose(ours, theirs, 0, tolerance * scale + (self.judge.limits.atol or 0), equal_nan=True)
            wrong |= off.reshape(len(wrong), -1).any(1)
        return wrong


def _missing_values(rows: _Rows) -> Explanation | None:
    inputs, size = rows.sample.inputs, len(rows.wrong)
    tensors = {path: x for path, x in trees.tensors(inputs).items() if x.shape[:1] == (size,)}
    gaps = {path: x.isnan().reshape(size, -1).any(1).numpy() for path, x in tensors.items()}
    missing = np.any([np.zeros(size, bool), *gaps.values()], 0)
    if (rows.wrong & ~missing).any():
        return None

    def filled(value: float) -> Inputs:
        return trees.map_tensors(lambda x: x.masked_fill(x.isnan(), value) if x.is_floating_point() else x, inputs)

    where = [path for path, gap in gaps.items() if gap[rows.wrong].all()] or [x for x in gaps if gaps[x].any()]
    why = Explanation(None, one_line(", ".join(where)), "missing values", NO_REMEDY)
    why.notes = [f"{rows.count} differ, and each of them holds a NaN."]
    for value in _STAND_INS:
        if rows.agrees(rows.run(filled(value))):
            return replace(why, remedy=f"Put {value:g} in place of NaN before the call: it then agrees.")
    if rows.agrees_on(filled(0), _with_floats(rows.sample.table, np.nan_to_num)):
        return replace(why, remedy="Fill in the missing values before both models: with zeros there, they agree.")
    return why if missing.mean() ** rows.wrong.sum() < _BY_CHANCE else None


def _rounded_inputs(rows: _Rows) -> Explanation | None:
    table = rows.sample.table
    if table is None or not rows.agrees_on(rows.sample.inputs, _with_floats(table, lambda x: x.astype(np.float32))):
        return None
    remedy = "Fit and use the estimator on float32 data: given that, it agrees with the file."
    return Explanation(None, "(inputs)", "rounded inputs", remedy, notes=[f"{rows.count} differ."])


def _with_floats(table: Any, change: Callable[[np.ndarray], np.ndarray]) -> Any:
    """Return a DataFrame or an array with its float columns changed."""
    if not trees.is_table(table):
        return change(table) if table is not None and table.dtype.kind == "f" else table
    changed = table.copy()
    for name in (name for name in table.columns if table[name].dtype.kind == "f"):
        changed[name] = change(table[name].to_numpy(np.float64, na_value=np.nan))
    return changed


def _categories(rows: _Rows) -> Explanation | None:
    for path, leaf in trees.arrays(rows.sample.inputs).items():
        if leaf.shape[:1] != rows.wrong.shape or (isinstance(leaf, torch.Tensor) and leaf.is_floating_point()):
            continue
        width = leaf.numpy().size // len(leaf)
        for column in range(width):
            if renaming := _renaming_that_mends(rows, path, column):
                changes = ", ".join(f"{new!r} for {old!r}" for old, new in renaming.items())
                remedy = f"Convert it again from this estimator. Given {one_line(changes)}, the file agrees."
                culprit = path if width == 1 else f"{path}, column {column}"
                return Explanation(None, culprit, "categories", remedy, notes=[f"{rows.count} differ."])
    return None


def _renaming_that_mends(rows: _Rows, path: str, column: int) -> dict[Any, Any]:
    """Find what each category of the wrong rows must be called for the file to give the reference's outputs."""
    leaf = trees.arrays(rows.sample.inputs)[path]
    values = leaf.numpy().reshape(len(leaf), -1)[:, column]
    categories = list(dict.fromkeys(values.tolist()))
    if len(categories) > min(_MOST_CATEGORIES, len(values) / 2):  # These are documents or counts.
        return {}

    def outputs_for(cells: Any) -> Any:
        array = leaf.numpy().copy()
        array.reshape(len(leaf), -1)[:, column] = cells
        changed = Strings(array) if isinstance(leaf, Strings) else torch.from_numpy(array)
        return rows.run(trees.map_leaves(lambda place, x: changed if place == path else x, rows.sample.inputs))

    wrong_as = {name: rows.wrong_in(got) for name in categories if (got := outputs_for(name)) is not None}
    renaming = {}
    for old in dict.fromkeys(values[rows.wrong].tolist()):
        fitting = [new for new, wrong in wrong_as.items() if not wrong[values == old].any()]
        if not fitting:
            return {}
        renaming[old] = fitting[0]
    return renaming if rows.agrees(outputs_for([renaming.get(x, x) for x in values.tolist()])) else {}
