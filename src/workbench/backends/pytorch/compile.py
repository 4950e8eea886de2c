"""`torch.compile` with Inductor. It compiles on the first call, and relies on torch's own cache."""

import re
from typing import Any

import torch

from workbench.backends.base import ATTENTION_FUSION, Switch, TorchBackend
from workbench.backends.decoding.decoder import BuildParts, Decoder, ModuleDecoder
from workbench.backends.decoding.decoding_step import Tensors
from workbench.backends.engines import cuda_graph, torch_trace
from workbench.backends.engines.engine import Engine, Runner
from workbench.backends.engines.probe import probe
from workbench.backends.engines.profiling import KernelTime, MakeCall
from workbench.backends.engines.serving import Serving, with_torch
from workbench.backends.pytorch.eager import Eager, ModuleEngine
from workbench.backends.torch_conversion import export, torch_attention
from workbench.backends.torch_conversion.torch_module import prepare
from workbench.core import progress, system, trees
from workbench.core.codes import Code, Note
from workbench.core.errors import Unavailable, Unsupported
from workbench.core.recipe import ROOT
from workbench.core.signature import Inputs, Signature
from workbench.core.torch_compat import EXPORT_IMPORTS
from workbench.loaders.exported import EXPORTED
from workbench.loaders.model import Model
from workbench.recipes.plan import Plan
from workbench.reports.ran_as import RanAs

# Past its limit of recompilations, Dynamo would quietly run the model in eager.
_LIMITS = {"recompile_limit": 256, "fail_on_recompile_limit_hit": True, "suppress_errors": False}
_NAMED_KERNELS = {"cpp.enable_kernel_profile": True}


def inductor_settings(plan: Plan, *, mutates: bool) -> dict[str, Any]:
    """Freezing folds the weights and picks their layout. It would also freeze a buffer that the model updates."""
    if plan.options.get("fusion", True):
        return {"freezing": not mutates}
    return {"freezing": False, "pattern_matcher": False, "max_fusion_size": 1, "epilogue_fusion": False}


class InductorBackend(TorchBackend):
    switches = (
        ATTENTION_FUSION,
        Switch("fusion", "runtime fusion", "Compile with Inductor's freezing, patterns and fusion off"),
    )

    def check(self, model: Model, precision: str, device: str) -> None:
        super().check(model, precision, device)
        if not model.device and (remedy := system.compiler_remedy()):
            raise Unavailable(f"Inductor needs a C++ compiler: {remedy}")

    def imports(self, model: Model, precision: str) -> tuple[str, ...]:
        return EXPORT_IMPORTS


def _by_kernel(plan: Plan, make_call: MakeCall, calls: int) -> list[KernelTime]:
    plan.log.notes.append(
        "Inductor's kernels do not know their modules, so the rows are kernels. Profile eager for layers."
    )
    found = torch_trace.kernel_times(make_call, calls, plan.device, script=False, flat=False)
    return [x._replace(layers=(re.sub(r"_\d+$", "", x.operator),)) if x.layers == (ROOT,) else x for x in found]


class CompiledEngine(ModuleEngine):
    _fused = True
    _flat: Signature | None

    def __init__(self, plan: Plan) -> None:
        self._settings, self._graphs, self._shapes = inductor_settings(plan, mutates=probe(plan).mutates), 0, set[Any]()
        # Dynamo cannot see into TorchScript, so it gets the exported graph.
        program, self._flat = export.program(plan) if plan.model.is_scripted else (None, None)
        compiled = torch.compile(program.module() if program else prepare(plan), backend=self._compile)
        super().__init__(plan, compiled, "inductor")
        self._direct &= self._flat is None

    def _call(self, inputs: Inputs) -> Any:
        if self._flat is None:
            return super()._run(inputs)
        return self._flat.unflatten(export.as_list(self.function(*self._flat.flatten(inputs).values())))

    def _compile(self, graph: torch.fx.GraphModule, example: list[Any]) -> Any:
        from torch._inductor.compile_fx import compile_fx

        progress.step("compiling with Inductor")
        if self.plan.options.get(ATTENTION_FUSION.name, True):
            torch_attention.make_fusable(graph)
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
            for axis in self.plan.dynamic.get(path, ()):
                torch._dynamo.maybe_mark_dynamic(tensor, axis)
        try:
            with progress.captured() as log, config.patch(_LIMITS), inductor.patch(self._settings):
                outputs = self._call(inputs)
        except exc.BackendCompilerFailed as error:
            raise error.inner_exception from None
        self.log += log.getvalue()
        self._shapes.add(shapes)
        return outputs

    def observe(self, inputs: Inputs) -> RanAs:
        if not self._shapes:
            return CompiledEngine(self.plan).observe_first_call(inputs)
        if not self._graphs:
            raise Unsupported("torch.compile found nothing that it could compile, so the model ran in eager")
        if self._graphs > len(self._shapes):
            broken = f"The model compiled as {self._graphs} graphs, with eager Python between them."
            self.notes.append(Note(broken, Code.GRAPH_BREAKS))
        return super().observe(inputs)

    def serving(self) -> Serving:
        opening = f"torch.compile(torch.export.load(path).module(), options={self._settings!r})"
        return with_torch(self.plan, self.threads, opening)

    def kernel_times(self, make_call: MakeCall, calls: int) -> list[KernelTime]:
        self._settings |= _NAMED_KERNELS
        return _by_kernel(self.plan, make_call, calls)

    def observe_first_call(self, inputs: Inputs) -> RanAs:
        self(**self.plan.placed(inputs))
        return self.observe(inputs)


class CompiledDecoder(ModuleDecoder):
    """Each later token takes the compiled step, and on CUDA one graph. A prompt, whose length varies, runs in eager."""

    def __init__(self, plan: Plan, parts: BuildParts) -> None:
        from workbench.backends.decoding.static_cache import with_grouped_attention

        super().__init__(plan, with_grouped_attention(prepare(plan)), "inductor", parts)
        on_gpu, self.fused = plan.device != "cpu", True
        self._settings = inductor_settings(plan, mutates=True) | {"coordinate_descent_tuning": on_gpu}
        self._compiled: Any = None
        self._as_graph = on_gpu
        self._buffers: Any = None  # their shapes
        self._replay: Runner | None = None
        if on_gpu:
            plan.log.notes.append(cuda_graph.note(""))

    def capacity(self, positions: int) -> int:
        """Round up to one of a few sizes, since each is compiled."""
        return max(128, 1 << (positions - 1).bit_length())

    def start(self, mask: torch.Tensor, memory: Tensors) -> None:
        """A graph reads fixed addresses, so the tensors of the last batch serve again if they fit."""
        if (shapes := tuple(x.shape for x in (mask, *memory))) != self._buffers:
            self._buffers, self._replay = shapes, None
            super().start(mask.clone(), memory)
            return
        for held, new in zip((self.mask, *self.memory), (mask, *memory), strict=True):
            held.copy_(new)
        for held in self.cache:
            held.zero_()

    def step(self, ids: torch.Tensor, offset: int, keep: int = 1) -> torch.Tensor:
        if not offset:
            return super().step(ids, offset, keep)
        if not self._replay:
            self._inputs = self._arguments(ids.clone(memory_format=torch.contiguous_format), offset, keep)
            self._compile()
            self._replay = cuda_graph.record(self._launch, self.device) if self._as_graph else self._launch
        self._inputs["input_ids"].copy_(ids)
        self._inputs["offset"].fill_(offset)
        return self._replay([])[0]

    def kernel_times(self, make_call: MakeCall, calls: int) -> list[KernelTime]:
        self._settings, self._as_graph = self._settings | _NAMED_KERNELS, False
        return _by_kernel(self.plan, make_call, calls)

    def _launch(self, _: Tensors) -> Tensors:
        return [self._call(self._compiled, self._inputs)["logits"]]

    def _compile(self) -> None:
        """Taking a step twice is harmless, since it writes the same place."""
        from torch._dynamo import config

        progress.step("compiling the decoding step")
        dynamic = None if self.device == "cpu" else False
        if self._compiled is None:
            self._compiled = torch.compile(self.step_module, options=self._settings, dynamic=dynamic)
        with progress.captured(), config.patch(_LIMITS), export.as_unsupported("Inductor"):
            self._launch([])


class Compile(InductorBackend):
    name = "compile"
    file_format = EXPORTED

    def build(self, plan: Plan) -> Engine:
        return CompiledEngine(plan)

    def decoder(self, plan: Plan) -> Decoder:
        if not plan.model.is_python:
            return super().decoder(plan)
        return CompiledDecoder(plan, lambda: Eager().decoding_parts(plan))
