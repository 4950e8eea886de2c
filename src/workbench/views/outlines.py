"""An outline as text, HTML and Markdown, and a frame as CSV. Names from models and files stay text in each."""

import html
import re
from collections.abc import Sequence
from typing import Any

import jinja2

from workbench.reports.outline import Outline
from workbench.views import style

templates = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
# The classes keep MathJax from reading dollar signs.
_TABLE = templates.from_string("""
<div class="tex2jax_ignore mathjax_ignore" style="line-height: 1.5">
{% if it.title %}<div>{{ it.title }}</div>{% endif %}
{% if it.facts %}
<div style="display: grid; grid-template-columns: max-content auto; gap: 2px 12px; margin: 6px 0">
{% for name, fact in it.facts %}{% set text, _, code = fact.partition("\\n") %}
<b>{{ name }}</b><span style="overflow-wrap: anywhere; min-width: 0">
{{- text }}{% if code %}<pre style="white-space: pre-wrap; margin: 4px 0">{{ code }}</pre>{% endif %}</span>
{% endfor %}
</div>
{% endif %}
{% if it.rows %}
<div style="overflow-x: auto">
<table style="border-collapse: collapse; margin: 6px 0; table-layout: auto; font-size: 12px; color: inherit">
<tr>{% for heading in it.rows[0] %}
<th style="padding: 2px 6px; text-align: {{ 'left' if loop.index <= it.text_columns else 'right' }}">{{ heading }}</th>
{% endfor %}</tr>
{% for cells, colour, chosen in rows %}
<tr{% if chosen %} style="font-weight: 700"{% endif %}>{% for cell in cells %}
<td style="padding: 2px 6px; text-align: {{ 'left' if loop.index <= it.text_columns else 'right' }}
{%- if colour and loop.index == it.text_columns %}; background: {{ colour }}; color: #1f2937
{%- endif %}{% if cell | length < 30 %}; white-space: nowrap{% else %}; min-width: 12em{% endif %}">{{ cell }}</td>
{% endfor %}</tr>
{% endfor %}
</table>
</div>
{% endif %}
{% if it.advice %}<div><b>{{ it.advice }}</b></div>{% endif %}
{% for remark in it.remarks %}<div style="font-size: 90%; overflow-wrap: anywhere">{{ remark }}</div>{% endfor %}
{% if it.failure %}<div><b>{{ it.failure }}</b></div>{% endif %}
</div>
""")
PAGE = templates.from_string("""<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{{ title }}: inference workbench</title>
<style>
body { font: 14px system-ui, sans-serif; color: #1f2937; max-width: 1150px; margin: 2em auto; padding: 0 1em }
pre { white-space: pre-wrap; background: #f3f4f6; padding: 0.6em }
dt { font-weight: 600; float: left; clear: left; width: 7em }
dd { margin-left: 7em; min-height: 1.4em }
</style>
</head>
<body>
{{ body | safe }}
</body>
</html>
""")
_NO_SCRIPTS = (
    "<noscript><style>.figure { display: none }</style><p><i>A figure belongs here. "
    "In JupyterLab, press Trust HTML above to draw it, or open this file in a browser.</i></p></noscript>"
)


def printable(text: str) -> str:
    """Remove the control characters that a terminal would obey."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", " ", text)


def as_text(outline: Outline) -> str:
    widths = [max(map(len, column)) for column in zip(*outline.rows, strict=True)]
    align = [str.ljust if index < outline.text_columns else str.rjust for index in range(len(widths))]
    lines = ["  ".join(align[i](cell, widths[i]) for i, cell in enumerate(row)).rstrip() for row in outline.rows]
    indent = max((len(name) for name, _ in outline.facts), default=0) + 2
    facts = [f"{name + ':':<{indent}}{text}".replace("\n", "\n" + " " * indent) for name, text in outline.facts]
    remarks = [f"- {remark}" for remark in outline.remarks]
    parts = [outline.title, *facts, *lines, *remarks, outline.advice, outline.failure]
    return printable("\n".join(filter(None, parts)))


def as_html(outline: Outline, chosen: Sequence[bool] = ()) -> str:
    count = len(outline.rows[1:])
    colours = list(map(style.colour_of, outline.statuses)) or [""] * count
    return _TABLE.render(it=outline, rows=zip(outline.rows[1:], colours, chosen or [False] * count, strict=True))


def figures_html(figures: Sequence[Any]) -> list[str]:
    """Return each figure for a page that works offline. Where scripts are off, it says how to turn them on."""
    settings = {"full_html": False, "config": {"displaylogo": False}}
    drawn = (figure.to_html(include_plotlyjs=index == 0, **settings) for index, figure in enumerate(figures))
    return [f'{_NO_SCRIPTS}<div class="figure">{figure}</div>' for figure in drawn]


def as_page(outlines: Sequence[Outline], *figures: Any) -> str:
    """Return an HTML page that works offline."""
    drawn = "".join(figures_html(figures))
    return PAGE.render(title=outlines[0].title, body="<hr>".join(map(as_html, outlines)) + drawn)


def as_markdown(outline: Outline) -> str:
    headings, *rows = ([_escaped(cell) for cell in row] for row in outline.rows)
    rule = [":--" if index < outline.text_columns else "--:" for index in range(len(headings))]
    table = "\n".join(f"| {' | '.join(row)} |" for row in (headings, rule, *rows))
    remarks = "\n".join(f"- {_escaped(remark)}" for remark in outline.remarks)
    advice, failure = (text and f"**{_escaped(text)}**" for text in (outline.advice, outline.failure))
    parts = f"### {_escaped(outline.title)}", advice, table, remarks, failure
    return "\n\n".join(filter(None, parts)) + "\n"


def _escaped(text: str) -> str:
    """Escape Markdown, and also addresses and @names, which a pull request would turn into links and mentions."""
    text = re.sub(r"[\\`*\[\]|~$#]|(?<![^\W_])_|_(?![^\W_])|^[-+]", r"\\\g<0>", " ".join(printable(text).split()))
    return re.sub(r"(?i)@|(?<=http):|(?<=https):|(?<=www)\.", r"\g<0>&#8203;", html.escape(text, quote=False))


def as_csv(frame: Any) -> str:
    def inert(cell: Any) -> Any:
        """A spreadsheet runs text that starts like a formula."""
        return f"'{cell}" if isinstance(cell, str) and re.match(r"\s*[=+\-@]|[\t\r]", cell) else cell

    return frame.map(inert).to_csv(index=False)
