"""Tagged sentences in CoNLL's format: a word and its tags on each line, and an empty line after each sentence."""

import re
from pathlib import Path

from workbench.core import files
from workbench.core.errors import InputError, one_line
from workbench.inputs.datasets.table_files import Rows, Table
from workbench.inputs.reading import text_of

SUFFIXES = (".conll", ".iob", ".bio")
_NEW_DOCUMENT = "-DOCSTART-"
_TAGGED_WORD = re.compile(r"\S+([ \t]+\S+){0,3}[ \t]+(O|[BIESLU]-\S+)")
_FEWEST_LINES = 3


def is_conll(path: Path) -> bool:
    """Such files are often called .txt or .tsv, so those are told by their first lines."""
    if path.suffix.lower() not in (".txt", ".tsv") or not path.is_file():
        return path.suffix.lower() in SUFFIXES
    lines = files.first_bytes(path).decode("utf-8-sig", "replace").splitlines()[:-1]
    filled = [line.strip() for line in lines if line.strip()]
    return len(filled) >= _FEWEST_LINES and all(map(_TAGGED_WORD.fullmatch, filled))


def read(path: Path) -> Table:
    """Return the columns `tokens`, `document` and, from the last field of each line, `tags`."""
    rows: Rows = {}
    sentence, document, width = None, 0, 0
    for number, line in enumerate(text_of(path).split("\n"), 1):
        fields = re.findall(r"[^\t\r]+" if "\t" in line.strip() else r"[^ \t\r]+", line.strip())
        if not fields or fields[0] == _NEW_DOCUMENT:
            sentence, document = None, document + bool(fields)
            continue
        if sentence is None and fields[0] == "#" and not _TAGGED_WORD.fullmatch(line.strip()):
            continue  # a comment
        if len(fields) != (width := width or len(fields)):
            raise InputError(
                f"Line {number} of {path.name} has {len(fields)} fields, where the first word's line has {width}: "
                f"{one_line(line, 60)}"
            )
        if sentence is None:
            sentence = rows[number] = {"tokens": [], "tags": [], "document": str(document)}
        sentence["tokens"].append(fields[0])
        sentence["tags"].append(fields[-1].strip())
    return Table(path.name, path.parent, rows, "Line", usual_inputs=["tokens"], usual_label="tags" if width > 1 else "")
