"""How large an engine's weights are, and which formats they really have."""

from collections import Counter
from typing import Any

import torch
from torch import nn

from workbench.backends.torch_conversion.packed_weights import PackedWeight
from workbench.backends.torch_conversion.torch_weights import Fp8Linear


def module_bytes(module: Any) -> int:
    held = [*module.parameters(), *module.buffers()]
    return sum({id(tensor): _bytes(tensor) for tensor in held}.values())


def _bytes(tensor: Any) -> int:
    if hasattr(tensor, "__tensor_flatten__"):  # torchao's, which poses as a float tensor
        return sum(_bytes(getattr(tensor, name)) for name in tensor.__tensor_flatten__()[0])
    return tensor.numel() * tensor.itemsize


def count_weights(module: nn.Module) -> dict[str, int]:
    """Count the weights of all matrices and kernels by format; "" is any float. A tied weight counts once.

    Embedding tables count only in a model with packed weights, since no other precision is meant for them.
    """
    counts, others = Counter[str](), dict[int, torch.Tensor]()
    for packed in (x for x in module.modules() if isinstance(x, PackedWeight)):
        counts[packed.weight_format] += packed.rows * packed.columns
    for part in (x for x in module.modules() if counts or not isinstance(x, nn.Embedding | nn.EmbeddingBag)):
        others |= {id(weight): weight for weight in part.parameters(recurse=False) if weight.ndim > 1}
    counts[""] += sum(weight.numel() for weight in others.values())
    counts["fp8"] += sum(x.codes.numel() for x in module.modules() if isinstance(x, Fp8Linear))
    return dict(+counts)
