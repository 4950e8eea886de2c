"""Which columns of a table hold the inputs and the labels, and the items that its rows make."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from workbench.core.errors import InputError, one_line
from workbench.inputs.audio import is_audio
from workbench.inputs.datasets.items import Item, ItemDataset
from workbench.inputs.datasets.table_files import (
    INPUT_COLUMNS,
    LABEL_COLUMNS,
    TEXT_COLUMNS,
    Rows,
    is_blank,
    is_json_lines,
    looks_like_a_name,
    names_a_file,
    rows_of,
)

SUFFIXES = (".csv", ".tsv", ".jsonl")
_ROW_NUMBERS = r"|id|idx|index|unnamed: \d+"


def read(path: Path, inputs: Sequence[str] | None, label: str | None) -> ItemDataset:
    rows = rows_of(path)
    return _items(path, rows, *_columns(path, rows, inputs, label), keep_spaces=is_json_lines(path))


def read_prompts(path: Path) -> ItemDataset:
    """Read texts exactly as they are written and without labels, or sounds with their transcripts."""
    rows = rows_of(path)
    names = _column_names(rows)
    if any(_holds_sounds(rows, name) for name in names):
        return _items(path, rows, *_columns(path, rows, None, None), keep_spaces=True)
    called_prompt = [name for name in names if name.casefold() == "prompt"]
    found = called_prompt or [name for name in names if re.fullmatch(TEXT_COLUMNS, name, re.I)]
    inputs = found if len(found) == 1 else _columns(path, rows, None, None)[0]
    return _items(path, rows, inputs, "", keep_spaces=True)


def _items(path: Path, rows: Rows, inputs: list[str], label: str, *, keep_spaces: bool) -> ItemDataset:
    used = [*inputs, label] if label else inputs
    of_paths = {name for name in used if _holds_paths(rows, name)}
    if len(inputs) > 1 and (paths := [name for name in inputs if name in of_paths]):
        raise InputError(f"The column {paths[0]!r} of {path.name} holds paths, so it must be the only input.")
    items = []
    for number, row in rows.items():
        place = f"Row {number} of {path.name}"
        cells: dict[str, Any] = {}
        for name in used:
            text = _text(row.get(name, ""), name, place)
            if name in of_paths:
                cells[name] = _file(path, text.strip(), place)
            else:
                cells[name] = text if keep_spaces and name != label else text.strip()
        content = cells[inputs[0]] if inputs[0] in of_paths else tuple(cells[name] for name in inputs)
        items.append(Item(content, cells.get(label), place))
    return ItemDataset(path.name, items)


def _text(cell: Any, column: str, place: str) -> str:
    if not isinstance(cell, str):
        kind = "a list" if isinstance(cell, list) else "an object"
        raise InputError(
            f"{place} has {kind} in the column {column!r}, where a cell must be one text, number or path. "
            "Prepare such data yourself, and pass a DataLoader or a list of batches."
        )
    if is_blank(cell):
        raise InputError(f"{place} has nothing in the column {column!r}.")
    return cell


def _holds_paths(rows: Rows, column: str) -> bool:
    """The column decides as a whole, since a text may happen to end in a file's name."""
    if re.fullmatch(TEXT_COLUMNS, column, re.I):
        return False
    cells = [row[column] for row in rows.values() if not is_blank(row.get(column, ""))]
    return 2 * sum(map(names_a_file, cells)) > len(cells)


def _holds_sounds(rows: Rows, column: str) -> bool:
    first = next(iter(rows.values())).get(column, "")
    return isinstance(first, str) and is_audio(first.strip()) and _holds_paths(rows, column)


def _column_names(rows: Rows) -> list[str]:
    return list(dict.fromkeys(name for row in rows.values() for name, cell in row.items() if not is_blank(cell)))


def _columns(path: Path, rows: Rows, inputs: Sequence[str] | None, label: str | None) -> tuple[list[str], str]:
    """Return the columns of the inputs, and the column of the labels if there is one."""
    names = _column_names(rows)
    listed = f"Its columns are: {one_line(', '.join(map(repr, names)))}."

    def column(given: str) -> str:
        for name in sorted((x for x in names if x.casefold() == given.casefold()), key=given.__ne__):
            return name
        raise InputError(f"{path.name} has no column {given!r}. {listed}")

    def left(pattern: str = ".*") -> list[str]:
        free = (name for name in names if name not in (*chosen, target) and not re.fullmatch(_ROW_NUMBERS, name, re.I))
        return [name for name in free if re.fullmatch(pattern, name, re.I)]

    chosen, target = [column(name) for name in inputs or ()], label and column(label)
    if target in chosen:
        raise InputError(f"The column {target!r} of {path.name} cannot be both an input and the label.")
    chosen = chosen or [name for name in left() if _holds_sounds(rows, name)][:1]
    if target is None and chosen and not inputs and len(said := left("text|sentence")) == 1 and not left(LABEL_COLUMNS):
        [target] = said  # the transcript of a sound
    if target is None and len(left(LABEL_COLUMNS)) == 1:
        [target] = left(LABEL_COLUMNS)
    chosen = chosen or next((found for found in (left(INPUT_COLUMNS), left()) if len(found) == 1), [])
    if not chosen and target is None and len(left()) == 2 and all(map(looks_like_a_name, names)):
        numeric = [name for name in left() if all(str(row.get(name)).strip().isdigit() for row in rows.values())]
        chosen = [name for name in left() if name not in numeric] if len(numeric) == 1 else []
    if not chosen or (target is None and len(left()) > 1) or not all(map(looks_like_a_name, chosen)):
        raise InputError(
            f"It is not clear which column of {path.name} holds the {'labels' if chosen else 'inputs'}. {listed} "
            "Its first row must name them. Choose with wb.inputs.dataset(inputs=, label=), or --column and --label."
        )
    return chosen, next(iter(left()), "") if target is None else target


def _file(table: Path, cell: str, place: str) -> Path:
    path = table.parent / Path(cell.replace("\\", "/")).expanduser()
    if not path.is_file():
        raise InputError(f"{place} names {cell}, but there is no file {path}.")
    return path
