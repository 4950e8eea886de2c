"""The text of a saved report or diff, in the formats that other tools read."""

from dataclasses import replace

from workbench.reports.diff import Diff
from workbench.reports.outline import Outline
from workbench.reports.report import Report
from workbench.reports.sharing import shareable
from workbench.views import junit, outlines, tables


def report_document(report: Report, suffix: str) -> str:
    """Return JUnit XML, Markdown or CSV. Unlike the page of `views/page.py`, these need no torch."""
    shared = shareable(report)
    if suffix == ".xml":
        return junit.as_xml([junit.report_suite(shared)])
    if suffix == ".md":
        return outlines.as_markdown(tables.summary_outline(shared))
    return outlines.as_csv(shared.to_frame().assign(model=shared.model, reference=shared.reference))


def diff_document(diff: Diff, suffix: str, *, with_report: bool) -> str:
    shared = shareable(diff)
    if suffix == ".xml":
        suites = [junit.diff_suite(shared)]
        if with_report:
            suites.append(junit.report_suite(shared.after))
        return junit.as_xml(suites)
    if suffix == ".md":
        parts = gate_outlines(shared) if with_report else [shared.outline()]
        return "\n".join(map(outlines.as_markdown, parts))
    return outlines.as_page(gate_outlines(shared), shared.after.plot())


def gate_outlines(diff: Diff) -> list[Outline]:
    """Return the diff and then the new report, which recommends nothing if the gate fails."""
    change, report = diff.outline(), tables.summary_outline(diff.after)
    if not diff.regressions and not diff.undecided:
        return [change, report]
    return [replace(change, failure=""), replace(report, advice="", failure=change.failure or change.advice)]


def log_outlines(report: Report, diff: Diff | None) -> tuple[list[Outline], list[str]]:
    """Return what a command prints and the problems that it ends with, so that its log gives each reason once."""
    regressed = {pair.name: " ".join(pair.regressions) for pair in diff.pairs} if diff else {}
    restated = {f"{x.name} {x.label}: {x.reason}" for x in report if x.reason and x.reason in regressed.get(x.name, "")}
    problems = [problem for problem in report.problems() if problem not in restated]
    problems += diff.regressions if diff else []
    told = " ".join(problems)
    results = [replace(x, reason="") if x.reason in told else x for x in report]
    outline = tables.report_outline(replace(report, results=results))
    if diff and (diff.regressions or diff.undecided):
        outline = replace(outline, advice="")
    elif problems:
        outline = replace(outline, advice="", remarks=[*outline.remarks, outline.advice])
    return [without_problems(diff), outline] if diff else [outline], problems


def without_problems(diff: Diff) -> Outline:
    """Return the diff without the sentences that a command ends with."""
    outline, problems = diff.outline(), diff.regressions + diff.undecided
    return replace(outline, remarks=[x for x in outline.remarks if x not in problems], failure="")
