"""The backends, by name."""

import functools
from dataclasses import replace
from pathlib import Path
from typing import Any

from workbench.backends.base import Backend
from workbench.backends.llamacpp.backend import LlamaCpp
from workbench.backends.onnxruntime.backend import OnnxRuntime
from workbench.backends.onnxruntime.tensorrt import TensorRt
from workbench.backends.openvino.backend import OpenVino
from workbench.backends.pytorch.aoti import Aoti
from workbench.backends.pytorch.compile import Compile
from workbench.backends.pytorch.eager import Eager
from workbench.backends.pytorch.torchscript import TorchScript
from workbench.core.errors import Unavailable, Unsupported, WorkbenchError, unknown
from workbench.core.file_formats import FileFormat
from workbench.core.precisions import AS_IS, FP32, FP64, precision_of
from workbench.loaders.model import Model

BUILT_IN = {
    x.name: x for x in (Eager(), TorchScript(), Compile(), Aoti(), OnnxRuntime(), OpenVino(), TensorRt(), LlamaCpp())
}
BACKENDS: dict[str, Backend] = dict(BUILT_IN)


def register_backend(backend: Backend | type[Backend]) -> Any:
    """Add a backend, or replace one of the same name. It also works as a class decorator."""
    instance = backend() if isinstance(backend, type) else backend
    if not isinstance(instance, Backend) or not instance.name:
        raise WorkbenchError("A backend is a subclass of wb.Backend with a name and a build(plan) method.")
    BACKENDS[instance.name.lower()] = instance
    return backend


def find(name: str) -> Backend:
    try:
        return BACKENDS[str(name).strip().lower()]
    except KeyError:
        raise unknown("backend", name, BACKENDS) from None


def file_formats() -> list[FileFormat]:
    """Return the backends' formats, the latest first, since a new format may refine an older one."""
    owners: dict[FileFormat, Backend] = {}
    for backend in (*BUILT_IN.values(), *BACKENDS.values()):
        if backend.file_format:
            owners.setdefault(backend.file_format, backend)
    return [replace(known, read=functools.partial(_read, owner)) for known, owner in reversed(owners.items())]


def _read(backend: Backend, path: Path) -> Model:
    """The model carries its backend, because a worker's registry has only the built-in ones."""
    assert backend.file_format
    model = backend.file_format.read(path)
    if not any(model.kind in built_in.references for built_in in BUILT_IN.values()):
        model.read_by = backend
    return model


def native(model: Model) -> Backend:
    """Return the backend that runs the model as it is. Replacing a built-in backend does not change a reference."""
    return model.read_by or next(x for x in BUILT_IN.values() if model.kind in x.references)


def reference_for(model: Model, device: str) -> tuple[Backend, str, dict[str, bool], str]:
    """Return the backend, device and options of a model's reference, and its name."""
    backend = native(model)
    device = device if "cuda" in backend.devices else "cpu"
    device = model.device or backend.reference_device or device
    options = {switch.name: False for switch in backend.switches}
    return backend, device, options, backend.references.get(model.kind, backend.name)


def conversion(backend: Backend, model: Model, precision: str) -> str:
    """Return the precision to build at: as_is for a file that is asked for at fp32, or at the one it was saved at."""
    if precision_of(precision) is AS_IS and not model.is_engine:
        return FP32.name
    as_saved = precision == model.stored_at and (model.has_editable_graph or backend.name == native(model).name)
    return AS_IS.name if model.is_engine and (as_saved or precision_of(precision) is FP32) else precision


def as_declared(backend: Backend, precision: str) -> str:
    """Return fp32 for as_is or fp64, if the backend does not list them. A user's own backend seldom does."""
    return FP32.name if precision_of(precision) in (AS_IS, FP64) and precision not in backend.precisions else precision


def require(backend: Backend, model: Model, precision: str, device: str, decoding: bool = False) -> None:
    if decoding and not backend.decodes:
        able = ", ".join(name for name, other in BACKENDS.items() if other.decodes)
        raise Unsupported(f"{backend.name} does not decode with a cache; {able} do")
    if backend.only_decodes and not decoding:
        raise Unsupported(f"{backend.name} only continues prompts: make them with wb.inputs.prompts")
    if decoding and precision_of(precision).calibrated:
        raise Unsupported("decoding has no fixed ranges of activations: try int8_weights, or int8")
    is_saved_engine = not (model.is_python or model.is_language_file)
    if decoding and is_saved_engine and precision_of(conversion(backend, model, precision)).converts:
        raise Unsupported(f"this engine decodes as it was saved, at {model.stored_at}")
    backend.check(model, as_declared(backend, conversion(backend, model, precision)), device)


def obstacle(
    backend: Backend, model: Model, precision: str, device: str, decoding: bool = False
) -> Unavailable | Unsupported | None:
    """Return why this cannot be tried, if that is known without building."""
    try:
        require(backend, model, precision, device, decoding)
    except (Unavailable, Unsupported) as error:
        return error
    return None


def checked_options(backends: list[Backend], options: dict[str, bool] | None) -> dict[str, bool]:
    known = {name: None for backend in backends for name in backend.option_names}
    for name in options or ():
        if name not in known:
            raise unknown("option", name, known or ["(none for this backend)"])
    return dict(options or {})
