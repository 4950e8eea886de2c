"""The rows of a DataFrame, whose numbers stay in its columns, since a text for each would take ten times the memory."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

_MOST_SHOWN = 6


class FrameRow(Mapping[str, Any]):
    """One row. A number comes out as a CSV file would hold it, and a missing one as an empty text."""

    __slots__ = ("columns", "position", "digest")

    def __init__(self, columns: dict[str, Any], position: int, digest: int = 0) -> None:
        self.columns, self.position, self.digest = columns, position, digest

    def __getitem__(self, name: str) -> Any:
        cell = self.columns[name][self.position]
        if not isinstance(cell, np.generic):
            return cell
        return "" if cell != cell else str(cell.item())

    def __iter__(self) -> Iterator[str]:
        return iter(self.columns)

    def __len__(self) -> int:
        return len(self.columns)

    def __str__(self) -> str:
        cells = (column[self.position] for column in itertools.islice(self.columns.values(), _MOST_SHOWN))
        shown = [f"{cell:.6g}" if isinstance(cell, np.floating) else str(cell) for cell in cells]
        return " | ".join(shown if len(self) <= _MOST_SHOWN else [*shown, "…"])


def of_columns(row: FrameRow, frame: Any) -> list[FrameRow] | None:
    """Return the rows of `frame`, which has some of the columns of `row`, or None if its cells hold lists."""
    import pandas as pd

    try:
        digests = pd.util.hash_pandas_object(frame, index=False).tolist()
    except TypeError:
        return None
    columns = {name: row.columns[name] for name in frame}
    return [FrameRow(columns, position, digest) for position, digest in enumerate(digests)]
