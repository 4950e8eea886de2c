"""What `optimize` found: the best build that is still right, and every build that was measured on the way."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from workbench.core import files, late
from workbench.core.errors import WorkbenchError
from workbench.core.recipe import Recipe
from workbench.reports import optimization_file
from workbench.reports.model_layer import ModelLayer
from workbench.reports.outline import MEASUREMENT_SUFFIXES, Outline, Outlined, save_measurement
from workbench.reports.result import Result

SPEED, SIZE = GOALS = ("speed", "size")


@dataclass
class MeasuredBuild:
    backend: str
    recipe: Recipe
    status: str  # on the held-out data if `held_out`, and otherwise on the search's own data
    size_mb: float | None = None
    latency_ms: float | None = None  # of a call, or of a decoding step
    loss: float | None = None  # as a share of the budget: 0 is no loss, 1 is the limit, and a gain is negative
    reason: str = ""  # why it has its status, or why it was passed over
    held_out: bool = False  # it was checked on the held-out data, and `status` and `loss` are from there
    on_front: bool = False  # no other build is better at the goal and loses less
    is_winner: bool = False

    @property
    def name(self) -> str:
        return f"{self.backend} {self.recipe.name}"

    def cost(self, goal: str) -> float | None:
        """Return what the goal makes small: megabytes or milliseconds."""
        return self.size_mb if goal == SIZE else self.latency_ms


@dataclass
class LayerFormat:
    layer: str
    format: str  # a precision's name, such as "int4_weights" or "fp32"
    weights: int  # how many it has
    size_mb: float  # of those weights in that format, estimated


class EngineWriter(Protocol):
    """Saves the build that was judged. Only the process that searched has one."""

    def save(self, result: Result, path: files.PathLike) -> Path: ...

    def save_bundle(self, result: Result, folder: files.PathLike) -> Path: ...


@dataclass(repr=False)
class Optimization(Outlined):
    model: str
    device: str
    goal: str
    result: Result  # the winner's verdict on the held-out data; plain fp32 if nothing beats that
    baseline: Result  # plain fp32 on the backend that is best at the goal
    builds: list[MeasuredBuild] = field(default_factory=list)  # in the order in which they were measured
    layers: list[LayerFormat] = field(default_factory=list)  # the winner's, in the order in which they run
    budget: str = ""  # what a loss of 1 stands for, such as "a drop of 1% in accuracy"
    summary: str = ""
    not_tried: list[str] = field(default_factory=list)  # whole sentences
    notes: list[str] = field(default_factory=list)  # among them, how the data was split
    seconds: float = 0.0
    model_layers: list[ModelLayer] = field(default_factory=list)  # in the winner's formats
    writer: EngineWriter | None = field(default=None, compare=False, metadata={"saved": False})
    # The batches that the winner was fitted to, with which `wb.build` makes the same weights again.
    calibration: Any = field(default=None, compare=False, metadata={"saved": False})

    @property
    def recipe(self) -> Recipe:
        """How to build the winner again, on `result.backend`."""
        return self.result.recipe

    def to_frame(self) -> Any:
        """Return a row for every build that was measured."""
        import pandas as pd

        columns = ["status", "size_mb", "latency_ms", "loss", "held_out", "on_front", "is_winner", "reason"]
        rows = [(x.backend, x.recipe.name, *(getattr(x, name) for name in columns)) for x in self.builds]
        return pd.DataFrame(rows, columns=["backend", "recipe", *columns])

    def outline(self) -> Outline:
        return late.optimization_outline(self)

    def plot(self) -> Any:
        """Draw size or speed against the share of the budget that each build uses, and each layer's format."""
        return late.optimization_figure(self)

    def map(self) -> Any:
        """Draw the module tree, sized by bytes and coloured by the winner's formats."""
        return late.model_map(best=self)

    def save_report(self, path: files.PathLike) -> Path:
        """Write the findings as .json (which `wb.load_report` reads), .csv, .md or a self-contained .html page."""
        header = {"format": optimization_file.FORMAT, "version": optimization_file.VERSION}
        return save_measurement(self, "search's report", path, header, optimization_file.encode)

    def save(self, path: files.PathLike) -> Path:
        """Write the winner in its runtime's own format, which runs without the workbench."""
        if Path(path).suffix.lower() in MEASUREMENT_SUFFIXES:
            raise WorkbenchError(f"save writes the model. To write the findings as {Path(path).name}, use save_report.")
        return self._writer().save(self.result, path)

    def save_bundle(self, folder: files.PathLike) -> Path:
        """Write the winner with its recipe, settings, preprocessing, test vectors and a `check.py`."""
        return self._writer().save_bundle(self.result, folder)

    def _writer(self) -> EngineWriter:
        if self.result.status != "agrees":
            raise WorkbenchError(f"There is no model to save. {self.summary}")
        if self.writer is None:
            raise WorkbenchError("A saved search holds no model. Build its recipe again with wb.build.")
        return self.writer


def read(path: files.PathLike) -> Optimization:
    data = optimization_file.read(path)
    data["builds"] = [MeasuredBuild(**x) for x in data["builds"]]
    data["layers"] = [LayerFormat(**x) for x in data["layers"]]
    data["model_layers"] = [ModelLayer(**x) for x in data.get("model_layers", ())]
    return Optimization(**data)


def mark_front(builds: list[MeasuredBuild], goal: str) -> None:
    """Mark the builds that no other beats in both the goal and the loss. A gain counts as no loss."""
    points = [(cost, max(0.0, x.loss), x) for x in builds if (cost := x.cost(goal)) is not None and x.loss is not None]
    least_loss = float("inf")
    for _, loss, build in sorted(points, key=lambda point: point[:2]):
        build.on_front = loss < least_loss
        least_loss = min(least_loss, loss)
