"""One tree of a model's layers, with all that `explain`, `profile` and `optimize` found about each."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from workbench.core import source_lines
from workbench.core.precisions import precision_of
from workbench.core.recipe import ROOT
from workbench.reports.explanation import Explanation, Layer
from workbench.reports.model_layer import ModelLayer
from workbench.reports.profile import Profile

NOT_QUANTISED = "not quantised"
_MOST_SIBLINGS = 24  # More are put in groups, since a box must be tall enough to point at.
_LEAST_ERROR = 1e-5  # of a layer that is really quantised


@dataclass(eq=False)
class Box:
    name: str
    label: str
    children: list["Box"] = field(default_factory=list)
    operator: str = ""
    source: str = ""
    format: str = ""
    size_mb: float = 0.0  # its own, without its children's; so is `ms`
    ms: float = 0.0
    fused_with: list[str] = field(default_factory=list)
    row: Layer | None = None
    is_culprit: bool = False

    def walk(self) -> Iterator["Box"]:
        yield self
        for child in self.children:
            yield from child.walk()

    def total(self, amount: str) -> float:
        return sum(getattr(box, amount) for box in self.walk())

    @property
    def formats(self) -> list[str]:
        return list(dict.fromkeys(box.format for box in self.walk() if box.format))

    @property
    def error(self) -> float | None:
        """Its error when it runs alone, or else the worst that was measured inside it."""
        if self.row and (own := self.row.own_error if self.row.kl is None else self.row.kl) is not None:
            return math.inf if math.isnan(own) else own
        return max((error for child in self.children if (error := child.error) is not None), default=None)


class ModelTree:
    def __init__(self, layers: Sequence[ModelLayer], why: Explanation | None, profile: Profile | None) -> None:
        self.root = Box(ROOT, ROOT)
        self.boxes = {"": self.root, ROOT: self.root}
        for layer in layers:
            box = self._box(layer.name, layer.parent)
            box.operator, box.source, box.format = layer.operator, layer.source, layer.format
            box.size_mb = layer.size_mb
        for time in profile.rows if profile else ():
            for name in time.layers:
                box = self._box(name)
                box.ms += time.ms / len(time.layers)
                box.fused_with += [other for other in time.layers if other not in (name, *box.fused_with)]
        self._quantises = any(precision_of(name).quantised for name in self.root.formats)
        if why:
            self._add_errors(why)
        for box in list(self.root.walk()):
            box.children = _in_groups(box.children)

    def _add_errors(self, why: Explanation) -> None:
        self._quantises |= bool(why.result and why.result.recipe.target.quantised)
        for row in why.layers:
            box = self._box(row.layer)
            box.row, box.operator = row, box.operator or row.operator
        for fault in (x for x in (why, *why.others) if x.culprit in self.boxes):
            box = self.boxes[fault.culprit or ROOT]
            box.is_culprit, box.source = True, source_lines.quoted(fault.source) or box.source

    def _box(self, name: str, parent: str | None = None) -> Box:
        """Find or add a layer. Its name gives its parent: `block.norm: mul` is an operator in `block.norm`."""
        if name not in self.boxes:
            if parent is None:
                parent = name.rpartition(": " if ": " in name else ".")[0]
            label = name.removeprefix(parent).lstrip(".: ") if parent else name
            if label.startswith("/"):
                label = label.rpartition("/")[2]
            self.boxes[name] = Box(name, label or name)
            self._box(parent).children.append(self.boxes[name])
        return self.boxes[name]

    def is_unquantised(self, box: Box) -> bool:
        """Say whether a quantised build left this layer in floats, so that its lack of error shows nothing."""
        if not self._quantises or box.name.startswith("("):
            return False
        if box.row and box.row.kl is None and box.error is not None:
            has_integers = any(precision_of(name).quantised for name in box.formats)
            return box.error <= _LEAST_ERROR and not has_integers
        is_known = bool(box.formats or (box.operator and not box.row and self.root.formats))
        return is_known and not box.error and not any(precision_of(name).quantised for name in box.formats)


def unquantised_layers(why: Explanation) -> set[str]:
    tree = ModelTree(why.model_layers, why, None)
    return {name for name, box in tree.boxes.items() if tree.is_unquantised(box)}


def _in_groups(boxes: list[Box]) -> list[Box]:
    if len(boxes) <= _MOST_SIBLINGS:
        return boxes
    size = max(_MOST_SIBLINGS // 2, math.ceil(len(boxes) / _MOST_SIBLINGS))
    runs = [boxes[start : start + size] for start in range(0, len(boxes), size)]
    return [Box(f"{x[0].name} to {x[-1].name}", f"{x[0].label} … {x[-1].label}", _in_groups(x)) for x in runs]
