"""A recipe: each layer's number format, and how the weights are fitted. It is plain data, and imports no torch."""

import fnmatch
import hashlib
import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from workbench.core import files
from workbench.core.errors import WorkbenchError, one_line, unknown
from workbench.core.precisions import FP32, PRECISIONS, Precision, precision_name, precision_of

NEAREST, GPTQ, SMOOTHQUANT = METHODS = ("nearest", "gptq", "smoothquant")
ROOT = "(model)"  # the outermost module, whose path is empty. As a layer, it is the code in its own `forward`
FP32_WITH_OUTPUTS = "fp32_with_outputs"  # in a half-precision model, the layer's outputs are not cast down either
FORMAT, _VERSION = "inference-workbench recipe", 1
_MOST_PATTERNS = 100_000


@dataclass(frozen=True)
class Recipe:
    """How to build a model. It is accepted wherever a precision's name is.

    precision: the preset that gives the arithmetic's type, the limits, and the format of the layers not in `layers`.
    layers: a format for each layer's name or pattern, such as `{"*.v_proj": "int8_weights", "head": "fp32"}`.
        A name also covers the layers inside it. Where several match, the one with the most fixed characters counts.
    method: "nearest" rounds each weight alone. "gptq" fits 8-bit and 4-bit weights to calibration data.
        "smoothquant" moves the outliers of int8 activations into the weights, as calibration data shows them.
    """

    precision: str
    layers: Mapping[str, str] = field(default_factory=dict)
    method: str = NEAREST

    def __post_init__(self) -> None:
        precision, layers = precision_name(self.precision), _checked_layers(self.layers)
        lower = [precision_of(name) for name in layers.values() if name not in (FP32.name, FP32_WITH_OUTPUTS)]
        if lower and precision_of(precision) is FP32:  # The limits are those of the coarsest layer.
            precision, layers = min(lower, key=lambda x: x.bits).name, {"*": FP32.name} | layers
        object.__setattr__(self, "precision", precision)
        object.__setattr__(self, "layers", layers)
        object.__setattr__(self, "method", str(self.method).strip().lower())
        self._check_combination()

    def _check_combination(self) -> None:
        if self.method not in METHODS:
            raise unknown("method", self.method, METHODS)
        if self.method not in (usable := methods_for(self.target)):
            raise WorkbenchError(
                f"The method {self.method} is not for {self.precision}, which has {', '.join(usable)}."
            )
        allowed = layer_formats_for(self.target)
        for pattern, name in self.layers.items():
            if name not in allowed:
                choices = f"Its layers can be in {', '.join(allowed)}" if allowed else "Its layers cannot be chosen"
                raise WorkbenchError(f"A recipe at {self.precision} cannot put {pattern!r} in {name}. {choices}.")

    @classmethod
    def preset(cls, precision: str) -> "Recipe":
        """Return the recipe of a precision whose name is already checked, or is one that users cannot ask for."""
        recipe = object.__new__(cls)
        vars(recipe).update(precision=precision, layers={}, method=NEAREST)
        return recipe

    def __hash__(self) -> int:
        return hash((self.precision, frozenset(self.layers.items()), self.method))

    @property
    def target(self) -> Precision:
        return precision_of(self.precision)

    @property
    def is_preset(self) -> bool:
        return not self.layers and self.method == NEAREST

    @property
    def needs_calibration(self) -> bool:
        """Its build is fitted to data, so that data cannot show that it agrees."""
        return self.target.calibrated or self.method != NEAREST

    @property
    def name(self) -> str:
        """A short name for tables, such as `int4_weights+gptq+3fa9c0`. The digits tell choices of layers apart."""
        parts = [self.precision] if self.method == NEAREST else [self.precision, self.method]
        if self.layers:
            parts.append(hashlib.sha256(json.dumps(self.layers, sort_keys=True).encode()).hexdigest()[:6])
        return "+".join(parts)

    def choice_for(self, *names: str) -> str | None:
        """Return the format that `layers` gives a layer, if any.

        A tied weight has several names, and so has an ONNX node. It takes the widest of their formats, but a pattern
        that a more exact one overrides for one of the names counts for none of them.
        """
        chosen, overridden = set(), set()
        for name in names:
            matching = [pattern for pattern in self.layers if covers(pattern, name)]
            matching.sort(key=lambda pattern: _specificity(pattern, name))
            chosen.update(matching[-1:])
            overridden.update(matching[:-1])
        return max((self.layers[pattern] for pattern in sorted(chosen - overridden or chosen)), key=_bits, default=None)

    def keeps_in_fp32(self, *names: str) -> bool:
        return self.choice_for(*names) in (FP32.name, FP32_WITH_OUTPUTS)

    def inside(self, module: str) -> "Recipe":
        """Return the same recipe for a model that has been wrapped, and is now the submodule of this name."""
        return replace(self, layers={x if x == ROOT else f"{module}.{x}": name for x, name in self.layers.items()})

    def raising(self, layers: Iterable[str]) -> "Recipe":
        """Return the recipe with these layers in the next wider format: 8 bits among 4-bit ones, or else fp32."""
        return self.with_layers(dict.fromkeys(layers, self.target.wider or FP32.name))

    def with_layers(self, layers: Mapping[str, str]) -> "Recipe":
        return replace(self, layers={**self.layers, **layers})

    def require_layers(self, names: Iterable[str], model: str) -> None:
        """Refuse a name or pattern that covers none of these layers, since a misspelt one would change nothing."""
        known = list(dict.fromkeys(names))
        for pattern in self.layers:
            if not any(covers(pattern, name) for name in known):
                raise WorkbenchError(
                    f"The recipe names {pattern!r}, which is no layer of {model} that can take a format. "
                    f"Those are: {one_line(', '.join(known), 300) or 'none'}."
                )

    def save(self, path: files.PathLike) -> Path:
        """Write it as JSON, which `wb.load_recipe` reads."""
        with files.writing(path) as draft:
            text = json.dumps({"format": FORMAT, "version": _VERSION} | asdict(self), indent=1)
            draft.write_text(text + "\n", encoding="utf-8")
        return files.existing(path)


def load_recipe(path: files.PathLike) -> Recipe:
    """Read a recipe that `Recipe.save` wrote."""
    _, data = files.read_json(path, FORMAT, _VERSION)
    try:
        return Recipe(**data)
    except (TypeError, WorkbenchError) as error:
        raise WorkbenchError(f"The recipe {path} is damaged: {one_line(error)}") from None


def as_recipe(given: Any) -> Recipe:
    """Accept a recipe, its JSON file, or a precision's name or dtype."""
    if isinstance(given, Recipe):
        return given
    if isinstance(given, os.PathLike) or (isinstance(given, str) and given.lower().endswith(".json")):
        return load_recipe(given)
    return Recipe(given)


def methods_for(target: Precision) -> tuple[str, ...]:
    if target.weights_only:
        return NEAREST, GPTQ
    return (NEAREST, SMOOTHQUANT) if target.quantised and not target.by_layer else (NEAREST,)


def layer_formats_for(target: Precision) -> tuple[str, ...]:
    """Return the formats that single layers can have in a model at this precision."""
    if target.weights_only:
        return FP32.name, *(name for name in PRECISIONS if precision_of(name).weights_only)
    if target.half:
        return FP32.name, FP32_WITH_OUTPUTS, target.name
    if target.quantised:
        return FP32.name, target.name
    return (FP32.name,) if target is FP32 else ()


def covers(pattern: str, layer: str) -> bool:
    """Say whether a name or pattern matches a layer, or a module around it."""
    if f"{layer}.".startswith(f"{pattern}."):  # An ONNX node's name may hold brackets, so it is first taken as it is.
        return True
    is_pattern = any(character in pattern for character in "*?[")
    return is_pattern and (fnmatch.fnmatchcase(layer, pattern) or fnmatch.fnmatchcase(layer, f"{pattern}.*"))


def _specificity(pattern: str, layer: str) -> tuple[bool, int, str]:
    return pattern == layer, len(pattern) - pattern.count("*") - pattern.count("?"), pattern


def _bits(name: str) -> int:
    return FP32.bits + 1 if name == FP32_WITH_OUTPUTS else precision_of(name).bits


def _checked_layers(layers: Any) -> dict[str, str]:
    layers = {} if layers is None else layers
    if not isinstance(layers, Mapping) or not all(isinstance(pattern, str) and pattern for pattern in layers):
        raise WorkbenchError('layers maps names or patterns to formats, as in {"*.v_proj": "int8_weights"}.')
    if len(layers) > _MOST_PATTERNS:
        raise WorkbenchError(f"A recipe names at most {_MOST_PATTERNS:,} layers. Use patterns such as '*.v_proj'.")
    return {pattern: name if name == FP32_WITH_OUTPUTS else precision_name(name) for pattern, name in layers.items()}
