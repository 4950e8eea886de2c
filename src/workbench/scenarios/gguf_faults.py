"""Faults that converters have put into GGUF files, to plant in a healthy file of a Llama model."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from workbench.backends.llamacpp import gguf_writer, layouts
from workbench.backends.llamacpp.gguf_file import GgufModel
from workbench.core import files
from workbench.core.errors import unknown

Changes = dict[str, Any]
_TEMPLATE = "{% for m in messages %}### {{ m.role }}:\n{{ m.content }}\n{% endfor %}### assistant:\n"


class PlantedFault(NamedTuple):
    cause: str  # as `explain` should name it
    changes: Callable[[GgufModel], Changes]


def _tensor(file: GgufModel, name: str, values: np.ndarray) -> Changes:
    return {name: gguf_writer.in_type(file.tensors[name].type, values.shape, lambda: values)}


def _not_interleaved(file: GgufModel) -> Changes:
    changes: Changes = {}
    for kind, key in (("attn_q", "attention.head_count"), ("attn_k", "attention.head_count_kv")):
        layout = layouts.interleaved(file.setting(key))
        for name in (name for name in file.tensors if f".{kind}." in name):
            changes |= _tensor(file, name, layout.to_torch(torch.from_numpy(file.values(name))).numpy())
    return changes


def _special_tokens_as_text(file: GgufModel) -> Changes:
    return {
        "tokenizer.ggml.token_type": [1 if kind == 3 else kind for kind in file.entries["tokenizer.ggml.token_type"]]
    }


FAULTS = {
    "pre-tokenizer": PlantedFault("tokenizer", lambda _: {"tokenizer.ggml.pre": "llama-bpe"}),
    "first token": PlantedFault("tokenizer", lambda _: {"tokenizer.ggml.add_bos_token": True}),
    "lost merges": PlantedFault(
        "tokenizer", lambda x: {"tokenizer.ggml.merges": x.entries["tokenizer.ggml.merges"][:-9]}
    ),
    "special tokens": PlantedFault("tokenizer", _special_tokens_as_text),
    "other template": PlantedFault("chat template", lambda _: {"tokenizer.chat_template": _TEMPLATE}),
    "no template": PlantedFault("chat template", lambda _: {"tokenizer.chat_template": None}),
    "rotary base": PlantedFault("settings", lambda _: {"llama.rope.freq_base": None}),
    "epsilon": PlantedFault("settings", lambda _: {"llama.attention.layer_norm_rms_epsilon": 0.01}),
    "stop token": PlantedFault("settings", lambda _: {"tokenizer.ggml.eos_token_id": 30}),
    "swapped tensor": PlantedFault(
        "different weights", lambda x: _tensor(x, "blk.1.ffn_down.weight", x.values("blk.0.ffn_down.weight"))
    ),
    "norm plus one": PlantedFault(
        "different weights", lambda x: _tensor(x, "output_norm.weight", x.values("output_norm.weight") + 1)
    ),
    "not interleaved": PlantedFault("different weights", _not_interleaved),
}


def plant(healthy: files.PathLike, path: files.PathLike, *faults: str) -> Path:
    """Write a copy of a file with these faults, which are keys of `FAULTS`."""
    file, changes = GgufModel(files.existing(healthy)), Changes()
    for fault in faults:
        if fault not in FAULTS:
            raise unknown("fault", fault, FAULTS)
        changes |= FAULTS[fault].changes(file)
    with files.writing(path, file.source_files()) as draft:
        gguf_writer.write_changed(draft, file, changes)
    return files.existing(path)
