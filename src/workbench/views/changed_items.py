"""The items whose answer changed, each shown as its text or picture, with what its task draws."""

import base64
import io
import itertools
from contextlib import suppress
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw, ImageOps

from workbench.core import files
from workbench.reports.result import Result
from workbench.views import outlines, style

_MOST_SHOWN, _SIDE = 12, 160
_SHADES = ("#bfdbfe", "#fde68a", "#bbf7d0", "#fbcfe8", "#ddd6fe", "#fed7aa")
_NOT_SHOWN = ("item", "input", "loss", "boxes", "reference_boxes", "drawing")
_ITEMS = outlines.templates.from_string("""
<div class="tex2jax_ignore mathjax_ignore" style="line-height: 1.4; margin: 6px 0">
<b>{{ title }}</b>
<div style="display: flex; flex-wrap: wrap; gap: 8px; margin-top: 4px">
{% for picture, text, facts, drawing in cards %}
{% set width = 176 if picture else 680 if drawing else 330 %}
<div style="border: 1px solid #8a94a3; padding: 6px; width: {{ width }}px; overflow-wrap: anywhere">
{% if picture %}<img alt="" src="data:image/png;base64,{{ picture }}" style="display: block">{% endif %}
<div>{{ text }}</div>
{% for name, value in facts %}<div style="font-size: 90%"><b>{{ name }}</b> {{ value }}</div>{% endfor %}
{% for heading, pieces in drawing.get("marked", {}).items() %}
<div style="margin-top: 4px"><b>{{ heading }}</b>
{% for piece, mark in pieces %}
{% if mark %}
<mark style="background: {{ shades[mark] }}; color: black">{{ piece }} <small><b>{{ mark }}</b></small></mark>
{% else %}
{{ piece }}
{% endif %}
{% endfor %}
</div>
{% endfor %}
{% if "lists" in drawing %}
<div style="display: flex; gap: 8px; margin-top: 4px; font-size: 90%">
{% for heading, texts in drawing["lists"].items() %}
<div style="flex: 1"><b>{{ heading }}</b>
<ol style="margin: 0; padding-left: 24px">
{% for entry in texts %}
{% set others = drawing["lists"].values() | map(attribute=loop.index0) | unique | list %}
<li{% if others | length > 1 %} style="background: #fdebb3; color: black"{% endif %}>{{ entry }}</li>
{% endfor %}
</ol>
</div>
{% endfor %}
</div>
{% endif %}
</div>
{% endfor %}
</div>
</div>
""")


def changed_html(result: Result) -> str:
    rows = result.changed_items
    if not result.metric or (result.decoding and not rows):
        return ""
    if not rows:
        return _ITEMS.render(title="No answer changed.", cards=[])
    title = f"{len(rows):,} of {result.metric.items:,} answers changed on {result.name}"
    if len(rows) > _MOST_SHOWN:
        title += f"; the worst {_MOST_SHOWN}"
    if "boxes" in rows[0]:
        title += ". The reference's boxes are orange, and this result's blue"
    shown = rows[:_MOST_SHOWN]
    texts = (pieces for row in shown for pieces in row.get("drawing", {}).get("marked", {}).values())
    marks = sorted({mark for pieces in texts for _, mark in pieces if mark})
    shades = dict(zip(marks, itertools.cycle(_SHADES)))
    return _ITEMS.render(title=title, cards=map(_card, shown), shades=shades)


def _card(row: dict[str, Any]) -> tuple[str, str, list[tuple[str, Any]], dict[str, Any]]:
    picture = _thumbnail(row)
    text = Path(row["input"]).name if picture and row["input"] else row["input"][:400]
    facts = [(name, f"{x:.4g}" if isinstance(x, float) else x) for name, x in row.items() if name not in _NOT_SHOWN]
    heading = f"{row['item']}: {text}" if text else f"item {row['item']}"
    return picture, heading, [x for x in facts if x[1] != ""], row.get("drawing", {})


def _thumbnail(row: dict[str, Any]) -> str:
    """Return a PNG in base64, or nothing for a text. Boxes whose picture has no file are drawn on a blank."""
    picture = None
    if isinstance(row["input"], files.FilePath):
        with suppress(OSError, ValueError), Image.open(row["input"], formats=files.PICTURE_FORMATS) as opened:
            picture = ImageOps.contain(ImageOps.exif_transpose(opened).convert("RGB"), (_SIDE, _SIDE))
    if picture is None:
        if "boxes" not in row:
            return ""
        picture = Image.new("RGB", (_SIDE, _SIDE), style.FAINT)
    for key, colour, width in (("reference_boxes", style.LIMIT, 4), ("boxes", style.BACKEND, 2)):
        for left, top, right, bottom in row.get(key, ()):
            xs, ys = sorted(picture.width * x for x in (left, right)), sorted(picture.height * y for y in (top, bottom))
            ImageDraw.Draw(picture).rectangle((xs[0], ys[0], xs[1], ys[1]), outline=colour, width=width)
    picture.save(buffer := io.BytesIO(), "PNG")
    return base64.b64encode(buffer.getvalue()).decode()
