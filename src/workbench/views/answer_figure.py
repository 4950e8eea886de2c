"""A classifier's answer for each item, beside the reference's."""

import plotly.graph_objects as go
import torch

from workbench.judging import answers
from workbench.judging.focus import Focus
from workbench.judging.pairing import pairs
from workbench.reports.result import Result
from workbench.views import style

_MOST_SHOWN = 6


def top_answers(result: Result, class_names: list[str]) -> go.Figure | None:
    """Return None unless the outputs are scores of classes, and their answers show what there is to see."""
    is_wrong_otherwise = result.status != "agrees" and not result.top1_changed
    if result.top1_changed is None or is_wrong_otherwise or not (scores := _scores(result)):
        return None
    got, want = map(_probabilities, scores)
    if not class_names and want.amax(1).mean() < min(0.6, 10 / want.shape[1]):
        return None  # No class stands out, so these are more likely features or measurements.
    ours, theirs = got.argmax(1), want.argmax(1)
    changed = want.gather(1, ours[:, None])[:, 0] < want.amax(1)
    order = (changed + (got - want).abs().amax(1)).argsort(descending=True)
    items = sorted(order[:_MOST_SHOWN].tolist(), reverse=True)

    def name(number: torch.Tensor) -> str:
        known = class_names[number] if len(class_names) == want.shape[1] else ""
        return known.partition(",")[0] or f"class {int(number)}"

    labels = [f"item {x}: {name(theirs[x])}" + (f" → {name(ours[x])}" if changed[x] else "") for x in items]
    count = int(changed.sum())
    title = f"{count:,} of {len(want):,} answers changed" if count else "No answer changed"
    if len(result.all_outputs) > 1:
        title += " in the worst call"
    if len(want) > _MOST_SHOWN:
        title += f"; these {_MOST_SHOWN} items moved most"
    figure = style.panels([title], height=140 + 36 * len(items))
    sides = (got, result.name, style.BACKEND), (want, "reference", style.REFERENCE)
    for side, legend, shade in sides:
        values = [float(side[x, theirs[x]]) for x in items]
        bars = go.Bar(y=list(map(style.plain, labels)), x=values, orientation="h", marker_color=shade)
        figure.add_trace(bars.update(name=style.plain(legend), texttemplate="%{x:.1%}", textposition="outside"))
    figure.update_xaxes(title="probability of the reference's answer", tickformat=".0%", range=[0, 1.08])
    return figure.update_layout(margin={"t": 30, "b": 70}, legend_traceorder="reversed")


def _scores(result: Result) -> tuple[torch.Tensor, torch.Tensor] | None:
    """Return both sides' scores in the worst call, if they are finite and have a row for each item."""
    if not (result.all_outputs and result.references):
        return None
    sides = result.all_outputs[result.worst_input], result.references[result.worst_input]
    matched = pairs(*sides, pair_in_order=True, focus=result.focus or Focus()) or {}
    for path in answers.score_outputs({path: want for path, (_, want) in matched.items()}):
        got, want = matched[path]
        is_usable = isinstance(got, torch.Tensor) and got.shape == want.shape and want.ndim <= 2
        if is_usable and got.isfinite().all() and want.isfinite().all():
            return torch.atleast_2d(got).float(), torch.atleast_2d(want).float()
    return None


def _probabilities(scores: torch.Tensor) -> torch.Tensor:
    """Scores from 0 to 1 have been through a softmax or a sigmoid already."""
    return scores if scores.min() >= 0 and scores.max() <= 1 else scores.softmax(1)
