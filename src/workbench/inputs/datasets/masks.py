"""A picture's mask, brought into line with the picture as the model gets it."""

import inspect
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps

from workbench.core.errors import InputError
from workbench.inputs import reading
from workbench.loaders.model import Model


def read(path: Path, picture: Path, model: Model | None) -> torch.Tensor:
    """Return the class of each pixel. A processor that takes masks crops, resizes and renumbers them."""
    mask = _class_numbers(path)
    processor: Any = model.processor if model else None
    if hasattr(processor, "preprocess") and "segmentation_maps" in inspect.signature(processor.preprocess).parameters:
        prepared = processor(reading.upright_rgb(picture), segmentation_maps=mask, return_tensors="pt")
        if "labels" not in prepared:
            raise InputError(
                f"{type(processor).__name__} gives a mask for each object, and not a class for each pixel."
            )
        return prepared["labels"][0].long()
    require_whole_pictures(model, "masks")
    return torch.from_numpy(mask).long()


def require_whole_pictures(model: Model | None, labels: str) -> None:
    """Raise if the model's preprocessing keeps only a part of each picture, while the labels describe all of it."""
    processor = model.processor if model else None
    is_timms = isinstance(processor, dict)  # its transforms all end in a crop
    if is_timms or getattr(processor, "do_center_crop", False) or getattr(processor, "crop_pct", None):
        raise InputError(
            f"The model's preprocessing crops the pictures and cannot crop their {labels}, which would not line up. "
            "Prepare both yourself, and pass a DataLoader."
        )


def _class_numbers(path: Path) -> np.ndarray:
    try:
        with Image.open(path) as opened:
            mask = np.array(ImageOps.exif_transpose(opened))
    except OSError as error:
        raise InputError(f"Cannot read the mask {path}: {error}") from None
    if mask.ndim != 2:
        raise InputError(f"The mask {path} is in colour, where each pixel must be a class number.")
    return mask.astype(np.uint8 if mask.itemsize == 1 else np.int32)
