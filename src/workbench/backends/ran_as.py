"""What really ran, as opposed to what was asked for."""

from collections import Counter
from dataclasses import dataclass, field

import torch

from workbench.precisions import HALF, INT8


@dataclass(frozen=True)
class RanAs:
    provider: str
    device: str
    dtype: str  # named like a precision: "fp32", "tf32", "fp16", "bf16", "int8"
    quantised_share: float = 0.0  # of the convolutions and matrix products
    caveat: str = ""  # how this falls short of the request; shown beside the status


@dataclass
class Kernels:
    """The number format of each kernel that ran."""

    heavy: list[str] = field(default_factory=list)  # convolutions and matrix products
    light: list[str] = field(default_factory=list)  # other arithmetic
    fused: bool = False  # the light ones are fused, and keep their intermediate values in fp32

    def summary(self, provider: str, device: str, precision: str) -> RanAs:
        light = ["fp32" if self.fused and name in HALF else name for name in self.light]
        counts = Counter(self.heavy or light)
        share = self.heavy.count("int8") / max(1, len(self.heavy))
        dtype = "int8" if share else counts.most_common(1)[0][0] if counts else "no arithmetic"
        tensor_cores = device != "cpu" and torch.cuda.get_device_capability(device) >= (8, 0)
        if precision == "tf32" and dtype == "fp32" and self.heavy and tensor_cores:
            dtype = "tf32"
        caveat = ""
        if precision in INT8 and share < 0.5:
            caveat = f"only {share:.0%} in int8" if share else "nothing ran in int8"
        elif precision not in INT8 and dtype != precision and (counts or precision != "fp32"):
            caveat = f"ran in {dtype}" if counts else f"nothing ran in {precision}"
        elif precision in HALF and self.fused and light:
            caveat = "fp32 inside fused kernels"
        elif precision in HALF and counts[precision] < counts.total():
            caveat = "partly in fp32"
        return RanAs(provider, device, dtype, share, caveat)
