"""Labels as people write them: a model's class names in any letter case, or class numbers."""

import functools
import math
import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from workbench.core.errors import InputError

_WORDNET_ID = re.compile(r"n\d{8}")  # ImageNet's folders are called so


class Classes:
    """A model's classes, to be looked up by name."""

    def __init__(self, names: list[str]) -> None:
        self.names = names
        # From the closest match to the loosest. ImageNet's classes have synonyms, as in "tabby, tabby cat".
        self._exact, self._plain, self._synonyms = (defaultdict[str, set[int]](set) for _ in range(3))
        self._numerals = defaultdict[float, set[int]](set)
        for number, name in enumerate(names):
            self._exact[name].add(number)
            self._plain[_plain(name)].add(number)
            for synonym in name.split(","):
                self._synonyms[_plain(synonym)].add(number)
            if (value := _number(name)) is not None:
                self._numerals[value].add(number)

    @property
    def has_numerals(self) -> bool:
        """Say whether a class is called by a number, such as a rating from 1 to 5."""
        return bool(self._numerals)

    def named(self, name: str) -> int | None:
        """Return the one class that has this name, if there is one."""
        matches = self._matches(name)
        return min(matches) if len(matches) == 1 else None

    def are_counted_by(self, labels: Iterable[str]) -> bool:
        """Say whether the numerals among these labels count the classes, since one of them names no class."""
        return not self.has_numerals or any(self._is_class(_number(x)) and not self._matches(x) for x in set(labels))

    def numbers(self, written: list[str], places: list[str], *, counted: bool, classes_only: bool) -> list[Any]:
        """Read labels. If one is neither a name nor a number, all stay as they are, unless they must be classes."""
        numbers = {text: self._read(text, counted) for text in set(written)}
        if classes_only:
            for text, place in zip(written, places, strict=True):
                if not self._is_class(numbers[text]):
                    raise InputError(f"{place} has the label {text!r}, {self._what_is_wrong(text)}")
        return written if None in numbers.values() else [numbers[text] for text in written]

    def _read(self, text: str, counted: bool) -> int | float | None:
        if counted and (number := _number(text)) is not None:
            return number
        if self._matches(text) or not counted:
            return self.named(text)
        return {"false": 0, "true": 1}.get(text.casefold())

    def _is_class(self, number: int | float | None) -> bool:
        return isinstance(number, int) and 0 <= number < (len(self.names) or math.inf)

    def _matches(self, name: str) -> set[int]:
        found = self._exact.get(name) or self._plain.get(_plain(name)) or self._synonyms.get(_plain(name))
        if found:
            return found
        if (value := _number(name)) is not None:
            return self._numerals.get(value, set())
        return self._by_wordnet_id.get(name, set()) if self.names and _WORDNET_ID.fullmatch(name) else set()

    @functools.cached_property
    def _by_wordnet_id(self) -> dict[str, set[int]]:
        from timm.data import ImageNetInfo

        known = ImageNetInfo()
        descriptions = {x: known.label_name_to_description(x, detailed=False) for x in known.label_names()}
        by_name = {x: self._matches(text) or self._matches(text.partition(",")[0]) for x, text in descriptions.items()}
        in_place = sum(number in matches for number, matches in enumerate(by_name.values()))
        # Lists of ImageNet's classes spell a few of them otherwise, and two of the classes are called "crane".
        if len(self.names) == len(by_name) and in_place > 0.8 * len(by_name):
            return {x: {number} for number, x in enumerate(by_name)}
        return by_name

    def _what_is_wrong(self, text: str) -> str:
        if not self.names:
            return "which is no class number, and the model does not name its classes. Write them as numbers from 0."
        if len(matches := self._matches(text)) > 1:
            return f"which may mean any of the classes {sorted(matches)}. Write its number."
        if matches:
            return "which is a class's name, while other labels count the classes from 0. Write them all in one way."
        some = [name.partition(",")[0] for name in self.names[:8]]
        if len(self.names) > len(some):
            some.append("…")
        return f"which is none of the model's classes: 0 to {len(self.names) - 1}, or {', '.join(some)}."


def _plain(name: str) -> str:
    return re.sub(r"[\s_]+", " ", name).strip().casefold()


def _number(text: str) -> int | float | None:
    try:
        number = float(text)
    except ValueError:
        return None
    if "_" in text or not math.isfinite(number):  # Python would read the name "18_25" as 1825
        return None
    return int(number) if number.is_integer() else number
