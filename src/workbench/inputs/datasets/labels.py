"""Labels as people write them: a model's class names in any letter case, or class numbers."""

import functools
import math
import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from workbench.core.errors import InputError

_WORDNET_ID = re.compile(r"n\d{8}")  # ImageNet's folders are called so
SEPARATORS = "[;|,]"  # between the classes of one item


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

    def has_all(self, names: list[str]) -> bool:
        """Say whether there are names, and each of them is one class."""
        return bool(names) and all(self.named(name) is not None for name in names)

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
        return _number_or_flag(text)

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


def values(written: Any, place: str) -> list[float]:
    """Read a label that is one number, or a list of them."""
    found = []
    for text in written if isinstance(written, list) else [written]:
        number = _number_or_flag(text) if isinstance(text, str) else None
        if number is None:
            raise InputError(f"{place} has the label {str(text)!r}, where the task needs a number, as in 1234.5.")
        found.append(float(number))
    return found


def class_sets(written: list[Any], places: list[str], classes: Classes, names: list[str]) -> list[frozenset[int]]:
    """Read labels that list their classes, or that have a 0 or 1 for each. `names` are the data's own for them."""
    lists = [x if isinstance(x, list) else _listed(str(x), classes) for x in written]
    flags = {text: _number_or_flag(text) for x in lists for text in x}
    width = len(lists[0])
    if width > 1 and all(len(x) == width for x in lists) and set(flags.values()) <= {0, 1}:
        if classes.names and width != len(classes.names) and not classes.has_all(names):
            raise InputError(f"{places[0]} has a 0 or 1 for {width} classes, but the model has {len(classes.names)}.")
        lists = [[str(number) for number, text in enumerate(x) if flags[text]] for x in lists]
        counted = True
    else:
        counted = classes.are_counted_by(flags)
    flat, at = [text for x in lists for text in x], [place for x, place in zip(lists, places, strict=True) for _ in x]
    if classes.has_all(names):
        flat, counted = [by_name(text, names) for text in flat], False
    numbers = iter(classes.numbers(flat, at, counted=counted, classes_only=True))
    return [frozenset(next(numbers) for _ in x) for x in lists]


def _listed(text: str, classes: Classes) -> list[str]:
    if classes.named(text) is not None:
        return [text]
    return [name for part in re.split(SEPARATORS, text) if (name := part.strip(" []'\""))]


def tags(written: Any, place: str, classes: Classes, names: list[str]) -> list[str | int]:
    """Read one tag for each word. A number counts the data's own `names` if it has them, and else the model's."""
    found: list[str | int] = []
    for text in (by_name(x, names) for x in (written if isinstance(written, list) else str(written).split())):
        if text.isdigit() and classes.named(text) is None:
            if classes.names and int(text) >= len(classes.names):
                raise InputError(f"{place} has the tag {text}, but the model's are 0 to {len(classes.names) - 1}.")
            found.append(int(text))
        elif classes.names:
            found.append(_spelt_as_the_models(text, classes))
        else:
            raise InputError(f"{place} has the tag {text!r}, but the model names no tags. Set model.class_names.")
    return found


def _spelt_as_the_models(tag: str, classes: Classes) -> str:
    """The data may have another letter case, and prefixes that the model's scheme lacks, such as S- and E-."""
    if (number := classes.named(tag)) is not None:
        return classes.names[number]
    if tag[1:2] == "-":
        for prefix in "BI":
            if (number := classes.named(prefix + tag[1:])) is not None:
                return tag[0].upper() + classes.names[number][1:]
    return tag


def by_name(text: str, names: list[str]) -> str:
    """Return the name that a label counts to, if it is a class number."""
    return names[int(text)] if text.isdigit() and int(text) < len(names) else text


def _plain(name: str) -> str:
    return re.sub(r"[\s_]+", " ", name).strip().casefold()


def _number_or_flag(text: str) -> int | float | None:
    return {"false": 0, "true": 1}.get(text.casefold(), _number(text))


def _number(text: str) -> int | float | None:
    try:
        number = float(text)
    except ValueError:
        return None
    if "_" in text or not math.isfinite(number):  # Python would read the name "18_25" as 1825
        return None
    return int(number) if number.is_integer() else number
