"""Every tensor that a model computes on one input, with the operator and the weights that made it."""

import itertools
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from workbench.backends import registry
from workbench.backends.graph import Activations, Graph, Step
from workbench.core import trees
from workbench.core.recipe import ROOT
from workbench.core.torch_compat import TorchDispatchMode
from workbench.diagnosis.modules import hooks
from workbench.diagnosis.search import graph_level
from workbench.diagnosis.steps import running_line
from workbench.inputs.arguments import Sample
from workbench.judging.numeric import Deviation
from workbench.loaders.model import Model
from workbench.workloads.tensors.calls import seed


def graph_of(model: Model, sample: Sample, judge: Callable[[Any], Deviation]) -> Graph:
    return registry.native(model).graph(model, sample) or graph_level(model, sample, judge)


def record(model: Model, sample: Sample) -> Activations:
    """Record the activations. A torch model just runs, since it need not suit `torch.export`."""
    if model.is_converted:
        return graph_of(model, sample, lambda _: Deviation())
    module, inputs = model.module().cpu().float(), trees.to_host(sample.inputs)
    seed(0)
    with following(module) as place, _Recorder(module, trees.tensors(inputs), place) as recorder:
        model.call(module, inputs)
    return recorder.recording


@contextmanager
def following(module: nn.Module) -> Iterator[Callable[[], tuple[str, str]]]:
    """Run in plain eager torch, and yield a function that returns the module and the line that are running."""
    stack, paths = [ROOT], [path for path, _ in module.named_modules() if path]

    def leave(path: str, output: Any) -> None:
        stack.pop()

    def place() -> tuple[str, str]:
        return stack[-1], running_line()

    fused = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with (
            hooks(module, paths, lambda path, _: stack.append(path), leave),
            torch.compiler.set_stance("force_eager"),  # torch.cond would compile its branches
            torch.no_grad(),
        ):
            yield place
    finally:
        torch.backends.mha.set_fastpath_enabled(fused)


def _address(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def _dense(tree: Any) -> list[torch.Tensor]:
    return [x for x in trees.tensors(tree).values() if x.layout == torch.strided and not x.is_nested and x.numel()]


class _Recorder(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, root: nn.Module, inputs: dict[str, torch.Tensor], place: Callable[[], tuple[str, str]]) -> None:
        super().__init__()
        self.recording, self._place = Activations(), place
        self.recording.steps, self.recording.inputs = [], {path: f"#{path}" for path in inputs}
        self.recording.values = [{f"#{path}": x.clone() for path, x in inputs.items()}]
        # Tensors are found by their address. Each is kept alive, so that its address is not used again.
        self._keys = {_address(x): (f"#{path}", x) for path, x in inputs.items() if _dense(x)}
        self._constants: dict[tuple[Any, ...], tuple[torch.Tensor, list[torch.Tensor]]] = {}  # with their weights
        self._written: dict[int, str] = {}  # the last write into each storage
        stored = itertools.chain(root.named_parameters(), root.named_buffers())
        self._owners = {x.data_ptr(): re.sub(r"\.?(parametrizations\..*|[^.]*)$", "", name) for name, x in stored}
        self._holders = {path for path, part in root.named_modules() if list(part.parameters(recurse=False))}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = _dense((args, kwargs))
        reads = [self._keys[_address(x)][0] for x in given if _address(x) in self._keys]
        reads += [key for x in given if (key := self._written.get(x.untyped_storage().data_ptr()))]
        stored = (self._constants.get(_address(x), (x, [x]))[1] for x in given if _address(x) not in self._keys)
        weights = list(itertools.chain.from_iterable(stored))
        result = func(*args, **kwargs or {})
        if not reads:
            self._constants |= {_address(x): (x, weights) for x in _dense(result)}
        elif made := _dense(result):
            self._add(func, made, list(dict.fromkeys(reads)), weights)
        return result

    def _add(self, func: Any, made: list[torch.Tensor], reads: list[str], weights: list[torch.Tensor]) -> None:
        (layer, source), values = self._place(), self.recording.values[0]
        if layer not in self._holders:  # its weights may be those of a module that is never called
            layer = next(filter(None, (self._owners.get(x.data_ptr()) for x in weights)), layer)
        operator = str(getattr(func, "overloadpacket", func))
        step = Step(layer, operator, [f"#{len(values) + n}" for n in range(len(made))], source, reads, weights)
        self.recording.steps.append(step)
        for key, tensor in zip(step.keys, made, strict=True):
            values[key], self._keys[_address(tensor)] = tensor.clone(), (key, tensor)
            if operator.endswith("_"):
                self._written[tensor.untyped_storage().data_ptr()] = key
