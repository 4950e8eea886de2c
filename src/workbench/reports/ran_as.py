"""What really ran, as opposed to what was asked for."""

from dataclasses import dataclass


@dataclass(frozen=True)
class RanAs:
    provider: str
    device: str
    dtype: str  # named like a precision: "fp32", "tf32", "fp16", "bf16", "int8"
    quantised_share: float = 0.0  # of the convolutions and matrix products
    caveat: str = ""  # how this falls short of the request; shown beside the status
