"""Plain PyTorch."""

import io
from pathlib import Path
from typing import Any

import torch

from workbench.backends.base import TorchBackend
from workbench.backends.engines.callable import CallableEngine
from workbench.backends.engines.engine import Engine
from workbench.backends.engines.probe import probe, watch
from workbench.backends.engines.serving import Serving, with_torch
from workbench.backends.torch_conversion import export
from workbench.backends.torch_conversion.stack_traces import copy_without_debug_records
from workbench.backends.torch_conversion.torch_module import cast, prepare
from workbench.core.precisions import precision_of
from workbench.core.signature import METADATA_KEY, Inputs
from workbench.core.torch_compat import EXPORT_IMPORTS, JIT_LOAD_SOURCE
from workbench.loaders.exported import EXPORTED
from workbench.loaders.model import Model
from workbench.loaders.torchscript import TORCHSCRIPT, ScriptModel
from workbench.recipes.plan import Plan
from workbench.reports.ran_as import RanAs


class ModuleEngine(CallableEngine):
    """A torch module, observed on a fresh copy so that its state is left alone."""

    _fused = False
    file_format = EXPORTED

    def unload(self) -> None:
        if not self._is_observed_in_place:
            del self.function

    @property
    def _is_observed_in_place(self) -> bool:
        """A transformers model keeps no state."""
        model = self.plan.model
        return not self._fused and getattr(model, "from_transformers", False) and model.is_large

    def observe(self, inputs: Inputs) -> RanAs:
        if self._is_observed_in_place:
            return super().observe(inputs)
        kernels = probe(self.plan, inputs).kernels
        kernels.fused = self._fused
        return kernels.summary(self._provider, self.device, self.precision)

    def serving(self) -> Serving:
        return with_torch(self.plan, self.threads, "torch.export.load(path).module()")

    def write_file(self, path: Path) -> None:
        if not self.plan.inputs:
            path.write_bytes(self.plan.model.data)  # type: ignore[attr-defined]
            return
        program, signature = export.program(self.plan)
        export.save(program, path, {METADATA_KEY: signature.to_json()})


class ScriptEngine(CallableEngine):
    """A TorchScript file or IR, as it is."""

    file_format = TORCHSCRIPT

    def __init__(self, plan: Plan, *, optimise: bool) -> None:
        super().__init__(plan, self._script(plan), "torchscript" if optimise else "eager")
        self.optimises_itself, self._direct = optimise, False

    @staticmethod
    def _script(plan: Plan) -> Any:
        assert isinstance(plan.model, ScriptModel)
        script = plan.model.script(plan.device)
        if isinstance(script, torch.nn.Module) and plan.target.converts:
            cast(script, plan.target.dtype)
        return script

    def _run(self, inputs: Inputs) -> Any:
        with torch.jit.optimized_execution(self.optimises_itself):
            return super()._run(inputs)

    def observe(self, inputs: Inputs) -> RanAs:
        fresh = ScriptEngine(self.plan, optimise=False)
        return watch(lambda: fresh(**self.plan.placed(inputs)))[1].summary(self._provider, self.device, self.precision)

    def serving(self) -> Serving:
        return script_serving(self, optimise=self.optimises_itself)

    def write_file(self, path: Path) -> None:
        saved = self.plan.model.signature if self.plan.model.flat else None
        extra = {METADATA_KEY: saved.to_json()} if saved else {}
        copy_without_debug_records(io.BytesIO(self._script(self.plan).save_to_buffer(_extra_files=extra)), path)


def script_serving(engine: Engine, *, optimise: bool) -> Serving:
    imports = JIT_LOAD_SOURCE.replace("import load", "import load as load_script") + "\n"
    context = f"torch.jit.optimized_execution({optimise})"
    return with_torch(engine.plan, engine.threads, "load_script(path)", imports, context)


class Eager(TorchBackend):
    name = "eager"
    quick = True
    file_format = EXPORTED
    formats = (*TorchBackend.formats, "estimator")
    references = {"torch": "eager fp32", "exported": "the exported program in eager fp32", "estimator": "scikit-learn"}

    def build(self, plan: Plan) -> Engine:
        if plan.model.is_scripted:
            return ScriptEngine(plan, optimise=False)
        return ModuleEngine(plan, prepare(plan), self.name)

    def suffix(self, model: Model) -> str:
        return ".pt" if model.is_scripted else ".pt2"

    def is_reference(self, model: Model) -> bool:
        return True

    def imports(self, model: Model, precision: str) -> tuple[str, ...]:
        usual = EXPORT_IMPORTS if model.kind == "exported" else super().imports(model, precision)
        return (*usual, "torchao.quantization") if precision_of(precision).quantised else usual
