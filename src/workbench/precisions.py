"""The names of precisions and devices, and torch's global switches for them."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from workbench.errors import Unavailable, unknown

PRECISIONS = ("fp32", "tf32", "fp16", "bf16", "int8", "int8_calib")
HALF = {"fp16": torch.float16, "bf16": torch.bfloat16}
INT8 = ("int8", "int8_calib")
REPAIRABLE = (*HALF, *INT8)
NAMES = {torch.float64: "fp64", torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}
_ALIASES = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16"}
# These are flipped on every call of an engine. Through `torch.backends`, that takes longer than a small GPU kernel.
_SWITCHES = ("cuda", "matmul"), ("cuda", "conv"), ("cuda", "rnn"), ("mkldnn", "matmul")
_read_switch, _set_switch = torch._C._get_fp32_precision_getter, torch._C._set_fp32_precision_setter


def dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def precision_name(given: str | torch.dtype) -> str:
    name = dtype_name(given).strip().lower()
    name = _ALIASES.get(name, name)
    if name not in PRECISIONS:
        raise unknown("precision", given, PRECISIONS)
    return name


def float_type(precision: str) -> torch.dtype:
    """What weights and float inputs are cast to. Only references run at "fp64"."""
    return torch.float64 if precision == "fp64" else HALF.get(precision, torch.float32)


def device_name(given: str | torch.device | None) -> str:
    if given is None:
        return "cuda" if torch.cuda.is_available() else "cpu"
    kind, _, index = str(given).strip().lower().partition(":")
    if kind not in ("cpu", "cuda") or (index and not index.isdigit()):
        raise unknown("device", given, ["cpu", "cuda", "cuda:N"])
    return f"cuda:{index}" if kind == "cuda" and index else kind


def require_device(device: str) -> None:
    if device == "cpu":
        return
    if not torch.cuda.is_available():
        raise Unavailable(
            "There is no CUDA device here: install an NVIDIA driver and a CUDA build of torch, or use device='cpu'."
        )
    if (torch.device(device).index or 0) >= (count := torch.cuda.device_count()):
        raise Unavailable(f"There is no {device} here: the CUDA devices are numbered 0 to {count - 1}.")


@contextmanager
def tf32(allowed: bool) -> Iterator[None]:
    """Allow or forbid reduced-precision fp32 arithmetic, and put the user's settings back afterwards."""
    before = [_read_switch(*switch) for switch in _SWITCHES]
    # torch refuses to read its older flags while they disagree with these, and its compilers still read them.
    torch._C._set_cudnn_allow_tf32(allowed)
    torch._C._set_cublas_allow_tf32(allowed)
    for library, operator in _SWITCHES:
        _set_switch(library, operator, "tf32" if allowed and library == "cuda" else "ieee")
    try:
        yield
    finally:
        torch._C._set_cudnn_allow_tf32(before[1] == "tf32")
        torch.set_float32_matmul_precision(
            "medium" if before[3] == "bf16" else "high" if before[0] == "tf32" else "highest"
        )
        for (library, operator), value in zip(_SWITCHES, before, strict=True):
            _set_switch(library, operator, value)


def cpu_fp32_is_exact() -> bool:
    return _read_switch("mkldnn", "matmul") in ("none", "ieee")


@contextmanager
def plain_torch(device: str) -> Iterator[None]:
    """Leave the caller's inference mode and autocast, which would end up in a build and in the cache."""
    with torch.inference_mode(False), torch.autocast(device.partition(":")[0], enabled=False):
        yield
