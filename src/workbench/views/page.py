"""A report as one HTML page that works offline."""

from typing import Any

from workbench.core import privacy
from workbench.reports.report import Report
from workbench.reports.sharing import shareable
from workbench.views import outlines, report_figures, tables, task_figures
from workbench.views.changed_items import changed_html
from workbench.views.continuations import continuations_html

_BODY = outlines.templates.from_string("""<h1>{{ report.model }}</h1>
{{ table | safe }}
{% for title, figure, items in figures %}
{% if title %}<h2>{{ title }}</h2>{% endif %}
{{ figure | safe }}
{{ items | safe }}
{% endfor %}
<h2>How it was run</h2>
<dl>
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
""")


def report_page(original: Report) -> str:
    report = shareable(original)
    sections = [("", [report_figures.report_figure(report)], "")]
    for result, with_paths in zip(report, original, strict=True):
        figures = [task_figures.classes_figure(result)] if result.class_losses else []
        shows_outputs = result.status == "differs" and result.all_outputs and not (result.metric or result.drift)
        figures += [result.plot()] if shows_outputs else []
        texts = "" if result.is_reference else continuations_html(result)
        figures += [result.plot()] if texts or ((result.points or result.drift) and not result.is_reference) else []
        if figures or result.changed_items:
            items = privacy.without_folders(changed_html(with_paths))  # the pictures are read from their paths
            sections.append((f"{result.name}: {result.label}", figures, items + texts))
    settings: dict[str, Any] = {"full_html": False, "config": {"displaylogo": False}}
    rendered = [
        (title, "".join(figure.to_html(include_plotlyjs=index == 0, **settings) for figure in figures), items)
        for index, (title, figures, items) in enumerate(sections)
    ]
    body = _BODY.render(report=report, table=outlines.as_html(tables.summary_outline(report)), figures=rendered)
    return outlines.PAGE.render(title=report.model, body=body)
