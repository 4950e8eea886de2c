"""A built model, called like the model itself."""

import abc
import functools
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from workbench.backends.engines import torch_trace
from workbench.backends.engines.profiling import KernelTime, MakeCall
from workbench.backends.engines.serving import Serving, unsaved_torch_settings
from workbench.core import files, late, progress, trees
from workbench.core.arithmetic import FLOAT_FORMATS, plain_torch
from workbench.core.errors import InputError, Unsupported, WorkbenchError
from workbench.core.file_formats import FileFormat
from workbench.core.recipe import Recipe
from workbench.core.signature import Inputs, Spec, bind
from workbench.core.strings import Strings
from workbench.loaders.torchscript import TORCHSCRIPT
from workbench.recipes.plan import Plan
from workbench.reports.ran_as import RanAs


class Engine(abc.ABC):
    """An engine takes host or device tensors, or arrays, in any layout. Outputs stay on the engine's device."""

    optimises_itself = False  # the runtime rewrites itself during the first few calls
    on_torch_threads = True  # false if the runtime has its own pool of threads
    file_format: FileFormat | None = None  # the format that the engine is saved in
    is_wrapped = False  # the model was traced inside a wrapper, whose name starts each layer's path
    always_copied: tuple[str, ...] = ()  # the inputs of a CUDA graph, which reads only its own buffers
    untimed = ""  # why its speed would say nothing about the precision that it stands for
    _twin: "Engine | None" = None

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.backend = ""
        self.precision, self.device, self.notes = plan.runs_at, plan.device, plan.log.notes
        self.copied: list[str] = []  # the arguments that the last call had to copy
        self.log = ""
        self._place = torch.empty(0, device=plan.device).device
        self.last_call: Any = None  # the arguments of the last call
        self.threads = torch.get_num_threads()
        self.built_for: tuple[Recipe, Any, dict[str, Any]] | None = None  # `build`'s precision, inputs and settings

    def __repr__(self) -> str:
        return f"<Engine: {self.plan.model.name} on {self.backend}, {self.precision}, {self.device}>"

    @abc.abstractmethod
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any: ...

    @abc.abstractmethod
    def observe(self, inputs: Inputs) -> RanAs: ...

    def weight_bytes(self) -> int | None:
        """Return the size of the weights as the runtime holds them, if that is known."""
        return None

    @property
    def size_mb(self) -> float | None:
        """The size of the weights in megabytes, if that is known."""
        return None if (size := self.weight_bytes()) is None else size / 1e6

    def unload(self) -> None:
        """Free the runtime's copy of the model, where `observe` makes one of its own. It cannot be called again."""
        return

    def simulation(self) -> "Engine | None":
        """Return an engine that rounds to the half types which this CPU does not compute in, or None if it does.

        Raise `Unsupported` if a simulation is needed and cannot be made.
        """
        return None

    def repeatable(self) -> "Engine":
        """Return the engine whose outputs are judged: this one, or its twin that has the reference's random draws."""
        if self.plan.model.fixes_draws and self._twin is None:
            self._twin = self._with_fixed_draws()
        return self._twin or self

    def _with_fixed_draws(self) -> "Engine":
        raise Unsupported(f"the model is random, and this {self.backend} engine cannot be given the reference's draws")

    def simulated_as(self, real: RanAs, precision: str) -> RanAs:
        """Return what the real engine ran as, with the formats that this one simulates for it."""
        return real

    def _float_type(self, path: str) -> torch.dtype | None:
        return self.plan.float_type(path)

    def input_type(self, path: str, given: torch.Tensor) -> torch.dtype:
        return given.dtype in FLOAT_FORMATS and self._float_type(path) or given.dtype

    def prepared_inputs(self, inputs: Inputs) -> Inputs:
        """Return a copy in the engine's float type and on its device, with the strides that the user gave."""

        def place(path: str, leaf: Any) -> Any:
            if not isinstance(leaf, torch.Tensor):
                return leaf
            return trees.clone(leaf, self._place).to(self.input_type(path, leaf))

        return trees.map_leaves(place, inputs)

    def write_file(self, path: Path) -> None:
        raise Unsupported(f"A {self.backend} engine cannot be saved.")

    def serving(self) -> Serving:
        raise Unsupported(f"A {self.backend} engine cannot be bundled.")

    def unsaved_settings(self) -> list[str]:
        """Return advice on each setting that the verdict depends on, and that the engine's file cannot hold."""
        return unsaved_torch_settings(self.plan)

    def kernel_times(self, make_call: MakeCall, calls: int) -> list[KernelTime]:
        """Time every kernel in so many calls. The engine may be slower afterwards."""
        script, flat = self.file_format is TORCHSCRIPT, self.plan.model.flat or self.is_wrapped
        torch_trace.label_layers(getattr(self, "function", None), flat=flat)
        return torch_trace.kernel_times(make_call, calls, self.device, script=script, flat=flat)

    @functools.cached_property
    def ran_as(self) -> RanAs:
        """The provider, device and number format, as observed in a run of their own."""
        if self.plan.inputs:
            inputs = min(self.plan.inputs, key=_size)
        elif self.last_call:
            args, kwargs = self.last_call
            inputs = bind(self.plan.model.positional_names(len(args)), args, kwargs)
        else:
            raise WorkbenchError("A loaded engine has no example inputs: call it once before asking what it ran as.")
        with progress.captured() as log, plain_torch(self.device):
            seen = self.observe(inputs)
        self.log += log.getvalue()
        return seen

    def save(self, path: files.PathLike) -> Path:
        """Write the runtime's own format; `wb.load_engine` reads it back. It warns of settings that are not in it."""
        if warning := self.write(path):
            warnings.warn(warning, stacklevel=2)
        return files.existing(path)

    def write(self, path: files.PathLike, made_from: Sequence[str] = ()) -> str:
        """Save the engine, and return any warning.

        It replaces neither the model's own files nor those in `made_from`.
        """
        if self.file_format:
            self.file_format.check_name(Path(path))
        made_from = [*made_from, *self.plan.model.source_files()]
        with files.writing(path, made_from) as draft, progress.captured(), plain_torch(self.device):
            self.write_file(draft)
        advice = " and ".join(self.unsaved_settings())
        return advice and (
            f"{Path(path).name} cannot make its runtime use {self.precision} as the workbench does. "
            f"Where you serve it, {advice}. save_bundle writes these settings, and a script that checks them."
        )

    def save_bundle(self, folder: files.PathLike, **settings: Any) -> Path:
        """Check the engine, and write it with its settings, preprocessing, test vectors and a `check.py`.

        It takes `compare`'s arguments, such as `tolerance` or `task`. A loaded engine also needs `inputs`.
        """
        return late.bundle_engine(self, folder, **settings)

    def run_into(self, out: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Write the outputs into `out`: tensors or arrays of any strides, nested like the outputs."""
        results = trees.tensors(self(*args, **kwargs), "out")
        targets = [leaf for leaf in trees.leaves(out).values() if leaf is not None]
        if len(targets) != len(results):
            raise InputError(f"out holds {len(targets)} buffers, but the model has {len(results)} outputs.")
        if trees.leaves(out, "out").keys() == results.keys():
            targets = [trees.leaves(out, "out")[path] for path in results]
        pairs = [
            (_writable(target, path, results[path]), results[path])
            for target, path in zip(targets, results, strict=True)
        ]
        written = {target.untyped_storage().data_ptr() for target, _ in pairs}
        pairs = [(target, x.clone() if x.untyped_storage().data_ptr() in written else x) for target, x in pairs]
        with torch.no_grad():
            for target, result in pairs:
                target.copy_(result)
        self.copied += results
        return out


def still_cached(path: Path) -> Path:
    if not path.exists():
        raise WorkbenchError(f"This engine's file, {path}, is gone. If the cache was cleared, build it again.")
    return path


def _size(inputs: Inputs) -> float:
    sizes = [tensor.numel() for tensor in trees.tensors(inputs).values()]
    return sum(sizes) if all(sizes) else float("inf")


def _writable(target: Any, path: str, result: torch.Tensor) -> torch.Tensor:
    tensor = trees.as_tensor(target) if isinstance(target, np.ndarray) else target
    copied = isinstance(target, np.ndarray) and target.size and tensor.data_ptr() != target.ctypes.data
    if copied or not isinstance(tensor, torch.Tensor):
        raise InputError(f"{path} must be a tensor, or a writable array with positive strides.")
    if tensor.shape != result.shape or not torch.can_cast(result.dtype, tensor.dtype):
        raise InputError(f"{path} is {Spec.of(tensor)}, but the output is {Spec.of(result)}.")
    reach = 0
    for stride, size in sorted(
        (stride, size) for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1
    ):
        if stride <= reach and tensor.numel():
            raise InputError(
                f"{path} has strides {tensor.stride()}, so its elements overlap and cannot all be written."
            )
        reach += stride * (size - 1)
    return tensor


def form_of(args: tuple[Any, ...], kwargs: dict[str, Any], found: list[torch.Tensor]) -> Any:
    """Return all that the checks on a call look at. Its tensors are added to `found`."""
    return _form(args, found), _form(kwargs, found) if kwargs else None


def _form(value: Any, found: list[torch.Tensor]) -> Any:
    kind = type(value)
    if kind is torch.Tensor and value.layout is torch.strided and not value.is_nested:
        found.append(value)
        return value.shape, value.stride(), value.dtype, value.device, value.requires_grad
    if kind is Strings:
        found.append(value)
        return kind, value.shape
    if kind in (tuple, list):
        return [_form(item, found) for item in value]
    if kind is dict:
        return tuple(value), [_form(item, found) for item in value.values()]
    return (kind, value) if kind in (type(None), bool, int, float, str) else object()


Runner = Callable[[list[torch.Tensor]], list[torch.Tensor]]
