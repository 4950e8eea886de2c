"""One entry of a model's layer tree, which `explain`, `profile` and `optimize` keep for the map of the model."""

from dataclasses import dataclass


@dataclass
class ModelLayer:
    name: str  # a module's path or a node's name
    parent: str = ""  # the path of the module that holds it; empty for the outermost one
    operator: str = ""
    source: str = ""  # the line that calls it, with its file's name and number
    format: str = ""  # of its own weights in the build, named like a precision; empty if it has none
    size_mb: float = 0.0  # of those weights, estimated
