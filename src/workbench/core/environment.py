"""Settings that come from environment variables."""

import os

from workbench.core.errors import WorkbenchError


def number(variable: str, unit: str, default: float) -> float:
    try:
        return float(os.environ.get(variable) or default)
    except ValueError:
        raise WorkbenchError(f"{variable} must be a number of {unit}, not {os.environ[variable]!r}.") from None


def gigabytes(variable: str, default: float) -> float:
    """A number of bytes, from a variable that counts gigabytes."""
    return 1e9 * number(variable, "gigabytes", default / 1e9)
