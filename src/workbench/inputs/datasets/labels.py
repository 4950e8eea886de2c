"""Labels as people write them: numbers, or a model's class names in any letter case."""

import math
import re
from collections import defaultdict
from typing import Any

from workbench.core.errors import InputError


def class_numbers(written: list[str], places: list[str], names: list[str], *, classes_only: bool) -> list[Any]:
    """Labels that are neither stay as they are written, or are an error if they must be classes."""
    known = name_table(names)
    numbers = {text: _number(text) for text in set(written)}
    for text, number in numbers.items():
        if number is None and len(matches := known.get(_plain(text), ())) == 1:
            numbers[text] = min(matches)
    for text, place in zip(written, places, strict=True) if classes_only else ():
        number = numbers[text]
        if not isinstance(number, int) or not 0 <= number < (len(names) or math.inf):
            raise InputError(f"{place} has the label {text!r}, {_what_is_wrong(text, names, known)}")
    found = [numbers[text] for text in written]
    return written if None in found else found


def name_table(names: list[str]) -> dict[str, set[int]]:
    """The classes that each name may mean. ImageNet's have several, as in "tabby, tabby cat"."""
    table = defaultdict(set)
    for number, name in enumerate(names):
        for synonym in name.split(","):
            table[_plain(synonym)].add(number)
    return table | {_plain(name): {number} for number, name in enumerate(names) if names.count(name) == 1}


def _plain(name: str) -> str:
    return re.sub(r"[\s_]+", " ", name).strip().casefold()


def class_named(name: str, table: dict[str, set[int]]) -> int | None:
    matches = table.get(_plain(name), set())
    return min(matches) if len(matches) == 1 else None


def _number(text: str) -> int | float | None:
    try:
        number = float({"true": "1", "false": "0"}.get(text.casefold(), text))
    except ValueError:
        return None
    return None if not math.isfinite(number) else int(number) if number.is_integer() else number


def _what_is_wrong(text: str, names: list[str], known: dict[str, set[int]]) -> str:
    if not names:
        return "which is no class number, and the model does not name its classes. Write them as numbers from 0."
    if matches := known.get(_plain(text)):
        return f"which may mean any of the classes {sorted(matches)}. Write its number."
    some = ", ".join(name.partition(",")[0] for name in names[:8]) + ", …" * (len(names) > 8)
    return f"which is none of the model's classes: 0 to {len(names) - 1}, or {some}."
