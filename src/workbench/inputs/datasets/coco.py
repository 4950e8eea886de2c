"""Pictures with boxes, in COCO's JSON format."""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch

from workbench.core.errors import InputError, one_line
from workbench.core.tasks import DataNeeds
from workbench.inputs.datasets import masks
from workbench.inputs.datasets.items import Item, ItemDataset
from workbench.inputs.datasets.labels import Classes
from workbench.inputs.reading import FILE_KINDS, text_of, upright_rgb
from workbench.loaders.model import Model

_MOST_CLASSES = 1_000_000  # larger ids are a database's keys, and no model's class numbers


class Coco(ItemDataset):
    """A COCO file. A label is torchvision's: `boxes` in the prepared picture's pixels, `labels` and `iscrowd`."""

    def __init__(self, path: Path, data: dict[str, Any]) -> None:
        self._categories = {int(x["id"]): str(x["name"]) for x in data.get("categories", ())}
        boxes = defaultdict(list)
        for annotation in data.get("annotations", ()):
            x, y, width, height = map(float, annotation["bbox"])
            kind = int(annotation["category_id"]), int(annotation.get("iscrowd", 0))
            boxes[annotation["image_id"]].append(([x, y, x + width, y + height], *kind))
        if strays := boxes.keys() - {picture["id"] for picture in data["images"]}:
            raise InputError(f"{path.name} has boxes for the image {min(strays)!r}, which it does not list.")
        items, labelled = [], bool(boxes)
        for picture in data["images"]:
            place = f"Image {picture['id']} of {path.name}"
            file = _find(path, picture["file_name"], place)
            size = (picture["width"], picture["height"]) if picture.get("width") else upright_rgb(file).size
            items.append(Item(file, {"size": size, "boxes": boxes[picture["id"]]} if labelled else None, place))
        super().__init__(path.name, items)

    def class_names(self, model: Model) -> list[str]:
        last = max(self._categories, default=-1)
        if model.class_names or last > _MOST_CLASSES:
            return model.class_names
        return [self._categories.get(number, str(number)) for number in range(last + 1)]

    def _labels(self, model: Model | None, needs: DataNeeds) -> list[Any]:
        used = {box[1] for item in self.items if item.label for box in item.label["boxes"]}
        if used:
            masks.require_whole_pictures(model, "boxes")
        if model and model.class_names:
            classes, order = self._classes_by_name(Classes(model.class_names), used), []
        else:
            classes, order = {number: number for number in used}, sorted(self._categories)
        return [item.label and item.label | {"classes": classes, "categories": order} for item in self.items]

    def _classes_by_name(self, classes: Classes, used: set[int]) -> dict[int, int]:
        """A category is the class of the same name. One that is spelt otherwise follows the numbering of the rest."""
        named = {x: found for x, name in self._categories.items() if (found := classes.named(name)) is not None}
        if not (unnamed := sorted(used - named.keys())):
            return named
        numberings = [{number: number for number in used | self._categories.keys() if number < len(classes.names)}]
        if len(self._categories) == len(classes.names):
            numberings.insert(0, {number: rank for rank, number in enumerate(sorted(self._categories))})
        for numbering in numberings:
            if named.items() <= numbering.items() and used <= numbering.keys():
                return numbering
        raise InputError(
            f"The category {self._categories.get(unnamed[0], unnamed[0])!r} of {self.name} is none of the model's "
            "classes, and the file numbers its categories otherwise than the model. Give it the model's name for it."
        )

    def _label(self, label: Any, item: Item, size: tuple[int, ...], model: Model | None) -> Any:
        if label is None:
            return None
        corners, categories, crowds = ([box[part] for box in label["boxes"]] for part in range(3))
        scale = torch.tensor([size[1] / label["size"][0], size[0] / label["size"][1]]).repeat(2)
        return {
            "boxes": torch.tensor(corners).reshape(-1, 4) * scale,
            "labels": torch.tensor([label["classes"][number] for number in categories], dtype=torch.int64),
            "iscrowd": torch.tensor(crowds, dtype=torch.int64),
            "categories": label["categories"],  # for a model that numbers them from 0, without gaps
        }


def _find(path: Path, name: str, place: str) -> Path:
    """Look beside the file, in images/, and where COCO puts it: val2017/ for annotations/instances_val2017.json."""
    split = path.stem.rpartition("_")[2]
    for folder in (".", "images", split, "..", "../images", f"../{split}"):
        if (file := path.parent / folder / name.replace("\\", "/")).is_file():
            return file
    raise InputError(f"{place} is {name}, but there is no file {path.parent / name}.")


def read(path: Path) -> Coco:
    try:
        return Coco(path, json.loads(text_of(path)))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(
            f"{path} is not COCO JSON, with images, annotations and categories ({one_line(error, 100)}). "
            f"Nor is it SQuAD JSON, or a table with an object for each row. {FILE_KINDS}"
        ) from None
