"""Everything that a build depends on."""

import functools
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from workbench.core import cache, progress, trees
from workbench.core.environment import versions
from workbench.core.fingerprint import fingerprint, own_source
from workbench.core.patches import library_patches
from workbench.core.precisions import AS_IS, BF16, FP32, Precision, precision_of
from workbench.core.recipe import ROOT, Recipe
from workbench.core.signature import Inputs, Signature, Spec, same_constant
from workbench.loaders.model import Model

WRAPPED = "model"  # the submodule under which a decoding step holds the user's model
_LOG = "build.log"


@dataclass
class BuildLog:
    """What happened during a build. The plans for its intermediate steps share one log."""

    notes: list[str] = field(default_factory=list)
    cache_hits: list[bool] = field(default_factory=list)  # for each file asked of the cache, whether it was there

    @property
    def from_cache(self) -> bool:
        return bool(self.cache_hits) and all(self.cache_hits)


@dataclass(frozen=True)
class Plan:
    """A plan never changes: a variant is made with `dataclasses.replace`. What a build finds out goes in its `log`."""

    model: Model
    inputs: list[Inputs]  # as given, not cast; dimensions that vary among them are built dynamic
    recipe: Recipe = Recipe(FP32.name)
    device: str = "cpu"
    calibration: Any = None  # a Calibration, or batches
    options: Mapping[str, Any] = field(default_factory=dict)  # the backend's switches
    identity: str = ""  # the model's fingerprint, which is computed if it is not given
    decoding: bool = False  # whether the engine is to generate text with a key-value cache
    threads: int | None = None  # the number of CPU threads; None follows torch's setting
    reader: Any = field(default=None, compare=False, repr=False)  # the prompts' tokenizer and rules, when decoding
    log: BuildLog = field(default_factory=BuildLog, compare=False, repr=False)
    part_of: "Plan | None" = field(default=None, repr=False)  # the plan of the model that a decoding step wraps

    def __post_init__(self) -> None:
        if not self.identity:
            object.__setattr__(self, "identity", fingerprint(self.model))

    @property
    def whole(self) -> "Plan":
        """The plan for the user's own model, with its layers' names and its identity."""
        return self.part_of or self

    def original_name(self, layer: str) -> str:
        """Return the name that a layer of this plan's model has in the user's own."""
        if self.part_of is None:
            return layer
        return ROOT if layer == WRAPPED else layer.removeprefix(f"{WRAPPED}.")

    @property
    def precision(self) -> str:
        return self.recipe.precision

    @property
    def target(self) -> Precision:
        return precision_of(self.precision)

    @property
    def runs_at(self) -> str:
        """The precision of the engine: that of the file, if nothing is converted."""
        return self.precision if self.target.converts else self.model.stored_at

    @property
    def dtype(self) -> torch.dtype:
        """The type of the unquantised weights. On a GPU, a quantised language model is served in bf16.

        So is any model at fp8, whose products gain less than the rest of it would lose in fp32.
        """
        in_bf16 = self.target.by_layer and self.device != "cpu" and (self.decoding or not self.target.weights_only)
        return (BF16 if in_bf16 else precision_of(self.runs_at)).dtype

    def unconverted(self, **changes: Any) -> "Plan":
        """Return a plan for the graph that a lower precision is made from."""
        return self.at(AS_IS.name if self.model.is_engine else FP32.name, **changes)

    def at(self, precision: str, **changes: Any) -> "Plan":
        """Return a plan for an intermediate step, which shares this one's log."""
        whole = self.part_of and self.part_of.at(precision)
        return replace(self, recipe=Recipe.preset(precision), calibration=None, part_of=whole, **changes)

    def placed(self, inputs: Inputs) -> Inputs:
        """Return a contiguous copy at the plan's precision, on its device."""

        def place(path: str, leaf: Any) -> Any:
            if not isinstance(leaf, torch.Tensor):
                return leaf
            layout = torch.contiguous_format if leaf.layout == torch.strided else torch.preserve_format
            dtype = self.float_type(path) if leaf.is_floating_point() else None
            return leaf.to(self.device, dtype, copy=True, memory_format=layout)

        return trees.map_leaves(place, inputs)

    def float_type(self, path: str) -> torch.dtype:
        """Return the dtype for this float input."""
        return self.model.fixed_types.get(path) or self.dtype

    @functools.cached_property
    def dynamic(self) -> dict[str, list[int]]:
        """For each tensor, the axes along which the inputs differ."""
        everything = [trees.tensors(inputs) for inputs in self.inputs]
        axes = {}
        for path, first in everything[0].items():
            shapes = [x[path].shape for x in everything if path in x and x[path].ndim == first.ndim]
            axes[path] = [axis for axis in range(first.ndim) if len({shape[axis] for shape in shapes}) > 1]
        return axes

    @functools.cached_property
    def example(self) -> Inputs:
        """The first inputs with the fewest dynamic sizes of 0 or 1, which exporters take for constants."""
        ranks = {path: tensor.ndim for path, tensor in trees.tensors(self.inputs[0]).items()}

        def degenerate(inputs: Inputs) -> float:
            given = trees.tensors(inputs)
            if {path: tensor.ndim for path, tensor in given.items()} != ranks:
                return float("inf")
            return sum(max(0, 2 - given[path].shape[axis]) for path, axes in self.dynamic.items() for axis in axes)

        return min(self.inputs, key=degenerate)

    def signature(self) -> Signature:
        """Return what the engine will take. Its outputs are filled in by whoever runs the model."""
        inputs = trees.leaves(self.example)
        for path, axes in self.dynamic.items():
            tensor = inputs[path]
            shape = tuple("?" if axis in axes else size for axis, size in enumerate(tensor.shape))
            inputs[path] = Spec(self.float_type(path) if tensor.is_floating_point() else tensor.dtype, shape)
        names = self.model.positional_names(len(self.example))
        return Signature(names, inputs, precision=self.runs_at, required=self._required_constants())

    def _required_constants(self) -> list[str]:
        """A call may leave out a built-in value only if the model could not take that to mean another one."""
        if self.model.signature:
            return self.model.signature.required
        defaults = trees.leaves(self.model.defaults)

        def may_be_left_out(path: str, value: Any) -> bool:
            if path in defaults:
                return same_constant(value, defaults[path])
            return value is None or (path in self.model.names and path not in self.model.defaults)

        constants = {path: x for path, x in trees.leaves(self.example).items() if not isinstance(x, torch.Tensor)}
        return [path for path, value in constants.items() if not may_be_left_out(path, value)]

    def cached(self, step: str, make: Callable[[Path], object], *depends_on: Any) -> Path:
        """Return the folder that `make` fills, from the cache if this exact build is there.

        Its warnings are given again.
        """
        shapes = [tuple(tensor.shape) for tensor in trees.tensors(self.example).values()]
        settings = (
            vars(self.recipe),
            self.device,
            self.options,
            self.signature().to_json(),
            str(self.dtype),
            shapes,
        )
        calibration = self.calibration or self.inputs if self.recipe.needs_calibration else None
        process = torch.get_default_dtype(), library_patches(), versions(), own_source()
        key = fingerprint(step, self.identity, settings, calibration, depends_on, process)
        found = True

        def build(folder: Path) -> None:
            nonlocal found
            found = False
            progress.step(step)
            with progress.captured(echo=True) as log:
                make(folder)
            (folder / _LOG).write_bytes(log.getvalue().encode(errors="replace"))

        folder = cache.fetch(key, build)
        if found:
            sys.stderr.write((folder / _LOG).read_bytes().decode())
        self.log.cache_hits.append(found)
        return folder
