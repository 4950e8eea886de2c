"""DLRM, a recommendation model: embedding bags and an MLP meet in pairwise dot products."""

import functools
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import plotly.graph_objects as go
import torch
from torch import nn

from workbench.comparison import timing
from workbench.comparison.build import build
from workbench.core import files, progress
from workbench.core.errors import Unavailable, Unsupported
from workbench.core.torch_compat import jit_script
from workbench.inputs import bags, random_bags
from workbench.views import style

__all__ = [
    "DLRM",
    "batch",
    "interactions_figure",
    "random_batch",
    "realistic",
    "save_torchscript",
    "scores_figure",
    "throughput",
    "throughput_figure",
]
Batch = tuple[torch.Tensor, torch.Tensor, list[torch.Tensor]]


def _mlp(widths: Sequence[int], last: nn.Module) -> nn.Sequential:
    layers = [x for pair in zip(widths, widths[1:], strict=False) for x in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1], last)


class DLRM(nn.Module):
    """The default sizes are those of Tencent Forward's test model. The seeded weights let the embeddings matter."""

    def __init__(
        self,
        tables: Sequence[int] = (4, 3, 2),
        bottom: Sequence[int] = (4, 3, 2),
        top: Sequence[int] = (4, 2),
        seed: int = 1,
    ) -> None:
        super().__init__()
        pairs = torch.tril_indices(len(tables) + 1, len(tables) + 1, -1)
        self.pairs: torch.Tensor
        self.register_buffer("pairs", pairs[0] * (len(tables) + 1) + pairs[1], persistent=False)
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            torch.default_generator.manual_seed(seed)
            self.emb_l = nn.ModuleList(nn.EmbeddingBag(rows, bottom[-1], mode="sum") for rows in tables)
            self.bot_l = _mlp(bottom, nn.ReLU())
            self.top_l = _mlp([bottom[-1] + len(self.pairs), *top, 1], nn.Sigmoid())
            for name, parameter in self.named_parameters():
                if name.endswith("bias"):
                    parameter.fill_(0.2)  # so that the narrow layers are not dead
                else:
                    parameter.normal_(std=parameter.shape[1] ** -0.5)
        self.eval()

    def features(self, dense: torch.Tensor, offsets: torch.Tensor, indices: list[torch.Tensor]) -> torch.Tensor:
        """Return the dense features' vector and then each bag's, in the shape [batch, 1 + tables, width]."""
        vectors = [self.bot_l(dense)]
        for index, table in enumerate(self.emb_l):
            vectors.append(table(indices[index], offsets[index]))
        return torch.stack(vectors, dim=1)

    def forward(self, dense: torch.Tensor, offsets: torch.Tensor, indices: list[torch.Tensor]) -> torch.Tensor:
        vectors = self.features(dense, offsets, indices)
        products = torch.bmm(vectors, vectors.transpose(1, 2)).flatten(1).index_select(1, self.pairs)
        return self.top_l(torch.cat([vectors[:, 0], products], dim=1))


def realistic() -> DLRM:
    """Make a model of 26 tables with a million rows in all, and 13 dense features, as for the Criteo click logs."""
    shares = np.geomspace(1, 1e4, 26)
    rows = np.maximum(4, shares / shares.sum() * 1e6).astype(int)
    rows[-1] += 1_000_000 - rows.sum()
    return DLRM(rows.tolist(), bottom=(13, 256, 64, 16), top=(256, 64))


def save_torchscript(model: DLRM, path: files.PathLike) -> Path:
    with files.writing(path) as draft, progress.captured():
        draft.write_bytes(jit_script(model).save_to_buffer())
    return files.existing(path)


def _together(dense: torch.Tensor, tables: list[tuple[torch.Tensor, torch.Tensor]]) -> Batch:
    return dense, torch.stack([offsets for _, offsets in tables]), [indices for indices, _ in tables]


def batch(dense: Any, lists: Sequence[Sequence[Sequence[int]]]) -> Batch:
    """Make the model's inputs from rows of dense features and, for each table, one list of ids for each row."""
    return _together(torch.as_tensor(dense, dtype=torch.float32), [bags(table) for table in lists])


def random_batch(model: DLRM, size: int, seed: int = 0) -> Batch:
    layers: Any = model
    dense = torch.randn(size, layers.bot_l[0].in_features, generator=torch.Generator().manual_seed(seed))
    lengths = (0, 3) if size > 1 else (1, 3)
    return _together(
        dense,
        [
            random_bags(size, x.num_embeddings, lengths=lengths, seed=1000 * seed + n)
            for n, x in enumerate(layers.emb_l)
        ],
    )


def scores_figure(result: Any) -> go.Figure:
    figure = style.panels(["The chance of a click, for the first rows of the batch"], height=300)
    for name, scores, shade in (
        ("reference", result.references[0], style.REFERENCE),
        (result.name, result.outputs, style.BACKEND),
    ):
        figure.add_trace(go.Bar(y=scores[:32, 0].float().numpy(), name=style.plain(name), marker_color=shade))
    return figure.update_xaxes(title="row", dtick=1).update_yaxes(title="score", range=[0, 1])


def interactions_figure(model: DLRM, inputs: Batch, row: int = 0) -> go.Figure:
    with torch.no_grad():
        vectors = model.features(*inputs)[row]
    products = (vectors @ vectors.T).masked_fill(torch.ones(len(vectors), len(vectors)).triu().bool(), torch.nan)
    names = ["dense", *(f"bag {index}" for index in range(len(vectors) - 1))]
    figure = style.panels(
        [f"The dot products that the top MLP reads, for row {row}; an empty bag gives zeros"], height=480
    )
    figure.add_trace(go.Heatmap(z=products.numpy(), x=names, y=names, colorscale="RdBu", zmid=0, hoverongaps=False))
    return figure.update_yaxes(autorange="reversed", showgrid=False).update_xaxes(showgrid=False)


def rates(engine: Any, batches: Sequence[Batch]) -> dict[int, float]:
    """Measure rows a second at each batch size. The curve ends once a call takes a second."""
    found, device = {}, engine.device
    for dense, offsets, indices in sorted(batches, key=lambda inputs: len(inputs[0])):
        progress.step(f"timing a batch of {len(dense)}")
        placed = dense.to(device), offsets.to(device), [x.to(device) for x in indices]
        [samples] = timing.measure([functools.partial(engine, *placed)], device)
        found[len(dense)] = 1e3 * len(dense) / statistics.median(samples)
        if min(samples) > 1000:
            break
    return found


def throughput(
    model: Any, batches: Sequence[Batch], backends: Sequence[str], precision: str = "fp32", device: str = "cpu"
) -> Any:
    """Measure rows a second at each batch size, with one build for each backend."""
    import pandas as pd

    table: dict[str, dict[int, float]] = {}
    for backend in dict.fromkeys(backends):
        try:
            engine = build(model, batches[0], backend, precision, device=device, more_inputs=batches[1:])
        except (Unsupported, Unavailable) as error:
            print(f"{backend} is left out: {error}")
            continue
        table[backend] = rates(engine, batches)
    return pd.DataFrame(table).rename_axis("batch size")


def throughput_figure(table: Any, precision: str = "") -> go.Figure:
    at_precision = f", at {precision}" if precision else ""
    figure = style.panels([f"How does throughput grow with the batch{at_precision}?"])
    for backend in table:
        figure.add_trace(go.Scatter(x=table.index, y=table[backend], name=style.plain(backend), showlegend=True))
    figure.update_layout(margin_b=90)
    return figure.update_xaxes(type="log", title="batch size", tickvals=table.index).update_yaxes(
        type="log", title="rows a second", dtick=1
    )
