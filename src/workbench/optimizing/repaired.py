"""What `repair` returns."""

import warnings
from dataclasses import dataclass, field
from pathlib import Path

from workbench.comparison.compare import Comparison
from workbench.comparison.saving import save_engine
from workbench.core import files
from workbench.core.errors import WorkbenchError, one_line
from workbench.reports.outline import Outline, Outlined
from workbench.reports.result import Result
from workbench.shipping import bundle


@dataclass(repr=False)
class Repair(Outlined):
    result: Result  # of the repaired model on every input; of the unrepaired one if nothing was found
    kept_in_fp32: list[str] = field(default_factory=list)
    baseline: Result | None = None  # plain fp32 on the same backend; for prompts, the unrepaired build
    held_out: list[str] = field(default_factory=list)  # the inputs that the search did not use
    summary: str = ""
    comparison: Comparison | None = None  # if there is an engine to save
    raised_to_8_bits: list[str] = field(default_factory=list)

    def save(self, path: files.PathLike) -> Path:
        """Write the repaired engine in its runtime's own format, which runs without the workbench."""
        if self.comparison and self.result.status == "unavailable":  # A GGUF file is mended without its runtime too.
            warnings.warn(f"The mended file was not checked: {self.result.reason}", stacklevel=2)
            return save_engine(self.comparison, self.result, path)
        return save_engine(self._to_save(), self.result, path)

    def save_bundle(self, folder: files.PathLike) -> Path:
        """Write the repaired engine with its settings, preprocessing, test vectors and a `check.py`."""
        return bundle.save(self._to_save(), self.result, folder)

    def _to_save(self) -> Comparison:
        if self.comparison is None or self.result.status != "agrees":
            raise WorkbenchError(f"There is no repaired model to save. {self.summary}")
        return self.comparison

    def outline(self) -> Outline:
        lists = ("Kept in fp32", self.kept_in_fp32), ("At 8 bits", self.raised_to_8_bits)
        kept = [(name, one_line(", ".join(layers), 600)) for name, layers in lists if layers]
        return Outline(facts=[("Repair", self.summary), *kept, ("Result", repr(self.result))])
