"""What a model's configuration says of its task and its classes."""

import re
from collections.abc import Mapping
from typing import Any

from workbench.core.tasks import task_of


def task_and_classes(config: Mapping[str, Any]) -> tuple[str | None, list[str]]:
    """Return the name of the task and the names of the classes, from a config.json of transformers or timm."""
    if "pretrained_cfg" in config:
        return task_of(config), _timm_classes(config)
    by_number = {int(number): str(name) for number, name in (config.get("id2label") or {}).items()}
    names = [by_number.get(number, "") for number in range(max(by_number, default=-1) + 1)]
    return task_of(config), [] if all(re.fullmatch(r"LABEL_\d+", name) for name in names) else names


def transformers_config(model: Any) -> Any:
    """Return the configuration of a loaded model that is a transformers module, and otherwise None."""
    return model.source.config if getattr(model, "from_transformers", False) else None


def _timm_classes(config: Mapping[str, Any]) -> list[str]:
    if names := config.get("label_names") or config["pretrained_cfg"].get("label_names"):
        return list(names)
    from timm.data import ImageNetInfo, infer_imagenet_subset

    count = config.get("num_classes") or 0
    if not (subset := infer_imagenet_subset({"num_classes": count})):
        return []
    known = ImageNetInfo(subset)
    return [f"{known.index_to_description(x, detailed=False)}, {known.index_to_label_name(x)}" for x in range(count)]
