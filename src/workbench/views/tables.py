"""A report as a table."""

from collections.abc import Iterable
from dataclasses import replace

from workbench.reports.metric import Metric
from workbench.reports.outline import Outline
from workbench.reports.report import Report
from workbench.reports.result import Result
from workbench.reports.wording import failure_line, figure, signed
from workbench.views import style
from workbench.views.outlines import as_html

_FIGURES = {  # heading -> attribute, format
    "max error": ("max_error", ".2g"),
    "SQNR dB": ("sqnr_db", ".1f"),
    "cosine": ("cosine", ".5f"),
    "top-1 changed": ("top1_changed", "d"),
    "median ms": ("latency_ms", ".3g"),
    "spread ms": ("spread_ms", ".2g"),
    "build s": ("build_s", ".1f"),
    "memory MB": ("peak_memory_mb", ".0f"),
    "size MB": ("size_mb", ",.4g"),
}
_DECODING_FIGURES = {"tokens/s": ("tokens_per_s", ".1f"), "first token ms": ("first_token_ms", ".1f")}
_DECODING_FIGURES |= {heading: _FIGURES[heading] for heading in ("size MB", "build s", "memory MB")}
_IN_WORDS = {("SQNR dB", "inf"): "exact", ("SQNR dB", "-inf"): "", ("max error", "inf"): "not finite"}
_BESIDE_A_METRIC = ("SQNR dB", "median ms", "spread ms", "build s", "memory MB", "size MB")


def _table(results: list[Result]) -> list[list[str]]:
    """Return the headings and a row for each result. A task's metrics take the place of most numeric figures."""
    metrics = list(dict.fromkeys(name for result in results for name in result.metrics))
    columns = {heading: _FIGURES[heading] for heading in (_BESIDE_A_METRIC if metrics else _FIGURES)}
    if any(result.decoding for result in results):
        columns = _DECODING_FIGURES
    comparisons = [_against_reference(result.metric) if result.metric else {} for result in results]
    compared = list(dict.fromkeys(heading for comparison in comparisons for heading in comparison))
    rows = [["backend", "precision", "status", *metrics[:1], *compared, *metrics[1:], *columns]]
    for result, comparison in zip(results, comparisons, strict=True):
        values = [x.format(x.value) if (x := result.metrics.get(name)) else "" for name in metrics]
        values[1:1] = [comparison.get(heading, "") for heading in compared]
        figures = [figure(getattr(result, name), layout) for name, layout in columns.values()]
        figures = [_IN_WORDS.get((heading, x), x) for heading, x in zip(columns, figures, strict=True)]
        rows.append([result.backend, result.variant, result.label, *values, *figures])
    filled = [place for place, column in enumerate(zip(*rows[1:], strict=True)) if any(column)]
    return [[row[place] for place in filled or range(3)] for row in rows]


def _against_reference(metric: Metric) -> dict[str, str]:
    """Return the cells that follow the deciding metric, by their headings."""
    if metric.is_distance:
        return {"max_kl": figure(metric.max_drop)}
    return {
        "reference": metric.format(metric.reference),
        metric.change_name: signed(metric.change),
        "95% interval": " to ".join(map(signed, metric.change_interval)),
    }


def _remarks(results: Iterable[Result], shared: list[str]) -> list[str]:
    """Give each reason and note once, after the results that it is about."""
    about: dict[str, list[str]] = {}
    for result in results:
        for text in (result.reason, *result.notes):
            if text and text not in shared:
                about.setdefault(text, []).append(result.name)
    return [f"{', '.join(names)}: {text}" for text, names in about.items()] + shared


def _title(report: Report) -> str:
    title, metrics = f"{report.model} on {report.device}, {report.against}", [x.metric for x in report]
    widest = max(filter(None, metrics), key=lambda x: x.items, default=None)
    if widest and widest.is_distance:
        title += f", by KL divergence on {widest.items:,} tokens"
    elif widest:
        title += (
            f", by {widest.name} on {widest.items:,} items, with a drop of {100 * (widest.max_drop or 0):g}% allowed"
        )
    return title


def report_outline(report: Report) -> Outline:
    remarks, statuses = _remarks(report, report.notes), list(map(style.shade_of, report))
    return Outline(_title(report), _table(report.results), report.recommendation, remarks, statuses=statuses)


def results_html(results: list[Result], notes: Iterable[str] = ()) -> str:
    remarks = _remarks(results, list(notes))
    return as_html(Outline(rows=_table(results), remarks=remarks, statuses=list(map(style.shade_of, results))))


def table_html(results: list[Result], chosen: Result | None) -> str:
    """Return the table alone, in which the chosen row stands out."""
    outline = Outline(rows=_table(results), statuses=list(map(style.shade_of, results)))
    return as_html(outline, [result is chosen for result in results])


def notes_html(chosen: Result | None, shared: list[str]) -> str:
    return as_html(Outline(remarks=list(dict.fromkeys([*(chosen.notes if chosen else ()), *shared]))))


def summary_outline(report: Report) -> Outline:
    """Outline a check. If it fails, the failure comes last and the recommendation becomes a remark."""
    outline, problems = report_outline(report), report.problems()
    if not problems:
        return outline
    said = {f"{x.name} {x.label}: {x.reason}" for x in report}
    remarks = [*(problem for problem in problems if problem not in said), *outline.remarks, outline.advice]
    return replace(outline, advice="", remarks=remarks, failure=failure_line(problems, "problem"))
