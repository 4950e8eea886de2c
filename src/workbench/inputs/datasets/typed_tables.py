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
from workbench.inputs.datasets.table_files import Table

SUFFIXES = (".parquet", ".xlsx")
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
        frame = pd.read_excel(path, keep_default_na=False, na_values=[""]) if is_excel else pd.read_parquet(path)
    except Exception as error:
        raise InputError(f"Cannot read {path} as {'Excel' if is_excel else 'Parquet'}: {one_line(error)}") from None
    if not is_excel:
        return of_frame(frame, path.name, path.parent)
    frame = frame.dropna(how="all")
    table = of_frame(frame, path.name, path.parent)
    table.rows, table.keeps_spaces = dict(zip(frame.index + 2, table.rows.values(), strict=True)), False
    return table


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
    values = table.frame.astype(object).where(table.frame.notna(), None).itertuples(index=False, name=None)
    table.rows = {
        n: {x: _cell(value, table) for x, value in zip(names, row, strict=True)} for n, row in enumerate(values)
    }
    return table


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
