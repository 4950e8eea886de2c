"""An engine around a function that takes the model's own arguments."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from workbench.backends.engines import weights
from workbench.backends.engines.engine import Engine, form_of
from workbench.backends.engines.probe import watch
from workbench.core import trees
from workbench.core.arithmetic import arithmetic
from workbench.core.signature import Inputs, bind
from workbench.recipes.plan import Plan
from workbench.reports.ran_as import RanAs


class CallableEngine(Engine):
    """An engine around any function that takes the model's own arguments."""

    def __init__(self, plan: Plan, function: Callable[..., Any], provider: str) -> None:
        super().__init__(plan)
        self.function, self._provider = function, provider
        self._direct = not plan.model.flat  # `_run` adds nothing to the function, once it has seen such a call
        self._known: Any = None  # the form of a call that the function took as it was, and left as it was

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        self.last_call, self.copied = (args, kwargs), []
        given: list[torch.Tensor] = []
        form = form_of(args, kwargs, given)
        with torch.set_grad_enabled(False), arithmetic(self.device, self.precision, self.plan.threads):
            if form == self._known:  # a call can be shorter than its checks, so they are not repeated
                return self.function(*args, **kwargs)
            inputs = self._checked(args, kwargs)
            outputs = self._run(inputs)
        if self._direct:
            left: list[torch.Tensor] = []
            after = self.plan.model.call(lambda *args, **kwargs: form_of(args, kwargs, left), inputs)
            if after == form and all(map(operator.is_, given, left)):
                self._known = form
        return outputs

    def _checked(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Inputs:
        model = self.plan.model
        inputs = bind(model.positional_names(len(args)), args, kwargs)
        inputs = {name: trees.map_leaves(self._ready, value, name) for name, value in inputs.items()}
        if model.signature:
            model.signature.check(
                model.signature.flatten(inputs) if self.precision == model.signature.precision else {}
            )
        return inputs

    def _run(self, inputs: Inputs) -> Any:
        return self.plan.model.call(self.function, inputs)

    def _ready(self, path: str, value: Any) -> Any:
        value = trees.as_tensor(value) if isinstance(value, np.ndarray | np.generic) else value
        if not isinstance(value, torch.Tensor):
            return value
        tensor = value.to(self._place, self._float_type(path) if value.is_floating_point() else None)
        if tensor is not value:
            self.copied.append(path)
        return tensor

    def weight_bytes(self) -> int | None:
        return weights.module_bytes(self.function) if isinstance(self.function, torch.nn.Module) else None

    def observe(self, inputs: Inputs) -> RanAs:
        outputs, kernels = watch(lambda: self._run(self.plan.placed(inputs)))
        if self.device != "cpu" and not any(x.is_cuda for x in trees.tensors(outputs).values()):
            return RanAs(self._provider, "unknown", "unknown", caveat="device and precision not observed")
        if not kernels.products and not kernels.others:
            return RanAs(self._provider, self.device, "unknown", caveat="precision not observed")
        if isinstance(self.function, torch.nn.Module):
            kernels.weights = weights.count_weights(self.function)
        return kernels.summary(self._provider, self.device, self.precision)
