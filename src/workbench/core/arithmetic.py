"""torch's global switches that change what a precision computes."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

from workbench.core import torch_compat
from workbench.core.precisions import precision_of

FLOAT_FORMATS = {torch.float64: "fp64", torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}


def arithmetic(device: str, precision: str, threads: int | None = None) -> AbstractContextManager[Any]:
    """Set torch's switches so that fp32 means fp32, and tf32 means TF32."""
    if threads and threads != torch.get_num_threads():
        return with_threads(threads, arithmetic(device, precision))
    if device == "cpu" and torch_compat.cpu_fp32_is_exact():
        return nullcontext()
    return torch_compat.tf32(precision_of(precision).tf32)


@contextmanager
def with_threads(count: int | None, inner: AbstractContextManager[Any] | None = None) -> Iterator[None]:
    """Enter `inner` with this many threads. None leaves torch's count as it is."""
    before = torch.get_num_threads()
    try:
        if count:
            torch.set_num_threads(count)
        with inner or nullcontext():
            yield
    finally:
        if count:
            torch.set_num_threads(before)


@contextmanager
def plain_torch(device: str) -> Iterator[None]:
    """Leave the caller's inference mode and autocast, which would end up in a build and in the cache."""
    with torch.inference_mode(False), torch.autocast(device.partition(":")[0], enabled=False):
        yield
