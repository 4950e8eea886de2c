"""What `explain` returns."""

import dataclasses
import linecache
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from workbench.core import files, late
from workbench.core.errors import WorkbenchError
from workbench.diagnosis.causes import CAUSES
from workbench.diagnosis.steps import Layer
from workbench.reports.outline import Outline, Outlined
from workbench.reports.result import Result


@dataclass(repr=False)
class Explanation(Outlined):
    result: Result | None = None  # the verdict that is being explained
    culprit: str | None = None  # a module's path, a node's name, or "(model)" for the outermost forward
    cause: str | None = None  # a key of CAUSES
    remedy: str | None = None
    operator: str = ""
    source: str = ""  # file:line, or a notebook's cell and line with that line's text
    involved: list[str] = field(default_factory=list)  # when it takes several operators together
    layers: list[Layer] = field(default_factory=list)
    builds: int = 0
    notes: list[str] = field(default_factory=list)
    _files: dict[str, bytes] | str = "nothing was found to be wrong"  # the reproducer, or why there is none
    others: list["Explanation"] = field(default_factory=list)  # further faults, independent of this one

    def outline(self) -> Outline:
        file, _, number = self.source.rpartition(":")
        code = linecache.getline(file, int(number)).strip() if number.isdecimal() else ""
        others = [f"{x.cause} at {x.culprit}. {(x.remedy or '').partition(chr(10))[0]}" for x in self.others]
        lines = [
            ("Deviation", repr(self.result)),
            ("Culprit", f"{self.culprit} ({self.operator})" if self.operator else self.culprit or "none"),
            ("Together", ", ".join(self.involved)),
            ("Source", f"{code}  [{Path(file).name}:{number}]" if code else self.source),
            ("Cause", f"{self.cause}: {CAUSES.get(self.cause, '')}".rstrip(": ") if self.cause else ""),
            ("Remedy", self.remedy or ""),
            *(("Also", other) for other in others),
            *(("Note", note) for note in self.notes),
        ]
        return Outline(facts=[(name, text) for name, text in lines if text])

    def to_frame(self) -> Any:
        import pandas as pd

        return pd.DataFrame(map(dataclasses.astuple, self.layers), columns=[x.name for x in dataclasses.fields(Layer)])

    def plot(self) -> Any:
        """Each layer's own and accumulated error, and its range of values against the format's limits; or its KL."""
        return late.explanation_figure(self)

    def save_reproducer(self, folder: files.PathLike) -> Path:
        """Write the smallest failing piece, its inputs, and a script that needs only torch and the runtime."""
        if isinstance(self._files, str):
            raise WorkbenchError(f"There is no reproducer: {self._files}.")
        readme = f"{self!r}\n\nRun: python reproduce.py\n"
        for name, content in (self._files | {"README.txt": readme.encode()}).items():
            with files.writing(Path(folder) / name) as draft:
                draft.write_bytes(content)
        return files.existing(folder)


def in_notebook(source: str) -> str:
    """A cell's code has a temporary file's name, which only the kernel that ran it can read."""
    from IPython import get_ipython

    file, _, number = source.rpartition(":")
    if not (shell := get_ipython()) or not (cell := shell.compile.format_code_name(file)):
        return source
    return f"{linecache.getline(file, int(number)).strip()}  (cell {cell[1]}, line {number})".strip()
