"""Find the layers at which a model departs from its original.

The first tensor that has no match is given the value of its likely counterpart. If later tensors then match, the steps
that led to it are a fault, and the search goes on behind it.
"""

from dataclasses import dataclass, replace

import torch

from workbench.backends.graph import Activations, Graph, Step, Values
from workbench.core import progress
from workbench.diagnosis.experiments import Failure
from workbench.diagnosis.match_reference import postprocessing, stretches
from workbench.diagnosis.match_reference.matching import is_telling
from workbench.diagnosis.match_reference.pair import Fault, Pair
from workbench.diagnosis.steps import Piece, Steps, row_of
from workbench.reports.explanation import Layer

_MOST_FAULTS, _MOST_EXPERIMENTS = 6, 64  # The experiments are counted for each fault.
_RELATED = 0.8  # a gap below this is no coincidence
Matches = dict[str, dict[str, float]]  # each of our keys -> theirs that hold its value, with their distances


@dataclass
class _State:
    """The model, with some of its tensors given."""

    given: Values
    values: Values
    matches: Matches
    after: list[Fault] | None = None  # what then makes the outputs agree


def find(pair: Pair) -> tuple[list[Fault], bool]:
    """Return the faults, and whether the outputs agree once all are mended."""
    if isinstance(pair.outputs(), Failure) or not pair.theirs or not pair.ours:
        return [], False
    graph, values = pair.ours, pair.ours.values[0]
    state = _State({}, values, {key: found for key, value in values.items() if (found := pair.matcher.find(value))})
    rows, faults = _rows(graph, state.matches), list[Fault]()
    while state.after is None and len(faults) < _MOST_FAULTS:
        progress.task(f"looking for fault {len(faults) + 1} among the layers")
        if not (located := _next_fault(pair, graph, pair.theirs, state)):
            break
        stretch, mended = located
        if not (new := stretches.faults_in(pair, stretch)):  # rounding that adds up, in a file of lower precision
            break
        for fault, step in new:
            rows[step].layer, fault.layers = fault.step.layer, list(rows.values())
            rows[step].own_error = rows[step].accumulated_error = stretch.error
            fault.piece = None if faults else _piece(graph, stretch)  # a later one would need the earlier ones mended
        faults += [fault for fault, _ in new if all(fault.step.layer != x.step.layer for x in faults)]
        state = mended
    if state.after is None and len(faults) >= _MOST_FAULTS:
        pair.notes.append(f"The search stopped at {len(faults)} faults. Are the two from the same checkpoint?")
    return faults + (state.after or []), state.after is not None


def _rows(graph: Graph, matches: Matches) -> dict[Step, Layer]:
    rows = {step: row_of(graph, step) for step in graph.steps}
    for step, row in rows.items():
        row.own_error = row.accumulated_error = min(matches.get(step.keys[0], {}).values(), default=None)
    return rows


def _piece(graph: Graph, stretch: stretches.Stretch) -> Piece | None:
    if not isinstance(graph, Steps):
        return None
    piece = graph.piece([stretch.ours])
    return replace(piece, want=[piece.want[0] | {stretch.ours[-1].keys[0]: stretch.want}])


def _doubtful(side: Activations, values: Values, matched: set[str]) -> list[Step]:
    """Return the steps that have no match, and do not lead to one that has."""
    cleared, doubtful = set[str](), list[Step]()
    for step in reversed(side.steps):
        same = step.keys[0] in matched
        if same and is_telling(values[step.keys[0]]) or cleared.intersection(step.keys):
            cleared.update(step.reads if not step.operator.startswith(("Shape", "Size")) else ())
        elif not same:
            doubtful.append(step)
    return doubtful[::-1]


def _leading_to(side: Activations, key: str, matched: set[str]) -> list[Step]:
    """Return the steps between the last tensors that match and this one."""
    needed, steps = {key}, []
    for step in reversed(side.steps):
        if needed.intersection(step.keys) - matched:
            steps.append(step)
            needed.update(step.reads)
    return steps[::-1]


def _next_fault(
    pair: Pair, graph: Graph, theirs: Activations, state: _State
) -> tuple[stretches.Stretch, _State] | None:
    reached = {key for found in state.matches.values() for key in found}
    ours_open = _doubtful(graph, state.values, set(state.matches))
    theirs_open = _doubtful(theirs, theirs.values[0], reached)
    open_keys, budget = {key for step in theirs_open for key in step.keys}, _MOST_EXPERIMENTS
    for step in ours_open:
        key, tried = step.keys[0], {}
        for candidate in _counterparts(pair, state, step, open_keys)[: max(budget, 0)]:
            tried[candidate], budget = _attempt(pair, graph, state, key, candidate), budget - 1
            if tried[candidate][1].after is not None:
                break
        best = max(tried, key=lambda x: (tried[x][1].after is not None, tried[x][0]), default=None)
        if best is not None and (tried[best][0] or tried[best][1].after is not None):
            ours, other = _leading_to(graph, key, set(state.matches)), _leading_to(theirs, best, reached)
            inherited = [min(state.matches[x].values()) for y in ours for x in y.reads if x in state.matches]
            errors = pair.matcher.distance(state.values[key], best), max(inherited, default=0.0)
            mended = tried[best][1]
            unsure = set(ours_open + theirs_open)
            return stretches.Stretch(ours, other, unsure, state.values[key], mended.given[key], *errors), mended
    return None


def _counterparts(pair: Pair, state: _State, step: Step, open_keys: set[str]) -> list[str]:
    """Return the reference's tensors that this step may be meant to give, the likeliest first."""
    gaps = pair.matcher.gaps(state.values[step.keys[0]])
    unmatched = [key for key in gaps if key in open_keys]
    related = sorted((key for key in unmatched if gaps[key] < _RELATED), key=gaps.__getitem__)
    # If the reference has no such step, the counterpart is one of the step's own inputs.
    skipped = [key for read in step.reads for key in state.matches.get(read, ()) if key in gaps]
    distinct: list[str] = []
    for key in [*related[:2], *unmatched[:8], *skipped[:1]]:
        value = pair.matcher.theirs[key].flatten()
        if not any(torch.equal(value, pair.matcher.theirs[x].flatten()) for x in distinct):
            distinct.append(key)
    return distinct[:5] + distinct[5:][-1:]


def _attempt(pair: Pair, graph: Graph, state: _State, key: str, candidate: str) -> tuple[int, _State]:
    """Give `key` the candidate's value. Return how many more tensors then match, and the new state."""
    value = pair.matcher.theirs[candidate].reshape(state.values[key].shape)
    try:
        values, outputs = graph.rerun(given := state.given | {key: value})
    except Exception:  # the wrong value broke the model outright
        return 0, state
    open_keys = (x for x in values if x not in state.matches)
    new = {x: found for x in open_keys if (found := pair.matcher.find(values[x]))}
    itself = new.get(key, {}).keys()
    gained = sum(is_telling(values[x]) and not itself & found.keys() for x, found in new.items())
    after = postprocessing.find(pair, {pair.failing: outputs})
    return gained, _State(given, values, state.matches | new, after)
