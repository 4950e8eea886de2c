"""A line of the user's code, in words that still make sense in another process or on another machine."""

import linecache
import sys
from pathlib import Path

from workbench.core import privacy


def in_notebook(source: str) -> str:
    """Name a notebook's cell in place of its temporary file, which only the kernel that ran it can read."""
    file, _, number = source.rpartition(":")
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if not shell or not (cell := shell.compile.format_code_name(file)):
        return source
    return f"{linecache.getline(file, int(number)).strip()}  (cell {cell[1]}, line {number})".strip()


def quoted(source: str) -> str:
    """Turn `file:line` into that line's text with the file's name, and no folder. Other text stays as it is."""
    source = in_notebook(source)
    file, _, number = source.rpartition(":")
    code = linecache.getline(file, int(number)).strip() if number.isdecimal() else ""
    return privacy.without_folders(f"{code}  [{Path(file).name}:{number}]" if code else source)
