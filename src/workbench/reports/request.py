"""What a comparison was asked to do."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class Request:
    backends: list[str] = field(default_factory=list)  # those asked for by name
    precisions: list[str] = field(default_factory=list)  # likewise
    settings: dict[str, Any] = field(default_factory=dict)  # compare's other arguments; objects are described
    inputs: dict[str, dict[str, str]] = field(default_factory=dict)  # for each call, each argument's type and shape
    threads: int | None = None  # of the process that asked; each result has its worker's
    # Of the model, data, reference and calibration. None stands for content that could not be read.
    fingerprints: dict[str, str | None] = field(default_factory=dict)
    # Of the data's items, in any order and batch size. It is None for plain inputs without a task, and before format 3.
    items_fingerprint: str | None = None
