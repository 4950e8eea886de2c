"""Each runtime's profiler, read into one form."""

from collections.abc import Callable
from typing import NamedTuple

from workbench.reports.profile import CASTS, COPIES

MakeCall = Callable[[], Callable[[], object]]  # prepares the call that is to be profiled
_COPIES = ("Memcpy", "Reorder", "Transpose")
_CASTS = ("Cast", "Convert", "QuantizeLinear", "DequantizeLinear", "FakeQuantize")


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
