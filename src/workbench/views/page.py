"""A report as one HTML page that works offline."""

from typing import Any

from workbench.core import files, privacy
from workbench.reports import report_file
from workbench.reports.outline import figures_of
from workbench.reports.report import Report
from workbench.reports.sharing import shareable
from workbench.views import outlines, report_figures, tables, task_figures
from workbench.views.changed_items import changed_html
from workbench.views.continuations import continuations_html

_BODY = outlines.templates.from_string("""
<h1>{{ report.model }}{% if report.data %} on {{ report.data }}{% endif %}</h1>
{{ table | safe }}
{% for title, text, figures in sections %}
{% if title %}<h2>{{ title }}</h2>{% endif %}
{{ text | safe }}
{{ figures | safe }}
{% endfor %}
<h2>How it was run</h2>
<dl>
{% if report.data %}<dt>Data</dt><dd>{{ report.data }}</dd>{% endif %}
<dt>Inputs</dt><dd>{{ report.inputs }}</dd>
<dt>Limits</dt>
<dd>{% for name, value in report.limits.items() %}{{ name }}: {{ value }}; {% else %}the defaults{% endfor %}</dd>
<dt>Hardware</dt><dd>{{ report.hardware }}</dd>
<dt>Versions</dt>
<dd>{{ report.versions.items() | map("join", " ") | join(", ") }}</dd>
<dt>Date</dt><dd>{{ report.created }}</dd>
</dl>
{% for result in report if result.log %}
<details><summary>Log of {{ result.name }}</summary><pre>{{ result.log }}</pre></details>
{% endfor %}
<p>This page also holds the whole report as data, so it can serve as the baseline of a diff.</p>
""")
_HEADINGS = {  # by the name of a finding's class, some of which cannot be imported without torch
    "Explanation": "Where does {0.result.name} go wrong?",
    "Repair": "Can it be repaired?",
    "Profile": "Where does the time go?",
    "Tuning": "Which setting is fastest?",
    "Optimization": "Which file is best?",
    "Diff": "What changed since the baseline?",
}
Section = tuple[str, str, list[Any]]  # a title, HTML, and figures


def report_page(original: Report) -> str:
    report = shareable(original)
    sections = [_finding(found) for found in original.findings]
    if report_figures.is_worth_drawing(report):
        sections.append(("", "", [report_figures.report_figure(report)]))
    for result, with_paths in zip(report, original, strict=True):
        figures = [task_figures.classes_figure(result)] if result.class_losses else []
        shows_outputs = result.all_outputs and not result.metric and (result.status == "differs" or len(report) == 1)
        if shows_outputs or ((result.decoding or result.points or result.drift) and not result.is_reference):
            figures.append(result.plot())
        if figures or result.changed_items:
            items = privacy.without_folders(changed_html(with_paths))  # the pictures are read from their paths
            sections.append((f"{result.name}: {result.label}", items + continuations_html(result), figures))
    drawn = iter(outlines.figures_html([figure for _, _, figures in sections for figure in figures]))
    rendered = [(title, text, "".join(next(drawn) for _ in figures)) for title, text, figures in sections]
    body = _BODY.render(report=report, table=outlines.as_html(tables.summary_outline(report)), sections=rendered)
    return outlines.PAGE.render(title=report.model, body=body + files.embedded_json(report_file.to_json(original)))


def _finding(found: Any) -> Section:
    shared = found.for_sharing()
    return _HEADINGS[type(found).__name__].format(found), outlines.as_html(shared.outline()), figures_of(shared)
