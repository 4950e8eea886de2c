"""A small classifier, and labelled pictures that it has not seen: scikit-learn's copy of the UCI handwritten digits."""

import csv
from collections import OrderedDict
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from sklearn.datasets import load_digits
from torch import nn

from workbench.core.files import PathLike

_TRAINED_ON = 800  # the first of the 1,797


def _digits() -> tuple[np.ndarray, np.ndarray]:
    data = load_digits()
    return (data.images * 255 / 16).round().astype(np.uint8), data.target


def _pixels(pictures: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(pictures)[:, None].expand(-1, 3, -1, -1) / 255


def unseen(count: int) -> torch.Tensor:
    """Return a batch of digits that the classifier was not trained on."""
    return _pixels(_digits()[0][_TRAINED_ON:][:count])


def classifier() -> nn.Module:
    """Train the classifier, which takes a few seconds."""
    pictures, numbers = (x[:_TRAINED_ON] for x in _digits())
    pixels, labels = _pixels(pictures), torch.from_numpy(numbers)
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        torch.default_generator.manual_seed(0)
        layers = {"conv1": nn.Conv2d(3, 16, 3), "relu1": nn.ReLU(), "conv2": nn.Conv2d(16, 32, 3), "relu2": nn.ReLU()}
        layers |= {"flatten": nn.Flatten(), "hidden": nn.Linear(512, 64), "relu3": nn.ReLU(), "head": nn.Linear(64, 10)}
        model = nn.Sequential(OrderedDict(layers))
        optimiser = torch.optim.Adam(model.parameters(), 3e-3)
        for rows in (rows for _ in range(20) for rows in torch.randperm(_TRAINED_ON).split(50)):
            optimiser.zero_grad()
            nn.functional.cross_entropy(model(pixels[rows]), labels[rows], label_smoothing=0.05).backward()
            optimiser.step()
    model.zero_grad()
    return model.eval()


class WithShifts(nn.Module):
    """Test-time augmentation: the mean over the picture and four copies that are moved by a pixel."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        moved = (input.roll(step, axis) for axis in (2, 3) for step in (-1, 1))
        return torch.stack([self.model(picture) for picture in (input, *moved)]).mean(0)


def write_table(folder: PathLike) -> Path:
    """Write the unseen digits as PNG files, and a CSV file that lists them with their labels."""
    table = Path(folder) / "digits.csv"
    table.parent.mkdir(parents=True, exist_ok=True)
    rows = [("picture", "label")]
    for number, (picture, label) in enumerate(zip(*(x[_TRAINED_ON:] for x in _digits()), strict=True)):
        Image.fromarray(picture).save(table.with_name(f"{number}.png"))
        rows.append((f"{number}.png", str(label)))
    with table.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(rows)
    return table
