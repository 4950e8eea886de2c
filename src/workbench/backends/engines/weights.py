"""How large an engine's weights are, and which formats they really have."""

from collections import Counter
from typing import Any

import torch
from torch import nn


def module_bytes(module: Any) -> int:
    held = [*module.parameters(), *module.buffers()]
    return sum({id(tensor): _bytes(tensor) for tensor in held}.values())


def _bytes(tensor: Any) -> int:
    if hasattr(tensor, "__tensor_flatten__"):  # torchao's, which poses as a float tensor
        return sum(_bytes(getattr(tensor, name)) for name in tensor.__tensor_flatten__()[0])
    return tensor.numel() * tensor.itemsize


def count_weights(module: nn.Module) -> dict[str, int]:
    """Count the weights of all matrices and kernels but embedding tables, by format; "" is any float."""
    counts = Counter[str]()
    for part in (x for x in module.modules() if not isinstance(x, nn.Embedding | nn.EmbeddingBag)):
        for weight in (x for x in part.parameters(recurse=False) if x.ndim > 1):
            packed = type(weight) not in (torch.Tensor, nn.Parameter)
            counts[getattr(part, "weight_format", "") if packed else ""] += weight.numel()
    return dict(counts)
