"""A graph network that tells the 3-D Tetris pieces apart however they are turned."""

from typing import Any

import torch
from torch import nn

from workbench.scenarios.tetris_pieces import LABELS, RADIUS, graph, logits_figure, moved, pieces, pieces_figure
from workbench.scenarios.turntable import Turntable

__all__ = ["LABELS", "RADIUS", "Turntable", "graph", "logits_figure", "moved", "pieces", "pieces_figure", "train"]


def _sum_into(rows: int, index: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    spread = index.view(-1, *[1] * (values.ndim - 1)).expand_as(values)
    return values.new_zeros(rows, *values.shape[1:]).scatter_add(0, spread, values)


class TetrisNetwork(nn.Module):
    """Vectors turn with the piece, and only their dot and triple products reach the MLP.

    The triple product changes sign in a mirror, which is what separates the chiral pair.
    """

    def __init__(self, width: int = 64) -> None:
        super().__init__()
        self.message = nn.Sequential(nn.Linear(8, width), nn.SiLU(), nn.Linear(width, width), nn.SiLU())
        self.head = nn.Linear(width, len(LABELS))

    def forward(
        self, features: torch.Tensor, positions: torch.Tensor, edges: torch.Tensor, batch: torch.Tensor
    ) -> torch.Tensor:
        senders, receivers, nodes = edges[0], edges[1], positions.shape[0]
        edge = positions[senders] - positions[receivers]
        degree, vector = _sum_into(nodes, receivers, features[senders]), _sum_into(nodes, receivers, edge)
        a, b = vector[senders], vector[receivers]
        normal = a.roll(-1, 1) * b.roll(1, 1) - a.roll(1, 1) * b.roll(-1, 1)  # the cross product
        products = [
            (u * v).sum(1, keepdim=True) for u, v in ((a, a), (b, b), (a, b), (a, edge), (b, edge), (normal, edge))
        ]
        messages = self.message(torch.cat([degree[senders], degree[receivers], *products], dim=1))
        count: Any = batch.max() + 1  # a trace follows a tensor here, and export follows a number
        return self.head(_sum_into(count if torch.jit.is_tracing() else count.item(), batch[receivers], messages))


def train(seed: int = 0) -> nn.Module:
    """Train a network until it gets all 8 right, and stop before the logits grow into the hundreds."""
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        torch.default_generator.manual_seed(seed)
        network, inputs = TetrisNetwork(), graph(pieces())
        optimiser = torch.optim.Adam(network.parameters(), lr=0.01)
        for _ in range(1000):
            loss = nn.functional.cross_entropy(network(*inputs), torch.arange(len(LABELS)))
            if loss < 0.02:
                break
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
    optimiser.zero_grad()
    return network.eval().requires_grad_(False)
