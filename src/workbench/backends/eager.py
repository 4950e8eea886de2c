"""Plain PyTorch."""

import operator
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from workbench import trees
from workbench.backends import export, file_formats
from workbench.backends.base import EXPORT_IMPORTS, TorchBackend
from workbench.backends.engine import Engine, form_of
from workbench.backends.plan import Plan
from workbench.backends.probe import probe, watch
from workbench.backends.ran_as import RanAs
from workbench.backends.torch_module import arithmetic, cast, prepare
from workbench.loaders.model import Model
from workbench.loaders.torchscript import ScriptModel
from workbench.precisions import INT8, float_type
from workbench.signature import METADATA_KEY, Inputs, bind


class CallableEngine(Engine):
    """Anything that takes the model's own arguments."""

    def __init__(self, plan: Plan, function: Callable[..., Any], provider: str) -> None:
        super().__init__(plan)
        self._function, self._provider = function, provider
        if plan.model.flat and plan.model.signature and plan.precision == "fp32":
            self.precision = plan.model.signature.precision
        self._dtype = float_type(self.precision)
        self._direct = not plan.model.flat  # `_run` adds nothing to the function, once it has seen such a call
        self._known: Any = None  # the form of a call that the function took as it was, and left as it was

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        self._last, self.copied = (args, kwargs), []
        given: list[torch.Tensor] = []
        form = form_of(args, kwargs, given)
        with torch.set_grad_enabled(False), arithmetic(self.device, self.precision):
            if form == self._known:  # a call can be shorter than its checks, so they are not repeated
                return self._function(*args, **kwargs)
            inputs = self._checked(args, kwargs)
            outputs = self._run(inputs)
        if self._direct:
            left: list[torch.Tensor] = []
            after = self._plan.model.call(lambda *args, **kwargs: form_of(args, kwargs, left), inputs)
            if after == form and all(map(operator.is_, given, left)):
                self._known = form
        return outputs

    def _checked(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Inputs:
        model = self._plan.model
        inputs = bind(model.positional_names(len(args)), args, kwargs)
        inputs = {name: trees.map_leaves(self._ready, value, name) for name, value in inputs.items()}
        if model.signature:
            model.signature.check(
                model.signature.flatten(inputs) if self.precision == model.signature.precision else {}
            )
        return inputs

    def _run(self, inputs: Inputs) -> Any:
        return self._plan.model.call(self._function, inputs)

    def _ready(self, path: str, value: Any) -> Any:
        value = trees.as_tensor(value) if isinstance(value, np.ndarray | np.generic) else value
        if not isinstance(value, torch.Tensor):
            return value
        tensor = value.to(self._place, self._dtype if value.is_floating_point() else None)
        if tensor is not value:
            self.copied.append(path)
        return tensor

    def _observe(self, inputs: Inputs) -> RanAs:
        outputs, kernels = watch(lambda: self._run(self._plan.placed(inputs)))
        if self.device != "cpu" and not any(x.is_cuda for x in trees.tensors(outputs).values()):
            return RanAs(self._provider, "unknown", "unknown", caveat="device and precision not observed")
        if not kernels.heavy and not kernels.light:
            return RanAs(self._provider, self.device, "unknown", caveat="precision not observed")
        return kernels.summary(self._provider, self.device, self.precision)


class ModuleEngine(CallableEngine):
    """A torch module, observed on a fresh copy so that its state is left alone."""

    _fused = False
    _format = file_formats.EXPORTED

    def _unload(self) -> None:
        del self._function

    def _observe(self, inputs: Inputs) -> RanAs:
        kernels = probe(self._plan.at(self.precision) if self._plan.model.flat else self._plan, inputs).kernels
        kernels.fused = self._fused
        return kernels.summary(self._provider, self.device, self.precision)

    def _save(self, path: Path) -> None:
        if not self._plan.inputs:
            path.write_bytes(self._plan.model.data)  # type: ignore[attr-defined]
            return
        program, signature = export.program(self._plan)
        export.save(program, path, {METADATA_KEY: signature.to_json()})


class ScriptEngine(CallableEngine):
    """A TorchScript file or IR, as it is."""

    _format = file_formats.TORCHSCRIPT

    def __init__(self, plan: Plan, *, optimise: bool) -> None:
        super().__init__(plan, self._script(plan), "torchscript" if optimise else "eager")
        self._adapts, self._direct = optimise, False

    @staticmethod
    def _script(plan: Plan) -> Any:
        assert isinstance(plan.model, ScriptModel)
        script = plan.model.script(plan.device)
        if isinstance(script, torch.nn.Module) and not (plan.model.flat and plan.precision == "fp32"):
            cast(script, float_type(plan.precision))
        return script

    def _run(self, inputs: Inputs) -> Any:
        with torch.jit.optimized_execution(self._adapts):
            return super()._run(inputs)

    def _observe(self, inputs: Inputs) -> RanAs:
        fresh = ScriptEngine(self._plan, optimise=False)
        return watch(lambda: fresh(**self._plan.placed(inputs)))[1].summary(self._provider, self.device, self.precision)

    def _save(self, path: Path) -> None:
        saved = self._plan.model.signature if self._plan.model.flat else None
        extra = {METADATA_KEY: saved.to_json()} if saved else {}
        path.write_bytes(self._script(self._plan).save_to_buffer(_extra_files=extra))


class Eager(TorchBackend):
    name = "eager"
    quick = True
    script = ("piece.pt2", "run = torch.export.load(FILE).module()")

    def build(self, plan: Plan) -> Engine:
        if plan.model.kind == "torchscript":
            return ScriptEngine(plan, optimise=False)
        return ModuleEngine(plan, prepare(plan), self.name)

    def is_reference(self, model: Model) -> bool:
        return True

    def imports(self, model: Model, precision: str) -> tuple[str, ...]:
        usual = EXPORT_IMPORTS if model.kind == "exported" else super().imports(model, precision)
        return usual + ("torchao.quantization",) * (precision in INT8)
