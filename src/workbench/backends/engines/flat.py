"""An engine around a runtime that takes and returns a flat list of tensors."""

import abc
from typing import Any

import numpy as np
import torch

from workbench.backends.engines.engine import Engine, form_of
from workbench.core import trees
from workbench.core.arithmetic import FLOAT_FORMATS
from workbench.core.errors import Unsupported, WorkbenchError, one_line
from workbench.core.signature import Signature, Spec, bind
from workbench.recipes.plan import Plan


class FlatEngine(Engine):
    """An engine whose runtime takes and returns a list of contiguous tensors, and may not check them."""

    is_wrapped = True
    _strided = False  # the runtime reads any layout
    _takes_optional = False  # `_run` may get the optional inputs too, after the others

    def __init__(self, plan: Plan, signature: Signature) -> None:
        super().__init__(plan)
        self.signature = signature
        self._specs = signature.specs
        # The form of a call that passed its checks; and each input's path, its place, and whether it fits as it is.
        self._known: tuple[Any, list[tuple[str, int, bool]]] = None, []

    @abc.abstractmethod
    def _run(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]: ...

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        self.last_call = args, kwargs
        tensors = self._ready(args, kwargs)
        try:
            outputs = self._run(tensors)
        except Exception as error:
            self._raise_clearer(error, tensors)
            raise
        return self.signature.unflatten(outputs)

    def _float_type(self, path: str) -> torch.dtype | None:
        dtype = (self._specs.get(path) or self.signature.optional.get(path, Spec())).dtype
        return dtype if dtype in FLOAT_FORMATS else None

    def _raise_clearer(self, error: Exception, tensors: list[torch.Tensor]) -> None:
        """Raise a clearer error than the runtime's."""
        if not isinstance(error, WorkbenchError):
            raise WorkbenchError(f"{self.backend} could not run these inputs: {one_line(error)}") from error

    def _ready(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[torch.Tensor]:
        self.copied, found = [*self.always_copied], list[torch.Tensor]()
        form, (known, route) = form_of(args, kwargs, found), self._known
        if form == known:  # a call can be shorter than the checks below, so they are not repeated
            return [found[index] if as_is else self._converted(path, found[index]) for path, index, as_is in route]
        given = self.signature.flatten(bind(self.signature.names, args, kwargs))
        if len(given) > len(self._specs) and not self._takes_optional:
            name = next(path for path in self.signature.optional if given[path] is not None)
            raise Unsupported(f"{self.backend} builds the default of {name!r} in, so that input cannot be given")
        ready = {path: self._converted(path, value) for path, value in given.items()}
        self.signature.check(ready)
        places = {id(tensor): index for index, tensor in enumerate(found)}
        if len(places) == len(found) and all(id(value) in places for value in given.values()):
            self._known = form, [(path, places[id(value)], value is ready[path]) for path, value in given.items()]
        return list(ready.values())

    def _converted(self, path: str, value: Any) -> Any:
        spec = self._specs.get(path) or self.signature.optional[path]
        dtype = spec.dtype
        if spec.text:
            return trees.from_numpy(value)
        if isinstance(value, np.ndarray | np.generic):
            value = trees.as_tensor(value)
            convertible = value.dtype in (torch.float32, torch.float64) and dtype in FLOAT_FORMATS
        elif isinstance(value, torch.Tensor):
            convertible = value.dtype == torch.float32 and dtype in (torch.float16, torch.bfloat16)
        else:
            return value
        tensor = value.to(self._place, dtype if convertible else None)
        tensor = tensor if self._strided else tensor.contiguous()
        if tensor is not value and not self.always_copied:
            self.copied.append(path)
        return tensor.detach() if tensor.requires_grad else tensor
