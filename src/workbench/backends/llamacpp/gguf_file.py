"""GGUF files, whole or split. Opening one runs none of it, and needs no llama.cpp."""

import functools
import math
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from workbench.backends.llamacpp.entries import ARCHITECTURE, STOP_KEYS, TOKENS, Entries
from workbench.core.errors import WorkbenchError, one_line
from workbench.core.file_formats import FileFormat
from workbench.core.files import existing, first_bytes
from workbench.core.precisions import AS_IS
from workbench.loaders.generation import GenerationSettings
from workbench.loaders.model import FileModel

FLOAT_TYPES = {"F32": "fp32", "F16": "fp16", "BF16": "bf16"}
_SPLIT_NAME = re.compile(r"(.*)-\d{5}-of-\d{5}\.gguf")


@dataclass(frozen=True)
class StoredTensor:
    file: str  # the name of the part that holds it
    type: str  # as llama.cpp names it, such as "Q4_K"
    shape: tuple[int, ...]  # in torch's order
    offset: int
    size: int  # in bytes

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def bits(self) -> float:
        """The bits for each weight, with its share of the scales."""
        return 8 * self.size / max(1, self.count)

    @property
    def precision(self) -> str:
        return FLOAT_TYPES.get(self.type) or ("int8_weights" if self.bits >= 8 else "int4_weights")


class GgufModel(FileModel):
    kind = "gguf"
    description = "a GGUF file"
    is_language_file = holds_tokenizer = stateless = True
    shows_layers = False

    def __init__(self, path: Path) -> None:
        self.entries, self.entry_types, self.tensors = _read_part(path)
        names = _parts(path, self.entries)
        if names[0] != path.name:  # Only the first part has the settings.
            self.entries, self.entry_types, self.tensors = _read_part(path := path.with_name(names[0]))
        super().__init__(path)
        self.sidecars, self.device = names[1:], "cpu"
        self.mended_from: list[str] = []  # the files of which this is a changed copy
        for name in self.sidecars:
            self.tensors |= _read_part(path.with_name(name))[2]
        if not isinstance(self.entries.get(ARCHITECTURE), str) or not self.tensors:
            raise WorkbenchError(
                f"{path.name} is a GGUF file with no model in it: it lacks tensors or an architecture."
            )
        self.architecture: str = self.entries[ARCHITECTURE]
        self._format = _coarsest_format(self.tensors)
        vocabulary = len(self.entries.get(TOKENS, ())) or self.setting("vocab_size") or 0
        stop = list(dict.fromkeys(self.entries[key] for key in STOP_KEYS if key in self.entries))
        self.generation = GenerationSettings(vocabulary, self.setting("context_length"), stop)

    def setting(self, name: str) -> Any:
        return self.entries.get(f"{self.architecture}.{name}")

    @property
    def config(self) -> Entries:
        return self.entries

    @property
    def first_precision(self) -> str:
        return AS_IS.name

    @functools.cached_property
    def own_tokenizer(self) -> Any:  # type: ignore[override]
        from workbench.backends.llamacpp.file_tokenizer import FileTokenizer

        return FileTokenizer(self.path, self.entries) if self.entries.get(TOKENS) else None

    def source_files(self) -> list[str]:
        return [*super().source_files(), *self.mended_from]

    def stored_bytes(self, name: str) -> np.ndarray:
        """Map a tensor's bytes, with a row for each of its rows."""
        tensor = self.tensors[name]
        data = np.memmap(self.files()[tensor.file], np.uint8, "r", tensor.offset, tensor.size)
        return np.asarray(data).reshape(*tensor.shape[:-1], -1)

    def values(self, name: str) -> np.ndarray:
        import gguf

        return np.array(gguf.dequantize(self.stored_bytes(name), gguf.GGMLQuantizationType[self.tensors[name].type]))


def _read_part(path: Path) -> tuple[Entries, dict[str, list[Any]], dict[str, StoredTensor]]:
    import gguf

    class _Reader(gguf.GGUFReader):
        def __setattr__(self, name: str, value: Any) -> None:
            """Each token is a slice of the file, and a memmap takes five times as long to slice as an array."""
            super().__setattr__(name, np.asarray(value) if isinstance(value, np.memmap) else value)

    try:
        reader = _Reader(existing(path))
        fields = {key: field for key, field in reader.fields.items() if not key.startswith("GGUF.")}
        entries = {key: _value(field) for key, field in fields.items()}
    except (ValueError, IndexError, KeyError, OverflowError, MemoryError) as error:
        if "GGMLQuantizationType" in str(error):
            why = f"has a tensor type that the gguf package does not know ({error}): pip install --upgrade gguf"
            raise WorkbenchError(f"{path.name} {why}. If that does not help, the file is damaged.") from None
        damage = f"{path} starts like a GGUF file but is truncated or damaged ({one_line(error, 120)})"
        raise WorkbenchError(f"{damage}. Copy or download it again.") from None
    tensors = {
        x.name: StoredTensor(
            path.name, x.tensor_type.name, tuple(x.shape[::-1].tolist()), x.data_offset, int(x.n_bytes)
        )
        for x in reader.tensors
    }
    return entries, {key: field.types for key, field in fields.items()}, tensors


def _value(field: Any) -> Any:
    """A token need not be valid UTF-8, and must still be written back as it was."""
    if field.types[-1].name != "STRING":
        return field.contents()
    texts = [field.parts[index].tobytes().decode(errors="surrogateescape") for index in field.data]
    return texts if field.types[0].name == "ARRAY" else texts[0]


def _parts(path: Path, entries: Entries) -> list[str]:
    """Return the names of all the files that a model is split into, in order."""
    if (count := entries.get("split.count", 1)) <= 1:
        return [path.name]
    if not (named := _SPLIT_NAME.fullmatch(path.name)):
        raise WorkbenchError(
            f"{path.name} is one of {count} parts, which need names like NAME-00001-of-{count:05}.gguf."
        )
    names = [f"{named[1]}-{number:05}-of-{count:05}.gguf" for number in range(1, count + 1)]
    for name in names:
        if not path.with_name(name).exists():
            raise WorkbenchError(
                f"{path.name} is one of {count} parts, and {name} is missing. Put it in {path.parent}."
            )
    return names


def _coarsest_format(tensors: dict[str, StoredTensor]) -> str:
    held = {tensor.precision for tensor in tensors.values()}
    return next(name for name in ("int4_weights", "int8_weights", "bf16", "fp16", "fp32") if name in held)


def shares_of_types(tensors: dict[str, StoredTensor]) -> dict[str, float]:
    """Return the share of the matrices' weights in each type, the largest first."""
    counts = Counter[str]()
    for tensor in tensors.values():
        counts[tensor.type] += tensor.count if len(tensor.shape) > 1 else 0
    return {name: count / counts.total() for name, count in counts.most_common() if count}


GGUF = FileFormat("GGUF", (".gguf",), lambda path: first_bytes(path).startswith(b"GGUF"), GgufModel)
