"""A model's run on one input, as a sequence of steps whose outputs can be read and replaced."""

import abc
from dataclasses import dataclass, field
from typing import Any

import torch

Values = dict[str, Any]  # the outputs of steps, by key


@dataclass(eq=False)
class Step:
    layer: str  # as the user knows it: a module's path or a node's name
    operator: str
    keys: list[str]  # of its outputs
    source: str = ""  # file:line
    reads: list[str] = field(default_factory=list)  # the keys of its inputs, in a graph
    weights: list[torch.Tensor] = field(default_factory=list)


class Activations:
    """The outputs of each step of a model."""

    steps: list[Step]
    values: list[Values]  # for each call
    inputs: dict[str, str]  # in a graph: the key of each input, by its path


class Graph(Activations, abc.ABC):
    @abc.abstractmethod
    def rerun(self, given: Values, steps: list[Step] | None = None) -> tuple[Values, Any]:
        """Run with some values given, and return every value and the outputs. With `steps`, only those need run."""
