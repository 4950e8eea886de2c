"""The results of one comparison."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from workbench.core import files, late, sources
from workbench.core.codes import Code
from workbench.core.errors import WorkbenchError, one_line
from workbench.core.recipe import Recipe, as_recipe
from workbench.reports import (
    explanation,
    latency,
    optimization,
    optimization_file,
    profile,
    ranking,
    report_file,
    tuning,
)
from workbench.reports.outline import Outline, Outlined, file_type, write
from workbench.reports.request import Request
from workbench.reports.result import Result
from workbench.reports.wording import counted, qualified

SUFFIXES = (".json", ".csv", ".html", ".md", ".xml")
NO_REFERENCE = "none"  # as a report names a reference that could not run
_COLUMNS = ["backend", "precision", "status", "caveat", "max_error", "relative_error", "sqnr_db", "cosine"]
_COLUMNS += ["top1_changed", "latency_ms", "spread_ms", "build_s", "peak_memory_mb", "hardware", "reason"]
_UNPROVEN = (Code.TOO_FEW_ITEMS, Code.NOT_HELD_OUT)  # such a build ran, and may be broken
_METRIC_COLUMNS = ("", "_reference", "_drop", "_drop_low", "_drop_high", "_items")


class NoSuchResult(WorkbenchError, KeyError):
    __str__ = WorkbenchError.__str__


@dataclass(repr=False)
class Report(Outlined):
    model: str
    device: str
    reference: str
    results: list[Result]
    notes: list[str] = field(default_factory=list)
    request: Request = field(default_factory=Request)
    hardware: str = ""
    versions: dict[str, str] = field(default_factory=dict)
    created: str = ""
    data: str = ""  # the name of the file, folder or dataset that the inputs came from, if they have one
    # The inputs and the settings themselves, which an Explorer takes over. They are neither saved nor pickled.
    arguments: tuple[Any, dict[str, Any]] | None = field(default=None, compare=False)
    made_from: list[str] = field(default_factory=list, compare=False)  # the files that `save` must not replace
    findings: list[Outlined] = field(default_factory=list, compare=False)  # such as explanations, for its page

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"arguments": None, "findings": []}

    @property
    def against(self) -> str:
        return "with no reference" if self.reference == NO_REFERENCE else f"against {self.reference}"

    @property
    def named_backends(self) -> list[str]:
        return self.request.backends

    @property
    def named_precisions(self) -> list[str]:
        return self.request.precisions

    @property
    def named_recipes(self) -> list[Recipe]:
        """The precisions that were asked for by name, as recipes that build them again."""
        built = {result.recipe.name: result.recipe for result in self}
        return [built.get(name) or Recipe(name) for name in self.named_precisions]

    @property
    def limits(self) -> dict[str, Any]:
        """The limits that the user gave."""
        names = ("tolerance", "atol", "min_sqnr_db", "accept")
        return {name: value for name in names if (value := self.request.settings.get(name)) is not None}

    @property
    def inputs(self) -> str:
        """The first call's arguments, in words."""
        return ", ".join(f"{path}: {spec}" for path, spec in next(iter(self.request.inputs.values()), {}).items())

    def __iter__(self) -> Iterator[Result]:
        return iter(self.results)

    def __len__(self) -> int:
        return len(self.results)

    def __getitem__(self, key: tuple[str, Any]) -> Result:
        if isinstance(key, tuple) and len(key) == 2:
            wanted = str(key[0]).lower(), as_recipe(key[1])
            for result in self:
                if (result.backend.lower(), result.recipe) == wanted:
                    return result
        raise NoSuchResult(f"No result {key!r}. Use report[backend, precision]: {', '.join(x.name for x in self)}.")

    def rankings(self) -> dict[str, list[Result]]:
        """Return the timed results that agree, fastest first, for each kind of hardware.

        A result that is slower and less accurate than one that differs is left out.
        """
        ranked: dict[str, list[Result]] = {}
        for result in sorted(self._timed_and_agreeing(), key=lambda x: x.latency_ms or 0):
            if not ranking.better_rejected(result, self.results):
                ranked.setdefault(result.hardware, []).append(result)
        return ranked

    def _timed_and_agreeing(self) -> list[Result]:
        return [result for result in self if result.status == "agrees" and result.samples_ms]

    def best(self, hardware: str | None = None) -> Result | None:
        """Return the fastest result that agrees, or None if there is none."""
        return next(iter(self.leaders(hardware)), None)

    def leaders(self, hardware: str | None = None) -> list[Result]:
        """Return the best result, and any that are tied with it."""
        rankings = self.rankings()
        if hardware is None and len(rankings) > 1:
            raise WorkbenchError(f"These timings come from different hardware. Pass one of: {list(rankings)}.")
        ranked = rankings.get(next(iter(rankings), "") if hardware is None else hardware, [])
        return [result for result in ranked if latency.tied(ranked[0].samples_ms, result.samples_ms)]

    @property
    def recommendation(self) -> str:
        return " ".join(self.advice)

    @property
    def advice(self) -> list[str]:
        """The sentences of the recommendation, with the answer first."""
        sentences = []
        for hardware, ranked in self.rankings().items():
            best, *others = self.leaders(hardware)
            names = [qualified(x.name, x.caveat) for x in (best, *others)]
            sentence = f"Best on {hardware}: {names[0]} at {best.speed}"
            if baseline := next((x for x in ranked if x.is_reference and x not in (best, *others)), None):
                sentence += f", {(baseline.latency_ms or 0) / (best.latency_ms or 1):.1f}x as fast as {baseline.name}"
            if others:
                sentence += f", in a tie with {' and '.join(names[1:])}"
            sentences.append(f"{sentence}.")
            if best.is_reference:
                continue
            if best.metric:
                sentences.append(best.metric.sentence)
            elif best.top1_changed:
                sentences.append(f"It changes {counted(best.top1_changed, 'top-1 answer')}.")
            elif best.top1_changed == 0:
                sentences.append("It changes no top-1 answer.")
        sentences += self._passed_over()
        agreeing = sum(result.status == "agrees" for result in self)
        untimed = f"{agreeing} of {len(self)} agree; none was timed." if agreeing else "No result agrees."
        tried, decoding = {x.backend for x in self}, any(x.decoding for x in self)
        untried = "" if self.named_backends else tuning.not_tried(self.device, tried, decoding=decoding)
        return [*(sentences or [untimed]), *filter(None, [untried])]

    def _passed_over(self) -> list[str]:
        """Explain the results that are faster than the best, but are not recommended."""
        sentences = []
        for result in self._timed_and_agreeing():
            best, rival = self.best(result.hardware), ranking.better_rejected(result, self.results)
            if rival and (best is None or (result.latency_ms or 0) < (best.latency_ms or 0)):
                why = f"it is slower and less accurate than {rival.name}, which differs"
                sentences.append(f"{result.name} is within its limit, but is not recommended: {why}.")
        for hardware, (best, *_) in self.rankings().items():
            rejected = [x for x in self if x.status != "agrees" and x.samples_ms and x.hardware == hardware]
            fastest = min(rejected, key=lambda x: x.latency_ms or 0, default=None)
            if fastest and (fastest.latency_ms or 0) < (best.latency_ms or 0) and not sentences:
                verdict = fastest.status if fastest.status == "differs" else f"is {fastest.status}"
                sentences.append(f"{fastest.name} is faster, but {verdict}.")
        return sentences

    def failures(self) -> list[Result]:
        """Return the results that fail a check by themselves, whether or not they were asked for by name."""
        return [x for x in self if x.status in ("differs", "failed") or (x.code in _UNPROVEN and not x.is_reference)]

    def problems(self) -> list[str]:
        """Return the reasons why `assert_agrees` would fail."""
        failures = self.failures()
        found = [f"{x.name} {x.label}: {x.reason}" for x in failures]
        failing, unchecked = {x.name for x in failures}, list[str]()
        for name in self.named_backends + self.named_precisions:
            group = [x for x in self if name in (x.backend, x.recipe.name)]
            if name in self.named_precisions:
                group = [x for x in group if not x.is_reference] or group
            said_already = group and all(x.backend in unchecked for x in group)
            if not said_already and not any(x.status == "agrees" or x.name in failing for x in group):
                reasons = "; ".join(dict.fromkeys(f"{x.status}: {x.reason}" for x in group))
                found.append(f"{name} was asked for, but never checked ({reasons})")
                unchecked.append(name)
        others = [x for x in self if not x.is_reference]
        if not others and self.named_backends:  # The reference's own backend was asked for by name.
            others = self.results
        if not found and not any(x.status == "agrees" for x in others):
            reasons = "; ".join(f"{x.name} {x.status}: {x.reason}" for x in others)
            found.append(f"Nothing was checked ({reasons or 'only the reference ran'})")
        return found

    def assert_agrees(self) -> None:
        if problems := self.problems():
            raise AssertionError("\n".join(problems))

    def to_frame(self) -> Any:
        import pandas as pd

        ran = ("provider", "device", "dtype", "quantised_share")
        later = ["size_mb"]
        if any(x.decoding for x in self):
            later += ["tokens_per_s", "first_token_ms"]
        rows = [
            [
                *(getattr(x, name) for name in _COLUMNS),
                *(getattr(x.ran_as, name, None) for name in ran),
                " ".join(x.notes),
                ", ".join(x.kept_in_fp32),
                ", ".join(x.raised_to_8_bits),
                *(getattr(x, name) for name in later),
            ]
            for x in self
        ]
        metrics = [
            {
                name + part: value
                for name, x in result.metrics.items()
                for part, value in zip(
                    _METRIC_COLUMNS, (x.value, x.reference, x.drop, *x.interval, x.items), strict=True
                )
            }
            for result in self
        ]
        table = pd.DataFrame(rows, columns=[*_COLUMNS, *ran, "notes", "kept_in_fp32", "raised_to_8_bits", *later])
        clashing = {name: f"{name}_metric" for name in table.columns}
        return table.join(pd.DataFrame(metrics).rename(columns=clashing))

    def outline(self) -> Outline:
        return late.report_outline(self)

    def plot(self) -> Any:
        """Draw the grid of verdicts, and speed against error."""
        return late.report_figure(self)

    def save(self, path: files.PathLike) -> Path:
        """Write .json or a self-contained .html page (`wb.load_report` reads both), .csv, .md or JUnit .xml."""
        inputs = sources.files_of(self.arguments[0]) if self.arguments else []
        sources.protect(self.made_from + inputs, [Path(path).expanduser()])
        suffix = file_type(path, "report", SUFFIXES)
        if suffix == ".json":
            return write(path, report_file.to_json(self))
        return write(path, late.report_page(self) if suffix == ".html" else late.report_document(self, suffix))


def load_report(path: files.PathLike) -> Any:
    """Read a report that was saved as JSON or as a page: everything but the output tensors.

    It also reads a tuning, a profile, an explanation, or what `optimize` found.
    """
    readers = {tuning.FORMAT: tuning.read, profile.FORMAT: profile.read, optimization_file.FORMAT: optimization.read}
    readers[explanation.FORMAT] = explanation.read
    try:
        reader = readers.get(files.format_of(path))
        return reader(path) if reader else Report(**report_file.read(path))
    except (TypeError, KeyError, ValueError, AttributeError) as error:
        raise WorkbenchError(f"The report {path} is damaged: {one_line(error)}") from None
