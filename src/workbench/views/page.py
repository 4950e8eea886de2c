"""A report as one HTML page that works offline."""

from typing import Any

from workbench.reports.report import Report
from workbench.views import report_figures, tables, task_figures
from workbench.views.changed_items import changed_html
from workbench.views.continuations import continuations_html

_PAGE = tables.templates.from_string("""<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{{ report.model }}: inference workbench</title>
<style>
body { font: 14px system-ui, sans-serif; color: #1f2937; max-width: 1150px; margin: 2em auto; padding: 0 1em }
pre { white-space: pre-wrap; background: #f3f4f6; padding: 0.6em }
dt { font-weight: 600; float: left; clear: left; width: 7em }
dd { margin-left: 7em; min-height: 1.4em }
</style>
</head>
<body>
<h1>{{ report.model }}</h1>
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
</body>
</html>
""")


def report_page(report: Report) -> str:
    sections = [("", [report_figures.report_figure(report)], "")]
    for result in report:
        figures = [task_figures.classes_figure(result)] if result.class_losses else []
        figures += [result.plot()] if result.status == "differs" and result.all_outputs and not result.metric else []
        texts = "" if result.is_reference else continuations_html(result)
        figures += [result.plot()] if texts else []
        if figures or result.changed_items:
            sections.append((f"{result.name}: {result.label}", figures, changed_html(result) + texts))
    settings: dict[str, Any] = {"full_html": False, "config": {"displaylogo": False}}
    rendered = [
        (title, "".join(figure.to_html(include_plotlyjs=index == 0, **settings) for figure in figures), items)
        for index, (title, figures, items) in enumerate(sections)
    ]
    return _PAGE.render(report=report, table=tables.report_html(report), figures=rendered)
