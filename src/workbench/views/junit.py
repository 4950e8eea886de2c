"""Reports and diffs as JUnit XML, which fails exactly when the command line does."""

import re
from typing import NamedTuple
from xml.etree import ElementTree

from workbench.reports.diff import Diff, ResultPair
from workbench.reports.report import Report


class Case(NamedTuple):
    name: str
    outcome: str  # "failure", "error" if it could not be told, "skipped", or empty if it passed
    message: str
    details: str = ""


Suite = tuple[str, list[Case]]


def report_suite(report: Report) -> Suite:
    outcomes = {x.name: "" if x.status == "agrees" else "skipped" for x in report}
    outcomes |= {x.name: "failure" for x in report.failures()}
    cases = [Case(x.name, outcomes[x.name], f"{x.label}: {x.reason}", "\n".join([repr(x), *x.notes])) for x in report]
    gaps = report.problems()[sum(case.outcome == "failure" for case in cases) :]
    if gaps:
        cases.append(Case("everything that was asked for", "failure", "; ".join(gaps)))
    return report.model, cases


def diff_suite(diff: Diff) -> Suite:
    return f"{diff.after.model} against its baseline", list(map(_diff_case, diff.pairs))


def _diff_case(pair: ResultPair) -> Case:
    outcome = "failure" if pair.regressions else "error" if pair.undecided else ""
    return Case(pair.name, outcome, "; ".join(pair.regressions + pair.undecided), pair.speed)


def as_xml(suites: list[Suite]) -> str:
    root = ElementTree.Element("testsuites", _counts([case for _, cases in suites for case in cases]))
    for title, cases in suites:
        suite = ElementTree.SubElement(root, "testsuite", {"name": title} | _counts(cases))
        for case in cases:
            element = ElementTree.SubElement(suite, "testcase", classname=title, name=case.name)
            if case.outcome:
                ElementTree.SubElement(element, case.outcome, message=case.message).text = case.message
            if case.details:
                ElementTree.SubElement(element, "system-out").text = case.details
    ElementTree.indent(root)
    text = f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, "unicode")}\n'
    return re.sub(r"[\x00-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff]", " ", text)  # XML cannot hold these at all


def _counts(cases: list[Case]) -> dict[str, str]:
    outcomes = [case.outcome for case in cases]
    counts = {"tests": len(cases), "failures": outcomes.count("failure"), "skipped": outcomes.count("skipped")}
    return {name: str(count) for name, count in (counts | {"errors": outcomes.count("error")}).items()}
