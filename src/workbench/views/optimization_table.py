"""What `optimize` found, as a few facts and a table of the builds that matter."""

import collections
import math

from workbench.reports.optimization import SIZE, LayerFormat, MeasuredBuild, Optimization
from workbench.reports.outline import Outline
from workbench.reports.result import Result
from workbench.reports.wording import counted, figure, qualified

_MOST_ROWS = 12


def optimization_outline(found: Optimization) -> Outline:
    title = f"The {'smallest' if found.goal == SIZE else 'fastest'} file of {found.model} on {found.device}"
    facts = [
        ("Best", _described(found.result)),
        ("Baseline", _described(found.baseline)),
        ("Budget", found.budget),
        ("Layers", _formats(found.layers)),
        ("Search", f"{counted(len(found.builds), 'build')} in {found.seconds:.0f} s"),
    ]
    shown = _builds_to_show(found)
    headings = ["backend", "recipe", "status", "size MB", "median ms", "budget used", "judged on"]
    remarks = [f"{x.name}: {x.reason}" for x in shown if x.reason and (x.loss is None or x.held_out)]
    remarks += _on_cheaper_rows(shown)
    if hidden := len(found.builds) - len(shown):
        remarks.append(f"The table leaves out {counted(hidden, 'build')}. to_frame() has them all.")
    return Outline(
        title,
        [headings, *map(_row, shown)],
        found.summary,
        [*remarks, *found.not_tried, *found.notes],
        statuses=["qualified" if x.status == "agrees" and not x.held_out else x.status for x in shown],
        facts=[(name, text) for name, text in facts if text],
    )


def _on_cheaper_rows(shown: list[MeasuredBuild]) -> list[str]:
    """Say why a row that agrees stands above the best."""
    place = next((number for number, build in enumerate(shown) if build.is_winner), 0)
    return [
        f"{build.name} is in a tie with the best, or was not confirmed on held-out data."
        for build in shown[:place]
        if build.status == "agrees" and not build.reason
    ]


def _described(result: Result) -> str:
    size = "" if result.size_mb is None else f"{figure(result.size_mb)} MB"
    figures = ", ".join(filter(None, [size, result.speed]))
    return "; ".join(filter(None, [f"{result.name} {result.label}", figures, result.reason or _quality(result)]))


def _quality(result: Result) -> str:
    if result.metric:
        return str(result.metric)
    return "" if result.relative_error is None else f"max error {result.relative_error:.2g} of the output's scale"


def _formats(layers: list[LayerFormat]) -> str:
    counts = collections.Counter(layer.format for layer in layers)
    return ", ".join(f"{count:,} in {name}" for name, count in counts.most_common())


def _builds_to_show(found: Optimization) -> list[MeasuredBuild]:
    """Choose the winner, what was checked on held-out data, the front and then the others. The best cost is first."""

    def cost(build: MeasuredBuild) -> float:
        return build.cost(found.goal) or math.inf

    ranked = sorted(found.builds, key=lambda x: (not x.is_winner, not x.held_out, not x.on_front, cost(x)))
    return sorted(ranked[:_MOST_ROWS], key=cost)


def _row(build: MeasuredBuild) -> list[str]:
    status = qualified(build.status, "the best" if build.is_winner else "")
    figures = [figure(build.size_mb), figure(build.latency_ms), budget_used(build)]
    return [build.backend, build.recipe.name, status, *figures, "" if build.loss is None else judged_on(build)]


def budget_used(build: MeasuredBuild) -> str:
    if build.loss is None:
        return ""
    return f"{round(100 * build.loss):,}%" if math.isfinite(build.loss) else "far over"


def judged_on(build: MeasuredBuild) -> str:
    return "held-out data" if build.held_out else "search data"
