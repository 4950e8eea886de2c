"""What really ran, as opposed to what was asked for."""

from dataclasses import dataclass

from workbench.reports.wording import figure, qualified


@dataclass(frozen=True, repr=False)
class RanAs:
    provider: str
    device: str
    dtype: str  # named like a precision: "fp32", "tf32", "fp16", "bf16", "int8", "int4", "fp8"
    quantised_share: float = 0.0  # of the convolutions and matrix products; of their weights, if `weights` is set
    caveat: str = ""  # how this falls short of the request; shown beside the status
    weights: str = ""  # the share in each format, where the precision is about them
    ran_at_all: bool = True  # false if nothing was seen to run in the format asked for
    computed_in: str = ""  # the format that was timed, if `dtype` was simulated

    def __repr__(self) -> str:
        share = f"{figure(100 * self.quantised_share)}% quantised" if self.quantised_share else ""
        return qualified(f"{self.provider} on {self.device} in {self.dtype}", share, self.caveat)
