"""What the Explorer says above its tabs, and in its saved copy: what was checked, and the answer."""

import html

from workbench.core import trees
from workbench.core.errors import WorkbenchError
from workbench.reports.report import Report
from workbench.reports.result import Result
from workbench.reports.wording import counted
from workbench.views import panel, style, tables
from workbench.views.explorer.request import name_of
from workbench.views.explorer.session import Key, Session

_NOT_LOADED = "The boxes have changed, and the results below are from before that. Press Run to check again."


def answer_html(session: Session, key: Key, obstacle: WorkbenchError | None, *, is_loaded: bool, idle: bool) -> str:
    report, result = session.reports.get(key[2]), session.result(key)
    choice = f"{key[0]} at {key[1].name} on {key[2]}"
    if not is_loaded and not session.has_results:
        return panel.paragraph(f"Press Run to check the model and data above, with {choice}." if idle else "")
    prompt = ""
    if not is_loaded:
        prompt = panel.paragraph(_NOT_LOADED if idle else "", bold=True)
    elif obstacle:
        prompt = panel.problem(f"{choice} is {type(obstacle).__name__.lower()}: {obstacle}")
    elif idle and not result:
        prompt = panel.paragraph(f"Press Run to check {choice}.")
    return prompt + _verdict(session, report, result)


def _verdict(session: Session, report: Report | None, result: Result | None) -> str:
    """Put one sentence in bold: what is wrong with the chosen result, or else the best of them all."""
    heading = panel.paragraph(_subject(session, report))
    if not report:
        return heading
    sentences, best = report.advice, next((x[0] for x in report.rankings().values()), None)
    if result and result.status != "agrees":
        wrong = f"{result.name} {'' if result.status in ('differs', 'failed') else 'is '}{result.label}:"
        sentences, best = [wrong, f"{result.reason.rstrip('.')}.", *(sentences[:1] if best else [])], result
    colour = style.colour(best) if best else style.FAINT
    words = f"<b>{html.escape(sentences[0])}</b> {html.escape(' '.join(sentences[1:]))}"
    look = f"border-left: 6px solid {colour}; padding: 2px 8px; margin: 2px 0; overflow-wrap: anywhere"
    return f'{heading}<div class="wb-answer tex2jax_ignore mathjax_ignore" style="{look}">{words}</div>'


def summary_html(session: Session, key: Key) -> str:
    """Return all the results on the chosen device, with no figures."""
    report, findings = session.reports.get(key[2]), session.findings(key[2])
    if not (report or findings):
        return ""
    table = tables.results_html(report.results, notes=report.notes) if report else ""
    return _verdict(session, report, session.result(key)) + table + "".join(x._repr_html_() for x in findings)


def _subject(session: Session, report: Report | None) -> str:
    reference = session.settings.get("reference")
    if report:
        against = report.against
    elif reference is not None:
        against = f"against {name_of(reference)}"
    else:
        against = "against itself" if session.settings.get("expected") is None else "against the expected outputs"
    heading = f"{session.model.name} on {_inputs(session)}, {against}"
    if metric := next((x.metric for x in report or () if x.metric), None):
        heading += f", by {metric.name} on {metric.items:,} {'tokens' if metric.is_distance else 'items'}"
    return heading


def _inputs(session: Session) -> str:
    given, more = session.inputs, len(session.settings.get("more_inputs", ()))
    shapes = [f"{list(x.shape)}" for x in trees.tensors(given).values()]
    if given is None:
        text = "random inputs" if session.model.example is None else "its own example"
    elif shapes:
        text = f"inputs of shape {', '.join(shapes[:3])}"
        if len(shapes) > 3:
            text += ", …"
    else:
        text = name_of(given)
    return f"{text} and {counted(more, 'more call')}" if more else text


def how_it_ran(result: Result, report: Report) -> str:
    if not result.ran_as:
        return ""
    text = f"{result.name} ran with {result.ran_as.provider} on {result.hardware}."
    names = list(next(iter(report.request.inputs.values()), ()))
    if result.copied is not None and len(names) <= 6:
        handling = (f"{name!r} is {'copied' if name in result.copied else 'read in place'}" for name in names)
        text += f" Of its inputs, {', and '.join(handling)}."
    return text
