"""The verdict on one trial. `verdict_of` is the only place that decides a status."""

from dataclasses import dataclass, field

from workbench.core.codes import Code, Note
from workbench.core.errors import Unavailable, Unsupported, WorkbenchError
from workbench.reports.result import Figures

# No precision could be judged against such a reference, so that is said first.
_ABOUT_THE_REFERENCE = (Code.NO_REFERENCE, Code.RANDOM_REFERENCE, Code.NO_EVIDENCE)


@dataclass(frozen=True)
class Evidence:
    """All that a trial showed. In each group of reasons, the most telling comes first."""

    error: WorkbenchError | None = None  # why the trial gave no outputs
    faults: tuple[Note, ...] = ()  # what is wrong with the outputs
    precision_not_run: str = ""  # why the outputs say nothing about the precision that was asked for
    doubts: tuple[Note, ...] = ()  # why a wrong build could have given these outputs too
    notes: tuple[str, ...] = ()
    figures: Figures = field(default_factory=Figures)


@dataclass(frozen=True)
class Verdict:
    status: str
    reason: str = ""
    code: str = ""


def verdict_of(evidence: Evidence) -> Verdict:
    """A fault counts however weak the rest of the evidence is, and a build agrees only if nothing is in doubt."""
    match evidence:
        case Evidence(error=Unavailable() as error):
            return Verdict("unavailable", str(error), error.code)
        case Evidence(error=Unsupported() as error):
            return Verdict("unsupported", str(error), error.code)
        case Evidence(error=WorkbenchError() as error):
            return Verdict("failed", str(error), error.code)
        case Evidence(faults=(fault, *_)):
            return Verdict("differs", str(fault), fault.code)
        case Evidence(doubts=(doubt, *_)) if doubt.code in _ABOUT_THE_REFERENCE:
            return Verdict("unchecked", str(doubt), doubt.code)
        case Evidence(precision_not_run=reason) if reason:
            return Verdict("unsupported", reason, Code.PRECISION_NOT_RUN)
        case Evidence(doubts=(doubt, *_)):
            return Verdict("unchecked", str(doubt), doubt.code)
    return Verdict("agrees")


def present(*reasons: str | None) -> tuple[Note, ...]:
    """Return those of the reasons that are not empty, for a group of `Evidence`."""
    return tuple(reason if isinstance(reason, Note) else Note(reason) for reason in reasons if reason)
