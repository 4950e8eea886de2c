"""Boxes in which a reader names or uploads the model, its data and its original."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ipywidgets as widgets

from workbench.core import cache, disk_space
from workbench.inputs.datasets.tables import SUFFIXES as TABLE_SUFFIXES
from workbench.inputs.prompting import is_for_decoding
from workbench.loaders.model import Model
from workbench.views import panel

_HINTS = {
    "Model": "a path, file.py:name or hf://owner/name",
    "Data": "arrays, pictures, texts or a labelled table; empty: random",
    "Original": "the model that it was exported from; empty: the model itself",
}
_WEIGHT_FILES = (".data", ".onnx_data", ".bin", ".weights")


class SourcePicker(widgets.VBox):
    """`given` holds what the Explorer started with. An object, which has no path, stands until its box is changed."""

    def __init__(self, given: list[Any], load: Callable[[], object], guarded: Callable[[Any], object]) -> None:
        self._given, self._folders = given, list[cache.Scratch]()
        self._texts = [_text_for(source) for source in given]
        self.boxes = [
            panel.text_box(name, text, hint) for (name, hint), text in zip(_HINTS.items(), self._texts, strict=True)
        ]
        self.uploads = [widgets.FileUpload(multiple=True, layout={"width": "110px"}) for _ in self.boxes]
        self.load_button = panel.button("Load", load)
        self.decode = widgets.Checkbox(is_for_decoding(given[1]), description="Generate from the data", indent=False)
        for box, upload in zip(self.boxes, self.uploads, strict=True):
            upload.observe(lambda _, box=box, upload=upload: guarded(lambda: self._store(upload, box)), "value")
        rows = [panel.row(*pair) for pair in zip(self.boxes, self.uploads, strict=True)]
        super().__init__([*rows, panel.row(self.load_button, self.decode)])

    @property
    def texts(self) -> list[str]:
        """The boxes' texts, without the quotes that a file manager puts around a copied path."""
        return [box.value.strip().strip("\"'") for box in self.boxes]

    @property
    def state(self) -> list[Any]:
        return [*self.texts, self.decode.value]

    @property
    def sources(self) -> list[Any]:
        parts = zip(self.texts, self._texts, self._given, strict=True)
        return [given if text == at_first else text or None for text, at_first, given in parts]

    def _store(self, upload: widgets.FileUpload, box: widgets.Text) -> None:
        """Several files are a model with its weights, a table with its pictures, or a folder."""
        if not upload.value:
            return
        self._folders.append(folder := cache.Scratch())
        paths = [folder.path / Path(file["name"]).name for file in upload.value]
        with disk_space.naming_a_full_folder():
            for path, file in zip(paths, upload.value, strict=True):
                path.write_bytes(file["content"])
        tables = [path for path in paths if path.suffix.lower() in TABLE_SUFFIXES]
        main = tables or [path for path in paths if path.suffix.lower() not in _WEIGHT_FILES] or paths
        source = str(main[0] if len(main) == 1 else folder.path)
        box.value = f"{source}:" if main[0].suffix == ".py" else source  # The reader adds the function's name.


def _text_for(source: Any) -> str:
    if source is None or isinstance(source, str | os.PathLike):
        return os.fspath(source or "")
    if isinstance(source, Model) and source.read_from:
        return source.read_from[0]
    return f"({source.name if isinstance(source, Model) else type(source).__name__}, from the notebook)"
