"""What scoring a dataset costs: python benchmarks/evaluation.py [speed|memory]"""

import functools
import statistics
import time
from collections.abc import Iterator

import torch
import torchvision
from common import line, run, start
from torch.utils.data import DataLoader, IterableDataset
from waiting import footprint, seconds

import workbench as wb

BATCH = 16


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


if __name__ == "__main__":
    start("cpu")
    run({"speed": speed, "memory": memory})
