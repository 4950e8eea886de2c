"""Which columns of a table hold the inputs, the labels and the groups."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from workbench.core.errors import InputError, one_line
from workbench.inputs.audio import is_audio
from workbench.inputs.datasets.table_files import (
    INPUT_COLUMNS,
    LABEL_COLUMNS,
    MISSING_NUMBERS,
    TEXT_COLUMNS,
    Table,
    is_blank,
    looks_like_a_name,
    names_a_file,
)

Names = str | Sequence[str] | None
_ROW_NUMBERS = r"|id|idx|index|unnamed: \d+"
_QUESTIONS, _PASSAGES = "question|query", "context|passage|document|candidate|sentence|text"


class Columns(NamedTuple):
    inputs: list[str]
    labels: list[str]  # none, one, or one for each class or target
    group: str | None = None
    features: list[str] = []  # the inputs of a model without a tokenizer, if those are others


def names_in(table: Table) -> list[str]:
    if table.frame is not None:  # a feature counts even if all its values are missing
        return [x for x in table.frame if not re.fullmatch(r"unnamed: \d+", x, re.I) or _cells(table, x)]
    # A model takes its features in this order, so a gap in the first rows must not change it.
    rows = table.rows.values()
    filled = {name for row in rows for name, cell in row.items() if not is_blank(cell)}
    in_order = dict.fromkeys(name for row in (max(rows, key=len), *rows) for name in row)
    return [name for name in in_order if name in filled]


def holds_paths(table: Table, column: str) -> bool:
    """The column decides as a whole, since a text may happen to end in a file's name."""
    if re.fullmatch(TEXT_COLUMNS, column, re.I) or holds_numbers(table, column):
        return False
    cells = _cells(table, column)
    return 2 * sum(map(names_a_file, cells)) > len(cells)


def holds_sounds(table: Table, column: str) -> bool:
    first = next(iter(table.rows.values())).get(column, "")
    return isinstance(first, str) and is_audio(first.strip()) and holds_paths(table, column)


def holds_numbers(table: Table, column: str) -> bool:
    if table.frame is not None and table.frame[column].dtype.kind in "biuf":
        return True
    try:
        for cell in _cells(table, column):
            if cell not in MISSING_NUMBERS:
                list(map(float, cell if isinstance(cell, list) else [cell]))
    except (ValueError, TypeError):
        return False
    return True


def _cells(table: Table, column: str) -> list[Any]:
    return [row[column] for row in table.rows.values() if not is_blank(row.get(column, ""))]


def choose(table: Table, inputs: Names = None, label: Names = None, group: str | None = None) -> Columns:
    """Find the columns that the user has not named, if that is unambiguous."""
    names = names_in(table)
    listed = f"Its columns are: {one_line(', '.join(map(repr, names)))}."

    def named(given: Any) -> list[str]:
        found = []
        for one in map(str, [given] if isinstance(given, str | int) else given):
            if not (alike := [x for x in names if x.casefold() == one.casefold()]):
                raise InputError(f"There is no column {one!r} in {table.name}. {listed}")
            found.append(one if one in alike else alike[0])
        return found

    def left(pattern: str = ".*") -> list[str]:
        free = (x for x in names if x not in (*chosen, *(labels or ()), *groups))
        return [x for x in free if re.fullmatch(pattern, x, re.I) and not re.fullmatch(_ROW_NUMBERS, x, re.I)]

    def only(*patterns: str) -> list[str]:
        """Return the one column that is left of the first pattern that has exactly one."""
        return next((found for found in map(left, patterns) if len(found) == 1), [])

    label = table.usual_label if label is None else label
    chosen, groups = named(table.usual_inputs if inputs is None else inputs), [] if group is None else named(group)
    labels = None if label is None else [] if isinstance(label, str) and not label else named(label)
    if both := set(chosen) & set(labels or ()):
        raise InputError(f"The column {min(both)!r} of {table.name} cannot be both an input and the label.")
    is_guessed = not chosen
    chosen = chosen or [name for name in left() if holds_sounds(table, name)][:1]
    if labels is None and chosen and is_guessed and not left(LABEL_COLUMNS):
        labels = only("text|sentence") or None  # the transcript of a sound
    if labels is None and (left(LABEL_COLUMNS) or not left("ner_tags|tags|answers|relevance")):
        labels = only(LABEL_COLUMNS) or None
    elif labels is None:
        labels = only("ner_tags", "tags", "answers", "relevance") or None
    others = left()
    questions = [x for x in names if re.fullmatch(_QUESTIONS, x, re.I) and x not in (labels or ())]
    if not chosen and len(questions) == 1 and only(_PASSAGES):
        chosen = questions + only(_PASSAGES)
    if not chosen and labels and isinstance(next(iter(table.rows.values())).get(labels[0]), list):
        chosen = only("tokens|words")
    chosen = chosen or only(INPUT_COLUMNS, ".*")
    has_header = table.frame is not None or all(map(looks_like_a_name, chosen or names))
    numeric = [name for name in others if holds_numbers(table, name)] if is_guessed and has_header else []
    may_be_classes = len(numeric) == 1 and all(str(cell).strip().isdigit() for cell in _cells(table, numeric[0]))
    if not chosen and labels is None and len(others) == 2 and may_be_classes:
        chosen = [name for name in others if name not in numeric]
    if not chosen and numeric and (labels is not None or (table.frame is not None and not left(LABEL_COLUMNS))):
        chosen = others  # a table of features
    if not chosen or (labels is None and len(left()) > 1) or not has_header:
        raise InputError(
            f"It is not clear which column of {table.name} holds the {'labels' if chosen else 'inputs'}. {listed} "
            "Its first row must name them. Choose with wb.inputs.dataset(inputs=, label=), or --column and --label."
        )
    labels = left()[:1] if labels is None else labels
    is_one_of_many = is_guessed and numeric and not set(chosen) <= set(numeric)
    features = [name for name in others if name not in labels] if is_one_of_many else []
    return Columns(chosen, labels, next(iter(groups), None), features)
