"""`torch.compile` with Inductor. It compiles on the first call, and relies on torch's own cache."""

import os
import shutil
from typing import Any

import torch

from workbench.backends.base import Switch, TorchBackend
from workbench.backends.eager import ModuleEngine
from workbench.convert import export
from workbench.convert.plan import Plan
from workbench.convert.torch_module import prepare
from workbench.core import progress, trees
from workbench.core.codes import Code, Note
from workbench.core.errors import Unavailable, Unsupported
from workbench.core.signature import Inputs, Signature
from workbench.core.torch_compat import EXPORT_IMPORTS
from workbench.engines.engine import Engine
from workbench.engines.probe import probe
from workbench.loaders.model import Model
from workbench.reports.ran_as import RanAs


def inductor_settings(plan: Plan, *, mutates: bool) -> dict[str, Any]:
    """Freezing folds the weights and picks their layout. It would also freeze a buffer that the model updates."""
    if plan.options.get("fusion", True):
        return {"freezing": not mutates}
    return {"freezing": False, "pattern_matcher": False, "max_fusion_size": 1, "epilogue_fusion": False}


class InductorBackend(TorchBackend):
    switches = (Switch("fusion", "runtime fusion", "Compile with Inductor's freezing, patterns and fusion off"),)

    def check(self, model: Model, precision: str, device: str) -> None:
        super().check(model, precision, device)
        if not model.device and not any(
            map(shutil.which, [os.environ["CXX"]] if "CXX" in os.environ else ["g++", "clang++"])
        ):
            raise Unavailable("Inductor needs a C++ compiler: install g++ or clang++, or point CXX at one")

    def imports(self, model: Model, precision: str) -> tuple[str, ...]:
        return EXPORT_IMPORTS


class CompiledEngine(ModuleEngine):
    _fused = True
    _flat: Signature | None

    def __init__(self, plan: Plan) -> None:
        self._settings, self._graphs, self._shapes = inductor_settings(plan, mutates=probe(plan).mutates), 0, set[Any]()
        # Dynamo cannot see into TorchScript, so it gets the exported graph.
        program, self._flat = export.program(plan) if plan.model.kind == "torchscript" else (None, None)
        compiled = torch.compile(program.module() if program else prepare(plan), backend=self._compile)
        super().__init__(plan, compiled, "inductor")
        self._direct &= self._flat is None

    def _call(self, inputs: Inputs) -> Any:
        if self._flat is None:
            return super()._run(inputs)
        return self._flat.unflatten(export.as_list(self._function(*self._flat.flatten(inputs).values())))

    def _compile(self, graph: torch.fx.GraphModule, example: list[Any]) -> Any:
        from torch._inductor.compile_fx import compile_fx

        progress.step("compiling with Inductor")
        with export.as_unsupported("Inductor"):
            compiled = compile_fx(graph, example, config_patches=self._settings)
        self._graphs += 1
        return compiled

    def _run(self, inputs: Inputs) -> Any:
        from torch._dynamo import config, exc
        from torch._inductor import config as inductor

        shapes = tuple((x.shape, x.stride()) if torch.is_tensor(x) else repr(x) for x in trees.leaves(inputs).values())
        if shapes in self._shapes:
            return self._call(inputs)
        inputs = trees.map_tensors(torch.Tensor.detach, inputs)  # the marks are attributes: keep them off the user's
        for path, tensor in trees.tensors(inputs).items():
            for axis in self._plan.dynamic.get(path, ()):
                torch._dynamo.maybe_mark_dynamic(tensor, axis)
        # Past its limit of recompilations, Dynamo would quietly run the model in eager.
        limits = {"recompile_limit": 256, "fail_on_recompile_limit_hit": True, "suppress_errors": False}
        try:
            with progress.captured() as log, config.patch(limits), inductor.patch(self._settings):
                outputs = self._call(inputs)
        except exc.BackendCompilerFailed as error:
            raise error.inner_exception from None
        self.log += log.getvalue()
        self._shapes.add(shapes)
        return outputs

    def _observe(self, inputs: Inputs) -> RanAs:
        if not self._shapes:
            return CompiledEngine(self._plan)._observe_first_call(inputs)
        if not self._graphs:
            raise Unsupported("torch.compile found nothing that it could compile, so the model ran in eager")
        if self._graphs > len(self._shapes):
            broken = f"The model compiled as {self._graphs} graphs, with eager Python between them."
            self.notes.append(Note(broken, Code.GRAPH_BREAKS))
        return super()._observe(inputs)

    def _observe_first_call(self, inputs: Inputs) -> RanAs:
        self(**self._plan.placed(inputs))
        return self._observe(inputs)


class Compile(InductorBackend):
    name = "compile"
    script = ("piece.pt2", 'run = torch.compile(torch.export.load(FILE).module(), options={"freezing": True})')

    def build(self, plan: Plan) -> Engine:
        return CompiledEngine(plan)
