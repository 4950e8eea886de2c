"""A softmax as an ONNX file, and photographs for an image classifier."""

from pathlib import Path
from typing import Any

import numpy as np
import onnx
import plotly.graph_objects as go
import torch
from onnx import helper
from PIL import Image

from workbench.core import files
from workbench.inputs import pictures
from workbench.views import style

__all__ = ["answers_figure", "calibration_batches", "photograph_batch", "photographs_figure", "write_softmax"]

# scikit-image ships these photographs. No subject is in both lists.
_CALIBRATION = ("astronaut.png", "motorcycle_left.png", "hubble_deep_field.jpg", "ihc.png", "brick.png", "coins.png")
_TEST = ("chelsea.png", "coffee.png", "rocket.jpg", "camera.png")


def write_softmax(path: files.PathLike) -> Path:
    """Write a softmax over the 3 channels of a float32 [1, 3, 224, 224] input."""
    ends = [
        [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [1, 3, 224, 224])] for name in ("input", "output")
    ]
    graph = helper.make_graph(
        [helper.make_node("Softmax", ["input"], ["output"], "softmax", axis=1)], "softmax", ends[0], ends[1]
    )
    with files.writing(path) as draft:
        onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), draft)
    return files.existing(path)


def _photograph(name: str) -> Image.Image:
    from skimage import data

    return Image.open(Path(data.data_dir) / name).convert("RGB")


def photograph_batch(model: Any) -> torch.Tensor:
    """Return four photographs, preprocessed for `model`."""
    return pictures(map(_photograph, _TEST), model)


def calibration_batches(model: Any) -> list[torch.Tensor]:
    """Return six other photographs, each as a batch of four views: whole, mirrored, and two close-ups."""

    def views(picture: Image.Image) -> list[Image.Image]:
        width, height = picture.size
        corners = (0, 0, width * 2 // 3, height * 2 // 3), (width // 3, height // 3, width, height)
        return [picture, picture.transpose(Image.Transpose.FLIP_LEFT_RIGHT), *map(picture.crop, corners)]

    return [pictures(views(_photograph(name)), model) for name in _CALIBRATION]


def photographs_figure() -> go.Figure:
    figure = style.panels([Path(name).stem for name in _TEST], height=240)
    for column, name in enumerate(_TEST, 1):
        picture = _photograph(name)
        picture.thumbnail((128, 128))
        figure.add_trace(go.Image(z=np.asarray(picture), hoverinfo="skip"), 1, column)
    return figure.update_xaxes(visible=False).update_yaxes(visible=False)


def answers_figure(result: Any) -> go.Figure:
    """Draw the reference's three likeliest classes for each photograph, and the backend's probabilities."""
    from timm.data import ImageNetInfo

    classes, figure = ImageNetInfo(), style.panels([Path(name).stem for name in _TEST], height=320)
    reference, backend = (logits.float().softmax(-1) for logits in (result.references[0], result.outputs))
    for row in range(len(_TEST)):
        top = reference[row].topk(3).indices
        names = [classes.index_to_description(int(index)).split(",")[0] for index in top]
        for label, beliefs, colour in (
            ("reference", reference, style.REFERENCE),
            (result.name, backend, style.BACKEND),
        ):
            bars = go.Bar(
                x=names, y=beliefs[row, top].numpy(), name=style.plain(label), marker_color=colour, showlegend=not row
            )
            figure.add_trace(bars, 1, row + 1)
    return figure.update_yaxes(range=[0, 1]).update_yaxes(title="probability", col=1)
