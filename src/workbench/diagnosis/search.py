"""Find the layer that makes an error, as opposed to those that inherit it.

Each layer runs alone on the reference's activations, and its error is then injected into the reference: the culprit
is the one whose error alone spoils the outputs. The search goes down the call tree, one build for each level, and
then into the culprit's operators. A fault that needs several operators together is found by halving.
"""

import bisect
import functools
import math
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from workbench.backends.graph import Step, Values
from workbench.core import progress
from workbench.core.errors import Unsupported, root_cause
from workbench.core.recipe import ROOT
from workbench.diagnosis import source_search
from workbench.diagnosis.experiments import Experiments, Failure
from workbench.diagnosis.modules import ModuleSteps, ModuleTree, WithLayerOutputs
from workbench.diagnosis.nodes import NodeSteps
from workbench.diagnosis.operators import OperatorSteps
from workbench.diagnosis.steps import Piece, Steps, only, row_of, size_of, users_line
from workbench.inputs.arguments import Sample
from workbench.judging import numeric
from workbench.loaders.model import Model
from workbench.loaders.onnx_file import OnnxModel
from workbench.reports.explanation import Layer

_MOST_INJECTIONS = 48  # for each level of the tree; the layers with the largest errors of their own go first
_LEAST_SHARE = 0.3  # a part explains its parent's error if it makes this share of it


@dataclass
class Finding:
    step: Step
    piece: Piece  # the smallest piece that is known to fail
    level: Steps | None = None  # the steps that `step` is one of
    single: bool = False  # one operator fails on its own
    in_export: bool = False  # the piece's exported graph is wrong already, before any backend gets it
    involved: list[str] = field(default_factory=list)  # the layers of a fault that needs several operators
    layers: list[Layer] = field(default_factory=list)
    around: list[Piece] = field(default_factory=list)  # the larger pieces that hold it, outermost first

    def narrow(self, step: Step, level: Steps, steps: list[Step]) -> None:
        self.around.append(self.piece)
        self.step, self.level, self.piece = step, level, level.piece([steps])


@dataclass
class Suspect:
    step: Step
    got: list[Values]
    own: numeric.Deviation
    effect: float = 0.0


def graph_level(model: Model, sample: Sample, judge: Callable[[Any], numeric.Deviation]) -> NodeSteps | OperatorSteps:
    return NodeSteps(model, sample, judge) if isinstance(model, OnnxModel) else OperatorSteps(model, sample, judge)


def suspects(
    experiments: Experiments, level: Steps, steps: list[Step], most: int | None = _MOST_INJECTIONS
) -> list[Suspect]:
    """Measure each step's own error, and what that alone does to the outputs."""
    found = [
        Suspect(step, got, level.own(got, experiments.trial.precision))
        for step, got in experiments.each_alone(level, steps)
        if not isinstance(got, Failure)
    ]
    progress.task("injecting each layer's error into the reference")
    for suspect in sorted((x for x in found if size_of(x.own)), key=lambda x: -size_of(x.own))[:most]:
        suspect.effect = level.effect(suspect.got).severity
    return found


def together(found: list[Suspect]) -> list[Values]:
    """Merge the outputs of several steps, so that they can be injected at once."""
    return [
        {key: value for call in calls for key, value in call.items()}
        for calls in zip(*(x.got for x in found), strict=True)
    ]


def worst_suspect(found: list[Suspect], through: str = "") -> Suspect | None:
    """Among the suspects with the largest effects, return the one with the largest error of its own.

    A layer that amplifies its input's rounding has as large an effect as the one before it, but a larger error.
    """
    if chosen := [x for x in found if f"{through}.".startswith(f"{x.step.layer}.")]:
        return max(chosen, key=lambda x: x.effect)
    top = max((x.effect for x in found), default=0.0)
    return max((x for x in found if top and x.effect >= top / 3), key=lambda x: x.own.severity, default=None)


def _rows(level: Steps, found: list[Suspect]) -> list[Layer]:
    rows = [row_of(level, suspect.step) for suspect in found]
    for row, suspect in zip(rows, found, strict=True):
        row.own_error, row.effect = size_of(suspect.own), suspect.effect
    return rows


def locate(experiments: Experiments, severity: float, *, built: bool, through: str = "") -> Finding:
    """Find the layer at fault or, if the model could not be `built`, the layer that cannot be.

    `severity` is the whole model's error on the failing call. `through` is a layer that is known to hold the fault.
    """
    judge, precision, failing = experiments.judge, experiments.trial.precision, experiments.failing
    judge_whole = functools.partial(judge.one, precision=precision, index=failing)
    if not experiments.model.is_python:
        finding = Finding(Step(ROOT, "", []), Piece(experiments.model, judge.samples, judge.reference.outputs))
        _into_graph(experiments, finding, judge_whole, severity, built=built, through=through)
        return finding
    tree = ModuleTree(experiments)
    finding, path, position = Finding(*tree.root()), "", 0
    recorded: Values = {}
    local = severity
    while (level := ModuleSteps(tree, tree.children[path])).steps:
        recorded |= level.values[failing]
        if built:
            found = suspects(experiments, level, level.steps)
            finding.layers[position:position] = _rows(level, found)
            worst = worst_suspect(found, through)
            known = worst and f"{through}.".startswith(f"{worst.step.layer}.")
            if worst and not known and worst.effect < min(1.0, severity):  # none is enough alone: do they add up?
                worst = worst if level.effect(together(found)).severity >= _LEAST_SHARE * min(severity, 3.0) else None
            if not worst:
                break
            step, severity, local = worst.step, worst.effect, level.own(_at(worst.got, failing), precision).severity
            position += found.index(worst) + 1
        elif not (step := _unbuildable(experiments, level)):  # type: ignore[assignment]
            break
        finding.narrow(step, level, [step])
        path = step.layer
    if built and recorded:
        _add_accumulated_errors(experiments, finding.layers, recorded)
    judge_piece = functools.partial(numeric.judge, want=finding.piece.want[failing], precision=precision)
    if not (judge.reference.stateful and failing):  # A graph on its own would start from the first call's state.
        _into_graph(experiments, finding, judge_piece if path else judge_whole, local, built=built, position=position)
    return finding


def _at(values: list[Values], index: int) -> list[Values]:
    return [call if n == index else {} for n, call in enumerate(values)]


def _unbuildable(experiments: Experiments, level: Steps) -> Step | None:
    return next((step for step, got in experiments.each_alone(level, level.steps) if isinstance(got, Failure)), None)


def _add_accumulated_errors(experiments: Experiments, rows: list[Layer], want: Values) -> None:
    """Run the whole model with its layers' outputs exposed, to measure the errors that they inherit."""
    judge, exposed = experiments.judge, WithLayerOutputs(experiments.model, list(want))
    if isinstance(outputs := experiments.run(Piece(exposed, judge.samples, judge.reference.outputs)), Failure):
        return
    got = outputs[experiments.failing]
    for row in rows:
        if row.layer in got and row.layer in want:
            row.accumulated_error = size_of(numeric.judge(got[row.layer], want[row.layer], experiments.trial.precision))


def _into_graph(
    experiments: Experiments,
    finding: Finding,
    judge: Callable[[Any], numeric.Deviation],
    severity: float,
    *,
    built: bool,
    position: int = 0,
    through: str = "",
) -> None:
    """Narrow `finding` down to operators, where its piece can be exported."""
    progress.task(f"looking into {finding.step.layer}")
    try:
        level = graph_level(finding.piece.model, finding.piece.samples[experiments.failing], judge)
    except Unsupported as error:  # its traceback leads to the `if` or the size that export could not follow
        frames = traceback.walk_tb(root_cause(error).__traceback__)
        finding.step.source = users_line((x.f_code.co_filename, line) for x, line in frames) or finding.step.source
        return
    enough = min(1.0, _LEAST_SHARE * severity) if math.isinf(severity) else _LEAST_SHARE * severity
    if built and isinstance(level, OperatorSteps) and not experiments.judge.reference.random:
        untouched = level.effect([{}])
        finding.in_export = bool(untouched.reason) and untouched.severity >= enough
    if finding.in_export:
        return
    if not built:
        window = [step] if (step := _unbuildable(experiments, level)) else []
    else:
        found = suspects(experiments, level, level.steps)
        finding.layers[position:position], worst = _graph_rows(experiments, level, found), worst_suspect(found, through)
        rounding = experiments.trial.target.reduced and worst is not None and worst.effect >= enough / 10
        if worst and (worst.effect >= enough or rounding or through):
            window = [worst.step]
        elif len(level.steps) == 1:  # the piece is this operator, even if it behaves once cut out of its module
            finding.step.operator = level.steps[0].operator
            finding.step.source = _source_of(experiments, finding, level, level.steps[0])
            return
        else:
            window = _shortest_window(experiments, level, enough)
    if window:
        step = next((x for x in reversed(window) if x.operator != "getitem"), window[-1])
        step.source = _source_of(experiments, finding, level, step)
        finding.narrow(step, level, window)
        finding.single = len(window) == 1
        finding.involved = [] if finding.single else [f"{x.layer} ({x.operator})" for x in window]


def _source_of(experiments: Experiments, finding: Finding, level: Steps, step: Step) -> str:
    piece, value = finding.piece, level.values[0].get(step.keys[0])
    exact = step.source and source_search.line_of(piece.model, piece.samples[experiments.failing], step, value)
    return exact or step.source or finding.step.source


def _graph_rows(experiments: Experiments, level: Steps, found: list[Suspect]) -> list[Layer]:
    rows = {suspect.step: row for suspect, row in zip(found, _rows(level, found), strict=True)}
    if isinstance(level, NodeSteps) and rows:
        whole = experiments.run(level.piece([level.steps], expose=True))
        if not isinstance(whole, Failure):
            for step, row in rows.items():
                row.accumulated_error = size_of(level.own(only(whole, step.keys), "fp32"))
    elif experiments.model.is_python:  # its modules have rows of their own
        for step, row in rows.items():
            row.layer += f": {step.keys[0]}"
    return list(rows.values())


def _shortest_window(experiments: Experiments, level: Steps, enough: float) -> list[Step]:
    """Return the shortest run of consecutive steps that still fails when built together."""

    def fails(start: int, stop: int) -> bool:
        progress.task(f"halving: operators {start + 1} to {stop} of {len(level.steps)}")
        got = experiments.run(level.piece([level.steps[start:stop]]))
        return not isinstance(got, Failure) and level.effect(got).severity >= enough

    count = len(level.steps)
    if not count or not fails(0, count):
        return []
    stop = bisect.bisect_left(range(count), True, lo=1, key=lambda stop: fails(0, stop))
    start = bisect.bisect_left(range(stop), True, lo=1, key=lambda start: not fails(start, stop)) - 1
    return level.steps[start:stop]
