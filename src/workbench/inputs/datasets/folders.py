"""A folder of pictures or sounds, with one subfolder for each class or with none."""

import itertools
from collections.abc import Callable, Iterable
from pathlib import Path

from workbench.core.codes import Code, Note
from workbench.core.errors import InputError
from workbench.inputs.audio import is_audio
from workbench.inputs.datasets.items import Item, ItemDataset
from workbench.inputs.reading import is_picture
from workbench.loaders.model import Model

_CLUTTER = ("thumbs.db", "desktop.ini")


class ClassFolders(ItemDataset):
    def __init__(self, folder: Path) -> None:
        classes = [x for x in _visible(folder, folder.iterdir()) if x.is_dir()]
        self._names, by_class, self._others = [x.name for x in classes], [], list[Path]()
        is_item = _kind_in(folder)
        self._kind = "pictures" if is_item is is_picture else "sounds"
        for inside in classes:
            found = [x for x in _visible(folder, inside.rglob("*")) if not x.is_dir()]
            self._others += [x.relative_to(folder) for x in found if not is_item(x)]
            by_class.append([Item(x, inside.name, x.relative_to(folder).as_posix()) for x in found if is_item(x)])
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
            count, first = len(self._others), self._others[0]
            skipped = f"Skipped {count} of the files, such as {first}, which are no {self._kind}."
            notes.append(Note(skipped, Code.SKIPPED_INPUT))
        return notes


def _visible(folder: Path, paths: Iterable[Path]) -> list[Path]:
    def hidden(path: Path) -> bool:
        parts = path.relative_to(folder).parts
        return path.name.lower() in _CLUTTER or any(part.startswith((".", "__MACOSX")) for part in parts)

    # Windows' paths ignore case when they are sorted, which would number the classes differently.
    return sorted((path for path in paths if not hidden(path)), key=lambda path: path.parts)


def _kind_in(folder: Path) -> Callable[[Path], bool]:
    """Return the test for the kind of file that the folder has more of."""
    paths = _visible(folder, folder.rglob("*"))
    return is_audio if sum(map(is_audio, paths)) > sum(map(is_picture, paths)) else is_picture


def has_classes(folder: Path) -> bool:
    inside = _visible(folder, folder.iterdir())
    return any(path.is_dir() for path in inside) and not any(map(_kind_in(folder), inside))


def read(folder: Path) -> ItemDataset:
    if has_classes(folder):
        return ClassFolders(folder)
    inside, is_item = _visible(folder, folder.iterdir()), _kind_in(folder)
    if any(map(is_item, (x for path in inside if path.is_dir() for x in path.rglob("*")))):
        loose = next(filter(is_item, inside))
        raise InputError(f"{folder} has its files both in subfolders and beside them, such as {loose.name}.")
    return ItemDataset(folder.name, [Item(path, None, path.name) for path in inside if is_item(path)])
