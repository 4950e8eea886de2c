"""The settings that `compare`, `explain`, `repair`, the Explorer and the command line share."""

import math
import numbers
import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, fields
from typing import Any

import torch

from workbench.core.devices import thread_count
from workbench.core.errors import WorkbenchError, unknown
from workbench.core.precisions import FP32, precision_name, precision_of
from workbench.core.privacy import last_name
from workbench.inputs.arguments import as_list


@dataclass
class Settings:
    """`compare` documents them."""

    device: str | torch.device | None = None
    more_inputs: Sequence[Any] | None = ()
    calibration: Any = None
    reference: Any = None
    expected: Sequence[Any] | None = None
    tolerance: float | None = None
    atol: float | None = None
    min_sqnr_db: float | None = None
    accept: Callable[[Any, Any], Any] | None = None
    timing: bool = True
    timeout: float = 600
    executor: Executor | None = None
    options: dict[str, bool] | None = None
    task: str | Callable[[Any, Any], Any] | None = None
    max_drop: float | None = None
    outputs: Sequence[str | int] | str | None = None
    max_kl: float | None = None
    reference_precision: Any = "fp32"
    threads: int | None = None
    feedback: dict[str, str | int] | None = None

    def __post_init__(self) -> None:
        self.more_inputs = as_list(self.more_inputs, "more_inputs")  # a generator serves only once
        if self.reference is not None and self.expected is not None:
            raise WorkbenchError("Pass reference= or expected=, not both.")
        if not isinstance(self.timeout, int | float) or not self.timeout > 0:
            raise WorkbenchError(f"timeout is a positive number of seconds, not {self.timeout!r}.")
        if self.max_drop is not None and not (isinstance(self.max_drop, numbers.Real) and 0 <= self.max_drop <= 1):
            raise WorkbenchError(f"max_drop is a share from 0 to 1, such as 0.01 for 1%, not {self.max_drop!r}.")
        if self.max_kl is not None and not (isinstance(self.max_kl, numbers.Real) and 0 <= self.max_kl < math.inf):
            raise WorkbenchError(f"max_kl is a finite number of nats that is not negative, not {self.max_kl!r}.")
        self.reference_precision = precision_name(self.reference_precision or FP32.name)
        if (chosen := precision_of(self.reference_precision)) is not FP32 and not chosen.half:
            raise WorkbenchError(f"reference_precision is fp32, bf16 or fp16, not {chosen.name}.")
        self.threads = thread_count(self.threads)
        executor = self.executor
        if executor is not None and (not hasattr(executor, "submit") or hasattr(executor, "get_executor")):
            raise WorkbenchError(
                "executor is a concurrent.futures.Executor, such as a Dask client's get_executor(), "
                f"not a {type(executor).__name__}."
            )

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> "Settings":
        for name in sorted(given.keys() - _NAMES):
            raise unknown("argument", name, _NAMES)
        return cls(**given)

    def as_plain_data(self) -> dict[str, Any]:
        """Return the settings for a saved report, which names files without their folders."""
        plain = {name: _plain(value) for name, value in vars(self).items()}
        return plain | {name: last_name(plain[name]) for name in _MAY_BE_PATHS if isinstance(plain[name], str)}


_NAMES = [x.name for x in fields(Settings)]
_MAY_BE_PATHS = ("reference", "calibration")


def settings_among(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: values[name] for name in _NAMES if name in values}


def _plain(value: Any) -> Any:
    if value is None or isinstance(value, bool | int | str):
        return value
    if isinstance(value, os.PathLike | torch.device):
        return str(value)
    if isinstance(value, dict):
        return {str(name): _plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [x if isinstance(x, str | int) else f"a {type(x).__name__}" for x in value]
    if hasattr(value, "__float__") and not getattr(value, "ndim", 0):
        return float(value) if abs(value) < float("inf") else str(value)
    return "a function" if callable(value) and not isinstance(value, torch.nn.Module) else f"a {type(value).__name__}"
