"""What scoring a dataset costs: python benchmarks/evaluation.py [speed|memory|ranking|table]"""

import functools
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pandas as pd
import torch
import torchvision
from common import SENTENCES, line, run, start
from sklearn.metrics import ndcg_score, root_mean_squared_error
from torch.utils.data import DataLoader, IterableDataset
from waiting import footprint, seconds

import workbench as wb

BATCH = 16
RERANKER = "hf://cross-encoder/ms-marco-MiniLM-L6-v2"


class Pictures(IterableDataset[tuple[torch.Tensor, int]]):
    """Made as they are read, so that the data itself takes no memory."""

    def __init__(self, count: int) -> None:
        self.count = count

    def __iter__(self) -> Iterator[tuple[torch.Tensor, int]]:
        random = torch.Generator().manual_seed(0)
        return ((torch.rand(3, 224, 224, generator=random), number % 1000) for number in range(self.count))


def evaluate(model: torch.nn.Module, items: int, backend: str) -> None:
    data = DataLoader(Pictures(items), BATCH)
    wb.compare(model, data, task="classification", backends=[backend], precisions=["fp32"], device="cpu", timing=False)


def speed() -> None:
    """The plain loop runs the reference and the engine. Builds are left out by taking off a run on one batch."""
    model, items = torchvision.models.resnet18().eval(), 20 * BATCH
    engine = wb.build(model, torch.rand(BATCH, 3, 224, 224), "onnxruntime", device="cpu")

    def plain() -> None:
        for call in (model, engine):
            sum(int((call(x).argmax(1) == y).sum()) for x, y in DataLoader(Pictures(items), BATCH))

    evaluate(model, BATCH, "onnxruntime")
    ours, theirs = list[float](), list[float]()
    for _ in range(3):
        few, many = (seconds(functools.partial(evaluate, model, x, "onnxruntime")) for x in (BATCH, BATCH + items))
        time.sleep(0.1)
        ours, theirs = [*ours, many - few], [*theirs, seconds(plain)]
    what = f"scoring {items} pictures / a plain loop"
    line(what, statistics.median(ours), statistics.median(theirs), "s", "at most 1.2x")


def memory() -> None:
    model = torchvision.models.resnet18().eval()
    evaluate(model, BATCH, "onnxruntime")
    few, many = (footprint(functools.partial(evaluate, model, items, "onnxruntime"))[1] for items in (64, 640))
    line("peak memory, 640 pictures / 64", many, few, "MB", "at most 1.2x")


def scoring_time(evaluate_on: Callable[[int], object], few: int, many: int) -> float:
    """Return the time that `many` more items add, which leaves out the builds and the workers' start."""
    return seconds(functools.partial(evaluate_on, few + many)) - seconds(functools.partial(evaluate_on, few))


def ranking() -> None:
    """The plain loop tokenizes and scores on both sides, and takes scikit-learn's NDCG of each query."""
    model, random, candidates = wb.load(RERANKER), np.random.default_rng(0), 16
    module = model.module()
    original, texts, queries = wb.load(RERANKER), SENTENCES.read_text().splitlines(), 24
    pairs = pd.DataFrame(
        {"query": np.repeat(texts, candidates), "passage": random.choice(texts, len(texts) * candidates)}
    )
    pairs["label"] = random.integers(2, size=len(pairs))

    def evaluate_on(count: int) -> None:
        data = wb.inputs.dataset(pairs[: count * candidates], batch_size=candidates)
        wb.compare(model, data, backends=["eager"], precisions=["fp32"], reference=original, device="cpu", timing=False)

    def plain() -> None:
        for _, rows in 2 * list(pairs[: queries * candidates].groupby("query")):
            tokens = model.tokenizer(list(rows["query"]), list(rows["passage"]), padding=True, return_tensors="pt")
            ndcg_score([rows["label"]], module(**tokens).logits.T, k=10)

    evaluate_on(2)
    turns = [(scoring_time(evaluate_on, 2, queries), seconds(plain)) for _ in range(3)]
    ours, theirs = map(statistics.median, zip(*turns, strict=True))
    line(f"ranking {queries * candidates} pairs / a plain loop", ours, theirs, "s", "at most 1.2x")


def table() -> None:
    """A small model on many rows of features, where the bookkeeping for each row weighs most."""
    layers = torch.nn.Linear(20, 256), torch.nn.ReLU(), torch.nn.Linear(256, 256), torch.nn.ReLU()
    model, rows = torch.nn.Sequential(*layers, torch.nn.Linear(256, 1)).eval(), 100_000
    frame = pd.DataFrame(torch.randn(rows + 10_000, 20).numpy()).add_prefix("feature ")
    features = torch.tensor(frame.to_numpy())
    frame["target"] = (model(features)[:, 0] + 0.02 * torch.randn(len(frame))).numpy()
    engine = wb.build(model, features[:1024], "torchscript", device="cpu")

    def evaluate_on(count: int) -> None:
        choices: dict[str, Any] = {"backends": ["torchscript"], "precisions": ["fp32"], "device": "cpu"}
        wb.compare(model, frame[:count], task="regression", timing=False, **choices)

    def plain() -> None:
        for call in (model, engine):
            answers = torch.cat([call(batch) for batch in features[:rows].split(1024)])
            root_mean_squared_error(frame["target"][:rows], answers)

    evaluate_on(1000)
    ours = scoring_time(evaluate_on, 10_000, rows)
    line(f"scoring {rows:,} rows / a plain loop", ours, seconds(plain), "s", "at most 1.2x")
    few, many = (footprint(functools.partial(evaluate_on, count))[1] for count in (10_000, 10_000 + rows))
    line(f"peak memory, {10_000 + rows:,} rows / 10,000", many, few, "MB")


if __name__ == "__main__":
    start("cpu")
    run({"speed": speed, "memory": memory, "ranking": ranking, "table": table})
