"""Find a culprit's own line by running the model. An exported graph knows only the lines of `forward` methods."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from workbench.backends.graph import Step
from workbench.core import trees
from workbench.diagnosis.steps import running_frames, running_line, users_line
from workbench.inputs.arguments import Sample
from workbench.loaders.model import Model
from workbench.workloads.tensors.calls import seed

_INTO_PYTHON = ("item", "tolist", "numpy", "__bool__", "__int__", "__float__", "__index__", "__array__")


class _Watching(TorchFunctionMode):
    def __init__(self, notice: Callable[[str, Any], None]) -> None:
        super().__init__()
        self.notice = notice

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        self.notice(getattr(func, "__name__", ""), result)
        return result


def _watch(model: Model, sample: Sample, notice: Callable[[str, Any], None]) -> None:
    """Call `notice` with the name and the result of each torch function that the model calls."""
    if not model.is_python:
        return
    with contextlib.suppress(Exception):  # The line that is already known then stands.
        module, inputs = model.module().cpu().float(), trees.cast(trees.to_host(sample.inputs), torch.float32)
        seed(0)
        with torch.no_grad(), _Watching(notice):
            model.call(module, inputs)


def line_of(model: Model, sample: Sample, step: Step, value: Any) -> str:
    """Return the line that computes a step's value, which may lie in a function that the step's own line calls."""
    wanted, found = next(iter(trees.tensors(value).values()), None), list[tuple[bool, str]]()

    def notice(name: str, result: Any) -> None:
        frames = running_frames()
        if any(f"{file}:{line}" == step.source for file, line in frames) and _holds(result, wanted):
            found.append((name.strip("_") == step.operator.rpartition(".")[2], users_line(frames)))

    _watch(model, sample, notice)
    # A later operator may pass the value on unchanged, so the first one of the right name is taken.
    return max(found, key=lambda x: x[0], default=(False, ""))[1]


def _holds(result: Any, wanted: torch.Tensor | None) -> bool:
    return wanted is not None and any(
        (x.shape, x.dtype) == (wanted.shape, wanted.dtype) and torch.allclose(x, wanted.cpu(), 1e-4, 0, equal_nan=True)
        for x in (result if isinstance(result, tuple | list) else [result])
        if isinstance(x, torch.Tensor)
    )


def frozen_line(model: Model, example: Sample, failing: Sample) -> str:
    """Return the first line that turns a tensor into another Python value on the failing call than on the example."""

    def python_values(sample: Sample) -> list[tuple[str, str]]:
        seen = []

        def notice(name: str, result: Any) -> None:
            if name in _INTO_PYTHON:
                seen.append((running_line(), repr(result)))

        _watch(model, sample, notice)
        return seen

    both = zip(python_values(example), python_values(failing), strict=False)
    return next((traced[0] for traced, now in both if traced != now), "")
