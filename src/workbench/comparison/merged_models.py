"""Many small models as one, because a build costs about the same for one operator as for fifty."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from torch import nn

from workbench.loaders.model import Model

Item = TypeVar("Item")
Answer = TypeVar("Answer")


class _SideBySide(nn.Module):
    def __init__(self, models: Sequence[Model], device: str) -> None:
        super().__init__()
        self.training = False
        self.parts = nn.ModuleList(model.module(device) for model in models)
        self.callers = [model.call for model in models]

    def forward(self, *inputs: Any) -> list[Any]:
        return [call(part, given) for call, part, given in zip(self.callers, self.parts, inputs, strict=True)]


class MergedModels(Model):
    """This model takes each model's named inputs, and returns a list of their outputs."""

    kind = "torch"
    is_python = has_torch_module = True
    description = "several models merged into one"

    def __init__(self, models: Sequence[Model]) -> None:
        super().__init__("merged models")
        self.models, self.variadic = list(models), "part"

    def __content__(self) -> Any:
        return self.models

    def module(self, device: str = "cpu") -> nn.Module:
        return _SideBySide(self.models, device)


def in_halves(
    attempt: Callable[[list[Item]], Answer], items: list[Item], worked: Callable[[Answer], bool]
) -> Iterator[tuple[list[Item], Answer]]:
    """Attempt all the items together, and split a group that fails until the items at fault stand alone."""
    if not items:
        return
    answer = attempt(items)
    if len(items) == 1 or worked(answer):
        yield items, answer
    else:
        yield from in_halves(attempt, items[: len(items) // 2], worked)
        yield from in_halves(attempt, items[len(items) // 2 :], worked)
