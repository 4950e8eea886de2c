"""What an engine takes and returns: the bridge between nested Python values and a runtime's flat tensors."""

import collections
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from types import SimpleNamespace
from typing import Any

import torch

from workbench.core import trees
from workbench.core.errors import InputError, Unsupported, WorkbenchError
from workbench.core.precisions import dtype_name
from workbench.core.strings import Strings

Inputs = dict[str, Any]  # the arguments of one call, by name
METADATA_KEY = "workbench_signature"  # where a saved engine keeps its signature
_VERSION = 1
ANY_SIZE = "?"


@dataclass(frozen=True)
class Spec(trees.Leaf):
    """A tensor's type and shape; None is unknown. A string is a dynamic size, equal wherever it recurs."""

    dtype: torch.dtype | None = None
    shape: tuple[int | str, ...] | None = None
    number: bool = False  # a Python number that travels through the runtime as a tensor
    text: bool = False  # an array of strings, which has no dtype

    @classmethod
    def of(cls, tensor: torch.Tensor | Strings) -> "Spec":
        if isinstance(tensor, Strings):
            return cls(shape=tensor.shape, text=True)
        return cls(tensor.dtype, tuple(size if isinstance(size, int) else str(size) for size in tensor.shape))

    def __str__(self) -> str:
        shape = "of any shape" if self.shape is None else f"[{', '.join(map(str, self.shape))}]"
        if self.text:
            return f"string {shape}"
        return f"{dtype_name(self.dtype) if self.dtype else 'a tensor'} {shape}"

    def fits(self, tensor: torch.Tensor | Strings) -> bool:
        if self.text != isinstance(tensor, Strings) or self.dtype not in (None, getattr(tensor, "dtype", None)):
            return False
        if self.shape is None or self.shape == tensor.shape:
            return True
        pairs = zip(self.shape, tensor.shape, strict=False)
        return len(self.shape) == tensor.ndim and all(isinstance(want, str) or want == got for want, got in pairs)


def bind(names: Sequence[str], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Inputs:
    """Name the positional arguments of a call."""
    if len(args) > len(names):
        raise InputError(f"Got {len(args)} inputs, but the model takes {len(names)}: {', '.join(names)}.")
    named = dict(zip(names, args, strict=False))
    if twice := named.keys() & kwargs.keys():
        raise InputError(f"Input {min(twice)!r} was given both by position and by name.")
    return named | dict(kwargs)


@dataclass
class Signature:
    names: list[str]  # of the positional arguments
    inputs: dict[str, Any]  # path -> a Spec, or a constant that is built into the engine
    outputs: Any = None  # nested as the model returns them, with a Spec for each tensor
    precision: str = "fp32"
    bounds: dict[str, tuple[int, int]] = field(default_factory=dict)  # of dynamic sizes
    generic_classes: bool = False  # the model's own output classes were replaced by generic ones
    required: list[str] = field(default_factory=list)  # constants that mean something else when they are left out
    optional: dict[str, Spec] = field(default_factory=dict)  # a file's inputs that a call may leave out

    @property
    def specs(self) -> dict[str, Spec]:
        return {path: spec for path, spec in self.inputs.items() if isinstance(spec, Spec)}

    def describe(self) -> str:
        return ", ".join(f"{path}: {spec}" for path, spec in self.specs.items()) or "no inputs"

    def flatten(self, inputs: Inputs) -> dict[str, Any]:
        """Return the values for `specs`, in order. Their shapes are left to `check`.

        If any optional input is given, they all follow, with None for the others.
        """
        given = trees.leaves(inputs)
        optional = {path: given.pop(path, None) for path in self.optional}
        extra = [path for path, leaf in given.items() if path not in self.inputs and leaf is not None]
        missing = [path for path in self.specs if given.get(path) is None]
        if extra or missing:
            problem = f"There is no input {extra[0]!r}" if extra else f"Input {missing[0]!r} is missing"
            raise InputError(f"{problem}. The model expects {self.describe()}.")
        for path, constant in self.inputs.items():
            if path in self.required and path not in given:
                raise InputError(f"Input {path!r} was left out, but {constant!r} was built in, not its default.")
            value = given.get(path, constant)
            if not isinstance(constant, Spec) and not same_constant(value, constant):
                raise InputError(f"Input {path!r} is {value!r}, but {constant!r} was built in: only tensors can vary.")
        required = {path: given[path] for path in self.specs}
        return required | optional if any(value is not None for value in optional.values()) else required

    def check(self, given: Mapping[str, Any]) -> None:
        sizes: dict[str, tuple[int, str]] = {}
        for path, tensor in given.items():
            if tensor is None and path in self.optional:
                continue
            spec = self.optional.get(path) or self.inputs[path]
            if not isinstance(tensor, torch.Tensor | Strings):
                raise InputError(f"Input {path!r} is a {type(tensor).__name__}, but the model expects {spec}.")
            if not spec.fits(tensor):
                raise InputError(f"Input {path!r} is {Spec.of(tensor)}, but the model expects {spec}.")
            for symbol, size in zip(spec.shape or (), tensor.shape, strict=False):
                if symbol in self.bounds:
                    low, high = self.bounds[symbol]
                    first, where = sizes.setdefault(symbol, (size, path))
                    if size != first or not low <= size <= high:
                        need = f"{first}, as in {where!r}" if size != first else f"from {low} to {high}"
                        raise InputError(
                            f"Input {path!r} is {Spec.of(tensor)}, but in {spec}, {symbol} must be {need}."
                        )

    def unflatten(self, outputs: Iterable[torch.Tensor]) -> Any:
        supply = iter(outputs)
        if isinstance(self.outputs, Spec) and not self.outputs.number:
            return next(supply)

        def fill(_: str, leaf: Any) -> Any:
            if not isinstance(leaf, Spec):
                return leaf
            return next(supply).item() if leaf.number else next(supply)

        return trees.map_leaves(fill, self.outputs)

    def adopt_classes(self, outputs: Any) -> None:
        """Return the model's own output classes again, given an example of them."""
        slots = trees.leaves(self.outputs)

        def adopt(path: str, own: Any) -> Any:
            return own if isinstance(slots[path], str) and slots[path] == repr(own) else slots[path]

        if list(slots) == list(trees.leaves(outputs)):
            self.outputs, self.generic_classes = trees.map_leaves(adopt, outputs), False

    def to_json(self) -> str:
        inputs = {path: _encode(leaf) for path, leaf in self.inputs.items()}
        parts = {"inputs": inputs, "outputs": _encode(self.outputs), "bounds": self.bounds, "required": self.required}
        return json.dumps({"version": _VERSION, "names": self.names, "precision": self.precision} | parts)

    @classmethod
    def from_json(cls, text: str | bytes) -> "Signature":
        data = json.loads(text)
        if data["version"] > _VERSION:
            raise WorkbenchError("This engine was saved by a newer workbench: upgrade to load it.")
        inputs = {path: _decode(leaf) for path, leaf in data["inputs"].items()}
        signature = cls(data["names"], inputs, _decode(data["outputs"]), data["precision"], data["bounds"])
        return replace(
            signature, generic_classes='"class"' in json.dumps(data["outputs"]), required=data.get("required", [])
        )


def same_constant(one: Any, other: Any) -> bool:
    return not any(isinstance(x, torch.Tensor) for x in (one, other)) and _plain(one) == _plain(other)


def _plain(constant: Any) -> Any:
    return constant if isinstance(constant, bool | int | float | str | None) else repr(constant)


def _encode(tree: Any) -> dict[str, Any]:
    if isinstance(tree, Spec) and tree.text:
        return {"strings": tree.shape}
    if isinstance(tree, Spec):
        return {"tensor": [tree.dtype and dtype_name(tree.dtype), tree.shape, tree.number]}
    own_class = {} if type(tree) in (dict, list, tuple) else {"class": type(tree).__name__}
    if isinstance(tree, Mapping):
        if not all(isinstance(key, str | int | float) for key in tree):
            raise Unsupported("an exported model's output can only have strings and numbers as keys")
        return {"dict": [[key, _encode(value)] for key, value in tree.items()]} | own_class
    if hasattr(tree, "_fields"):
        return {"namedtuple": [[key, _encode(value)] for key, value in tree._asdict().items()]} | own_class
    if isinstance(tree, list | tuple):
        return {"list" if isinstance(tree, list) else "tuple": [_encode(value) for value in tree]} | own_class
    if trees.is_record(tree):
        return {"record": [[key, _encode(value)] for key, value in trees.fields(tree).items()]} | own_class
    plain = _plain(tree)
    return {"value": plain} if plain is tree else {"value": plain} | own_class


def _decode(node: dict[str, Any]) -> Any:
    kind, content = next(iter(node.items()))
    if kind == "value":
        return content
    if kind == "strings":
        return Spec(shape=None if content is None else tuple(content), text=True)
    if kind == "tensor":
        dtype, shape, number = content
        return Spec(dtype and getattr(torch, dtype), None if shape is None else tuple(shape), number)
    if kind in ("list", "tuple"):
        return (list if kind == "list" else tuple)(_decode(item) for item in content)
    items = {key: _decode(value) for key, value in content}
    if kind == "namedtuple":
        return collections.namedtuple("Outputs", list(items))(**items)
    return items if kind == "dict" else SimpleNamespace(**items)
