"""A model seen as a sequence of steps, each of which can be cut out and run on the reference's activations."""

import abc
import contextlib
import itertools
import math
import re
import sys
import traceback
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from workbench.backends.graph import Activations, Step, Values
from workbench.core import trees
from workbench.core.fingerprint import PACKAGE
from workbench.inputs.arguments import Sample
from workbench.judging import numeric
from workbench.loaders.model import Model
from workbench.reports.explanation import Layer

_NOT_THE_USERS = (
    Path(torch.__file__).parent.as_posix() + "/",
    PACKAGE.as_posix() + "/",
    "torch/",  # as a saved file names them
    "workbench/",
    "<eval_with_key>",
    Path(contextlib.__file__).as_posix(),
)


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


class Steps(Activations, abc.ABC):
    @abc.abstractmethod
    def piece(self, groups: list[list[Step]]) -> Piece:
        """Cut these steps out as a model. The steps of a group feed each other, and the groups are independent."""

    @abc.abstractmethod
    def effect(self, got: list[Values]) -> numeric.Deviation:
        """Judge the reference's outputs when it is given these values in place of its own."""

    def own(self, got: list[Values], precision: str) -> numeric.Deviation:
        pairs = zip(got, self.values, strict=True)
        return numeric.worst([numeric.judge(x, {key: want[key] for key in x}, precision) for x, want in pairs if x])


def row_of(activations: Activations, step: Step) -> Layer:
    """Return the step's row of an explanation, with the range of its outputs."""
    outputs = [call.get(key) for call in activations.values for key in step.keys]
    sizes = [x.detach().float().abs() for x in trees.tensors(outputs).values() if x.is_floating_point()]
    sizes = [x for x in (x.nan_to_num_(0, 0) for x in sizes) if x.any()]
    row = Layer(step.layer, step.operator)
    if sizes:
        row.smallest = min(float(x.where(x > 0, math.inf).min()) for x in sizes)
        row.largest = max(float(x.max()) for x in sizes)
    return row


def only(values: list[Values], keys: Iterable[str]) -> list[Values]:
    keys = list(keys)
    return [{key: call[key] for key in keys if key in call} for call in values]


def in_place_of(old: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
    """Return `new` with the old tensor's type and memory layout, on which a later `view` may rely."""
    return torch.empty_like(old).copy_(new) if new.shape == old.shape else new.to(old.device, old.dtype, copy=True)


def size_of(found: numeric.Deviation) -> float:
    return math.inf if math.isinf(found.severity) else found.relative_error or 0.0


def _is_users(file: str) -> bool:
    return "/scenarios/" in file or not file.startswith(_NOT_THE_USERS)


def users_line(frames: Iterable[tuple[str, int | None]]) -> str:
    """Return the innermost (file, line) frame that is neither torch's nor ours. Frames come outermost first."""
    lines = [f"{file}:{line}" for file, line in frames if _is_users(Path(file).as_posix())]
    return lines[-1] if lines else ""


def running_line() -> str:
    """Return the line of the user's model that is running now."""
    return users_line(running_frames())


def running_frames() -> list[tuple[str, int]]:
    """Return the file and line of each call that is running inside the model, the outermost first."""
    frames = itertools.takewhile(
        lambda x: x[0].f_code is not Model.call.__code__, traceback.walk_stack(sys._getframe())
    )
    return [(frame.f_code.co_filename, line) for frame, line in frames][::-1]


def line_in(stack_trace: str) -> str:
    return users_line((file, int(line)) for file, line in re.findall(r'File "(.*?)", line (\d+)', stack_trace))
