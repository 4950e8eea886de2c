"""A model seen as a sequence of steps, each of which can be cut out and run on the reference's activations."""

import abc
import contextlib
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

import workbench
from workbench.core import trees
from workbench.inputs.arguments import Sample
from workbench.judging import numeric
from workbench.loaders.model import Model

Values = dict[str, Any]  # outputs of steps, by key
_NOT_THE_USERS = (
    str(Path(torch.__file__).parent) + "/",
    str(Path(workbench.__file__).parent) + "/",
    "torch/",  # as a saved file names them
    "workbench/",
    "<eval_with_key>",
    contextlib.__file__,
)


@dataclass(eq=False)
class Step:
    layer: str  # as the user knows it: a module's path or a node's name
    operator: str
    keys: list[str]  # of its outputs
    source: str = ""  # file:line
    reads: list[str] = field(default_factory=list)  # the keys of its inputs, in a graph
    weights: list[torch.Tensor] = field(default_factory=list)


@dataclass
class Piece:
    """Some steps as a model of their own, with the inputs and outputs that they had in the reference."""

    model: Model
    samples: list[Sample]
    want: list[Values]

    def keyed(self, outputs: list[Any]) -> list[Values]:
        return [
            x if isinstance(x, dict) else dict.fromkeys(want, x) for x, want in zip(outputs, self.want, strict=True)
        ]


@dataclass
class Layer:
    """A row of an explanation. Errors are relative to the scale of the layer's output."""

    layer: str
    operator: str
    own_error: float | None = None  # alone, on the reference's activations
    accumulated_error: float | None = None  # in place, with the errors that it inherits
    effect: float | None = None  # of its own error on the outputs, as a multiple of the allowance
    smallest: float | None = None  # magnitude other than zero
    largest: float | None = None
    kl: float | None = None  # for prompts: the mean divergence when this layer alone rounds


class Activations:
    """What each step of a model gave."""

    steps: list[Step]
    values: list[Values]  # for each call
    inputs: dict[str, str]  # in a graph: the key of each input, by its path

    def row(self, step: Step) -> Layer:
        outputs = [call.get(key) for call in self.values for key in step.keys]
        sizes = [x.detach().float().abs() for x in trees.tensors(outputs).values() if x.is_floating_point()]
        sizes = [x for x in (x.nan_to_num_(0, 0) for x in sizes) if x.any()]
        row = Layer(step.layer, step.operator)
        if sizes:
            row.smallest, row.largest = (
                min(float(x.where(x > 0, math.inf).min()) for x in sizes),
                max(float(x.max()) for x in sizes),
            )
        return row


class Graph(Activations, abc.ABC):
    @abc.abstractmethod
    def rerun(self, given: Values, steps: list[Step] | None = None) -> tuple[Values, Any]:
        """Every value and the outputs, when some values are given. With `steps`, only theirs need be right."""


class Steps(Activations, abc.ABC):
    @abc.abstractmethod
    def piece(self, groups: list[list[Step]]) -> Piece:
        """The steps of a group feed each other; the groups are independent."""

    @abc.abstractmethod
    def effect(self, got: list[Values]) -> numeric.Deviation:
        """The verdict on the reference's outputs when it is given these values in place of its own."""

    def own(self, got: list[Values], precision: str) -> numeric.Deviation:
        pairs = zip(got, self.values, strict=True)
        return numeric.worst([numeric.judge(x, {key: want[key] for key in x}, precision) for x, want in pairs if x])


def only(values: list[Values], keys: Iterable[str]) -> list[Values]:
    keys = list(keys)
    return [{key: call[key] for key in keys if key in call} for call in values]


def in_place_of(old: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
    """A value to inject, with the old one's type and memory layout, on which a later `view` may rely."""
    return torch.empty_like(old).copy_(new) if new.shape == old.shape else new.to(old.device, old.dtype, copy=True)


def size_of(found: numeric.Deviation) -> float:
    return math.inf if math.isinf(found.severity) else found.relative_error or 0.0


def users_line(frames: Iterable[tuple[str, int | None]]) -> str:
    """The innermost of these (file, line) frames that is neither torch's nor ours; the innermost comes last."""
    lines = [f"{file}:{line}" for file, line in frames if "/scenarios/" in file or not file.startswith(_NOT_THE_USERS)]
    return lines[-1] if lines else ""


def line_in(stack_trace: str) -> str:
    return users_line((file, int(line)) for file, line in re.findall(r'File "(.*?)", line (\d+)', stack_trace))
