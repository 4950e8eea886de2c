"""A frame that says what it means when it has no rows. Import this late, since pandas is slow to load."""

import html

import pandas as pd


class _EmptyFrame(pd.DataFrame):
    _metadata = ["meaning"]

    def __repr__(self) -> str:
        return self.meaning if self.empty else super().__repr__()

    def _repr_html_(self) -> str | None:
        return html.escape(self.meaning) if self.empty else super()._repr_html_()

    def head(self, n: int = 5) -> pd.DataFrame:
        return self if self.empty else super().head(n)


def or_words(frame: pd.DataFrame, meaning: str) -> pd.DataFrame:
    """Return the frame. An empty one keeps its columns, but is displayed as the sentence `meaning`."""
    if len(frame):
        return frame
    empty = _EmptyFrame(frame)
    empty.meaning = meaning
    return empty
