"""Tables whose columns have types: a DataFrame, Parquet, Excel, or a dataset of Hugging Face's `datasets`."""

import io
import sys
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from workbench.core.cache import Scratch
from workbench.core.errors import InputError, one_line, require_extra
from workbench.inputs.datasets.rows import FrameRow
from workbench.inputs.datasets.table_files import MISSING_NUMBERS, Table

SUFFIXES = (".parquet", ".xlsx")
_MOST_ABOVE_HEADER = 20
_SOUND_FORMATS = {b"RIFF": "wav", b"fLaC": "flac", b"OggS": "ogg"}


def is_frame(source: Any) -> bool:
    return _is_instance(source, "pandas", "DataFrame")


def is_hugging_face(source: Any) -> bool:
    kinds = "Dataset", "IterableDataset", "DatasetDict", "IterableDatasetDict"
    return any(_is_instance(source, "datasets", kind) for kind in kinds)


def _is_instance(source: Any, module: str, name: str) -> bool:
    """A library that was never imported has made no object, so none is imported to ask."""
    return isinstance(source, getattr(sys.modules.get(module), name, ()))


def of_file(path: Path) -> Table:
    import pandas as pd

    is_excel = path.suffix.lower() == ".xlsx"
    require_extra("openpyxl" if is_excel else "pyarrow", "tables")
    try:
        frame = _first_sheet(path) if is_excel else pd.read_parquet(path)
    except Exception as error:
        raise InputError(f"Cannot read {path} as {'Excel' if is_excel else 'Parquet'}: {one_line(error)}") from None
    if not is_excel:
        return of_frame(frame, path.name, path.parent)
    table = of_frame(frame, path.name, path.parent)
    table.rows, table.keeps_spaces = dict(zip(frame.index, table.rows.values(), strict=True)), False
    return table


def _first_sheet(path: Path) -> Any:
    """Return the filled rows by their numbers. Empty rows and titles, which fill one cell, may lie above the header."""
    import pandas as pd

    settings: dict[str, Any] = {"keep_default_na": False, "na_values": [""]}
    with pd.ExcelFile(path) as workbook:
        filled = pd.read_excel(workbook, header=None, nrows=_MOST_ABOVE_HEADER, **settings).notna().sum(axis=1)
        above = int((filled >= min(2, filled.max())).argmax()) if len(filled) else 0
        frame = pd.read_excel(workbook, skiprows=above, dtype=object, **settings)
    return frame.set_axis(frame.index + above + 2).dropna(how="all").apply(_with_the_sheets_type)


def _with_the_sheets_type(cells: Any) -> Any:
    """A text stays a text even if it looks like a number, but "n/a" among numbers is a missing value."""
    values = cells.mask(cells.isin(MISSING_NUMBERS)).infer_objects()
    return values if values.dtype.kind in "biuf" and values.notna().any() else cells.infer_objects()


def of_hugging_face(source: Any, limit: int | None) -> Table:
    if isinstance(source, Mapping):
        raise InputError(f"This dataset has the splits {', '.join(map(str, source))}. Pass one of them.")
    import pyarrow

    if limit is not None:
        source = source.take(min(limit, len(source)) if hasattr(source, "__len__") else limit)
    parts = list(source.with_format("arrow").iter(1024))
    if not parts:
        raise InputError("There are no items in the dataset.")
    table = of_frame(pyarrow.concat_tables(parts, promote_options="default").to_pandas(), "the dataset")
    for column, feature in (source.features or {}).items():
        table.class_names[column] = list(getattr(getattr(feature, "feature", feature), "names", ()))
    return table


def of_frame(frame: Any, name: str = "the DataFrame", folder: Path = Path()) -> Table:
    names = [str(column).strip() for column in frame.columns]
    if twice := [column for column, count in Counter(names).items() if count > 1]:
        raise InputError(f"There are two columns called {twice[0]!r} in {name}.")
    if frame.empty:
        raise InputError(f"There are no items in {name}.")
    table = Table(name, folder, {}, frame=frame.set_axis(names, axis=1).copy(), keeps_spaces=True)
    columns = {name: _column(table.frame[name], table) for name in names}
    table.rows = {position: FrameRow(columns, position) for position in range(len(frame))}
    return table


def _column(column: Any, table: Table) -> Any:
    if isinstance(column.dtype, np.dtype) and column.dtype.kind in "biuf":
        return column.to_numpy()
    return [_cell(value, table) for value in column.astype(object).where(column.notna(), None)]


def _cell(value: Any, table: Table) -> Any:
    """Return what JSON Lines would hold: a text, a list or a dict."""
    if value is None:
        return ""
    if isinstance(value, np.ndarray):
        return value.tolist() if value.ndim else str(value)
    if isinstance(value, list | tuple | set):
        return list(value)
    if not isinstance(value, dict):
        return str(value)
    if value.keys() == {"bytes", "path"}:  # a picture or a sound, as `datasets` stores it
        return _written(value["bytes"], table) if value["bytes"] else value["path"] or ""
    return value


def _written(content: bytes, table: Table) -> str:
    try:
        suffix = str(Image.open(io.BytesIO(content)).format).lower()
    except OSError:
        suffix = _SOUND_FORMATS.get(content[:4], "mp3")
    table.files = table.files or Scratch()
    table.file_count += 1
    (path := table.files.path / f"{table.file_count}.{suffix}").write_bytes(content)
    return str(path)
