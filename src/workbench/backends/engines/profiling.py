"""Each runtime's profiler, read into one form."""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from workbench.reports.profile import CASTS, COPIES

MakeCall = Callable[[], Callable[[], object]]  # prepares the call that is to be profiled
_COPIES = ("Memcpy", "Reorder", "Transpose")
_CASTS = ("Cast", "Convert", "QuantizeLinear", "DequantizeLinear", "FakeQuantize")
UNFUSED_ATTENTION = "_scaled_dot_product_attention_math"  # torch's fallback, made of separate products
_STEPS = {
    "s": "softmax",
    "k": "topk|sort",
    "p": "^(bmm|baddbmm|einsum|(fused)?matmul)$",
    "w": "mm|linear|fullyc|matmul",
}


class KernelTime(NamedTuple):
    """One run of one kernel."""

    layers: tuple[str, ...]
    operator: str
    ms: float


def plumbing(operator: str) -> tuple[str, ...]:
    """Return the row for an operator of ONNX Runtime or OpenVINO that only moves or converts values; else empty."""
    if operator.startswith(_COPIES):
        return (COPIES,)
    return (CASTS,) if operator.endswith(_CASTS) else ()


def has_unfused_attention(one_call: Sequence[KernelTime]) -> bool:
    """Look for a softmax of its own between two products. The values may be projected only after it.

    The softmax of a router of experts is followed by a top-k.
    """
    steps = "".join(_step(x.operator.lower()) for x in one_call)
    return bool(re.search("ps+w?p", steps)) or any(x.operator == UNFUSED_ATTENTION for x in one_call)


def _step(operator: str) -> str:
    return next((letter for letter, pattern in _STEPS.items() if re.search(pattern, operator)), "")
