"""The items that the rows of a table make."""

import re
from pathlib import Path
from typing import Any

from workbench.core.errors import InputError
from workbench.inputs.datasets import columns, conll, rows, table_files, typed_tables
from workbench.inputs.datasets.columns import Columns
from workbench.inputs.datasets.items import Item, ItemDataset
from workbench.inputs.datasets.labels import SEPARATORS
from workbench.inputs.datasets.table_files import MISSING_NUMBERS, TEXT_COLUMNS, Table, is_blank
from workbench.loaders.estimator import column_called
from workbench.loaders.model import Model

SUFFIXES = (".csv", ".tsv", ".jsonl", *typed_tables.SUFFIXES, *conll.SUFFIXES)


class TableDataset(ItemDataset):
    def __init__(self, table: Table, chosen: Columns) -> None:
        super().__init__(table.name, _items(table, chosen))
        self._files, self._names = table.files, chosen.features or chosen.inputs
        self._typed = None if table.frame is None else table.frame[self._names]
        self._cells = None
        if table.frame is None and chosen.features:
            self._cells = [[row.get(name, "") for name in chosen.features] for row in table.rows.values()]
        if chosen.labels:
            self.label_names = chosen.labels if len(chosen.labels) > 1 else table.class_names.get(chosen.labels[0], [])
        elif len(self._names) > 2:
            self.advice = (
                f"{len(self._names)} columns of {self.name} were taken as inputs, and none as labels. "
                "If one holds the labels, name it with wb.inputs.dataset(label=), or --label."
            )

    def frame(self, model: Model) -> Any:
        """A column that a file takes as strings stays as it is written, so that a postcode keeps its zeros."""
        import pandas as pd

        frame = self._typed
        if frame is None:
            frame = pd.DataFrame(self._cells or [item.content for item in self._items], columns=self._names)
            specs = model.signature.specs if model.signature else {}
            texts = {column_called(name, frame) for name, spec in specs.items() if spec.text}
            frame = frame.apply(lambda cells: _with_gaps(cells) if cells.name in texts else _with_type(cells))
        return frame.set_axis([item.place for item in self._items])


def _with_type(cells: Any) -> Any:
    """Read a column of texts as numbers or as flags, if all of them are. Among numbers, "NA" is a missing value."""
    import pandas as pd

    try:
        words = cells.str.strip()
        if words.str.lower().isin(("true", "false")).all():
            return words.str.lower() == "true"
        return pd.to_numeric(cells.mask(words.isin(MISSING_NUMBERS)))
    except (ValueError, TypeError, AttributeError):
        return _with_gaps(cells)


def _with_gaps(cells: Any) -> Any:
    return cells.mask(cells.map(is_blank).astype(bool))


def of_file(path: Path) -> Table:
    if conll.is_conll(path):
        return conll.read(path)
    return typed_tables.of_file(path) if path.suffix.lower() in typed_tables.SUFFIXES else table_files.read(path)


def read(table: Table, inputs: columns.Names, label: columns.Names, group: str | None) -> ItemDataset:
    if not table.rows:
        raise InputError(f"There are no items in {table.name}.")
    return TableDataset(table, columns.choose(table, inputs, label, group))


def read_prompts(path: Path) -> ItemDataset:
    """Read texts exactly as they are written and without labels, or sounds with their transcripts."""
    table = of_file(path)
    names, table.keeps_spaces = columns.names_in(table), True
    if any(columns.holds_sounds(table, name) for name in names):
        return read(table, None, None, None)
    called_prompt = [name for name in names if name.casefold() == "prompt"]
    found = called_prompt or [name for name in names if re.fullmatch(TEXT_COLUMNS, name, re.I)]
    prompts = read(table, found if len(found) == 1 else columns.choose(table).inputs, "", None)
    for item in prompts.items:
        if not isinstance(item.content, Path):
            item.texts()
    return prompts


def _items(table: Table, chosen: Columns) -> list[Item]:
    inputs, labels = chosen.inputs, chosen.labels
    of_paths = {name for name in (*inputs, *labels) if columns.holds_paths(table, name)}
    if len(inputs) > 1 and (paths := [name for name in inputs if name in of_paths]):
        raise InputError(f"The column {paths[0]!r} of {table.name} holds paths, so it must be the only input.")
    # A feature may be missing, and an item may have none of the classes that others list.
    may_be_blank = set(inputs) if len(inputs) > 1 or chosen.features else set()
    if len(labels) == 1 and any(re.search(SEPARATORS, str(row.get(labels[0]))) for row in table.rows.values()):
        may_be_blank |= set(labels)
    items, features = [], None
    if table.frame is not None and len(inputs) > 2:  # These cannot be a pair of texts.
        features = rows.of_columns(next(iter(table.rows.values())), table.frame[inputs])
    to_check = [*([] if features else inputs), *labels, *([] if chosen.group is None else [chosen.group])]
    for position, (number, row) in enumerate(table.rows.items()):
        place = f"{table.row_name} {number} of {table.name}"
        cells: dict[str, Any] = {}
        for name in to_check:
            cell = row.get(name, "")
            if is_blank(cell) and (name not in may_be_blank or name in of_paths or name == chosen.group):
                raise InputError(f"{place} has nothing in the column {name!r}.")
            if isinstance(cell, dict) and name in labels and "text" in cell:  # SQuAD's answers, as `datasets` has them
                cell = [cell["text"]] if isinstance(cell["text"], str) else list(cell["text"])
            if isinstance(cell, dict) or (isinstance(cell, list) and any(isinstance(x, dict | None) for x in cell)):
                raise InputError(
                    f"{place} has an object or a gap in the column {name!r}, where a cell must be a text, a number, a "
                    "path or a list of them. Prepare such data yourself, and pass a DataLoader or a list of batches."
                )
            if isinstance(cell, str) and name in of_paths:
                cell = _file(table, cell.strip(), place)
            elif isinstance(cell, str) and not (table.keeps_spaces and name in inputs):
                cell = cell.strip()
            cells[name] = cell
        content = [features[position]] if features else [cells[name] for name in inputs]
        items.append(_item(content, cells, chosen, place))
    return items


def _item(content: list[Any], cells: dict[str, Any], chosen: Columns, place: str) -> Item:
    label = [cells[name] for name in chosen.labels] or [None]
    if len(label) == 1:
        label = list(map(str, label[0])) if isinstance(label[0], list) else label[0]
    first, group = content[0], None if chosen.group is None else str(cells[chosen.group])
    if isinstance(first, Path | rows.FrameRow):
        return Item(first, label, place, group)
    if len(content) == 1 and isinstance(first, list) and first and all(isinstance(word, str) for word in first):
        has_a_tag_each = isinstance(label, list) and len(label) == len(first)
        if has_a_tag_each or all(len(word.split()) <= 1 for word in first):
            return Item((" ".join(first),), label, place, group, words=first)
    return Item(tuple(content), label, place, group)


def _file(table: Table, cell: str, place: str) -> Path:
    path = table.folder / Path(cell.replace("\\", "/")).expanduser()
    if not path.is_file():
        raise InputError(f"{place} names {cell}, but there is no file {path}.")
    return path
