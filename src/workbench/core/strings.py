"""Arrays of strings, which ONNX files take and return, and for which torch has no type."""

from typing import Any

import numpy as np

from workbench.core.errors import InputError


class Strings:
    """An array of strings that stands where a tensor would. `numpy()` and `tolist()` give its content."""

    __slots__ = ("_array",)

    def __init__(self, values: Any) -> None:
        array = np.array(values, dtype=object)
        for index, item in enumerate(array.flat):
            if not isinstance(item, str | bytes):
                raise InputError(f"An array of strings holds {item!r:.40}, which is not a string.")
            array.flat[index] = item.decode(errors="replace") if isinstance(item, bytes) else str(item)
        self._array = array

    @classmethod
    def wrapping(cls, array: np.ndarray) -> "Strings":
        """Take a runtime's own array of Python strings, with no check or copy that would count in a timing."""
        wrapped = object.__new__(cls)
        wrapped._array = array
        return wrapped

    @property
    def shape(self) -> tuple[int, ...]:
        return self._array.shape

    @property
    def ndim(self) -> int:
        return self._array.ndim

    def numpy(self) -> np.ndarray:
        return self._array

    def tolist(self) -> Any:
        return self._array.tolist()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self._array, dtype=dtype, copy=copy)

    def __len__(self) -> int:
        return len(self._array)

    def __getitem__(self, rows: Any) -> "Strings":
        return Strings(self._array[rows.numpy() if hasattr(rows, "numpy") else rows])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Strings) and np.array_equal(self._array, other._array)

    def __content__(self) -> Any:
        return self.shape, self._array.ravel().tolist()

    def __repr__(self) -> str:
        return f"Strings({np.array2string(self._array, separator=', ', threshold=8)})"


def holds_strings(array: np.ndarray | np.generic) -> bool:
    if array.dtype.kind == "O":
        return not array.size or any(isinstance(item, str | bytes) for item in array.flat)
    return array.dtype.kind in "UST"


def difference(got: Strings, want: Strings) -> str:
    """Say how an output differs from the reference's, or return nothing if they are equal."""
    if got.shape != want.shape:
        return f"has the shape {list(got.shape)}, and the reference's has {list(want.shape)}"
    wrong = np.argwhere(np.asarray(got.numpy() != want.numpy()))
    if not len(wrong):
        return ""
    place = tuple(wrong[0].tolist())
    values = f"at {list(place)} it has {got.numpy()[place]!r:.60} for {want.numpy()[place]!r:.60}"
    return f"must match exactly, but {values} ({len(wrong):,} of {want.numpy().size:,} elements differ)"
