"""A digest of everything that decides what a model computes: weights, attributes, hooks and the user's code.

A pickle will not do: it names an imported class without its code, and its bytes vary between processes.
"""

import copyreg
import dis
import functools
import importlib.util
import logging
import sys
import types
import uuid
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash

from workbench.core import torch_compat
from workbench.core.cache import file_digest
from workbench.core.installed import PACKAGE, is_user_file

# What Python and cloudpickle record about a class or module, which differs between processes.
_BOOKKEEPING = {"__dict__", "__weakref__", "__slotnames__", "_abc_impl", "__dataclass_fields__", "__firstlineno__"}
_BOOKKEEPING |= {"__dataclass_params__", "__builtins__", "__loader__", "__spec__", "__annotations__", "__doc__"}
_SALTED = "_original_object_hash"  # in a transformers generation config; it differs in every process
_libraries: dict[str, object] = {}  # the entries of `sys.modules` that are known not to be the user's


class _Unreadable(Exception):
    pass


def is_user_module(name: str | None) -> bool:
    """Say whether this is code that its user may be editing, as opposed to an installed library."""
    module = sys.modules.get(name or "")
    if module is None or name == "__main__":
        return True
    file = vars(module).get("__file__")
    if not isinstance(file, str):
        top = str(name).partition(".")[0]
        if top == name and (folders := list(vars(module).get("__path__") or ())):
            return is_user_file(f"{folders[0]}/__init__.py")
        return is_user_module(top) if top != name else top not in sys.stdlib_module_names
    return is_user_file(file)


def user_modules() -> Iterator[tuple[str, types.ModuleType]]:
    """Return the user's loaded modules. A kernel has thousands of others, so each is looked at only once."""
    for name, module in sys.modules.copy().items():
        if _libraries.get(name) is module:
            continue
        if type(module) is types.ModuleType and vars(module).get("__name__") == name and is_user_module(name):
            yield name, module
        else:
            _libraries[name] = module


def patches(cls: type) -> dict[str, types.FunctionType]:
    """Return the methods of a library's class that the user has replaced with their own."""
    methods = {name: value for name, value in vars(cls).items() if isinstance(value, types.FunctionType)}
    return {name: value for name, value in methods.items() if is_user_module(value.__globals__.get("__name__"))}


def _codes(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _codes(constant)


def used_globals(function: types.FunctionType) -> dict[str, Any]:
    instructions = (step for code in _codes(function.__code__) for step in dis.get_instructions(code))
    names = {step.argval for step in instructions if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
    return {name: function.__globals__[name] for name in sorted(names) if name in function.__globals__}


def closure(function: types.FunctionType) -> dict[str, Any]:
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: cell.cell_contents for name, cell in cells if cell != types.CellType()}


@functools.cache
def _library(name: str) -> str:
    module, package = sys.modules[name], sys.modules.get(name.partition(".")[0])
    file = Path(vars(module).get("__file__") or "")
    source = file_digest(file) if file.suffix == ".py" and file.is_file() else ""
    return f"{name} {getattr(package, '__version__', '')} {source}"


@functools.cache
def own_source() -> str:
    return xxhash.xxh3_128_hexdigest("".join(map(file_digest, sorted(PACKAGE.rglob("*.py")))).encode())


class _Hasher:
    def __init__(self) -> None:
        self.hash = xxhash.xxh3_128()
        self.seen: dict[int, tuple[int, Any]] = {}  # holds each object, so that its id is not reused

    def feed(self, value: Any) -> None:
        if type(value) in (type(None), bool, int, float, complex, str, torch.dtype):
            self.hash.update(f"{value!r};".encode())
        elif type(value) is bytes:
            self.feed(len(value))
            self.hash.update(value)
        elif type(value) in (tuple, list):
            self.feed(f"{type(value).__name__} {len(value)}")
            for item in value:
                self.feed(item)
        elif id(value) in self.seen:
            self.feed(f"again {self.seen[id(value)][0]}")
        else:
            self.seen[id(value)] = len(self.seen), value
            self.feed(self.parts(value))

    def parts(self, value: Any) -> Any:
        if hasattr(type(value), "__content__"):  # saved calibrations hold fingerprints, so these class names must stay
            return type(value).__name__, value.__content__()
        if isinstance(value, torch.Tensor) and type(value) in (torch.Tensor, torch.nn.Parameter):
            dense = value.detach().cpu().to_dense()
            flat = dense.resolve_conj().resolve_neg().flatten().contiguous()
            data = flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy()
            return value.dtype, tuple(value.shape), dense.stride(), xxhash.xxh3_128_digest(data)  # type: ignore[arg-type]
        if type(value) is np.ndarray and not value.dtype.hasobject:
            return str(value.dtype), value.shape, value.tobytes()
        if type(value) is dict:
            return "dict", [item for item in value.items() if type(item[0]) is not str or item[0] != _SALTED]
        if type(value) in (set, frozenset):
            return "set", sorted(value, key=repr)
        if isinstance(value, logging.Logger | torch_compat.operator_types()):
            if not isinstance(value, logging.Logger) and not str(value).startswith("aten."):
                raise _Unreadable  # a custom operator's code is out of sight
            return str(value)
        if isinstance(value, torch.jit.ScriptModule | torch.jit.ScriptFunction):
            return str(value.inlined_graph), value.save_to_buffer(_extra_files={})
        if isinstance(value, types.ModuleType):
            return self.namespace(value) if is_user_module(value.__name__) else _library(value.__name__)
        if isinstance(value, type):
            if is_user_module(value.__module__):
                return value.__qualname__, value.__bases__, self.namespace(value)
            return value.__qualname__, _library(value.__module__), patches(value), value.__bases__
        if isinstance(value, types.FunctionType):
            return self.function(value)
        if isinstance(value, types.CodeType):
            return value.co_code, value.co_consts, value.co_names, value.co_varnames, value.co_exceptiontable
        if isinstance(value, staticmethod | classmethod):
            return type(value).__name__, value.__func__
        if isinstance(value, property):
            return value.fget, value.fset
        if isinstance(value, functools.cached_property):
            return value.func
        if isinstance(value, functools._lru_cache_wrapper):
            return value.__wrapped__
        if isinstance(value, types.MemberDescriptorType | types.GetSetDescriptorType):
            return value.__name__
        if isinstance(value, weakref.ref):
            return value()
        if isinstance(value, torch.nn.Module):
            return type(value), vars(value)
        reducer = copyreg.dispatch_table.get(type(value))  # type: ignore[attr-defined]
        reduced = reducer(value) if reducer else value.__reduce_ex__(4)
        return reduced if isinstance(reduced, str) else [list(x) if isinstance(x, Iterator) else x for x in reduced]

    def namespace(self, owner: Any) -> list[tuple[str, Any]]:
        return sorted((name, value) for name, value in vars(owner).items() if name not in _BOOKKEEPING)

    def function(self, function: types.FunctionType) -> Any:
        captured = function.__code__, function.__defaults__, function.__kwdefaults__, closure(function)
        if not is_user_module(home := function.__globals__.get("__name__")):
            return (
                _library(home),
                function.__qualname__,
                captured[3] if "<locals>" in function.__code__.co_qualname else (),
            )
        for code in _codes(function.__code__):
            for step in dis.get_instructions(code):
                if step.opname == "IMPORT_NAME":  # the user's own code, imported only when the function runs
                    spec = importlib.util.find_spec(step.argval.partition(".")[0])
                    if spec is None or spec.origin is None or is_user_file(spec.origin):
                        raise _Unreadable
        return captured, used_globals(function), vars(function)


def known_fingerprint(*values: Any) -> str | None:
    """Return a digest that is equal for equal content in any process, or None if some content cannot be read."""
    hasher = _Hasher()
    try:
        hasher.feed(values)
    except Exception:
        return None
    return hasher.hash.hexdigest()


def fingerprint(*values: Any) -> str:
    """Return a digest for a cache key. Content that cannot be read gets one that never recurs."""
    return known_fingerprint(*values) or uuid.uuid4().hex
