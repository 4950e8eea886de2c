"""What the user has changed in torch and in model libraries: replaced functions, and hooks on every module.

They decide what a model computes without being part of it, so builds depend on them and workers must get them.
"""

import functools
import importlib
import sys
import types
from collections.abc import Iterator
from typing import Any

import torch

from workbench.core.fingerprint import user_modules
from workbench.core.torch_compat import GLOBAL_HOOKS

Patch = tuple[str, str, Any]  # where (a module's name, or "torch:Tensor"), the attribute, and its value

_OPERATORS = ("torch", "torch:Tensor", "torch.nn.functional", "torch.linalg", "torch.special", "torch.fft")
_HOOKS_HOME = "torch.nn.modules.module"
_applied: list[Patch] = []  # in a worker, where the user's modules are not loaded and so cannot be told apart


def library_patches() -> list[Patch]:
    if _applied:
        return _applied
    hooks = ((name, getattr(_find(_HOOKS_HOME), name, None)) for name in GLOBAL_HOOKS)
    found: list[Patch] = [(_HOOKS_HOME, name, registered) for name, registered in hooks if registered]
    homes = {kind.__module__ for kind in _subclasses(torch.nn.Module)} & sys.modules.keys()
    users = {name for name, _ in user_modules()}
    for place in (*_OPERATORS, *sorted(homes - users - {*_OPERATORS})):
        for name, value in list(vars(_find(place)).items()):
            if (callable(value) and home_of(value) in users) or (place in _OPERATORS and _is_alias(name, value)):
                found.append((place, name, value))
    return found


def apply(patches: list[Patch]) -> None:
    for place, name, value in patches:
        setattr(_find(place), name, value)
    _applied.extend(patches)


def any_applied() -> bool:
    return bool(_applied)


def _find(place: str) -> Any:
    module, _, kind = place.partition(":")
    found = sys.modules.get(module) or importlib.import_module(module)
    return getattr(found, kind) if kind else found


def _subclasses(kind: Any) -> Iterator[type]:
    for child in kind.__subclasses__():
        yield child
        yield from _subclasses(child)


def home_of(value: Any) -> Any:
    """Return the name of the module that a callable's code is from."""
    kind = type(value)
    if kind is types.FunctionType:
        return value.__globals__.get("__name__")
    if kind in (types.MethodType, functools.partial):
        return home_of(value.__func__ if kind is types.MethodType else value.func)
    return (value if issubclass(kind, type) else kind).__module__


def _is_alias(name: str, value: Any) -> bool:
    """Say whether a name now stands for another library function, as after `F.gelu = torch.tanh` or a `partial`."""
    if name.startswith("_"):
        return False
    if type(value) not in (types.FunctionType, types.BuiltinFunctionType):
        return type(value) is functools.partial or issubclass(type(value), torch.nn.Module)
    own = value.__name__
    return own.lstrip("_") != name and any(vars(home).get(own) is value for home in (torch, torch.nn.functional))
