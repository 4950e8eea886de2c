"""What comes from outside the program: environment variables, and the versions that are installed."""

import contextlib
import functools
import importlib.metadata
import os
import sys

from workbench.core.errors import WorkbenchError


def number(variable: str, unit: str, default: float) -> float:
    try:
        return float(os.environ.get(variable) or default)
    except ValueError:
        raise WorkbenchError(f"{variable} must be a number of {unit}, not {os.environ[variable]!r}.") from None


def gigabytes(variable: str, default: float) -> float:
    """Return a number of bytes, from a variable that counts gigabytes."""
    return 1e9 * number(variable, "gigabytes", default / 1e9)


@functools.cache
def versions() -> dict[str, str]:
    found = {"python": sys.version.split()[0]}
    libraries = "inference-workbench torch torchao numpy onnx onnxscript onnxruntime onnxruntime-gpu openvino"
    for name in [*libraries.split(), "timm", "transformers"]:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[name] = importlib.metadata.version(name)
    return found
