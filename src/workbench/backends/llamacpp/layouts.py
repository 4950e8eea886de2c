"""Where a torch model's weights are in a GGUF file, and how converters rearrange them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import gguf
import torch
from torch import nn


class Layout(NamedTuple):
    """The way from a torch weight to the file's tensor, and back."""

    to_file: Callable[[torch.Tensor], torch.Tensor]
    to_torch: Callable[[torch.Tensor], torch.Tensor]


PLAIN = Layout(lambda x: x, lambda x: x)
TRANSPOSED = Layout(lambda x: x.T, lambda x: x.T)  # GPT-2's Conv1D
PLUS_ONE = Layout(lambda x: x + 1, lambda x: x - 1)  # Gemma's norms


def interleaved(heads: int) -> Layout:
    """transformers turns each head's first half with its second, and llama.cpp's Llama turns neighbours together."""
    return Layout(
        lambda x: x.unflatten(0, (heads, 2, -1)).transpose(1, 2).flatten(0, 2),
        lambda x: x.unflatten(0, (heads, -1, 2)).transpose(1, 2).flatten(0, 2),
    )


def heads_of(name: str, config: Any) -> int | None:
    """Return the number of heads, if the tensor of this name makes queries or keys."""
    if ".attn_k." in name:
        return getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    return config.num_attention_heads if ".attn_q." in name else None


def family_layout(architecture: str, name: str, config: Any) -> Layout:
    heads = heads_of(name, config) if architecture == "llama" else None
    return interleaved(heads) if heads else PLAIN


def file_names(module: nn.Module, architecture: str) -> dict[str, str | None]:
    """Return the file's name for each of the module's parameters, or None where the gguf package knows none."""
    known = {name: number for number, name in gguf.MODEL_ARCH_NAMES.items()}
    paths = [path for path, _ in module.named_parameters(remove_duplicate=False)]
    if architecture not in known:
        return dict.fromkeys(paths)
    config: Any = module.config
    names = gguf.get_tensor_name_map(known[architecture], config.get_text_config().num_hidden_layers)
    return {path: names.get_name(path, (".weight", ".bias")) for path in paths}
