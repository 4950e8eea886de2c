"""Inputs that reach the model under each other's names."""

import itertools
from collections.abc import Iterator

import torch

from workbench.backends.graph import Values
from workbench.core import trees
from workbench.diagnosis.experiments import Failure
from workbench.diagnosis.match_reference import postprocessing
from workbench.diagnosis.match_reference.matching import is_telling
from workbench.diagnosis.match_reference.pair import Fault, Pair

_MOST_PERMUTED, _MOST_TRIED = 4, 48


def find(pair: Pair) -> Fault | None:
    inputs = trees.tensors(pair.sample.inputs)
    runnable = []
    for moves in itertools.islice(_orders(inputs), _MOST_TRIED):
        if not isinstance(outputs := pair.outputs(_fault(pair, moves)), Failure):
            if postprocessing.find(pair, outputs) is not None:
                return _fault(pair, moves)
            runnable.append(moves)
    if not runnable or not pair.theirs or not pair.ours or not pair.ours.inputs.keys() >= inputs.keys():
        return None
    # Another fault may keep the outputs apart. The right order then still brings more layers into agreement.
    graph = pair.ours

    def healthy_layers(values: Values) -> int:
        made = (values[step.keys[0]] for step in graph.steps if any(weight.ndim > 1 for weight in step.weights))
        return sum(is_telling(value) and bool(pair.matcher.find(value)) for value in made)

    def score(moves: dict[str, str]) -> int:
        return healthy_layers(graph.rerun({graph.inputs[name]: inputs[source] for name, source in moves.items()})[0])

    alike = [moves for moves in runnable if all(inputs[a].shape == inputs[b].shape for a, b in moves.items())]
    most, best = max(((score(moves), moves) for moves in alike), key=lambda x: x[0], default=(0, {}))
    return _fault(pair, best) if most > healthy_layers(graph.values[0]) else None


def _orders(inputs: dict[str, torch.Tensor]) -> Iterator[dict[str, str]]:
    """Yield maps from each input that moves to the one whose value it gets. Swaps come first."""
    for count in range(2, _MOST_PERMUTED + 1):
        for names in itertools.combinations(inputs, count):
            for sources in itertools.permutations(names):
                pairs = [(inputs[name], inputs[source]) for name, source in zip(names, sources, strict=True)]
                if all((a.dtype, a.ndim) == (b.dtype, b.ndim) and not torch.equal(a, b) for a, b in pairs):
                    yield dict(zip(names, sources, strict=True))


def _fault(pair: Pair, moves: dict[str, str]) -> Fault:
    names, sources = (", ".join(f"inputs[{name!r}]" for name in side) for side in (moves, moves.values()))
    pairing = ", and ".join(f"its {name!r} is {pair.their_name}'s {source!r}" for name, source in moves.items())
    what = f"The inputs of {pair.name} are in another order: {pairing}."
    return Fault("input order", what, [f"{names} = {sources}"])
