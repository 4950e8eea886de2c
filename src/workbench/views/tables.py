"""A report as a table, and an explanation as a list of facts."""

from collections.abc import Iterable
from dataclasses import replace

from workbench.reports.outline import Outline
from workbench.reports.report import Report
from workbench.reports.result import Result
from workbench.reports.sharing import shareable
from workbench.views import style
from workbench.views.outlines import as_csv, as_html, as_markdown, printable, templates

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
_OF_DECODING = {"tokens/s": ("tokens_per_s", ".1f"), "first token ms": ("first_token_ms", ".1f")}
_OF_DECODING |= {heading: _FIGURES[heading] for heading in ("size MB", "build s", "memory MB")}
_BESIDE_A_METRIC = ("SQNR dB", "median ms", "spread ms", "build s", "memory MB", "size MB")
_FACTS = templates.from_string("""
<div class="tex2jax_ignore mathjax_ignore"
 style="display: grid; grid-template-columns: max-content auto; gap: 2px 12px; line-height: 1.5; margin: 6px 0">
{% for name, (text, _, code) in facts %}<b>{{ name }}</b><span style="overflow-wrap: anywhere; min-width: 0">
{{- text }}{% if code %}<pre style="white-space: pre-wrap; margin: 4px 0">{{ code }}</pre>{% endif %}</span>
{% endfor %}
</div>
""")


def _table(results: list[Result]) -> list[list[str]]:
    """The headings, then a row for each result. With a task, its metrics take the place of most numeric figures."""
    metrics = list(dict.fromkeys(name for result in results for name in result.metrics))
    figures = {heading: _FIGURES[heading] for heading in (_BESIDE_A_METRIC if metrics else _FIGURES)}
    figures = _OF_DECODING if any(result.decoding for result in results) else figures
    deciding = [result.metric for result in results if result.metric]
    budgets = ["max_kl"] if deciding else []
    if not all(metric.is_distance for metric in deciding):
        budgets = ["reference", "drop", "95% interval"]
    rows = [["backend", "precision", "status", *metrics[:1], *budgets, *metrics[1:], *figures]]
    for result in results:
        values = [x.format(x.value) if (x := result.metrics.get(name)) else "" for name in metrics]
        drop = [""] * len(budgets)
        if (x := result.metric) and budgets == ["max_kl"]:
            drop = ["" if x.max_drop is None else f"{x.max_drop:.3g}"]
        elif x:
            drop = [x.format(x.reference), f"{x.drop:.2%}", "{:.2%} to {:.2%}".format(*x.interval)]
        cells = [
            "" if (y := getattr(result, name)) is None else _figure(y, layout) for name, layout in figures.values()
        ]
        rows.append([result.backend, result.variant, result.label, *values[:1], *drop, *values[1:], *cells])
    return rows


def _figure(value: float, layout: str) -> str:
    text = format(value, layout)
    return f"{value:,.0f}" if "e+" in text and abs(value) < 1e6 else text


def _remarks(results: Iterable[Result], shared: list[str]) -> list[str]:
    """Reasons and notes, each once, after the results that it is about."""
    about: dict[str, list[str]] = {}
    for result in results:
        for text in (result.reason, *result.notes):
            if text and text not in shared:
                about.setdefault(text, []).append(result.name)
    return [f"{', '.join(names)}: {text}" for text, names in about.items()] + shared


def _title(report: Report) -> str:
    title, metrics = f"{report.model} on {report.device}, against {report.reference}", [x.metric for x in report]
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


def results_html(
    results: list[Result],
    title: str = "",
    advice: str = "",
    notes: Iterable[str] = (),
    chosen: list[Result] | None = None,
) -> str:
    """With `chosen`, those rows stand out, and only their reasons and notes are given."""
    marks = [any(result is x for x in chosen or ()) for result in results]
    remarks = _remarks(results if chosen is None else chosen, list(notes))
    return as_html(Outline(title, _table(results), advice, remarks, statuses=list(map(style.shade_of, results))), marks)


def summary_outline(report: Report) -> Outline:
    """The outline for a check's summary. One that fails ends with the failure, and its advice is only a remark."""
    outline, problems = report_outline(report), report.problems()
    if not problems:
        return outline
    said = {f"{x.name} {x.label}: {x.reason}" for x in report}
    remarks = [*(problem for problem in problems if problem not in said), *outline.remarks, outline.advice]
    failure = f"FAILED: {problems[0].rstrip('.')}."
    if len(problems) > 1:
        failure += f" That is the first of {len(problems)} problems."
    return replace(outline, advice="", remarks=remarks, failure=failure)


def report_csv(report: Report) -> str:
    report = shareable(report)
    return as_csv(report.to_frame().assign(model=report.model, reference=report.reference))


def report_markdown(report: Report) -> str:
    return as_markdown(summary_outline(shareable(report)))


def facts_text(facts: list[tuple[str, str]]) -> str:
    width = max(len(name) for name, _ in facts) + 2
    lines = (f"{name + ':':<{width}}{text}".replace("\n", "\n" + " " * width) for name, text in facts)
    return printable("\n".join(lines))


def facts_html(facts: list[tuple[str, str]]) -> str:
    """What follows a text's first line is code."""
    return _FACTS.render(facts=[(name, text.partition("\n")) for name, text in facts])
