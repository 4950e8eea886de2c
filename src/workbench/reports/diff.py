"""Two reports side by side: what got worse, and what else changed."""

import numbers
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from workbench.core import files, late, privacy
from workbench.core.codes import Code, Note
from workbench.core.errors import WorkbenchError
from workbench.reports import metric_gate, slowdown
from workbench.reports.outline import Outline, Outlined, file_type, write
from workbench.reports.ran_as import RanAs
from workbench.reports.report import Report, load_report
from workbench.reports.result import Result
from workbench.reports.sharing import shareable
from workbench.reports.wording import counted, failure_line

SUFFIXES = (".md", ".xml", ".html")
_PARTS = ("model", "data", "reference", "calibration")
_HOW_IT_IS_RUN = ("timeout", "executor", "device", "threads")  # the last two are told from what really ran
_LOST_SHARE = 0.05  # of the quantised layers


@dataclass
class ResultPair:
    name: str
    before: Result | None
    after: Result | None
    regressions: list[str] = field(default_factory=list)
    speed: str = ""  # in words
    undecided: list[str] = field(default_factory=list)  # why it could not be told whether it regressed

    def leave_undecided(self, why: str, fault: str = "slower") -> None:
        text = f"Could not tell whether {self.name} is {fault}. {why.rstrip('.')}."
        self.undecided.append(Note(text, Code.COULD_NOT_TELL))


@dataclass(repr=False)
class Diff(Outlined):
    before: Report
    after: Report
    pairs: list[ResultPair]
    changes: list[str]  # of the model, data, settings, libraries and hardware
    notes: list[str]  # on what could not be compared

    @property
    def regressions(self) -> list[str]:
        """A sentence for each regression. Each has a `code`."""
        return [text for pair in self.pairs for text in pair.regressions]

    @property
    def undecided(self) -> list[str]:
        """A sentence for each regression that could be neither shown nor ruled out."""
        return [text for pair in self.pairs for text in pair.undecided]

    @property
    def outcome(self) -> str:
        """One of "regression", "could not tell" and "no regression"."""
        if self.regressions:
            return "regression"
        return slowdown.COULD_NOT_TELL if self.undecided else "no regression"

    def assert_no_regression(self) -> None:
        """Raise if anything got worse, and also if that could not be told."""
        if self.regressions or self.undecided:
            raise AssertionError("\n".join(self.regressions + self.undecided + self.changes))

    def save(self, path: files.PathLike, *, with_report: bool = False) -> Path:
        """Write .md for a pull request, JUnit .xml, or an .html page. `with_report` adds the later report."""
        return write(path, late.diff_document(self, file_type(path, "diff", SUFFIXES), with_report=with_report))

    def outline(self) -> Outline:
        rows, shades = [["result", "before", "after", "speed before", "speed after", "change"]], []
        for x in self.pairs:
            labels = [side.label if side else "absent" for side in (x.before, x.after)]
            if x.regressions:
                labels[1] += ", regressed"
            rows.append([x.name, *labels, *(side.speed if side else "" for side in (x.before, x.after)), x.speed])
            shade = x.after.status if x.after else "unavailable"
            shades.append("differs" if x.regressions else "unchecked" if x.undecided else shade)
        advice = "No regression."
        if self.regressions:
            advice = f"{counted(len(self.regressions), 'regression')}."
        elif self.undecided:
            advice = f"Could not tell: {counted(sum(bool(x.undecided) for x in self.pairs), 'result')} may be worse."
        remarks = self.regressions + self.undecided + self.changes + self.notes
        failure = failure_line(self.regressions, "regression")
        title = f"{self.after.model} against its baseline"
        return Outline(title, rows, advice, remarks, statuses=shades, failure=failure)


def diff(before: Report | files.PathLike, after: Report | files.PathLike, *, max_slowdown: float = 0.1) -> Diff:
    """Find what got worse between two reports or JSON files. `max_slowdown=0.1` allows 10% more time."""
    check_max_slowdown(max_slowdown)
    old, new = as_report(before), as_report(after)
    earlier, later = ({x.name: x for x in report} for report in (old, new))
    pairs = [ResultPair(name, earlier.get(name), later.get(name)) for name in earlier | later]
    notes: list[str] = []
    for pair in pairs:
        pair.regressions += _lost_verdict(pair)
        if pair.before and not pair.regressions:
            pair.regressions += metric_gate.regressions(pair.before, pair.after, old.request, new.request)
        if not (pair.before and pair.after and pair.after.status == "agrees"):
            continue
        if pair.before.status != "agrees" and not slowdown.were_timed_in_turns(pair.before, pair.after):
            continue
        pair.regressions += _other_precision(pair.name, pair.before.ran_as, pair.after.ran_as, old.device == new.device)
        found = slowdown.between(pair.before, pair.after, max_slowdown, same_shapes=_shapes(old) == _shapes(new))
        pair.speed = found.words
        if found.note:
            notes.append(found.note)
        if found.doubt:
            pair.leave_undecided(found.doubt)
        if found.fault:
            pair.regressions.append(Note(f"{pair.name} {found.fault}", Code.SLOWER))
    if not any(x.status == "agrees" or x.metric or x.turns for x in old):
        notes.append("No result of the baseline agrees, so none could regress.")
    if not (old.request.fingerprints and new.request.fingerprints):
        notes.append("A report of format 1 has no fingerprints, so an edit to the model or the data does not show.")
    return Diff(old, new, pairs, _changes(old, new), list(dict.fromkeys(notes)))


def check_max_slowdown(given: Any) -> None:
    if not (isinstance(given, numbers.Real) and float(given) >= 0):
        raise WorkbenchError(f"max_slowdown is a share that is not negative, such as 0.1 for 10%, not {given!r}.")


def as_report(given: Any) -> Report:
    found = load_report(given) if isinstance(given, str | Path) or hasattr(given, "__fspath__") else given
    if not isinstance(found, Report):
        raise WorkbenchError(
            f"A diff takes the reports of `compare`, or their JSON files, not a {type(found).__name__}. "
            "wb.gate also takes a bundle or a model."
        )
    return found


def _lost_verdict(pair: ResultPair) -> list[str]:
    before, after = pair.before, pair.after
    agreed = bool(before and before.status == "agrees")
    if after is None:
        return [Note(f"{pair.name} agreed, and has vanished from the report", Code.VANISHED)] if agreed else []
    past_budget = after.code == Code.METRIC_DROP
    if agreed and after.status != "agrees":
        now = after.status if after.status in ("differs", "failed") else f"is {after.status}"
        code = Code.METRIC_DROP if past_budget else Code.NO_LONGER_AGREES
        return [Note(f"{pair.name} agreed, and now {now}: {after.reason}", code)]
    if past_budget and not (before and before.status == "differs"):
        return [Note(f"{pair.name} is past its budget: {after.reason}", Code.METRIC_DROP)]
    return []


def _other_precision(name: str, before: RanAs | None, after: RanAs | None, same_device: bool) -> list[str]:
    """Report a change in what ran. A result that fell short of the request, and no longer does, is no regression."""
    if not before or not after or (before.caveat and not after.caveat):
        return []
    if before.dtype != after.dtype:
        change = f"ran in {before.dtype}, and now runs in {after.dtype}"
    elif after.quantised_share < before.quantised_share - _LOST_SHARE:
        change = f"was {before.quantised_share:.0%} quantised, and now is {after.quantised_share:.0%}"
    elif same_device and (before.provider, before.device) != (after.provider, after.device):
        change = f"ran with {before.provider} on {before.device}, and now runs with {after.provider} on {after.device}"
    else:
        return []
    return [Note(f"{name} {change}", Code.OTHER_PRECISION)]


def _shapes(report: Report) -> list[str]:
    """Return the shapes of the timed call without their names, which a new version of a model may change."""
    return sorted(next(iter(report.request.inputs.values()), {}).values())


def _changes(before: Report, after: Report) -> list[str]:
    old, new = before.request, after.request
    names = [shareable(report.model, "model") for report in (before, after)]
    found = _differences("The model changed", *({"name": name} for name in names))
    for part in _PARTS if old.fingerprints and new.fingerprints else ():
        prints = [request.fingerprints.get(part, "") for request in (old, new)]
        if part == "data" and metric_gate.same_data(old, new):
            continue
        if None in prints:
            found.append(f"The {part} could not be fingerprinted, so it may have changed.")
        elif prints[0] != prints[1] and (part != "model" or names[0] == names[1]):
            found.append(f"The {part} changed.")
    found += _differences("The inputs changed", *({"shapes": x.inputs} for x in (before, after)))
    # Format 1 kept only the limits.
    settings = [x.request.settings if old.fingerprints and new.fingerprints else x.limits for x in (before, after)]
    kept = [{name: x for name, x in side.items() if name not in _HOW_IT_IS_RUN} for side in settings]
    for side, request in zip(kept, (old, new), strict=True):
        side |= {name: privacy.last_name(x) for name in _PARTS if isinstance(x := side.get(name), str)}
        side |= {"backends": request.backends, "precisions": request.precisions}
        side |= {"threads": request.threads} if old.threads and new.threads else {}
    found += _differences("The settings changed", *kept)
    found += _differences("Library versions changed", before.versions, after.versions)
    machines = ({"device": x.device, "name": x.hardware} for x in (before, after))
    return found + _differences("The hardware changed", *machines)


def _differences(heading: str, before: dict[str, Any], after: dict[str, Any]) -> list[str]:
    def shown(value: Any) -> str:
        if value in (None, [], {}):
            return "none"
        return ", ".join(map(str, value)) if isinstance(value, list) else str(value)

    pairs = {name: (shown(before.get(name)), shown(after.get(name))) for name in before | after}
    changed = [f"{name} from {old} to {new}" for name, (old, new) in pairs.items() if old != new]
    return [f"{heading}: {'; '.join(changed)}."] if changed else []
