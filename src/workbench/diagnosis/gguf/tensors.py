"""Pair a file's tensors with its original's weights, and find those that are further off than rounding explains."""

import math
import re
import statistics
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch

from workbench.backends.llamacpp import layouts
from workbench.backends.llamacpp.conversion import HEAD
from workbench.backends.llamacpp.gguf_file import FLOAT_TYPES, GgufModel, StoredTensor
from workbench.backends.llamacpp.layouts import PLAIN, Layout
from workbench.backends.llamacpp.settings import ROPE_FACTORS, family_of
from workbench.core import progress
from workbench.recipes.rounding import round_to_nearest
from workbench.recipes.weight_formats import Format

_TABLE = "token_embd.weight"
_FLOAT_ERROR = 0.01  # twice what a detour through bf16 can cost
_MOST_ERROR = 0.75  # A tensor of zeros is off by 1, and an unrelated one by 1.4.
_LOST_ROW = 0.9
_VALUES_AT_ONCE = 2**22


@dataclass(frozen=True)
class WrongTensor:
    name: str  # in the file
    path: str  # in torch; the file's name where the original has no such weight
    how: str


class PairedWeights:
    def __init__(self, module: Any, file: GgufModel) -> None:
        self._module, self._file, self._config = module, file, module.config.get_text_config()
        self._family = family_of(self._config)
        names = layouts.file_names(module, self._family or file.architecture)
        table = module.get_input_embeddings().weight
        self.names: dict[str, str] = {}  # the file's tensor for each weight of the original
        for path, name in names.items():
            is_tied = name == HEAD and HEAD not in file.tensors and module.get_parameter(path) is table
            if name and (self._family or name in file.tensors or is_tied):
                self.names[path] = _TABLE if is_tied else name
        self.paths: dict[str, str] = {}
        for path, name in self.names.items():
            self.paths.setdefault(name, path)
        self.layouts = self._known_layouts() if self._family else self._likeliest_layouts()

    def _known_layouts(self) -> dict[str, Layout]:
        return {name: layouts.family_layout(self._family or "", name, self._config) for name in self.paths}

    def _likeliest_layouts(self) -> dict[str, Layout]:
        """Give each kind of tensor the layout that fits most blocks. A kind that none fits is left out."""
        kinds, found = defaultdict[str, list[str]](list), dict[str, Layout]()
        for name in self.paths:
            kinds[re.sub(r"\d+", "", name)].append(name)
        for names in kinds.values():
            heads = layouts.heads_of(names[0], self._config)
            other = layouts.TRANSPOSED if self._weight(names[0]).ndim == 2 else layouts.PLUS_ONE
            choices = [PLAIN, other, *([layouts.interleaved(heads)] if heads else [])]
            tried = names[:: max(1, len(names) // 3)]
            fits = {x: statistics.median_low(self._excess(name, x) for name in tried) for x in choices}
            if fits[best := min(fits, key=fits.__getitem__)] <= 1:
                found |= dict.fromkeys(names, best)
        return found

    def _weight(self, name: str) -> torch.Tensor:
        return self._module.get_parameter(self.paths[name]).detach().to("cpu", torch.float32)

    def original(self, name: str, layout: Layout | None = None) -> torch.Tensor:
        """Return the original's weight, arranged as the file should have it."""
        return (layout or self.layouts[name]).to_file(self._weight(name)).contiguous()

    def stored(self, name: str) -> torch.Tensor:
        return torch.from_numpy(self._file.values(name)).float()

    def _excess(self, name: str, layout: Layout) -> float:
        ours, theirs = self.stored(name), self.original(name, layout)
        if ours.shape != theirs.shape:
            return torch.inf
        return _error(ours, theirs) / _allowed_error(self._file.tensors[name], theirs)

    @property
    def share_paired(self) -> float:
        """The share of the file's weights whose place in the original is known."""
        counts = {name: tensor.count for name, tensor in self._file.tensors.items()}
        return sum(counts.get(name, 0) for name in self.layouts) / sum(counts.values())

    def wrong(self) -> list[WrongTensor]:
        found: list[WrongTensor] = []
        for name in self.layouts:
            progress.step(f"comparing {name} with the original")
            if how := self._fault(name):
                found.append(WrongTensor(name, self.paths[name], how + ("" if found else self._likeness(name))))
        spare = self._file.tensors.keys() - self.paths.keys() - {ROPE_FACTORS} if self._family else ()
        return found + [WrongTensor(x, x, "is not in the original") for x in sorted(spare) if self.stored(x).any()]

    def _fault(self, name: str) -> str:
        theirs = self.original(name)
        if name not in self._file.tensors:
            return "is missing from the file" if theirs.any() else ""
        ours, tensor = self.stored(name), self._file.tensors[name]
        if ours.shape != theirs.shape:
            return f"has the shape {list(ours.shape)}, and the original's has {list(theirs.shape)}"
        if not ours.isfinite().all():
            return "holds NaN or infinity"
        error, allowed = _error(ours, theirs), _allowed_error(tensor, theirs)
        slope = float((ours * theirs).sum() / theirs.square().sum().clamp(min=1e-30))
        if error > allowed:
            scaled = f", as it is {slope:.3g} times as large" if _error(ours, slope * theirs) < allowed else ""
            return f"is {error:.0%} off the original's{scaled}, where {tensor.type} explains up to {allowed:.0%}"
        if theirs.any() and abs(slope - 1) > max(_FLOAT_ERROR, allowed**2 / 2):  # Rounding shrinks by its square.
            return f"is {slope:.3g} times as large as the original's"
        if ours.ndim == 2 and allowed < _MOST_ERROR:
            sizes, errors = theirs.norm(dim=1), (ours - theirs).norm(dim=1)
            if lost := (errors > _LOST_ROW * sizes.clamp(min=0.1 * float(sizes.median()))).nonzero().flatten().tolist():
                return f"has {len(lost):,} rows that are not the original's, of which the first is row {lost[0]}"
        return ""

    def _likeness(self, name: str) -> str:
        """Say what a wrong tensor is instead, if it is a known mistake."""
        if name not in self._file.tensors:
            return ""
        if self.layouts[name] is not PLAIN and self._excess(name, PLAIN) <= 1:
            is_of_attention = layouts.heads_of(name, self._config)
            return ". Its rows are not interleaved within each head" if is_of_attention else ". It was not converted"
        ours, tensor = self.stored(name), self._file.tensors[name]
        for other in (x for x in self.layouts if x != name and self._weight(x).numel() == tensor.count):
            theirs = self.original(other)
            if theirs.shape == ours.shape and _error(ours, theirs) <= _allowed_error(tensor, theirs):
                return f". It holds the original's {self.paths[other]}"
        return ""


def _error(ours: torch.Tensor, theirs: torch.Tensor) -> float:
    return float(((ours - theirs).norm() / theirs.norm().clamp(min=1e-30)).nan_to_num(torch.inf))


def _allowed_error(tensor: StoredTensor, original: torch.Tensor) -> float:
    """Allow about four times the error of plain rounding, since a fitted tensor moves further from its original."""
    if tensor.type in FLOAT_TYPES:
        return _FLOAT_ERROR
    if tensor.bits < 8:
        return min(_MOST_ERROR, 6 * 2.0 ** -math.ceil(tensor.bits - 1))  # Scales add up to a bit.
    rows = original.flatten(0, -2)[: max(1, _VALUES_AT_ONCE // original.shape[-1])]
    return max(2 * _FLOAT_ERROR, 4 * _error(round_to_nearest(rows, Format("int8", 8)).values(), rows))


def wrong_tensors(original: Any, file: GgufModel) -> tuple[list[WrongTensor], float]:
    """Return the wrong tensors, and the share of the weights that could be compared. This runs in a worker."""
    paired = PairedWeights(original.source, file)
    return paired.wrong(), paired.share_paired
