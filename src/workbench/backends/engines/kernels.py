"""From the kernels that ran to what the engine ran as."""

from collections import Counter
from dataclasses import dataclass, field

import torch

from workbench.core.precisions import FP32, precision_of
from workbench.reports.ran_as import RanAs


def products_in(kernel: str) -> int:
    """Fused attention counts as its two products, so that fusing it does not move the quantised share."""
    return 2 if "Attention" in kernel else 1


@dataclass
class Kernels:
    """The number format of each kernel that ran."""

    products: list[str] = field(default_factory=list)  # convolutions and matrix products
    others: list[str] = field(default_factory=list)  # other arithmetic
    fused: bool = False  # the light ones are fused, and keep their intermediate values in fp32
    weights: dict[str, int] = field(default_factory=dict)  # how many the products have in each format; "" is any float
    copied: list[str] = field(default_factory=list)  # the formats of values that were only looked up or moved
    packed_layers_ran: bool = True  # false if the model only reads their original weights, and never calls them

    def summary(self, provider: str, device: str, precision: str) -> RanAs:
        asked = precision_of(precision)
        light = [FP32.arithmetic if self.fused and precision_of(name).half else name for name in self.others]
        counts = Counter(self.products or light)
        integers = [name for name in self.products if precision_of(name).quantised]
        share = len(integers) / max(1, len(self.products))
        dtype = integers[0] if share else counts.most_common(1)[0][0] if counts else "no arithmetic"
        tensor_cores = device != "cpu" and torch.cuda.get_device_capability(device) >= (8, 0)
        if asked.tf32 and dtype == FP32.arithmetic and self.products and tensor_cores:
            dtype = asked.arithmetic
        caveat, as_asked, formats = "", share, ""
        if asked.by_layer and self.packed_layers_ran:  # The weights count, since a kernel may unpack them.
            total = sum(self.weights.values())
            shares = {name: count / total for name, count in Counter(self.weights).most_common() if count}
            share, as_asked = sum(x for name, x in shares.items() if name), shares.get(asked.arithmetic, 0.0)
            dtype = asked.arithmetic if as_asked else next(filter(None, shares), dtype)
            formats = ", ".join(f"{x:.1%} in {name or 'floats'}" for name, x in shares.items())
        ran = as_asked > 0 if asked.quantised else dtype == asked.arithmetic or self._uses(asked.arithmetic)
        if asked.quantised and as_asked < 0.5:
            caveat = f"only {as_asked:.0%} in {asked.arithmetic}" if as_asked else f"nothing ran in {asked.arithmetic}"
        elif (asked.half or asked.autocast) and self.fused and light and ran:
            caveat = "fp32 inside fused kernels"
        elif not asked.quantised and dtype != asked.arithmetic and (counts or asked.reduced):
            caveat = f"ran in {dtype}" if counts else f"nothing ran in {precision}"
        elif asked.half and counts[asked.arithmetic] < counts.total():
            caveat = "partly in fp32"
        return RanAs(provider, device, dtype, share, caveat, formats, ran_at_all=ran or not asked.reduced)

    def _uses(self, name: str) -> bool:
        """A model with no float arithmetic, such as an embedding table, runs in the format of what it moves."""
        return name in (self.products + self.others or self.copied)
