"""Three small models that each go wrong in another way, and the inputs that show it."""

from collections import OrderedDict

import torch
from torch import nn

__all__ = ["loud_signal", "outlier_channel", "silent_frame"]


class RmsNorm(nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        power = (x * x).mean(-1, keepdim=True)
        return x / (power + 1e-5).sqrt()


class Decibels(nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return 4.343 * torch.log(x.square() + 1e-8)


def _network(middle: nn.Module, name: str, width: int) -> tuple[nn.Sequential, torch.Tensor]:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        block = OrderedDict(
            [("project", nn.Linear(width, width, bias=False)), (name, middle), ("mix", nn.Linear(width, width))]
        )
        layers = OrderedDict(
            embed=nn.Linear(32, width, bias=False), block=nn.Sequential(block), act=nn.ReLU(), head=nn.Linear(width, 10)
        )
        return nn.Sequential(layers).eval(), torch.randn(64, 32)


def loud_signal() -> tuple[nn.Module, torch.Tensor]:
    """Return a model with a hand-written RMS norm, and a signal in the hundreds."""
    model, x = _network(RmsNorm(), "norm", 64)
    return model, 600 * x


def silent_frame() -> tuple[nn.Module, torch.Tensor]:
    """Return a model that takes decibels, with a small constant that keeps the logarithm of silence finite."""
    model, x = _network(Decibels(), "level", 8)
    return model, 1000 * x[:8]


def outlier_channel() -> tuple[nn.Module, torch.Tensor]:
    """Return a model whose layer norm has one huge, ignored channel, as trained transformers do."""
    norm = nn.LayerNorm(512)
    model, x = _network(norm, "norm", 512)
    with torch.no_grad():
        norm.bias[3] = 400.0
        model.get_parameter("block.mix.weight")[:, 3] = 0.0
    return model, x
