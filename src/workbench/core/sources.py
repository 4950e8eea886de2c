"""The files that a piece of work was read from. What the work writes must never replace one of them."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from workbench.core.errors import WorkbenchError


def files_of(*given: Any) -> list[str]:
    """Return the files among these paths, and the files of these models and datasets. Anything else is skipped."""
    found: list[str] = []
    for thing in given:
        if isinstance(thing, str | os.PathLike):
            found.append(os.path.abspath(os.path.expanduser(thing)))
        elif isinstance(thing, list | tuple):
            found += files_of(*(x for x in thing if isinstance(x, os.PathLike | str)))
        elif hasattr(type(thing), "source_files"):
            found += thing.source_files()
    return [path for path in found if os.path.isfile(path)]


def protect(sources: Iterable[str], places: Iterable[Path]) -> None:
    """Refuse to write at a place that is one of the sources, under any of its names."""
    existing = [place for place in places if os.path.isfile(place)]
    for source in filter(os.path.isfile, sources):
        for place in existing:
            if place.samefile(source):
                raise WorkbenchError(f"Saving would destroy {place}, which this was made from. Choose another place.")
