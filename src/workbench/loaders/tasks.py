"""What a model's configuration says of its task and its classes."""

import re
from collections.abc import Mapping
from typing import Any

_TASKS = {
    "For(Sequence|Image|Audio)Classification": "classification",
    "ForObjectDetection": "detection",
    "ForSemanticSegmentation": "segmentation",
    "(Whisper|Speech2Text)ForConditionalGeneration": "transcription",
}


def task_and_classes(config: Mapping[str, Any]) -> tuple[str | None, list[str]]:
    """From the config.json of transformers or timm."""
    if "pretrained_cfg" in config:
        count = config.get("num_classes") or 0
        return "classification" if count else "embedding", _timm_classes(config, count)
    by_number = {int(number): str(name) for number, name in (config.get("id2label") or {}).items()}
    names = [by_number.get(number, "") for number in range(max(by_number, default=-1) + 1)]
    architecture = (config.get("architectures") or [""])[0]
    task = next((task for pattern, task in _TASKS.items() if re.search(pattern, architecture)), None)
    if task == "classification" and (
        len(names) == 1 or config.get("problem_type") not in (None, "single_label_classification")
    ):
        task = None  # a score, or several labels at once
    return task, [] if all(re.fullmatch(r"LABEL_\d+", name) for name in names) else names


def transformers_config(model: Any) -> Any:
    """Return the configuration of a loaded model that is a transformers module, and otherwise None."""
    return model.source.config if getattr(model, "from_transformers", False) else None


def _timm_classes(config: Mapping[str, Any], count: int) -> list[str]:
    if names := config.get("label_names") or config["pretrained_cfg"].get("label_names"):
        return list(names)
    from timm.data import ImageNetInfo, infer_imagenet_subset

    if not (subset := infer_imagenet_subset({"num_classes": count})):
        return []
    known = ImageNetInfo(subset)
    return [f"{known.index_to_description(x, detailed=False)}, {known.index_to_label_name(x)}" for x in range(count)]
