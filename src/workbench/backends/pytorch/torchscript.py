"""TorchScript: a trace of a Python model, or a TorchScript file as it is."""

import re
import warnings
from pathlib import Path

import torch
from torch.jit import TracerWarning

from workbench.backends.base import Switch, TorchBackend
from workbench.backends.engines.engine import Engine, still_cached
from workbench.backends.engines.flat import FlatEngine
from workbench.backends.engines.probe import watch
from workbench.backends.engines.serving import Serving
from workbench.backends.engines.weights import module_bytes
from workbench.backends.pytorch.eager import ScriptEngine, script_serving
from workbench.backends.torch_conversion.export import Flat, as_list
from workbench.backends.torch_conversion.stack_traces import copy_without_debug_records
from workbench.backends.torch_conversion.torch_module import prepare
from workbench.core import progress, snapshot, trees
from workbench.core.arithmetic import arithmetic
from workbench.core.codes import Code, Note
from workbench.core.errors import Unsupported, one_line
from workbench.core.signature import METADATA_KEY, Inputs, Signature
from workbench.core.torch_compat import jit_load, jit_trace, tf32
from workbench.loaders.model import Model
from workbench.loaders.torchscript import TORCHSCRIPT
from workbench.recipes.plan import Plan
from workbench.reports.ran_as import RanAs

_FROZEN = (
    "Python read a tensor's values or size during the trace, which now holds the example's. "
    "It may be wrong on any input that was not checked: pass unlike ones as more_inputs."
)


class TraceEngine(FlatEngine):
    _strided = optimises_itself = True
    file_format = TORCHSCRIPT

    def __init__(self, plan: Plan, file: Path) -> None:
        self.file, extra = file, {METADATA_KEY: b""}
        self._script = jit_load(file, _extra_files=extra)
        super().__init__(plan, Signature.from_json(extra[METADATA_KEY]))

    def _run(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        optimise = self.plan.options.get("runtime_optimiser", True)
        with (
            torch.no_grad(),
            arithmetic(self.device, self.precision, self.plan.threads),
            torch.jit.optimized_execution(optimise),
        ):
            return as_list(self._script(*tensors))

    def weight_bytes(self) -> int:
        return module_bytes(self._script)

    def unload(self) -> None:
        del self._script

    def observe(self, inputs: Inputs) -> RanAs:
        fresh, tensors = jit_load(still_cached(self.file)), self._ready((), self.plan.placed(inputs))
        with torch.jit.optimized_execution(False):
            return watch(lambda: fresh(*tensors))[1].summary("torchscript", self.device, self.precision)

    def serving(self) -> Serving:
        return script_serving(self, optimise=self.plan.options.get("runtime_optimiser", True))

    def unsaved_settings(self) -> list[str]:
        advice = super().unsaved_settings()
        if self.plan.options:
            advice.append("run it under torch.jit.optimized_execution(False)")
        return advice

    def write_file(self, path: Path) -> None:
        copy_without_debug_records(still_cached(self.file), path)


class TorchScript(TorchBackend):
    name = "torchscript"
    decodes = False
    quick = traces = True
    file_format = TORCHSCRIPT
    references = {"torchscript": "TorchScript's interpreter"}
    precisions = ("fp32", "tf32", "fp16", "bf16", "as_is")  # torchao's tensors cannot be traced
    switches = (Switch("runtime_optimiser", "runtime fusion", "Run it under torch.jit.optimized_execution(False)"),)

    def build(self, plan: Plan) -> Engine:
        if plan.model.is_scripted:
            return ScriptEngine(plan, optimise=plan.options.get("runtime_optimiser", True))
        # A trace keeps whichever branch the example's values took, so they are part of the key.
        with progress.captured(echo=True) as log:
            folder = plan.cached("tracing", lambda folder: _trace(plan, folder), plan.example)
        if re.search("TracerWarning: (Converting|Iterating|Using len)", log.getvalue()):
            plan.log.notes.append(Note(_FROZEN, Code.FROZEN_VALUE))
        return TraceEngine(plan, folder / "model.pt")

    def is_reference(self, model: Model) -> bool:
        return model.is_scripted


def _trace(plan: Plan, folder: Path) -> None:
    signature, module = plan.signature(), prepare(plan)
    # Tracing runs the model, and the engine must start from the state before that call.
    state = [*module.buffers(), *(x for part in module.modules() for x in vars(part).values() if torch.is_tensor(x))]
    before = snapshot.duplicate(state)
    example = tuple(trees.tensors(plan.placed(plan.example)).values())
    # A traced convolution keeps whether TF32 was allowed, whatever is set when it runs.
    with torch.no_grad(), tf32(plan.target.tf32), warnings.catch_warnings():
        warnings.filterwarnings("default", category=TracerWarning, module=r"(?!torch\.)")  # even if the user hides them
        try:
            traced = jit_trace(Flat(module, plan, signature), example, check_trace=False)
        except NotImplementedError as error:
            raise Unsupported(f"torch.jit.trace cannot take this model: {one_line(str(error))}") from error
        for tensor, original in zip(state, before, strict=True):
            tensor.data = original.data
    (folder / "model.pt").write_bytes(traced.save_to_buffer(_extra_files={METADATA_KEY: signature.to_json()}))
