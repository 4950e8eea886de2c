"""What `tune` found: each setting's verdict, throughput and p99."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from workbench.core import files, late
from workbench.core.recipe import Recipe
from workbench.reports.outline import Outline, Outlined, save_measurement
from workbench.reports.wording import counted, figure, qualified

FORMAT, _VERSION = "inference-workbench tuning", 2


@dataclass
class Setting:
    backend: str
    precision: str  # the name of its recipe
    threads: int
    batch_size: int
    status: str = "unchecked"  # copied from its result
    items_per_s: float | None = None  # for prompts, tokens
    latency_ms: float | None = None  # the median
    p99_ms: float | None = None
    calls: int = 0  # the number that were timed
    settled: bool = False  # True if there were enough calls for a p99
    reason: str = ""  # why it has its status, or why it was dropped
    caveat: str = ""
    hardware: str = ""
    recipe: Recipe | None = None  # what to pass to `build`; by default, the preset of its precision

    def __post_init__(self) -> None:
        self.recipe = self.recipe or Recipe.preset(self.precision)

    @property
    def name(self) -> str:
        return f"{self.backend} {self.precision}, {counted(self.threads, 'thread')}, batch {self.batch_size}"


@dataclass(repr=False)
class Tuning(Outlined):
    model: str
    device: str
    p99_ms: float | None  # the budget
    settings: list[Setting]
    notes: list[str] = field(default_factory=list)
    unit: str = "items"

    def __iter__(self) -> Iterator[Setting]:
        return iter(self.settings)

    def __len__(self) -> int:
        return len(self.settings)

    def best(self) -> Setting | None:
        """Return the setting with the highest throughput that agrees and keeps the budget, or None."""
        able = (x for x in self if x.status == "agrees" and x.settled and self.is_within_budget(x))
        return max(able, key=lambda x: x.items_per_s or 0, default=None)

    def is_within_budget(self, setting: Setting) -> bool:
        return self.p99_ms is None or (setting.p99_ms or 0) <= self.p99_ms

    @property
    def recommendation(self) -> str:
        if best := self.best():
            figures = f"{figure(best.items_per_s)} {self.unit}/s with a p99 of {figure(best.p99_ms)} ms"
            sentence = f"Best on {best.hardware}: {qualified(best.name, best.caveat)}, at {figures}."
            return sentence + self._why_not_the_fastest(best)
        timed = [x for x in self if x.p99_ms and x.status in ("agrees", "unchecked") and not self.is_within_budget(x)]
        if closest := min(timed, key=lambda x: x.p99_ms or 0, default=None):
            nearest = f"The lowest was {figure(closest.p99_ms)} ms, with {closest.name}."
            return f"No setting agrees within a p99 of {self.p99_ms:g} ms. {nearest}"
        return "No setting agrees."

    def _why_not_the_fastest(self, best: Setting) -> str:
        fastest = max(self, key=lambda x: x.items_per_s or 0)
        if (fastest.items_per_s or 0) <= (best.items_per_s or 0):
            return ""
        why = "it was dropped before its timing settled"
        if not self.is_within_budget(fastest):
            why = "it is over the budget"
        elif fastest.status == "differs":
            why = "it differs"
        return f" {fastest.name} measured faster, but {why}."

    def to_frame(self) -> Any:
        import pandas as pd

        return pd.DataFrame(map(vars, self), columns=[x.name for x in fields(Setting) if x.name != "recipe"])

    def plot(self) -> Any:
        """Draw throughput against p99."""
        return late.tuning_figure(self)

    def save(self, path: files.PathLike) -> Path:
        """Write .json (which `wb.load_report` reads), .csv, .md or a self-contained .html page."""
        return save_measurement(self, "tuning", path, {"format": FORMAT, "version": _VERSION})

    def outline(self) -> Outline:
        best = self.best()
        ordered = sorted(self, key=lambda x: (x is not best, -(x.items_per_s or 0)))
        headings = ["backend", "precision", "status", "threads", "batch", f"{self.unit}/s", "median ms", "p99 ms"]
        rows = [[*headings, "calls"], *map(self._row, ordered)]
        remarks = _reasons(ordered)
        if not all(x.settled for x in self):
            remarks.append("A p99 with ~ is rough: that setting was dropped after few calls.")
        title = f"{self.model} on {self.device}"
        if self.p99_ms is not None:
            title += f", within a p99 of {self.p99_ms:g} ms"
        shades = ["qualified" if x.status == "agrees" and not self.is_within_budget(x) else x.status for x in ordered]
        return Outline(title, rows, self.recommendation, remarks + self.notes, statuses=shades)

    def _row(self, setting: Setting) -> list[str]:
        label = qualified(setting.status, setting.caveat, "" if self.is_within_budget(setting) else "over budget")
        p99 = figure(setting.p99_ms)
        if setting.p99_ms and not setting.settled:
            p99 = f"~{p99}"
        sizes = [str(setting.threads), str(setting.batch_size)]
        speeds = [figure(setting.items_per_s), figure(setting.latency_ms), p99]
        return [setting.backend, setting.precision, label, *sizes, *speeds, f"{setting.calls:,}"]


def _reasons(settings: list[Setting]) -> list[str]:
    """Give each reason once, after the first setting that has it."""
    names_by_reason: dict[str, list[str]] = {}
    for setting in settings:
        if setting.reason:
            names_by_reason.setdefault(setting.reason, []).append(setting.name)
    return [
        f"{first} and {len(others)} more: {reason}" if others else f"{first}: {reason}"
        for reason, (first, *others) in names_by_reason.items()
    ]


def not_tried(device: str, tried: Collection[str], *, decoding: bool) -> str:
    """Name the backends that the defaults left out on a GPU. They apply only to a torch model."""
    slow_to_build = ["compile"] if decoding else ["compile", "aoti"]
    missing = [name for name in slow_to_build if name not in tried]
    if device == "cpu" or not missing or not {"eager", "torchscript", "compile"}.intersection(tried):
        return ""
    wins = "wins" if len(missing) == 1 else "win"
    return f"Not tried: {' and '.join(missing)}, which can take a minute to build and usually {wins} on a GPU."


def read(path: files.PathLike) -> Tuning:
    version, data = files.read_json(path, FORMAT, _VERSION)
    if version > 1:  # Version 1 had only presets.
        data["settings"] = [x | {"recipe": Recipe(**x["recipe"])} for x in data["settings"]]
    data["settings"] = [Setting(**x) for x in data["settings"]]
    return Tuning(**data)
