"""A suite's check x backend matrix, and what lies behind one of its cells."""

import math

import plotly.graph_objects as go
import torch

from workbench.core import trees
from workbench.core.signature import Spec
from workbench.inputs.arguments import samples
from workbench.judging.pairing import pairs
from workbench.loaders import load
from workbench.reports.suite import SuiteReport
from workbench.views import style

_SHOWN = 6
_MOST_SHOWN = 10_000  # of one tensor; more would stall the page


def matrix_figure(suite: SuiteReport) -> go.Figure:
    names = list(suite.checks)
    figure = style.panels([f"Each check at {suite.precision} on {suite.device}"], height=100 + 19 * len(names))
    cells = {
        (row, column): (suite[name, backend], style.plain(suite[name, backend].label))
        for row, name in enumerate(names)
        for column, backend in enumerate(suite.backends)
    }
    style.status_grid(figure, names, suite.backends, cells)
    return figure.update_traces(ygap=1)


def cell_text(suite: SuiteReport, name: str, backend: str, *, whole: bool = False) -> str:
    """Return the verdict, the IR, and for each call the inputs and both outputs: their first values, or the `whole`."""
    most = _MOST_SHOWN if whole else _SHOWN
    check, result = suite.checks[name], suite[name, backend]
    model = load(check.model)
    lines = [f"{name} on {result!r}", "", getattr(model, "text", repr(model))]
    calls = samples(model, check.inputs, check.more_inputs)[0]
    for index, call in enumerate(x for x in calls if x.label in result.input_labels or not result.input_labels):
        got, want = (outputs[index] if outputs else None for outputs in (result.all_outputs, result.references))
        differing = _differing(call.inputs, got, want, backend, most) if result.status == "differs" else []
        lines += [f"{call.label}:", *differing, *_values(call.inputs, "", most)]
        for label, outputs in (("reference", want), (backend, got)):
            lines += _values(outputs, label, most) if outputs is not None else []
    return "\n".join(lines)


def _differing(inputs: object, got: object, want: object, backend: str, most: int) -> list[str]:
    """List the worst elements, each with the elements of the inputs that broadcast to it."""
    lines = []
    for path, (ours, theirs) in (pairs(got, want) or {}).items():
        if not all(isinstance(x, torch.Tensor) for x in (ours, theirs)) or ours.shape != theirs.shape:
            continue
        same = (ours == theirs) | (ours.isnan() & theirs.isnan())
        wide = torch.complex128 if ours.is_complex() else torch.float64
        error = (ours.to(wide) - theirs.to(wide)).abs().nan_to_num(math.inf, math.inf).clamp(min=1e-300)
        error, count = error.masked_fill(same, 0).flatten(), int((~same).sum())
        if count:
            lines.append(f"  {path} differs at {count} of {ours.numel()} places:")
        for flat in error.topk(min(count, most)).indices:
            place = tuple(int(x) for x in torch.unravel_index(flat, ours.shape))
            operands = [
                f"{name} = {_number(x.expand(ours.shape)[place])}"
                for name, x in trees.tensors(inputs).items()
                if x.ndim <= ours.ndim
                and all(a in (1, b) for a, b in zip(x.shape[::-1], ours.shape[::-1], strict=False))
            ]
            both = f"reference {_number(theirs[place])}, {backend} {_number(ours[place])}"
            values = f"{', '.join(operands)} → {both}" if operands else both
            lines.append(f"    at {list(place)}: {values}")
    return lines


def _number(element: torch.Tensor) -> str:
    return f"{element.item():.7g}" if element.is_floating_point() else str(element.item())


def _values(tree: object, prefix: str, most: int) -> list[str]:
    def brief(leaf: object) -> str:
        if not isinstance(leaf, torch.Tensor):
            return repr(leaf)
        if leaf.ndim > 1 and _SHOWN < leaf.numel() <= most:
            rows = (", ".join(map(_number, row)) for row in leaf.flatten(0, -2))
            return "\n    ".join([str(Spec.of(leaf)), *rows])
        text = f"{Spec.of(leaf)}  {', '.join(map(_number, leaf.flatten()[:most]))}"
        return f"{text}, and {leaf.numel() - most:,} more" if leaf.numel() > most else text

    return [f"  {path:<12} {brief(leaf)}" for path, leaf in trees.leaves(tree, prefix).items()]
