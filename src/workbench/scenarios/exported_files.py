"""A small picture model, and ONNX files of it with the faults that exports commonly have."""

import copy
import warnings
from pathlib import Path

import torch
from skimage import data, transform
from torch import nn

from workbench.core.files import PathLike

__all__ = ["original", "photographs", "with_frozen_branch", "with_opencv_inputs", "with_stale_layer"]


class Exposure(nn.Module):
    """Brightens a batch that was taken in the dark."""

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        if image.mean() < 0.1:
            return image * 4
        return image


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.exposure = Exposure()
        self.stem, self.body, self.head = nn.Conv2d(3, 8, 3, 2), nn.Conv2d(8, 16, 3, 2), nn.Linear(16 * 7 * 7, 10)

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        features = self.body(self.stem(self.exposure(image)).relu()).relu()
        return self.head(features.flatten(1))


class _FromOpenCV(nn.Module):
    def forward(self, image: torch.Tensor) -> torch.Tensor:
        return image.flip(1) / 255


def original() -> nn.Module:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return Classifier().eval()


def photographs() -> torch.Tensor:
    """Return three of scikit-image's photographs, as RGB in 0..1."""
    small = [transform.resize(picture, (32, 32)) for picture in (data.chelsea(), data.coffee(), data.rocket())]
    return torch.stack([torch.from_numpy(picture) for picture in small]).permute(0, 3, 1, 2).float().contiguous()


def _traced(model: nn.Module, example: torch.Tensor, path: PathLike) -> Path:
    with warnings.catch_warnings(action="ignore"):  # as whoever made such a file did
        torch.onnx.export(model.eval(), (example,), str(path), input_names=["image"], dynamo=False)
    return Path(path)


def with_opencv_inputs(model: nn.Module, path: PathLike) -> Path:
    """Write a file that takes BGR pixels in 0..255."""
    return _traced(nn.Sequential(_FromOpenCV(), model), 255 * photographs(), path)


def with_stale_layer(model: nn.Module, path: PathLike, layer: str = "body") -> Path:
    """Write a file that has one layer from another checkpoint, and ends with a softmax."""
    other = copy.deepcopy(model)
    weight = other.get_parameter(f"{layer}.weight").data
    weight += 0.2 * weight.std() * torch.randn(weight.shape, generator=torch.Generator().manual_seed(0))
    return _traced(nn.Sequential(other, nn.Softmax(-1)), photographs(), path)


def with_frozen_branch(model: nn.Module, path: PathLike) -> Path:
    """Write a file that was traced on bright pictures, and so never brightens a dark one."""
    return _traced(model, photographs(), path)
