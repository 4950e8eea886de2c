"""Changed copies of a GGUF file, each judged against the answers that its reference has already given."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import gguf

from workbench.backends.decoding.file_check import Difference
from workbench.backends.llamacpp import gguf_writer
from workbench.backends.llamacpp.gguf_file import FLOAT_TYPES, GgufModel
from workbench.comparison.compare import Comparison
from workbench.core import cache
from workbench.diagnosis.case import JudgedTrial
from workbench.diagnosis.gguf import in_torch, tensors
from workbench.diagnosis.gguf.tensors import PairedWeights, WrongTensor
from workbench.reports.result import Result

# The gguf package writes these. A tensor of another type, such as Q4_K, is rebuilt at 8 bits.
_WRITABLE = (*FLOAT_TYPES, "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0")


@dataclass
class JudgedCopy:
    comparison: Comparison
    result: Result

    @property
    def file(self) -> GgufModel:
        assert isinstance(self.comparison.model, GgufModel)
        return self.comparison.model


class FileCase:
    """A GGUF file that does not agree with its original."""

    def __init__(self, case: JudgedTrial) -> None:
        self.case, self._setup = case, case.comparison.setup
        self.as_given = JudgedCopy(case.comparison, case.result)
        self.differences: tuple[Difference, ...] = case.comparison.workload.file_check.differences
        self.has_torch_original = self._setup.original.is_python

    @functools.cached_property
    def _compared(self) -> tuple[list[WrongTensor], float]:
        if not self.has_torch_original:
            return [], 0.0
        return self._with_original("comparing the tensors", tensors.wrong_tensors, self.as_given.file)

    @property
    def wrong_tensors(self) -> list[WrongTensor]:
        return self._compared[0]

    @property
    def share_compared(self) -> float:
        return self._compared[1]

    @functools.cached_property
    def mended(self) -> JudgedCopy:
        """The file with the original's metadata and with its wrong tensors rebuilt; or itself, if nothing is wrong."""
        changes = {key: value for difference in self.differences for key, value in difference.changes.items()}
        rebuilt = dict.fromkeys((x.name for x in self.wrong_tensors), "")
        return self.changed(self.as_given.file, changes, rebuilt) if changes or rebuilt else self.as_given

    def changed(self, file: GgufModel, entries: Mapping[str, Any], rebuilt: Mapping[str, str]) -> JudgedCopy:
        """`rebuilt` gives the type of each tensor that is made anew. An empty one keeps the type, where it can."""
        folder = cache.Scratch()
        copy = self._with_original("writing a copy", _write, file, folder.path / "mended.gguf", entries, rebuilt)
        copy.name, copy.keep_alive, copy.mended_from = file.name, folder, self._setup.source_files()
        comparison = self.case.comparison.with_file(copy)
        [result] = comparison.run([replace(comparison.trial_of(self.case.result), timing=False)])
        return JudgedCopy(comparison, result)

    def rounding(self, copy: JudgedCopy) -> in_torch.FileRounding:
        arguments = self.case.comparison.run_reference(), self.case.trial, copy.file
        return self._with_original("running its weights in torch", in_torch.measure, *arguments)

    def _with_original(self, label: str, function: Callable[..., Any], *arguments: Any) -> Any:
        setup, imports = self._setup, self.case.comparison.workload.imports
        task = setup.task(label, function, setup.frozen_original.snapshot, *arguments, imports=imports, per_step=True)
        self.case.check_search(outcome := setup.run(task))
        return outcome.value


def _write(
    original: Any, file: GgufModel, path: Path, entries: Mapping[str, Any], rebuilt: Mapping[str, str]
) -> GgufModel:
    changes = dict(entries)
    if rebuilt:
        paired = PairedWeights(original.source, file)
        changes |= {x: _rebuilt(paired, file, x, rebuilt[x]) if x in paired.layouts else None for x in rebuilt}
    gguf_writer.write_changed(path, file, changes)
    return GgufModel(path)


def _rebuilt(paired: PairedWeights, file: GgufModel, name: str, type_: str) -> gguf_writer.NewTensor:
    shape = tuple(paired.original(name).shape)
    if not type_ and name in file.tensors:
        type_ = file.tensors[name].type if file.tensors[name].type in _WRITABLE else "Q8_0"
    if not type_ or shape[-1] % gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[type_]][0]:
        type_ = "F32"
    return gguf_writer.in_type(type_, shape, lambda: paired.original(name).numpy())
