"""AOTInductor: a package or bare library that runs with no Python model."""

import json
import os
import platform
import re
import shutil
import sys
import zipfile
from dataclasses import asdict
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from workbench.backends.engines import cuda_graph
from workbench.backends.engines.engine import Engine, Runner
from workbench.backends.engines.flat import FlatEngine
from workbench.backends.engines.kernels import Kernels
from workbench.backends.engines.probe import probe
from workbench.backends.engines.profiling import KernelTime, MakeCall
from workbench.backends.engines.serving import Serving, with_torch
from workbench.backends.pytorch.aoti_file import AOTI, AOTI_LIBRARY, TRAILER, AotiModel
from workbench.backends.pytorch.compile import InductorBackend, inductor_settings
from workbench.backends.torch_conversion import export
from workbench.core import cache, trees
from workbench.core.arithmetic import arithmetic, plain_torch
from workbench.core.errors import InputError, Unavailable, Unsupported, one_line
from workbench.core.signature import METADATA_KEY, Inputs, Signature, Spec
from workbench.core.torch_compat import pytree
from workbench.loaders.model import Model
from workbench.recipes.plan import Plan
from workbench.reports.ran_as import RanAs


class AotiEngine(FlatEngine):
    """Compiled code reads a wrong shape, dtype or stride as garbage, so every call is checked first."""

    def __init__(self, plan: Plan, file: AotiModel) -> None:
        # A private copy: it outlives the cache entry, and dlopen would reuse an older library of the same path.
        self._folder, self.file = cache.Scratch(), file
        self._path = Path(shutil.copyfile(file.path, self._folder.path / ("model.so" if file.bare else "model.pt2")))
        self._runner = _open(self._path, file.bare, torch.empty(0, device=plan.device).device)
        self._foreign = file.signature is None
        self.file_format = AOTI_LIBRARY if file.bare else AOTI
        super().__init__(plan, file.signature or _call_signature(self._runner))
        self._call: Runner = self._first_call

    def _run(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        return self._call(tensors)

    def _launch(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        with arithmetic(self.device, self.precision, self.plan.threads):
            if self.device != "cpu":  # the kernels were compiled for 16-byte alignment
                tensors = [x.clone() if x.data_ptr() % 16 else x for x in tensors]
            return self._runner.run(tensors)

    def _first_call(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        # The library reads this switch once. Its own checks are all that a foreign file has; they reject size 1.
        with mock.patch.dict(os.environ, AOTI_RUNTIME_CHECK_INPUTS=str(int(self._foreign))):
            outputs = self._launch(tensors)
        self._call = self._launch
        if self.device != "cpu":
            buffers = cuda_graph.static_inputs(self.signature, self.device)
            obstacle = self.file.metadata.get("capture_obstacle", "the workbench did not build this file")
            if self.file.bare or buffers is None:
                obstacle = obstacle or ("it is a bare library" if self.file.bare else "its shapes are dynamic")
            if not obstacle:
                try:
                    with torch.cuda.device(self._place), plain_torch(self.device):
                        self._call = cuda_graph.capture(self._launch, [x.clone() for x in tensors])
                        self.always_copied = tuple(self._specs)
                except RuntimeError as error:
                    obstacle = f"capture failed ({one_line(error, 120)})"
            self.notes.append(cuda_graph.note(obstacle))
        return outputs

    def _raise_clearer(self, error: Exception, tensors: list[torch.Tensor]) -> None:
        if found := re.search(r"input_handles\[(\d+)]: (.*)", str(error)):
            path, tensor = list(self._specs)[int(found[1])], tensors[int(found[1])]
            raise InputError(
                f"Input {path!r} is {Spec.of(tensor)}, which the compiled code refuses: {found[2]}"
            ) from None
        super()._raise_clearer(error, tensors)

    def weight_bytes(self) -> int:
        return self._path.stat().st_size

    def observe(self, inputs: Inputs) -> RanAs:
        if self._foreign:
            return RanAs("aotinductor", self.device, "as compiled")
        return Kernels(**json.loads(self.file.metadata["kernels"])).summary("aotinductor", self.device, self.precision)

    def serving(self) -> Serving:
        if self.file.bare:
            raise Unsupported("A bare library cannot be bundled: use its .pt2 package.")
        opening, imports = "torch._inductor.aoti_load_package(str(path))", "import torch._inductor.codecache\n"
        return with_torch(self.plan, self.threads, opening, imports)

    def kernel_times(self, make_call: MakeCall, calls: int) -> list[KernelTime]:
        raise Unsupported("An AOTInductor library does not report its kernels. Profile compile, which has the same.")

    def write_file(self, path: Path) -> None:
        """A name that ends in .so gets the bare library."""
        if self.file.bare or path.suffix != ".so":
            shutil.copyfile(self._path, path)
            return
        with zipfile.ZipFile(self._path) as package:
            library = next(name for name in package.namelist() if name.endswith(".so"))
            path.write_bytes(package.read(library) + TRAILER + json.dumps(self.file.metadata).encode())


def _open(path: Path, bare: bool, device: torch.device) -> Any:
    runtime: Any = torch._C._aoti
    if not bare:
        index = -1 if device.index is None else device.index
        return runtime.AOTIModelPackageLoader(str(path), "model", device.type == "cuda", 1, index)
    if device.type == "cpu":
        return runtime.AOTIModelContainerRunnerCpu(str(path), 1)
    return runtime.AOTIModelContainerRunnerCuda(str(path), 1, str(device))


def _call_signature(runner: Any) -> Signature:
    """Return the nesting of a file that the workbench did not build. Its positional inputs have no names."""
    specs = map(pytree.treespec_loads, runner.get_call_spec())
    (args, kwargs), outputs = (pytree.tree_unflatten([Spec()] * spec.num_leaves, spec) for spec in specs)
    inputs = {f"input_{index}": value for index, value in enumerate(args)} | kwargs
    return Signature(list(inputs), trees.leaves(inputs), outputs)


class Aoti(InductorBackend):
    name = "aoti"
    decodes = False
    file_format = AOTI
    references = {"aoti": "AOTInductor"}
    formats = (*InductorBackend.formats, "aoti")

    def check(self, model: Model, precision: str, device: str) -> None:
        if sys.platform == "win32":
            raise Unavailable("aoti does not work on Windows: use WSL, or the backend compile")
        super().check(model, precision, device)

    def build(self, plan: Plan) -> Engine:
        if isinstance(plan.model, AotiModel):
            return AotiEngine(plan, plan.model)
        from torch._inductor import config

        hardware = [platform.machine(), torch.backends.cpu.get_cpu_capability(), torch.get_num_threads()]
        hardware += [] if plan.device == "cpu" else [torch.cuda.get_device_name(plan.device)]
        settings = repr(sorted(config.save_config_portable().items())), os.environ.get("CXX")
        folder = plan.cached("compiling with AOTInductor", lambda folder: _compile(plan, folder), hardware, settings)
        return AotiEngine(plan, AotiModel(folder / "model.pt2", bare=False))


def _compile(plan: Plan, folder: Path) -> None:
    program, signature = export.program(plan)
    seen = probe(plan)
    seen.kernels.fused = True
    obstacle = "it changes its buffers or inputs" if seen.mutates else ""
    if any(str(symbol).startswith("u") for symbol in program.range_constraints):
        obstacle = "a size depends on the data"
    metadata = {
        METADATA_KEY: signature.to_json(),
        "kernels": json.dumps(asdict(seen.kernels)),
        "capture_obstacle": obstacle,
    }
    settings = inductor_settings(plan, mutates=seen.mutates) | {"aot_inductor.metadata": metadata}
    settings["aot_inductor.embed_kernel_binary"] = plan.device != "cpu"  # so that the bare library stands alone
    with export.as_unsupported("AOTInductor"), torch.no_grad(), arithmetic(plan.device, plan.precision):
        torch._inductor.aoti_compile_and_package(
            program, package_path=str(folder / "model.pt2"), inductor_configs=settings
        )
