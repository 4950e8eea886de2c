"""What `tune` found: each setting's verdict, throughput and p99."""

from collections.abc import Collection, Iterator
from dataclasses import astuple, dataclass, field, fields
from pathlib import Path
from typing import Any

from workbench.core import files
from workbench.reports.outline import Outline, Outlined, save_measurement

FORMAT, _VERSION = "inference-workbench tuning", 1


@dataclass
class Setting:
    backend: str
    precision: str
    threads: int
    batch_size: int
    status: str = "unchecked"  # as a result's
    items_per_s: float | None = None  # for prompts, tokens
    latency_ms: float | None = None  # the median
    p99_ms: float | None = None
    calls: int = 0  # that were timed
    settled: bool = False  # it had enough of them for a p99
    reason: str = ""  # for its status, or why it was dropped
    caveat: str = ""
    hardware: str = ""

    @property
    def name(self) -> str:
        return (
            f"{self.backend} {self.precision}, {self.threads} thread{'s' * (self.threads > 1)}, batch {self.batch_size}"
        )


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
        """The most items a second among the settings that agree and keep the budget; None if there is none."""
        able = (x for x in self if x.status == "agrees" and x.settled and self.is_within_budget(x))
        return max(able, key=lambda x: x.items_per_s or 0, default=None)

    def is_within_budget(self, setting: Setting) -> bool:
        return self.p99_ms is None or (setting.p99_ms or 0) <= self.p99_ms

    @property
    def recommendation(self) -> str:
        if best := self.best():
            figures = f"{_figure(best.items_per_s)} {self.unit}/s with a p99 of {_figure(best.p99_ms)} ms"
            return f"Best on {best.hardware}: {best.name}{f' ({best.caveat})' * bool(best.caveat)}, at {figures}."
        timed = [x for x in self if x.p99_ms and x.status in ("agrees", "unchecked") and not self.is_within_budget(x)]
        if closest := min(timed, key=lambda x: x.p99_ms or 0, default=None):
            nearest = f"The lowest was {_figure(closest.p99_ms)} ms, with {closest.name}."
            return f"No setting agrees within a p99 of {self.p99_ms:g} ms. {nearest}"
        return "No setting agrees."

    def to_frame(self) -> Any:
        import pandas as pd

        return pd.DataFrame(map(astuple, self), columns=[x.name for x in fields(Setting)])

    def plot(self) -> Any:
        """Throughput against p99."""
        from workbench.views import shipping_figures

        return shipping_figures.tuning_figure(self)

    def save(self, path: files.PathLike) -> Path:
        """Write .json (which `wb.load_report` reads), .csv, .md or a self-contained .html page."""
        return save_measurement(self, "tuning", path, {"format": FORMAT, "version": _VERSION})

    def _outline(self) -> Outline:
        best = self.best()
        ordered = sorted(self, key=lambda x: (x is not best, -(x.items_per_s or 0)))
        rows = [
            ["backend", "precision", "status", "threads", "batch", f"{self.unit}/s", "median ms", "p99 ms", "calls"]
        ]
        about: dict[str, list[Setting]] = {}
        for x in ordered:
            remarks = "; ".join(filter(None, [x.caveat, "over budget" * (not self.is_within_budget(x))]))
            p99 = "~" * bool(x.p99_ms and not x.settled) + _figure(x.p99_ms)
            figures = (
                str(x.threads),
                str(x.batch_size),
                _figure(x.items_per_s),
                _figure(x.latency_ms),
                p99,
                f"{x.calls:,}",
            )
            rows.append([x.backend, x.precision, x.status + f" ({remarks})" * bool(remarks), *figures])
            if x.reason:
                about.setdefault(x.reason, []).append(x)
        reasons = [f"{xs[0].name}{f' and {len(xs) - 1} more' * (len(xs) > 1)}: {why}" for why, xs in about.items()]
        rough = ["A p99 with ~ is rough: that setting was dropped after few calls."] * any(not x.settled for x in self)
        title = f"{self.model} on {self.device}" + (
            "" if self.p99_ms is None else f", within a p99 of {self.p99_ms:g} ms"
        )
        shades = ["qualified" if x.status == "agrees" and not self.is_within_budget(x) else x.status for x in ordered]
        return Outline(title, rows, self.recommendation, reasons + rough + self.notes, statuses=shades)


def _figure(value: float | None) -> str:
    return "" if value is None else f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def not_tried(device: str, tried: Collection[str], *, decoding: bool) -> str:
    """For a choice of backends that was left to the defaults. Only a torch model can run on the others."""
    missing = [name for name in ("compile", "aoti")[: 1 if decoding else 2] if name not in tried]
    if device == "cpu" or not missing or not {"eager", "torchscript", "compile"}.intersection(tried):
        return ""
    why = "which can take a minute to build and usually win" + "s" * (len(missing) == 1)
    return f"Not tried: {' and '.join(missing)}, {why} on a GPU."


def read(path: files.PathLike) -> Tuning:
    _, data = files.read_json(path, FORMAT, _VERSION)
    data["settings"] = [Setting(**x) for x in data["settings"]]
    return Tuning(**data)
