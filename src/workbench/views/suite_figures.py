"""A suite's check x backend matrix, and what lies behind one of its cells."""

import plotly.graph_objects as go
import torch

from workbench.core import trees
from workbench.core.signature import Spec
from workbench.inputs.arguments import samples
from workbench.loaders import load
from workbench.trials.suite import SuiteReport
from workbench.views import style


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


def cell_text(suite: SuiteReport, name: str, backend: str) -> str:
    """The verdict, the IR, and for each call the inputs and both outputs."""
    check, result = suite.checks[name], suite[name, backend]
    model = load(check.model)
    lines = [f"{name} on {result!r}", "", getattr(model, "text", repr(model))]
    calls = samples(model, check.inputs, check.more_inputs)[0]
    for index, call in enumerate(x for x in calls if x.label in result.input_labels or not result.input_labels):
        lines += [f"{call.label}:", *_values(call.inputs, "")]
        for label, outputs in (("reference", result.references), (backend, result.all_outputs)):
            lines += _values(outputs[index], label) if outputs else []
    return "\n".join(lines)


def _values(tree: object, prefix: str) -> list[str]:
    def brief(leaf: object) -> str:
        if not isinstance(leaf, torch.Tensor):
            return repr(leaf)
        first = ", ".join(f"{value:.7g}" for value in leaf.flatten()[:6].tolist())
        return f"{Spec.of(leaf)}  {first}{', …' * (leaf.numel() > 6)}"

    return [f"  {path:<12} {brief(leaf)}" for path, leaf in trees.leaves(tree, prefix).items()]
