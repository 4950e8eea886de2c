"""One result's outputs beside the reference, and its errors. Large outputs are binned first."""

import math
from typing import Any

import numpy as np
import plotly.graph_objects as go
import torch

from workbench.core import trees
from workbench.judging import numeric
from workbench.judging.focus import Focus
from workbench.judging.pairing import pairs
from workbench.reports.result import Result
from workbench.views import decoding_figures, style, task_figures
from workbench.views.drift_figure import drift_figure

_POINTS = 400
_MOST_IN_HISTOGRAM = 2_000_000


def result_figure(result: Result) -> go.Figure:
    """Draw the input and the output on which the result did worst, or for prompts the KL at each position."""
    if result.drift:
        return drift_figure(result)
    if result.decoding:
        return decoding_figures.position_figure(result)
    if result.points:
        return task_figures.points_figure(result)
    path, got, want = _worst_pair(result)
    where = f" on {result.input_labels[result.worst_input]}" if len(result.input_labels) > 1 else ""
    figure = style.panels(
        [f"{path}{where}, beside the reference", "How large are the errors?"], column_widths=[0.58, 0.42]
    )
    if got is None or not got.numel():
        style.message(figure, f"{result.label}: no outputs to show")
        style.message(figure, "", 2)
        return figure
    got = got.flatten()
    want = None if want is None or want.numel() != got.numel() else want.flatten()
    error = None if want is None else _errors(got, want)
    _add_outputs(figure, result, got, want, error)
    if error is None:
        style.message(figure, "no reference to compare with", 2)
    else:
        _add_errors(figure, result, error)
    return figure


def _worst_pair(result: Result) -> tuple[str, torch.Tensor | None, torch.Tensor | None]:
    if not result.all_outputs:
        return "output", None, None
    got = result.all_outputs[result.worst_input]
    pairing: dict[str, Any] = {"pair_in_order": True, "focus": result.focus or Focus()}
    matched = result.references and pairs(got, result.references[result.worst_input], **pairing)
    matched = matched or {path: (leaf, None) for path, leaf in trees.leaves(got, "output").items()}
    numbers = [path for path, pair in matched.items() if numeric.as_numbers(pair[0]) is not None]
    if not numbers:
        return "output", None, None
    path = result.worst_output if result.worst_output in numbers else numbers[0]
    return path, numeric.as_numbers(matched[path][0]), numeric.as_numbers(matched[path][1])


def _errors(got: torch.Tensor, want: torch.Tensor) -> torch.Tensor:
    """Return the absolute errors. A NaN or an infinity counts as zero if both sides have it, else as infinite."""
    error = (got - want).abs_().float()
    if not math.isfinite(error.sum()):
        error = error.nan_to_num_(math.inf, math.inf).masked_fill_((got == want) | (got.isnan() & want.isnan()), 0)
    return error


def _add_outputs(figure: go.Figure, result: Result, got: torch.Tensor, want: Any, error: Any) -> None:
    width = math.ceil(len(got) / _POINTS)
    index = torch.arange(0, len(got), width)
    if error is not None and width > 1:  # the worst element of each stretch, so that no error is thinned away
        whole = len(got) // width
        index[:whole] += torch.from_numpy(error[: whole * width].view(whole, width).numpy().argmax(1))
        index[whole:] += error[whole * width :].argmax() if whole < len(index) else 0
    x, size = index.numpy(), 9 if len(index) < 60 else 6
    if want is not None:
        ring = {"symbol": "circle-open", "size": size + 4, "color": style.REFERENCE}
        figure.add_trace(
            go.Scatter(x=x, y=want[index].double().numpy(), mode="markers", name="reference", marker=ring), 1, 1
        )
    dot = {"size": size - 2, "color": style.BACKEND}
    figure.add_trace(
        go.Scatter(x=x, y=got[index].double().numpy(), mode="markers", name=style.plain(result.name), marker=dot), 1, 1
    )
    lost = ~got[index].isfinite() if want is None else ~(got[index].isfinite() & want[index].isfinite())
    if lost.any():
        cross = {"symbol": "x", "size": 9, "color": style.LIMIT}
        figure.add_trace(
            go.Scatter(
                x=x[lost.numpy()], y=[0] * int(lost.sum()), mode="markers", name="NaN or infinite", marker=cross
            ),
            1,
            1,
        )
    thinned = f" (the worst of each {width:,})" if width > 1 and error is not None else ""
    figure.update_xaxes(title=f"element{thinned}", col=1).update_yaxes(title="value", col=1)


def _add_errors(figure: go.Figure, result: Result, error: torch.Tensor) -> None:
    exact, broken = len(error) - int(error.count_nonzero()), 0
    if math.isinf(largest := float(error.max())):
        broken = int(error.isinf().sum())
        largest = float(error.nan_to_num(posinf=0).max())
    step = math.ceil(len(error) / _MOST_IN_HISTOGRAM)
    sample = error[::step].numpy()
    sample = sample[(sample > 0) & np.isfinite(sample)]
    if step > 1 and largest > 0:  # The thinning must not hide the worst error.
        sample = np.append(sample, largest)
    exponents = np.log10(sample, dtype=np.float64)
    facts = [f"{exact / len(error):.0%} exact"]
    if broken:
        facts.append(f"{broken:,} NaN or infinite")
    if result.allowance is None and result.sqnr_db is not None:
        facts.append(f"SQNR {result.sqnr_db:.1f} dB")
    if not len(exponents):
        style.message(figure, ", ".join(facts), 2)
        return
    counts, edges = np.histogram(
        exponents, np.arange(math.floor(exponents.min()), math.floor(exponents.max()) + 1.01, 0.2)
    )
    outline = go.Scatter(
        x=np.repeat(10**edges, 2), y=[0, *np.repeat(counts * step, 2), 0], fill="tozeroy", mode="lines"
    )
    figure.add_trace(outline.update(line={"color": style.BACKEND, "width": 1}, showlegend=False, name="elements"), 1, 2)
    if limit := result.allowance or result.rms_allowance:
        name = f"tolerance{'' if result.allowance else ' for the RMS error'}, {limit:.2g}"
        line = go.Scatter(x=[limit] * 2, y=[0, int(counts.max()) * step * 1.05], mode="lines")
        figure.add_trace(line.update(name=name, line={"color": style.LIMIT, "dash": "dash"}), 1, 2)
    figure.update_xaxes(type="log", title=f"absolute error ({', '.join(facts)})", col=2).update_yaxes(
        title="elements", col=2
    )
