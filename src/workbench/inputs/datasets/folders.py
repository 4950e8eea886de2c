"""A folder of pictures, with one subfolder for each class or with none."""

import itertools
from collections.abc import Iterable
from pathlib import Path

from workbench.core.codes import Code, Note
from workbench.core.errors import InputError
from workbench.inputs.datasets.items import Item, ItemDataset
from workbench.inputs.reading import is_picture
from workbench.loaders.model import Model

_CLUTTER = ("thumbs.db", "desktop.ini")


class ClassFolders(ItemDataset):
    def __init__(self, folder: Path) -> None:
        classes = [x for x in _visible(folder, folder.iterdir()) if x.is_dir()]
        self._names, by_class, self._others = [x.name for x in classes], [], list[Path]()
        for inside in classes:
            found = [x for x in _visible(folder, inside.rglob("*")) if not x.is_dir()]
            self._others += [x.relative_to(folder) for x in found if not is_picture(x)]
            by_class.append([Item(x, inside.name, str(x.relative_to(folder))) for x in found if is_picture(x)])
        # The classes take turns, so that `limit` and the calibration see them all.
        super().__init__(folder.name, [x for turn in itertools.zip_longest(*by_class) for x in turn if x])

    def class_names(self, model: Model) -> list[str]:
        return model.class_names or ([] if all(map(str.isdigit, self._names)) else self._names)

    def notes(self, model: Model) -> list[str]:
        notes: list[str] = []
        if self.class_names(model) and not model.class_names:
            order = "The model does not name its classes, so the folders are numbered in sorted order, from 0."
            notes.append(Note(order, Code.CLASS_ORDER))
        if self._others:
            skipped = f"Skipped {len(self._others)} of the files, such as {self._others[0]}, which are no pictures."
            notes.append(Note(skipped, Code.SKIPPED_INPUT))
        return notes


def _visible(folder: Path, paths: Iterable[Path]) -> list[Path]:
    def hidden(path: Path) -> bool:
        parts = path.relative_to(folder).parts
        return path.name.lower() in _CLUTTER or any(part.startswith((".", "__MACOSX")) for part in parts)

    return sorted(path for path in paths if not hidden(path))


def has_classes(folder: Path) -> bool:
    inside = _visible(folder, folder.iterdir())
    return any(path.is_dir() for path in inside) and not any(map(is_picture, inside))


def read(folder: Path) -> ItemDataset:
    if has_classes(folder):
        return ClassFolders(folder)
    inside = _visible(folder, folder.iterdir())
    if any(map(is_picture, (x for path in inside if path.is_dir() for x in path.rglob("*")))):
        loose = next(filter(is_picture, inside))
        raise InputError(f"{folder} has pictures both in subfolders and beside them, such as {loose.name}.")
    return ItemDataset(folder.name, [Item(path, None, path.name) for path in inside if is_picture(path)])
