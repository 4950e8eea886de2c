"""What every kind of answer has in common: a title, a table or a list of facts, a conclusion and remarks."""

import abc
import json
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

from workbench.core import files, late
from workbench.core.errors import WorkbenchError
from workbench.reports.sharing import shareable


@dataclass
class Outline:
    title: str = ""
    rows: list[list[str]] = field(default_factory=list)  # the headings first
    advice: str = ""
    remarks: list[str] = field(default_factory=list)
    text_columns: int = 3  # on the left; the others hold figures
    statuses: list[str] = field(default_factory=list)  # for each row, the status whose colour its last text cell takes
    failure: str = ""  # why a check fails; it comes last, in every format
    facts: list[tuple[str, str]] = field(default_factory=list)  # (name, text); a text's later lines are code


class Outlined(abc.ABC):
    """A result that prints, and shows in a notebook, as its outline."""

    @abc.abstractmethod
    def outline(self) -> Outline: ...

    def for_sharing(self) -> Self:
        """Return a copy that names no folder and no host."""
        return shareable(self)

    def __repr__(self) -> str:
        return late.as_text(self.outline())

    def _repr_html_(self) -> str:
        return late.as_html(self.outline())


def file_type(path: files.PathLike, what: str, suffixes: tuple[str, ...]) -> str:
    if (suffix := Path(path).suffix.lower()) not in suffixes:
        choices = f"{', '.join(suffixes[:-1])} or {suffixes[-1]}"
        raise WorkbenchError(f"A {what} is saved as {choices}, not as {Path(path).name!r}.")
    return suffix


def write(path: files.PathLike, text: str) -> Path:
    with files.writing(path) as draft:
        draft.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")
    return files.existing(path)


def figures_of(subject: Any) -> list[Any]:
    """Return the figures of a result's page: its plot and the map of the model, as far as it has them."""
    return [getattr(subject, name)() for name in ("plot", "map") if hasattr(subject, name)]


MEASUREMENT_SUFFIXES = (".json", ".csv", ".md", ".html")


def save_measurement(
    subject: Any, what: str, path: files.PathLike, header: dict[str, Any], encode: Callable[[Any], Any] = asdict
) -> Path:
    """Save a tuning, a profile or a search's findings. `header` names the format of its JSON."""
    subject = shareable(subject)
    render = {
        ".json": lambda: json.dumps(header | encode(subject), indent=1) + "\n",
        ".csv": lambda: late.as_csv(subject.to_frame()),
        ".md": lambda: late.as_markdown(subject.outline()),
        ".html": lambda: late.as_page([subject.outline()], *figures_of(subject)),
    }
    return write(path, render[file_type(path, what, MEASUREMENT_SUFFIXES)]())
