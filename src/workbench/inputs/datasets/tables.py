"""CSV, TSV and JSONL tables of texts, file paths or numbers."""

import csv
import io
import itertools
import json
import re
from collections.abc import Sequence
from pathlib import Path

from workbench.core.errors import InputError, one_line
from workbench.inputs.audio import is_audio
from workbench.inputs.datasets.items import Item, ItemDataset
from workbench.inputs.reading import is_picture, text_of

SUFFIXES = (".csv", ".tsv", ".jsonl")
_INPUTS = r"text|prompt|sentence|review|content|query|picture|image|img|photo|audio"
_INPUTS += r"|((image|img|audio|file)[ _]?)?(path|file|name)|input"
_LABELS = (
    r"labels?|transcript(ion)?|class|target|category|sentiment|mask|y|(class|label)[ _]?(id|name)|(gold|true)[ _]label"
)
_ROW_NUMBERS = r"|id|idx|index|unnamed: \d+"
_MOST_TITLES = 10
Rows = dict[int, dict[str, str]]  # by line, or by a spreadsheet's row


def read(path: Path, inputs: Sequence[str] | None, label: str | None) -> ItemDataset:
    rows = _json_lines(path) if path.suffix.lower() == ".jsonl" else _delimited(path)
    rows = {number: row for number, row in rows.items() if any(row.values())}
    if not rows:
        raise InputError(f"{path} has no rows below its header.")
    inputs, label = _columns(path, rows, inputs, label)
    first = next(iter(rows.values()))
    holds_files = {name: _names_a_file(first.get(name, "")) for name in (*inputs, label)}
    items = []
    for number, row in rows.items():
        place = f"Row {number} of {path.name}"
        if empty := [name for name in (*inputs, label) if name and not row.get(name)]:
            raise InputError(f"{place} has nothing in the column {empty[0]!r}.")
        cells = {name: _file(path, row[name], place) if holds_files[name] else row.get(name) for name in holds_files}
        content = cells[inputs[0]] if holds_files[inputs[0]] else tuple(row[name] for name in inputs)
        items.append(Item(content, cells[label] if label else None, place))
    return ItemDataset(path.name, items)


def _delimited(path: Path) -> Rows:
    import pandas as pd

    text = text_of(path)
    above, header = _header(text.split("\n"))
    separator = max("\t,;|", key=header.count)  # a tab if there is none, so that a lone column keeps its commas
    # Tab-separated corpora leave quotes as they are, and one that is never closed would swallow the rows after it.
    quoting = csv.QUOTE_NONE if "\t" in header else csv.QUOTE_MINIMAL
    settings = {"dtype": str, "na_filter": False, "skip_blank_lines": False, "skiprows": above}
    try:
        frame = pd.read_csv(io.StringIO(text), sep=separator, header=None, quoting=quoting, **settings)
    except ValueError as error:
        raise InputError(f"Cannot read {path} as a table with its header first: {one_line(str(error))}") from None
    frame = frame.fillna("").map(_unquoted if quoting == csv.QUOTE_NONE else str.strip)
    names, *cells = frame.to_numpy().tolist()
    if not any(names[1:]) and any(any(row[1:]) for row in cells):
        raise InputError(f"Row {above + 1} of {path.name} must name its columns, but names only {names[0]!r}.")
    if twice := [name for name in names if name and names.count(name) > 1]:
        raise InputError(f"{path.name} has two columns called {twice[0]!r}.")
    return {n: dict(zip(names, row, strict=True)) for n, row in enumerate(cells, above + 2)}


def _header(lines: list[str]) -> tuple[int, str]:
    """How many lines lie above it, and the line. Titles are passed over if a row that names the labels follows."""
    cells = ([x.strip('" \r') for x in re.split("[\t,;|]", line) if x.strip('" \r')] for line in lines)
    filled = list(itertools.islice(((n, row) for n, row in enumerate(cells) if row), _MOST_TITLES + 1))
    for number, row in filled:
        if len(row) > 1 and any(re.fullmatch(_LABELS, x, re.I) for x in row) and all(map(_looks_like_a_name, row)):
            return number, lines[number]
        is_title = lines[number].startswith("#") or len(row) == 1 and not re.fullmatch(_INPUTS, row[0], re.I)
        if not is_title:
            break
    return (filled[0][0], lines[filled[0][0]]) if filled else (0, "")


def _unquoted(cell: str) -> str:
    """As a spreadsheet quotes a cell that holds quotes."""
    quoted = re.fullmatch(r'"((?:[^"]|"")*)"', cell.strip())
    return quoted[1].replace('""', '"').strip() if quoted else cell.strip()


def _json_lines(path: Path) -> Rows:
    rows = {}
    for number, line in enumerate(text_of(path).split("\n"), 1):
        try:
            row = json.loads(line) if line.strip() else {}
            rows[number] = {name: "" if value is None else str(value).strip() for name, value in row.items()}
        except (ValueError, AttributeError):
            raise InputError(f"Line {number} of {path.name} is not a JSON object: {one_line(line, 60)}") from None
    return rows


def _columns(path: Path, rows: Rows, inputs: Sequence[str] | None, label: str | None) -> tuple[list[str], str]:
    """The columns of the inputs, and of the labels if there is one."""
    names = list(dict.fromkeys(name for row in rows.values() for name, cell in row.items() if cell))
    listed = f"Its columns are: {one_line(', '.join(map(repr, names)))}."

    def column(given: str) -> str:
        for name in sorted((x for x in names if x.casefold() == given.casefold()), key=given.__ne__):
            return name
        raise InputError(f"{path.name} has no column {given!r}. {listed}")

    def left(pattern: str = ".*") -> list[str]:
        free = (name for name in names if name not in (*chosen, target) and not re.fullmatch(_ROW_NUMBERS, name, re.I))
        return [name for name in free if re.fullmatch(pattern, name, re.I)]

    chosen, target = [column(name) for name in inputs or ()], label and column(label)
    chosen = chosen or [name for name in left() if is_audio(next(iter(rows.values())).get(name, ""))][:1]
    if target is None and chosen and not inputs and len(said := left("text|sentence")) == 1 and not left(_LABELS):
        [target] = said  # of a sound
    if target is None and len(left(_LABELS)) == 1:
        [target] = left(_LABELS)
    chosen = chosen or next((found for found in (left(_INPUTS), left()) if len(found) == 1), [])
    if not chosen and target is None and len(left()) == 2 and all(map(_looks_like_a_name, names)):
        numeric = [name for name in left() if all(row.get(name, "").isdigit() for row in rows.values())]
        chosen = [name for name in left() if name not in numeric] if len(numeric) == 1 else []
    if not chosen or (target is None and len(left()) > 1) or not all(map(_looks_like_a_name, chosen)):
        raise InputError(
            f"It is not clear which column of {path.name} holds the {'labels' if chosen else 'inputs'}. {listed} "
            "Its first row must name them. Choose with wb.inputs.dataset(inputs=, label=), or --column and --label."
        )
    return chosen, next(iter(left()), "") if target is None else target


def _looks_like_a_name(cell: str) -> bool:
    """Otherwise the table has no header, and its first item would be lost."""
    return len(cell) < 40 and not re.fullmatch(r"[-\d.]+", cell) and not _names_a_file(cell)


def _names_a_file(cell: str) -> bool:
    return len(cell) < 1000 and (is_picture(Path(cell)) or is_audio(cell) or cell.lower().endswith(".npy"))


def _file(table: Path, cell: str, place: str) -> Path:
    path = table.parent / Path(cell.replace("\\", "/")).expanduser()
    if not path.is_file():
        raise InputError(f"{place} names {cell}, but there is no file {path}.")
    return path
