"""The precisions. Other code asks what a precision is like, and never tests its name."""

import re
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from workbench.core.errors import unknown

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class Precision:
    name: str
    arithmetic: str  # the number format of its matrix products, as `ran_as.dtype` names it
    float_type: str  # torch's name for the type that weights and float inputs are cast to
    tolerance: float | None  # of an output's scale; None where the SQNR decides
    slice_tolerance: float  # of a slice's signal
    rounding: float  # the share of a value that storing it may cost
    min_sqnr_db: float | None = None
    weights: str | None = None  # the format of quantised weights
    activations: str | None = None  # likewise
    calibrated: bool = False  # the activations' ranges come from data
    max_kl: float = 1e-5  # a language model's mean divergence from its reference, in nats
    by_layer: bool = False  # each linear layer's weights are packed for a kernel of their own
    wider: str | None = None  # the format that a repair raises weights to, if it is not fp32
    autocast: bool = False  # the weights stay in fp32, and torch.autocast chooses the operators that run in 16 bits

    @property
    def dtype(self) -> "torch.dtype":
        import torch

        return getattr(torch, self.float_type)

    @property
    def half(self) -> bool:
        return self.float_type in ("float16", "bfloat16")

    @property
    def quantised(self) -> bool:
        return self.weights is not None

    @property
    def weights_only(self) -> bool:
        return self.quantised and self.activations is None

    @property
    def tf32(self) -> bool:
        return self.arithmetic == "tf32"

    @property
    def bits(self) -> int:
        """The number of bits in one weight."""
        return int(re.sub(r"\D", "", self.weights or self.float_type))

    @property
    def kept_as(self) -> str:
        """The words for the format in which a repair leaves its layers."""
        return "at 8 bits" if self.wider else "in fp32"

    @property
    def repairable(self) -> bool:
        """Say whether some layers can be kept in a wider format."""
        return self.half or self.quantised

    @property
    def reduced(self) -> bool:
        """Say whether this precision has fewer digits than fp32."""
        return self.repairable or self.tf32 or self.autocast

    @property
    def converts(self) -> bool:
        return self is not AS_IS


def _quantised(name: str, weights: str, rounding: float, min_sqnr_db: float, **more: Any) -> Precision:
    """Define a quantised precision. All share one limit on the KL divergence, since fewer bits excuse no worse text."""
    return Precision(name, weights, "float32", None, 0.7, rounding, min_sqnr_db, weights, max_kl=0.05, **more)


def _autocast(half: Precision) -> Precision:
    return replace(half, name=f"autocast_{half.name}", float_type="float32", autocast=True)


FP32 = Precision("fp32", "fp32", "float32", 1e-4, 0.01, 2**-22)
FP16 = Precision("fp16", "fp16", "float16", 1e-2, 0.1, 2**-10, max_kl=0.001)
BF16 = Precision("bf16", "bf16", "bfloat16", 5e-2, 0.5, 2**-8, max_kl=0.01)
INT8_WEIGHTS = _quantised("int8_weights", "int8", 2**-8, 25.0, by_layer=True)
_CHOICES = (
    FP32,
    Precision("tf32", "tf32", "float32", 1e-2, 0.1, 2**-10, max_kl=0.001),
    FP16,
    BF16,
    _autocast(FP16),
    _autocast(BF16),
    _quantised("int8", "int8", 2**-8, 25.0, activations="int8"),
    _quantised("int8_calib", "int8", 2**-8, 25.0, activations="int8", calibrated=True),
    INT8_WEIGHTS,
    _quantised("int4_weights", "int4", 2**-4, 15.0, by_layer=True, wider=INT8_WEIGHTS.name),
    _quantised("fp8", "fp8", 2**-4, 20.0, activations="fp8", by_layer=True),
)
AS_IS = Precision("as_is", "fp32", "float32", 1e-4, 0.01, 2**-22)  # a file runs unchanged
FP64 = Precision("fp64", "fp64", "float64", 1e-4, 0.01, 2**-22)  # only to measure a reference's rounding noise

PRECISIONS = tuple(x.name for x in _CHOICES)  # those that a model can be converted to
OFFERED = (*PRECISIONS, AS_IS.name)
REPAIRABLE = tuple(x.name for x in _CHOICES if x.repairable)
AUTOCAST = tuple(x.name for x in _CHOICES if x.autocast)
_BY_NAME = {x.name: x for x in (*_CHOICES, AS_IS, FP64)}
_ALIASES = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16"}


def precision_of(name: str) -> Precision:
    return _BY_NAME[name]


def dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def precision_name(given: "str | torch.dtype") -> str:
    name = dtype_name(given).strip().lower()
    name = _ALIASES.get(name, name)
    if name not in OFFERED:
        raise unknown("precision", given, OFFERED)
    return name


def float_precision(dtype: object) -> Precision | None:
    """Return the precision that casts to this type."""
    return _BY_NAME.get(_ALIASES.get(dtype_name(dtype), ""))


def usual_precisions(*, gpu: bool, bf16: bool, calibrated: bool, decoding: bool = False) -> list[str]:
    """Return the precisions that the device has arithmetic for. `bf16` says whether a CPU has that."""
    if decoding:
        return ["bf16" if gpu else "fp32", "int8_weights", "int4_weights"]
    if gpu:
        return ["fp32", "tf32", "fp16", "bf16"]
    names = ["fp32", "bf16", "int8"] if bf16 else ["fp32", "int8"]
    return [*names, "int8_calib"] if calibrated else names
