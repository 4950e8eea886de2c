"""Find the layer that makes an error, as opposed to those that inherit it.

Each layer runs alone on the reference's activations, and its error is then injected into the reference: the culprit
is the one whose error alone spoils the outputs. The search goes down the call tree, one build for each level, and
then into the culprit's operators. A fault that needs several operators together is found by halving.
"""

import bisect
import math
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from workbench import progress
from workbench.diagnosis.bench import Bench, Failure
from workbench.diagnosis.level import ROOT, Layer, Level, Piece, Step, Values, only, size_of, users_line
from workbench.diagnosis.modules import ModuleLevel, ModuleTree, Tapped
from workbench.diagnosis.nodes import NodeLevel
from workbench.diagnosis.operators import OperatorLevel
from workbench.errors import Unsupported, root_cause
from workbench.inputs.arguments import Sample
from workbench.loaders.model import Model
from workbench.loaders.onnx_file import OnnxModel
from workbench.trials import verdict

_MOST_INJECTIONS = 48  # on one level; the layers with the largest errors of their own go first
_EXPLAINS = 0.3  # a part explains its parent's error if it makes this share of it


@dataclass
class Finding:
    step: Step
    piece: Piece  # the smallest that is known to fail
    level: Level | None = None  # that `step` belongs to
    single: bool = False  # one operator fails on its own
    in_export: bool = False  # the piece's exported graph is wrong already, before any backend gets it
    involved: list[str] = field(default_factory=list)  # the layers of a fault that needs several operators
    layers: list[Layer] = field(default_factory=list)
    around: list[Piece] = field(default_factory=list)  # the larger pieces that hold it, outermost first

    def narrow(self, step: Step, level: Level, steps: list[Step]) -> None:
        self.around.append(self.piece)
        self.step, self.level, self.piece = step, level, level.piece([steps])


@dataclass
class Suspect:
    step: Step
    got: list[Values]
    own: verdict.Verdict
    effect: float = 0.0


def undivided(bench: Bench) -> Finding:
    return Finding(Step(ROOT, "", []), Piece(bench.model, bench.judge.samples, bench.judge.reference.outputs))


def graph_level(model: Model, sample: Sample, judge: Callable[[Any], verdict.Verdict]) -> Level:
    return NodeLevel(model, sample, judge) if isinstance(model, OnnxModel) else OperatorLevel(model, sample, judge)


def suspects(bench: Bench, level: Level, steps: list[Step], most: int | None = _MOST_INJECTIONS) -> list[Suspect]:
    """Each step's own error, and what that alone does to the outputs."""
    found = [
        Suspect(step, got, level.own(got, bench.trial.precision))
        for step, got in bench.each_alone(level, steps)
        if not isinstance(got, Failure)
    ]
    progress.task("injecting each layer's error into the reference")
    for suspect in sorted((x for x in found if size_of(x.own)), key=lambda x: -size_of(x.own))[:most]:
        suspect.effect = level.effect(suspect.got).severity
    return found


def together(found: list[Suspect]) -> list[Values]:
    """The outputs of several steps, to inject at once."""
    return [
        {key: value for call in calls for key, value in call.items()}
        for calls in zip(*(x.got for x in found), strict=True)
    ]


def _prime(found: list[Suspect]) -> Suspect | None:
    """A layer that amplifies its input's rounding has as large an effect as the one before it, but a larger error."""
    top = max((x.effect for x in found), default=0.0)
    return max((x for x in found if top and x.effect >= top / 3), key=lambda x: x.own.severity, default=None)


def _rows(level: Level, found: list[Suspect]) -> list[Layer]:
    rows = [level.row(suspect.step) for suspect in found]
    for row, suspect in zip(rows, found, strict=True):
        row.own_error, row.effect = size_of(suspect.own), suspect.effect
    return rows


def locate(bench: Bench, failing: int, severity: float, *, built: bool) -> Finding:
    """`severity` is the whole model's, on the call `failing`. If it was not `built`, look for what cannot be."""
    judge, precision = bench.judge, bench.trial.precision
    if bench.model.kind != "torch":
        finding = undivided(bench)
        _into_graph(bench, finding, judge.samples[failing], lambda x: judge.one(x, precision, failing), severity, built)
        return finding
    tree = ModuleTree(bench, failing)
    finding, path, position = Finding(*tree.root()), "", 0
    recorded: Values = {}
    local = severity
    while (level := ModuleLevel(tree, tree.children[path])).steps:
        recorded |= level.values[failing]
        if built:
            found = suspects(bench, level, level.steps)
            finding.layers[position:position] = _rows(level, found)
            prime = _prime(found)
            if prime and prime.effect < min(1.0, severity):  # none is enough alone: do they add up?
                prime = prime if level.effect(together(found)).severity >= _EXPLAINS * min(severity, 3.0) else None
            if not prime:
                break
            step, severity, local = prime.step, prime.effect, level.own(_at(prime.got, failing), precision).severity
            position += found.index(prime) + 1
        elif not (step := _unbuildable(bench, level)):  # type: ignore[assignment]
            break
        finding.narrow(step, level, [step])
        path = step.layer
    if built and recorded:
        _accumulate(bench, finding.layers, failing, recorded)
    want = finding.piece.want[failing]

    def judge_piece(outputs: Any) -> verdict.Verdict:
        return verdict.judge(outputs, want, precision) if path else judge.one(outputs, precision, failing)

    if not (judge.reference.stateful and failing):  # a graph on its own would start from the first call's state
        _into_graph(bench, finding, finding.piece.samples[failing], judge_piece, local, built, position)
    return finding


def _at(values: list[Values], index: int) -> list[Values]:
    return [call if n == index else {} for n, call in enumerate(values)]


def _unbuildable(bench: Bench, level: Level) -> Step | None:
    return next((step for step, got in bench.each_alone(level, level.steps) if isinstance(got, Failure)), None)


def _accumulate(bench: Bench, rows: list[Layer], index: int, want: Values) -> None:
    """Run the whole model with its layers' outputs exposed, for the errors that they inherit."""
    got = bench.run(Piece(Tapped(bench.model, list(want)), bench.judge.samples, bench.judge.reference.outputs))
    if not isinstance(got, Failure):
        for row in (row for row in rows if row.layer in got[index] and row.layer in want):
            row.accumulated_error = size_of(
                verdict.judge(got[index][row.layer], want[row.layer], bench.trial.precision)
            )


def _into_graph(
    bench: Bench,
    finding: Finding,
    sample: Sample,
    judge: Callable[[Any], verdict.Verdict],
    severity: float,
    built: bool,
    position: int = 0,
) -> None:
    """Narrow `finding` down to operators, where its piece can be exported."""
    progress.task(f"looking into {finding.step.layer}")
    try:
        level = graph_level(finding.piece.model, sample, judge)
    except Unsupported as error:  # its traceback leads to the `if` or the size that export could not follow
        frames = traceback.walk_tb(root_cause(error).__traceback__)
        finding.step.source = users_line((x.f_code.co_filename, line) for x, line in frames) or finding.step.source
        return
    enough = min(1.0, _EXPLAINS * severity) if math.isinf(severity) else _EXPLAINS * severity
    if built and isinstance(level, OperatorLevel) and not bench.judge.reference.random:
        untouched = level.effect([{}])
        finding.in_export = bool(untouched.reason) and untouched.severity >= enough
    if finding.in_export:
        return
    if not built:
        window = [step] if (step := _unbuildable(bench, level)) else []
    else:
        found = suspects(bench, level, level.steps)
        finding.layers[position:position], prime = _graph_rows(bench, level, found), _prime(found)
        rounding = bench.trial.precision != "fp32" and prime is not None and prime.effect >= enough / 10
        if prime and (prime.effect >= enough or rounding):
            window = [prime.step]
        elif len(level.steps) == 1:  # the piece is this operator, even if it behaves once cut out of its module
            finding.step.operator = level.steps[0].operator
            finding.step.source = level.steps[0].source or finding.step.source
            return
        else:
            window = _shortest_window(bench, level, enough)
    if window:
        step = next((x for x in reversed(window) if x.operator != "getitem"), window[-1])
        step.source = step.source or finding.step.source
        finding.narrow(step, level, window)
        finding.single = len(window) == 1
        finding.involved = [] if finding.single else [f"{x.layer} ({x.operator})" for x in window]


def _graph_rows(bench: Bench, level: Level, found: list[Suspect]) -> list[Layer]:
    rows = {suspect.step: row for suspect, row in zip(found, _rows(level, found), strict=True)}
    if isinstance(level, NodeLevel) and rows:
        whole = bench.run(level.piece([level.steps], expose=True))
        if not isinstance(whole, Failure):
            for step, row in rows.items():
                row.accumulated_error = size_of(level.own(only(whole, step.keys), "fp32"))
    elif bench.model.kind == "torch":  # its modules have rows of their own
        for step, row in rows.items():
            row.layer += f": {step.keys[0]}"
    return list(rows.values())


def _shortest_window(bench: Bench, level: Level, enough: float) -> list[Step]:
    """The shortest run of consecutive steps that still fails when built together."""

    def fails(start: int, stop: int) -> bool:
        progress.task(f"halving: operators {start + 1} to {stop} of {len(level.steps)}")
        got = bench.run(level.piece([level.steps[start:stop]]))
        return not isinstance(got, Failure) and level.effect(got).severity >= enough

    count = len(level.steps)
    if not count or not fails(0, count):
        return []
    stop = bisect.bisect_left(range(count), True, lo=1, key=lambda stop: fails(0, stop))
    start = bisect.bisect_left(range(stop), True, lo=1, key=lambda start: not fails(start, stop)) - 1
    return level.steps[start:stop]
