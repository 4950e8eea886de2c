"""The reference's texts beside an engine's, with each token shaded by its divergence."""

import math
from typing import Any

from workbench.reports.decoding import Continuation
from workbench.reports.result import Result
from workbench.views import outlines

_MOST_SHOWN = 6
_TEXTS = outlines.templates.from_string("""
{% macro shaded(tokens) %}
<div style="white-space: pre-wrap; overflow-wrap: anywhere; font: 12px/1.6 monospace">
{%- for text, look, hint in tokens %}<span style="{{ look }}" title="{{ hint }}">{{ text }}</span>{% endfor -%}
</div>
{% endmacro %}
<div class="tex2jax_ignore mathjax_ignore" style="line-height: 1.4; margin: 6px 0">
<div>{{ legend }}</div>
<div style="display: grid; grid-template-columns: 1fr 1fr; gap: 4px 16px; margin-top: 4px">
<b>reference</b><b>{{ name }}</b>
{% for prompt, theirs, ours in rows %}
<i style="grid-column: 1 / 3; border-top: 1px solid #8a94a3; overflow-wrap: anywhere">{{ prompt }}</i>
{{ shaded(theirs) }}{{ shaded(ours) }}
{% endfor %}
</div>
</div>
""")


def continuations_html(result: Result) -> str:
    if not result.decoding or not (found := result.decoding.continuations):
        return ""
    limit, worst = result.metrics["kl"].max_drop or 1e-5, sorted(found, key=lambda x: -sum(x.kl) / len(x.kl))
    legend = (
        f"Shading starts at a KL of {limit / 3:.1g}, and is darkest from {10 * limit:.1g}. "
        "Once the engine's text has parted from the reference's, it is underlined: that alone is no fault."
    )
    if len(found) > _MOST_SHOWN:
        legend += f" These are the worst {_MOST_SHOWN} of {len(found):,} prompts."
    return _TEXTS.render(name=result.name, legend=legend, rows=[_row(x, limit) for x in worst[:_MOST_SHOWN]])


def _visible(token: str) -> str:
    """Mark line breaks and tabs, since a text of nothing else would look blank and could not be shaded."""
    return token.replace("\n", "↵\n").replace("\t", "⇥\t")


def _row(one: Continuation, limit: float) -> tuple[str, list[Any], list[Any]]:
    def shaded(text: str, kl: float) -> tuple[str, str, str]:
        depth = min(1.0, max(0.0, math.log(max(3 * kl / limit, 1e-9), 30)))
        return _visible(text), f"background: rgba(234, 88, 12, {0.6 * depth:.2f})", f"KL {kl:.2g}"

    ours = list(map(shaded, one.own[: one.shared + 1], one.kl))
    ours += [(_visible(text), "text-decoration: underline dotted", "") for text in one.own[len(ours) :]]
    prompt = f"…{one.prompt[-200:]}" if len(one.prompt) > 200 else one.prompt
    return prompt, list(map(shaded, one.reference, one.kl)), ours
