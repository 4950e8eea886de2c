"""Notice when a job has changed a module or a class that the next job would use."""

import itertools
import operator
import sys
import types
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from workbench.core.fingerprint import is_user_module
from workbench.core.patches import home_of

_ABSENT = object()
_BOOKKEEPING = {"next_id", "current_meta"}  # public names in torch that change in ordinary use


class Namespaces:
    """A shallow copy of every loaded module, and of the classes that it defines."""

    def __init__(self) -> None:
        self._modules: set[str] = set()
        self._owners: list[str] = []
        self._live: list[Mapping[str, Any]] = []
        self._copies: list[dict[str, Any]] = []

    def record(self) -> None:
        """Call this before a job. The imports since the last one may have patched earlier modules, as Dynamo does."""
        if sys.modules.keys() - self._modules:
            for index in self._changed():
                self._copies[index] = dict(self._live[index])
            self._record_new()

    def _record_new(self) -> None:
        for owner, live in self._new():
            self._owners.append(owner)
            self._live.append(live)
            self._copies.append(dict(live))

    def changes(self) -> Iterator[str]:
        """Yield the names that were patched since they were recorded, and bring the record up to date."""
        for index in self._changed():
            owner, before, after = self._owners[index], self._copies[index], dict(self._live[index])
            self._copies[index] = after
            for name in before.keys() | after.keys():
                if _is_patch(f"{owner}.{name}", before.get(name, _ABSENT), after.get(name, _ABSENT)):
                    yield f"{owner}.{name}"
        known = len(self._copies)
        self._record_new()
        for owner, copy in zip(self._owners[known:], self._copies[known:], strict=True):
            yield from (f"{owner}.{name}" for name, value in copy.items() if _is_users(value))

    def _changed(self) -> Sequence[int]:
        """There are some ten thousand namespaces, so they are compared without a loop in Python."""
        indices = range(len(self._live))
        try:
            return list(itertools.compress(indices, map(operator.ne, self._live, self._copies)))
        except Exception:  # an array has been replaced, and has no truth value
            return indices

    def _new(self) -> Iterator[tuple[str, Mapping[str, Any]]]:
        for name in sys.modules.keys() - self._modules:
            self._modules.add(name)
            if issubclass(type(module := sys.modules[name]), types.ModuleType):
                yield name, (entries := object.__getattribute__(module, "__dict__"))
                for value in list(entries.values()):
                    if issubclass(type(value), type) and vars(value).get("__module__") == name:
                        yield f"{name}.{value.__name__}", vars(value)


def _is_patch(path: str, old: Any, new: Any) -> bool:
    """Libraries keep their caches and counters under private names, and fill empty places on first use."""
    if old is new or path.rpartition(".")[2] in _BOOKKEEPING:
        return False
    if old is _ABSENT or old is None:
        return _is_users(new)
    return callable(old) or "._" not in f".{path}"


def _is_users(value: Any) -> bool:
    """Code that a library generates has no module, and the user's own arrives under its module's name."""
    if type(value) is not types.FunctionType:
        return False
    return is_user_module(home_of(value)) and not value.__code__.co_filename.startswith("<")
