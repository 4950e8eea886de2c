"""What a comparison was asked to do."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class Request:
    backends: list[str] = field(default_factory=list)  # those asked for by name
    precisions: list[str] = field(default_factory=list)  # those asked for by name
    settings: dict[str, Any] = field(default_factory=dict)  # compare's other arguments; objects are described
    inputs: dict[str, dict[str, str]] = field(default_factory=dict)  # for each call, each argument's type and shape
    threads: int | None = None  # in the user's process; each result has its worker's own
    # These identify the model, data, reference and calibration. None stands for content that could not be read.
    fingerprints: dict[str, str | None] = field(default_factory=dict)
    # This identifies the items in any order and batch size. Plain inputs and reports before format 3 have none.
    items_fingerprint: str | None = None
