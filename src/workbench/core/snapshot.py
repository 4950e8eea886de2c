"""Copies of models and data, within this process and for other processes.

Workers receive a copy of the user's code as it is in memory. If they imported it, they would run what is on disk,
which differs after an edit, a patch or a changed global.
"""

import copy
import copyreg
import functools
import importlib
import io
import marshal
import os
import pickle
import threading
import types
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import cloudpickle
import torch
from torch.utils.weak import WeakTensorKeyDictionary

from workbench.core import cache, disk_space, files
from workbench.core.disk_list import DiskList
from workbench.core.errors import WorkbenchError, one_line
from workbench.core.fingerprint import is_user_module, patches, user_modules
from workbench.core.torch_compat import jit_load, operator_path, operator_types, without_checksums
from workbench.core.transformers_compat import reduce_transformers

_being_read: ContextVar[Path] = ContextVar("snapshot")
_registry_lock = threading.Lock()
_from_gpu = WeakTensorKeyDictionary()  # copies, perhaps on the CPU, of tensors that the user had on a GPU
_SHARED = (type, types.ModuleType, torch.library.CustomOpDef, io.IOBase, threading.local)
_LOCKS = {type(make()): make for make in (threading.Lock, threading.RLock)}  # a copy gets a new one


def _load_script(data: bytes) -> Any:
    return jit_load(io.BytesIO(data), map_location="cpu")


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, types.CodeType):  # cloudpickle would drop the file's name, which explanations cite
            return marshal.loads, (marshal.dumps(value),)
        if (path := operator_path(value)) is not None:
            return functools.reduce, (getattr, path, torch)
        if _poses_as_a_library_function(value):
            return self._dynamic_function_reduce(value)
        if isinstance(value, torch.jit.ScriptModule | torch.jit.ScriptFunction):
            return _load_script, (value.save_to_buffer(_extra_files={}),)
        if isinstance(value, torch.nn.Module) and torch.nn.utils.parametrize.is_parametrized(value):
            return copyreg.__newobj__, (type(value),), vars(value)  # type: ignore[attr-defined]
        if type(value) in _LOCKS:
            return _LOCKS[type(value)], ()
        if _has_lost_its_slots(value):
            return copyreg.__newobj__, (type(value),), (None, vars(value))  # type: ignore[attr-defined]
        return reduce_transformers(value) or super().reducer_override(value)


def _poses_as_a_library_function(value: Any) -> bool:
    """A patch made with `functools.wraps` has the original's name, by which a worker would find the original."""
    if type(value) is not types.FunctionType or not hasattr(value, "__wrapped__"):
        return False
    return is_user_module(value.__globals__.get("__name__")) and not is_user_module(value.__module__)


def _has_lost_its_slots(value: Any) -> bool:
    """cloudpickle rebuilds a class without its slots, and the original class cannot take such an instance's dict."""
    kind = type(value)
    plain = not hasattr(kind, "__setstate__") and bool(vars(kind).get("__slots__"))
    return plain and is_user_module(kind.__module__) and hasattr(value, "__dict__")


def _note_gpu_origin(tensor: torch.Tensor) -> None:
    _from_gpu[tensor] = True


def duplicate(
    value: Any, device: str | None = None, weights: Callable[[torch.Tensor], torch.Tensor] | None = None
) -> Any:
    """Make a deep copy that, unlike `copy.deepcopy`, also copies what the user's functions close over.

    Tensors that the user had on a GPU go to `device`. `Module.to` would miss those that are not registered.
    `weights` copies each parameter's data in its own way.
    """
    kept: list[Any] = []
    memo: dict[int, Any] = {}
    shared = _SHARED, operator_types()

    def copied(tensor: torch.Tensor) -> torch.Tensor:
        if weights and type(tensor) is torch.nn.Parameter:
            if id(tensor) not in memo:
                memo[id(tensor)] = torch.nn.Parameter(weights(tensor.detach()), tensor.requires_grad)
            return memo[id(tensor)]
        tensor_copy = copy.deepcopy(tensor, memo) if tensor.is_leaf else tensor.detach().clone()
        if tensor.is_cuda or tensor in _from_gpu:
            _note_gpu_origin(tensor_copy)
            if device and type(tensor_copy) in (torch.Tensor, torch.nn.Parameter):
                tensor_copy.data = tensor_copy.data.to(device)
        return tensor_copy

    class CopyingPickler(_Pickler):
        def persistent_id(self, item: Any) -> int | None:
            if isinstance(item, torch.Tensor):
                kept.append(copied(item))
            elif isinstance(item, torch.fx.GraphModule):
                kept.append(copy.deepcopy(item, memo))
            elif isinstance(item, shared):
                kept.append(item)
            else:
                return None
            return len(kept) - 1

    class Reader(pickle.Unpickler):
        def persistent_load(self, index: int) -> Any:
            return kept[index]

    buffer = io.BytesIO()
    try:
        with _user_code_by_value():
            CopyingPickler(buffer).dump(value)
    except Exception as error:
        raise WorkbenchError(f"The model cannot be copied: {one_line(error)}") from error
    duplicated = Reader(io.BytesIO(buffer.getvalue())).load()
    kept.clear()  # the classes above are garbage only the collector can find, and would hold the weights until then
    memo.clear()
    return duplicated


@contextmanager
def _user_code_by_value() -> Iterator[list[str]]:
    """Have cloudpickle write out the user's modules. Yields those that register operators: they must be imported."""
    with _registry_lock:
        already = cloudpickle.list_registry_pickle_by_value()
        registrars = (torch.library.CustomOpDef, torch.library.Library)
        registered, to_import = [], []
        for name, module in user_modules():
            if name != "__main__" and any(type(value) in registrars for value in list(vars(module).values())):
                to_import.append(name)
            elif name not in already:
                cloudpickle.register_pickle_by_value(module)
                registered.append(module)
        try:
            yield to_import
        finally:
            for module in registered:
                cloudpickle.unregister_pickle_by_value(module)


class Snapshot:
    """A value frozen in a temporary folder, with its disk lists. Each `open` gives a fresh copy on the CPU."""

    def __init__(self) -> None:
        self._folder = cache.Scratch()
        self.path = self._folder.path
        self.libraries: set[str] = set()  # what opening it will import
        self.holds_code = True  # if not, the reader imports the user's modules from disk

    @classmethod
    def of(cls, value: Any) -> "Snapshot":
        frozen = cls()
        with disk_space.naming_a_full_folder():
            frozen._write(value)
        return frozen

    def _write(self, value: Any) -> None:
        try:
            with _user_code_by_value() as to_import:
                self.libraries = write(value, self.path, to_import)
        except OSError as error:
            advice = "Set TMPDIR to another disk."
            raise WorkbenchError(f"Cannot write to {self.path.parent}: {error.strerror}. {advice}") from error
        except Exception:  # the code refers to something like an open file, which an import makes anew
            self.holds_code = False
            try:
                self.libraries = write(value, self.path)
            except Exception as error:
                raise WorkbenchError(f"The model or its inputs cannot go to a worker: {one_line(error)}") from error

    def open(self, *, mapped: bool = True) -> Any:
        return read(self.path, mapped=mapped)

    def __getstate__(self) -> tuple[dict[str, bytes], set[str]]:
        return {file.name: file.read_bytes() for file in self.path.iterdir()}, self.libraries

    def __setstate__(self, state: tuple[dict[str, bytes], set[str]]) -> None:
        Snapshot.__init__(self)
        with disk_space.naming_a_full_folder():
            for name, content in state[0].items():
                (self.path / name).write_bytes(content)
        self.libraries = state[1]


class _Call:
    """An object that unpickles as a call, which prepares the reading process for the rest of the file."""

    def __init__(self, *call: Any) -> None:
        self.call = call

    def __reduce__(self) -> tuple[Any, ...]:
        return self.call[0], self.call[1:]


def write(value: Any, folder: Path, to_import: Sequence[str] = ()) -> set[str]:
    """Save `value`, and return the names of the installed modules whose classes it uses."""
    classes: set[type] = set()
    on_gpu: list[torch.Tensor] = []

    class SnapshotPickler(_Pickler):
        def reducer_override(self, item: Any) -> Any:
            if isinstance(item, DiskList):
                os.link(item.path, folder / (name := uuid.uuid4().hex))
                return _open_disk_list, (name, item.offsets)
            if isinstance(item, type):
                classes.update(base for base in item.__mro__ if not is_user_module(base.__module__))
            elif isinstance(item, torch.Tensor) and item.is_cuda:
                on_gpu.append(item)
            return super().reducer_override(item)

    class Afterwards:  # pickled last, when every class and tensor has been seen
        def __reduce__(self) -> tuple[Any, ...]:
            modules = [cls for cls in classes if issubclass(cls, torch.nn.Module)]
            patching = [_Call(setattr, cls, *patch) for cls in modules for patch in patches(cls).items()]
            return list, (patching + [_Call(_note_gpu_origin, tensor) for tensor in on_gpu],)

    pickler: Any = types.SimpleNamespace(Pickler=SnapshotPickler, __name__="cloudpickle")
    imports = [_Call(importlib.import_module, name) for name in to_import]
    with files.for_torch(folder / "value") as file, without_checksums():
        torch.save((imports, value, Afterwards()), file, pickle_module=pickler, pickle_protocol=4)
    return {cls.__module__ for cls in classes}


def read(folder: Path, *, mapped: bool = True) -> Any:
    _being_read.set(folder)
    return torch.load(folder / "value", map_location="cpu", mmap=mapped, weights_only=False)[1]


def _open_disk_list(name: str, offsets: list[int]) -> DiskList:
    return DiskList.from_file(_being_read.get() / name, offsets)
