"""A copy of a report, diff, tuning or profile that is fit to be saved: it names no folder and no host."""

import copy
import dataclasses
from typing import Any, TypeVar

from workbench.core import privacy
from workbench.core.codes import Note

Subject = TypeVar("Subject")

_LAYER_NAMES = ("recipe", "layers", "model_layers", "worst_output")  # ONNX writes them like paths
# In any other field, a host's name is a coincidence.
_MESSAGES = ("host", "log", "reason", "notes", "changes", "regressions", "undecided")


def shareable(value: Subject, field: str = "") -> Subject:
    """Copy a value, which `field` names. The original keeps its paths, so that a notebook can show its pictures."""
    if isinstance(value, str):
        return _text(value, field)  # type: ignore[return-value]
    if isinstance(value, list):
        return [shareable(item, field) for item in value]  # type: ignore[return-value]
    if isinstance(value, dict):
        return {name: shareable(item, field) for name, item in value.items()}  # type: ignore[return-value]
    if not dataclasses.is_dataclass(value):
        return value
    copied: Any = copy.copy(value)
    for part in dataclasses.fields(value):
        if part.compare and part.name not in _LAYER_NAMES:  # those that are not compared are not saved either
            object.__setattr__(copied, part.name, shareable(getattr(value, part.name), part.name))
    return copied


def _text(text: str, field: str) -> str:
    if field == "model" and privacy.is_absolute(text):  # an earlier release wrote it, perhaps on another machine
        return privacy.last_name(text)
    plain = privacy.without_folders(text)
    if field in _MESSAGES:
        plain = privacy.without_host(plain)
    return Note(plain, text.code) if isinstance(text, Note) else plain
