"""Some rows of a table of features, as the inputs of a model that has no tokenizer."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from workbench.core.errors import InputError, one_line
from workbench.loaders.model import Model


def features(frame: Any, model: Model) -> Any:
    """Return one matrix, with NaN for a missing value. The frame's index names each row's place in the data.

    The frame stays as it is for an estimator, and for a file that takes anything but one float32 tensor.
    """
    specs = list(model.signature.specs.values()) if model.signature else []
    if model.columns is not None or len(specs) > 1 or any(x.text or x.dtype == torch.float64 for x in specs):
        return frame
    try:
        return torch.from_numpy(frame.to_numpy(np.float32, na_value=np.nan).copy())
    except (ValueError, TypeError):
        rows = [_numbers(x, zip(frame, row, strict=True), model) for x, *row in frame.itertuples(name=None)]
    for place, row in zip(frame.index, rows, strict=True):
        if row.shape != rows[0].shape:
            raise InputError(f"{place} holds {row.size} numbers, where the rows before it hold {rows[0].size}.")
    return torch.from_numpy(np.stack(rows))


def _numbers(place: str, row: Iterable[tuple[Any, Any]], model: Model) -> np.ndarray:
    """A cell may hold a list of numbers. A lone one keeps its shape."""
    cells = []
    for column, cell in row:
        try:
            cells.append(np.atleast_1d(np.asarray(cell.tolist() if isinstance(cell, np.ndarray) else cell, np.float32)))
        except (ValueError, TypeError):
            where = f" in the column {column!r}" if isinstance(column, str) else ""
            raise InputError(
                f"{place} holds {one_line(str(cell), 60)!r}{where}, which is neither numbers nor a picture's path, and "
                f"{model.name} has no tokenizer. Write numbers as in 1234.5, or choose other columns with "
                "wb.inputs.dataset(inputs=) or --column. For texts, load the model from hf://owner/name, or set "
                "model.tokenizer."
            ) from None
    return cells[0] if len(cells) == 1 else np.concatenate(cells, axis=None)
