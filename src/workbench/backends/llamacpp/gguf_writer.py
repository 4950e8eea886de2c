"""Write a GGUF file one tensor at a time, whether it is new or a changed copy."""

import functools
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np

from workbench.backends.llamacpp.entries import ARCHITECTURE, Entries
from workbench.backends.llamacpp.gguf_file import GgufModel
from workbench.core import progress
from workbench.recipes.rounding import RoundedWeight

BLOCK = 32  # the weights that share a scale in Q4_1 and Q8_0
_VALUE = gguf.GGUFValueType
_TYPES = {bool: _VALUE.BOOL, int: _VALUE.UINT32, float: _VALUE.FLOAT32, str: _VALUE.STRING}


class NewTensor(NamedTuple):
    type: str
    shape: tuple[int, ...]
    make: Callable[[], np.ndarray]  # returns it as it is stored


def in_type(type_: str, shape: tuple[int, ...], values: Callable[[], np.ndarray]) -> NewTensor:
    """Return a tensor whose floats the gguf package converts."""
    return NewTensor(type_, shape, lambda: gguf.quantize(values(), gguf.GGMLQuantizationType[type_]))


def packed(weight: RoundedWeight) -> np.ndarray:
    """Return the very numbers of a recipe as blocks of Q8_0 or Q4_1. The latter's offset holds the zero point."""
    codes = weight.codes.numpy().reshape(len(weight.codes), -1, BLOCK)
    scales, zero_points = (
        np.repeat(x.numpy(), weight.group // BLOCK, 1)[..., None] for x in (weight.scales, weight.zero_points)
    )
    if weight.bits == 8:
        parts = [scales.astype(np.float16), codes - zero_points]  # The difference wraps around to a signed byte.
    else:
        first, second = np.split(codes, 2, -1)
        parts = [scales.astype(np.float16), (-scales * zero_points).astype(np.float16), first | second << 4]
    return np.concatenate([x.view(np.uint8) for x in parts], -1).reshape(len(codes), -1)


def write(
    path: Path, entries: Entries, tensors: Mapping[str, NewTensor], types: Mapping[str, list[Any]] | None = None
) -> None:
    """`types` are those that the entries had in the file that they came from."""
    writer = gguf.GGUFWriter(path, entries[ARCHITECTURE])
    for key, value in entries.items():
        if key != ARCHITECTURE and value != [] and key != "general.alignment" and not key.startswith("split."):
            writer.add_key_value(key, _encoded(value), *(types or {}).get(key) or _types_of(value))
    for name, tensor in tensors.items():
        type_ = gguf.GGMLQuantizationType[tensor.type]
        shape = gguf.quant_shape_to_byte_shape(tensor.shape, type_)
        writer.add_tensor_info(name, shape, np.dtype(np.uint8), math.prod(shape), type_)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for name, tensor in tensors.items():
            progress.step(f"writing {name}")
            writer.write_tensor_data(np.ascontiguousarray(tensor.make()))
    finally:
        writer.close()


def write_changed(path: Path, file: GgufModel, changes: Mapping[str, Any]) -> None:
    """Copy a file into one part. A change is an entry's value or a `NewTensor`, and None removes either."""
    tensors = {
        name: NewTensor(x.type, x.shape, functools.partial(file.stored_bytes, name)) for name, x in file.tensors.items()
    }
    everything = {name: x for name, x in (file.entries | tensors | dict(changes)).items() if x is not None}
    tensors = {name: x for name, x in everything.items() if isinstance(x, NewTensor)}
    entries = {name: x for name, x in everything.items() if name not in tensors}
    write(path, entries, tensors, {key: x for key, x in file.entry_types.items() if key not in changes})


def _types_of(value: Any) -> list[Any]:
    if not isinstance(value, list):
        return [_TYPES[type(value)]]
    return [_VALUE.ARRAY, _VALUE.INT32 if type(value[0]) is int else _TYPES[type(value[0])]]


def _encoded(value: Any) -> Any:
    if isinstance(value, list) and isinstance(value[0], str):
        return [text.encode(errors="surrogateescape") for text in value]
    return value.encode(errors="surrogateescape") if isinstance(value, str) else value
