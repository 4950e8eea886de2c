"""What `profile` found: the time of each layer."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from workbench.core import files, late
from workbench.reports.model_layer import ModelLayer
from workbench.reports.outline import Outline, Outlined, save_measurement
from workbench.reports.wording import figure

FORMAT, _VERSION = "inference-workbench profile", 2
COPIES, CASTS, BETWEEN = "(copies)", "(casts)", "(between operators)"
_MOST_SHOWN = 25


@dataclass
class LayerTime:
    layers: list[str]  # those that were fused into one kernel; or one of the three names above
    ms: float
    operators: list[str] = field(default_factory=list)

    @property
    def layer(self) -> str:
        return " + ".join(self.layers)


@dataclass(repr=False)
class Profile(Outlined):
    model: str
    backend: str
    precision: str
    hardware: str
    threads: int
    latency_ms: float  # with no profiler, in turns with the profiled calls
    rows: list[LayerTime]  # in the order in which they ran
    notes: list[str] = field(default_factory=list)
    model_layers: list[ModelLayer] = field(default_factory=list)
    batch_size: int | None = None  # of the call that was timed; an earlier file does not say

    @property
    def call(self) -> str:
        return "a call" if self.batch_size is None else f"a call at batch size {self.batch_size:,}"

    @property
    def total_ms(self) -> float:
        return sum(row.ms for row in self.rows)

    def to_frame(self) -> Any:
        import pandas as pd

        total = self.total_ms
        rows = [(x.layer, x.ms, x.ms / total, ", ".join(x.operators)) for x in self.rows]
        return pd.DataFrame(rows, columns=["layer", "ms", "share", "operators"])

    def plot(self, why: Any = None) -> Any:
        """Draw the slowest layers. Given what `explain` returned, draw each layer's error beside it."""
        return late.profile_figure(self, why)

    def map(self, why: Any = None) -> Any:
        """Draw the module tree, sized by time. Given what `explain` returned, it is coloured by each layer's error."""
        return late.model_map(why, self)

    def save(self, path: files.PathLike) -> Path:
        """Write .json (which `wb.load_report` reads), .csv, .md or a self-contained .html page."""
        return save_measurement(self, "profile", path, {"format": FORMAT, "version": _VERSION})

    def slowest(self) -> list[LayerTime]:
        ordered = sorted(self.rows, key=lambda row: -row.ms)
        rest = ordered[_MOST_SHOWN - 1 :]
        others = LayerTime([f"({len(rest)} more)"], sum(row.ms for row in rest))
        return ordered if len(ordered) <= _MOST_SHOWN else [*ordered[: _MOST_SHOWN - 1], others]

    def outline(self) -> Outline:
        total, rows = self.total_ms, [["layer", "operators", "ms", "share"]]
        rows += [[x.layer, ", ".join(x.operators[:3]), figure(x.ms), f"{x.ms / total:.1%}"] for x in self.slowest()]
        title = f"{self.model} on {self.backend} {self.precision}, {self.hardware}"
        advice = f"The rows add up to {figure(total)} ms, and {self.call} takes {figure(self.latency_ms)} ms."
        return Outline(title, rows, advice, self.notes, text_columns=2)


def read(path: files.PathLike) -> Profile:
    _, data = files.read_json(path, FORMAT, _VERSION)
    data["rows"] = [LayerTime(**x) for x in data["rows"]]
    data["model_layers"] = [ModelLayer(**x) for x in data.get("model_layers", ())]
    return Profile(**data)
