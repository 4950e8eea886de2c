"""A table, and the cells of a CSV, TSV or JSONL file as they are written."""

import csv
import io
import itertools
import json
import re
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from workbench.core.cache import Scratch
from workbench.core.errors import InputError, one_line
from workbench.inputs.audio import is_audio
from workbench.inputs.reading import is_picture, text_of

TEXT_COLUMNS = r"text|prompt|sentence|review|query"
INPUT_COLUMNS = rf"{TEXT_COLUMNS}|content|picture|image|img|photo|audio"
INPUT_COLUMNS += r"|((image|img|audio|file)[ _]?)?(path|file|name)|input"
LABEL_COLUMNS = (
    r"labels?|transcript(ion)?|class|target|category|sentiment|mask|y|(class|label)[ _]?(id|name)|(gold|true)[ _]label"
)
_MOST_TITLES = 10
_NUMBER = re.compile(r"[-\d.]+")
MISSING_NUMBERS = ("", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "None", "<NA>")  # as tools write them
Rows = dict[int, Any]  # each a mapping, by its line or row number; a cell is a text, or else JSON's list or object
_Grid = list[list[str]]


@dataclass
class Table:
    name: str
    folder: Path  # which the paths in it start from
    rows: Rows
    row_name: str = "Row"  # what a message calls a row, before its number
    keeps_spaces: bool = False  # around its texts
    usual_inputs: list[str] = field(default_factory=list)  # if its format says what they are
    usual_label: str | None = None
    frame: Any = None  # the same rows as a DataFrame, if its columns have types
    class_names: dict[str, list[str]] = field(default_factory=dict)  # of the columns that hold class numbers
    files: Scratch | None = None  # holds the pictures and sounds that were inside it
    file_count: int = 0


def read(path: Path) -> Table:
    """Keep the rows that are not empty, and raise if there are none."""
    is_json_lines = path.suffix.lower() in (".jsonl", ".json")
    rows = _json_lines(path) if is_json_lines else _delimited(path)
    rows = {number: row for number, row in rows.items() if not all(map(is_blank, row.values()))}
    if not rows:
        raise InputError(f"{path} has no rows below its header.")
    return Table(path.name, path.parent, rows, keeps_spaces=is_json_lines)


def is_json_table(path: Path) -> bool:
    """Say whether a .json file holds a list of objects, or one on each line, as pandas and `datasets` write them."""
    return path.suffix.lower() == ".json" and bool(re.match(r"\s*(\[\s*\{|\{[^\n]*\}\s*\n\s*\{)", text_of(path)))


def is_blank(cell: Any) -> bool:
    return isinstance(cell, str) and not cell.strip()


def looks_like_a_name(cell: str) -> bool:
    """Say whether a cell could name a column. If not, the table has no header, and its first item would be lost."""
    return len(cell) < 40 and not _NUMBER.fullmatch(cell) and not names_a_file(cell)


def names_a_file(cell: Any) -> bool:
    if not isinstance(cell, str) or len(cell) >= 1000:
        return False
    name = cell.strip()
    return is_picture(Path(name)) or is_audio(name) or name.lower().endswith(".npy")


def _json_lines(path: Path) -> Rows:
    """A list of objects is read like one object on each line."""
    text, rows = text_of(path), {}
    lines: Iterable[str] = text.split("\n")
    with suppress(ValueError, RecursionError):
        if text.lstrip().startswith("["):
            lines = map(json.dumps, json.loads(text))
    for number, line in enumerate(lines, 1):
        try:
            row = json.loads(line) if line.strip() else {}
            rows[number] = {name: _json_cell(value) for name, value in row.items()}
        except (ValueError, AttributeError, RecursionError):
            raise InputError(f"Line {number} of {path.name} is not a JSON object: {one_line(line, 60)}") from None
    return rows


def _json_cell(value: Any) -> Any:
    if value is None:
        return ""
    return value if isinstance(value, list | dict) else str(value)


def _delimited(path: Path) -> Rows:
    lines = text_of(path).split("\n")
    if sum(bool(line.strip()) for line in lines) < 2:  # pandas would take minutes over one line of a million cells
        return {}
    above = _lines_above_header(lines)
    header = lines[above]
    separator = max("\t,;|", key=header.count)  # a tab if there is none, so that a lone column keeps its commas
    text = "\n".join(lines[above:])
    try:
        if separator == "\t" and "\t" in header:
            names, *cells = _tab_separated(text, above)
        else:
            names, *cells = _grid(text, above, sep=separator)
    except ValueError as error:
        raise InputError(f"Cannot read {path} as a table with its header first: {one_line(str(error))}") from None
    names = [name.strip() for name in names]
    if not any(names[1:]) and any(cell.strip() for row in cells for cell in row[1:]):
        raise InputError(f"Row {above + 1} of {path.name} must name its columns, but names only {names[0]!r}.")
    if twice := [name for name, count in Counter(names).items() if name and count > 1]:
        raise InputError(f"{path.name} has two columns called {twice[0]!r}.")
    return {n: dict(zip(names, row, strict=True)) for n, row in enumerate(cells, above + 2)}


def _grid(text: str, above: int, **dialect: Any) -> _Grid:
    import pandas as pd

    # Empty lines stand in for the titles, so that the line numbers in pandas' errors are those of the file.
    settings = {"dtype": object, "na_filter": False, "skip_blank_lines": False, "skiprows": above}
    frame = pd.read_csv(io.StringIO("\n" * above + text), header=None, **settings, **dialect)
    return [[cell if isinstance(cell, str) else "" for cell in row] for row in frame.to_numpy().tolist()]


def _tab_separated(text: str, above: int) -> _Grid:
    """pandas and spreadsheets quote a cell that holds a tab or a line break, while corpora leave quotes as they are.

    In a corpus, a quote that opens in one row and closes in a later one would swallow the rows in between.
    """
    quoted = None
    if '"' in text:
        with suppress(ValueError, csv.Error):
            quoted = _grid(text, above, sep="\t", engine="python")  # only this engine rejects a stray quote
    if quoted and len({line.count("\t") for line in text.split("\n") if line.strip()}) > 1:
        return quoted
    plain = [list(map(_unquoted, row)) for row in _grid(text, above, sep="\t", quoting=csv.QUOTE_NONE)]
    return quoted if quoted and _columns_of_numbers(quoted) > _columns_of_numbers(plain) else plain


def _columns_of_numbers(grid: _Grid) -> int:
    columns = zip(*grid[1:], strict=True)
    return sum(all(_NUMBER.fullmatch(cell.strip()) for cell in column if cell) for column in columns)


def _unquoted(cell: str) -> str:
    """Undo the way in which a spreadsheet quotes a cell that holds quotes."""
    quoted = re.fullmatch(r'"((?:[^"]|"")*)"', cell.strip())
    return quoted[1].replace('""', '"') if quoted else cell


def _lines_above_header(lines: list[str]) -> int:
    """Count the empty lines at the top, and the titles too if a header follows that names labels or tops numbers."""
    cells = ([x.strip('" \r') for x in re.split("[\t,;|]", line) if x.strip('" \r')] for line in lines)
    filled = list(itertools.islice(((n, row) for n, row in enumerate(cells) if row), _MOST_TITLES + 1))
    for (number, row), (_, below) in itertools.pairwise([*filled, (0, [])]):
        names_labels = any(re.fullmatch(LABEL_COLUMNS, name, re.I) for name in row)
        tops_numbers = sum(bool(_NUMBER.fullmatch(cell)) for cell in below) > 1
        if len(row) > 1 and all(map(looks_like_a_name, row)) and (names_labels or tops_numbers):
            return number
        is_title = lines[number].startswith("#") or len(row) == 1 and not re.fullmatch(INPUT_COLUMNS, row[0], re.I)
        if not is_title:
            break
    return filled[0][0] if filled else 0
