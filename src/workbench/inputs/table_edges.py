"""Edge cases for a table: missing values, categories that were never seen, and extreme numbers."""

from collections.abc import Iterator
from typing import Any

import numpy as np

_UNSEEN = "an unseen category"


def variations(frame: Any) -> Iterator[tuple[str, Any]]:
    """Yield changed copies of a DataFrame, each with its label."""
    floats = [name for name in frame.columns if frame[name].dtype.kind == "f"]
    texts = [name for name in frame.columns if any(isinstance(cell, str) for cell in frame[name])]
    yield "a second call", frame.copy()
    if floats:
        for label, factor in (("zeros", 0.0), ("large magnitudes", 1e3), ("tiny magnitudes", 1e-4)):
            yield label, _with(frame, floats, frame[floats] * factor)
    # An estimator rejects a whole call for one column that it cannot take, so each column also has a case of its own.
    for name in [*floats, *texts]:
        yield f"missing values in {name}", _with(frame, [name], frame[[name]].mask(gaps(len(frame), 1)))
    if len(floats) > 1:
        yield "missing values", _with(frame, floats, frame[floats].mask(gaps(len(frame), len(floats))))
    for name in texts:
        unseen = frame[[name]].astype(object).mask(gaps(len(frame), 1), _UNSEEN)
        yield f"{_UNSEEN} in {name}", _with(frame, [name], unseen)


def gaps(rows: int, columns: int) -> np.ndarray:
    """Say which cells to leave out: all of the first row, and one in every other row after it, column by column."""
    chosen = np.zeros((rows, columns), bool)
    chosen[:1] = True
    later = np.arange(2, rows, 2)
    chosen[later, later // 2 % columns] = True
    return chosen


def _with(frame: Any, columns: list[Any], values: Any) -> Any:
    changed = frame.copy()
    for name in columns:
        changed[name] = values[name]
    return changed
