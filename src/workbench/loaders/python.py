"""Models that are Python objects: an nn.Module, a function, or `file.py:function`."""

import copy
import functools
import importlib.util
import inspect
import sys
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from workbench.core import cache, snapshot, trees
from workbench.core.codes import Code, Note
from workbench.core.errors import WorkbenchError, one_line
from workbench.core.fingerprint import closure, is_user_module, used_globals
from workbench.core.precisions import FP32, float_precision
from workbench.loaders import source_modules
from workbench.loaders.model import Model
from workbench.loaders.past_original import FileInterface
from workbench.loaders.source_reads import Stamps
from workbench.loaders.tasks import task_and_classes


class TorchModel(Model):
    """This model refers to the user's live object, so that later edits count; it is copied before anything runs."""

    kind = "torch"
    description = "a torch model"
    is_python = has_torch_module = True

    def __init__(self, source: Callable[..., Any], name: str | None = None) -> None:
        if type(source).__name__ == "OptimizedModule":
            source = source._orig_mod  # type: ignore[attr-defined]
        super().__init__(name or getattr(source, "__name__", type(source).__name__))
        self.source = source
        config: Any = getattr(source, "config", None)
        self.from_transformers = hasattr(config, "id2label") and hasattr(config, "to_dict")
        if self.from_transformers:
            self.checkpoint_precision = (float_precision(getattr(source, "dtype", None)) or FP32).name
            self.task, self.class_names = task_and_classes(
                config.to_dict() | {"architectures": [type(source).__name__]}
            )
        try:
            parameters = inspect.signature(source.forward if isinstance(source, nn.Module) else source).parameters
        except ValueError:  # written in C
            self.variadic = "input"
            return
        for parameter in parameters.values():
            if parameter.default is not parameter.empty:
                self.defaults[parameter.name] = parameter.default
            if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD):
                self.names.append(parameter.name)
            elif parameter.kind == parameter.VAR_POSITIONAL:
                self.variadic = parameter.name

    def __content__(self) -> Any:
        return self.source

    def module(self, device: str = "cpu") -> nn.Module:
        """A large transformers model never writes to its weights. A worker uses them where they are mapped."""
        if self.from_transformers and self.is_large:
            module = snapshot.duplicate(self.source, device, lambda x: x.to(device, copy=not cache.scratch_root))
        else:
            module = _as_module(snapshot.duplicate(self.source, device))
        if self.past:
            FileInterface(module, self.past)
        return module

    def beside(self, model: Model) -> tuple[Model, Model]:
        """Beside a file that takes past keys and values, a language model learns to take them in the same form."""
        if not (model.past and model.is_language_file and hasattr(self.source, "generation_config")):
            return model, self
        original = copy.copy(self)
        original.past, original.names, original.by_position = model.past, list(model.past.inputs), 0
        return model, original

    def size(self) -> int:
        return sum(parameter.numel() * parameter.itemsize for parameter in _as_module(self.source).parameters())

    @property
    def training(self) -> bool:  # type: ignore[override]
        return any(module.training for module in _as_module(self.source).modules())

    def notes(self) -> list[str]:
        mode = "The model is in train mode, and was left so. Call model.eval() if it is meant for inference."
        return [*super().notes(), Note(mode, Code.TRAIN_MODE)] if self.training else super().notes()


def _as_module(source: Callable[..., Any]) -> nn.Module:
    return source if isinstance(source, nn.Module) else FunctionModule(source)


class FunctionModule(nn.Module):
    """A function as a module: the modules and tensors that it refers to follow `.to(...)`."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.training = False
        self.function = function
        self.functions: list[types.FunctionType] = []
        self._adopt("self", function)

    def _adopt(self, name: str, value: Any) -> None:
        if isinstance(value, nn.Module):
            if not any(value is child for child in self.children()):
                self.add_module(f"{name}_" if hasattr(self, name) else name, value)
        elif isinstance(value, types.MethodType):
            self._adopt(name, value.__self__)
        elif isinstance(value, functools.partial):
            self._adopt(name, (value.func, value.args, value.keywords))
        elif isinstance(value, list | tuple | dict):
            for index, item in enumerate(value.values() if isinstance(value, dict) else value):
                self._adopt(f"{name}_{index}", item)
        elif isinstance(value, types.FunctionType) and is_user_module(value.__module__) and value not in self.functions:
            self.functions.append(value)
            for inner_name, inner in (closure(value) | used_globals(value)).items():
                self._adopt(inner_name, inner)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> "FunctionModule":
        for function in self.functions:
            for value in (closure(function) | used_globals(function)).values():
                if isinstance(value, torch.Tensor | list | tuple | dict):
                    for tensor in trees.tensors(value).values():
                        tensor.data = fn(tensor.data)
        return super()._apply(fn, recurse)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


def from_source_file(path: Path, name: str) -> tuple[Any, Any, Stamps]:
    """Return the model called `name` in a Python file, its example inputs if it has any, and the files that it came
    from.

    A function without arguments, or a class, is called: it returns the model, or the model and its inputs.
    """
    spec = importlib.util.spec_from_file_location(f"_workbench_source_{path.stem.replace('.', '_')}", path)
    assert spec is not None
    sys.modules.pop(spec.name, None)
    try:
        with source_modules.as_on_disk(path, spec.name) as stamps, torch.random.fork_rng(devices=[]):
            sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
            # Not the import machinery, whose bytecode cache misses an edit made within the same second.
            exec(compile(path.read_bytes(), str(path), "exec"), vars(module))
            if not hasattr(module, name):
                defined = [key for key, value in vars(module).items() if getattr(value, "__module__", "") == spec.name]
                raise WorkbenchError(f"{path.name} has no {name!r}. It defines: {', '.join(defined) or 'nothing'}.")
            found = getattr(module, name)
            if isinstance(found, type) or (isinstance(found, types.FunctionType) and not _needs_arguments(found)):
                found = found()
    except WorkbenchError:
        raise
    except (Exception, SystemExit) as error:
        raise WorkbenchError(f"{path.name}:{name} raised {one_line(error)}") from error
    model, example = found if isinstance(found, tuple) and len(found) == 2 else (found, None)
    return model, example, stamps


def _needs_arguments(function: Callable[..., Any]) -> bool:
    parameters = inspect.signature(function).parameters.values()
    return any(p.default is p.empty and p.kind != p.VAR_KEYWORD for p in parameters)
