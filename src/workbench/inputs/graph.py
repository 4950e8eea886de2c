"""Graphs from point positions."""

from typing import Any

import torch

from workbench.core.errors import InputError


def radius_graph(positions: Any, radius: float, batch: Any = None) -> torch.Tensor:
    """Return edges `[2, E]` (senders, receivers) between points of one `batch` that are at most `radius` apart.

    There are no self-loops, and edges are sorted by receiver and then by sender.
    """
    from scipy.spatial import KDTree

    positions = torch.as_tensor(positions)
    if positions.ndim != 2 or not positions.isfinite().all():
        raise InputError(f"positions must be finite and of shape [nodes, dimensions], not {list(positions.shape)}.")
    if not 0 <= radius < float("inf"):
        raise InputError(f"radius must be finite and not negative, not {radius}.")
    batch = torch.zeros(len(positions)) if batch is None else torch.as_tensor(batch).cpu()
    if batch.shape != positions.shape[:1]:
        raise InputError(f"batch needs one entry for each of the {len(positions)} nodes, not {list(batch.shape)}.")
    # One more coordinate moves the graphs out of each other's reach.
    apart = batch.unique(return_inverse=True)[1].double() * (2 * radius + 1)
    points = torch.column_stack([positions.detach().cpu().double(), apart]).numpy()
    pairs = torch.from_numpy(KDTree(points).query_pairs(radius, output_type="ndarray")).long().T
    edges = torch.cat([pairs, pairs.flip(0)], dim=1)
    return edges[:, (edges[1] * len(positions) + edges[0]).argsort()].to(positions.device)
