"""How often a verdict is wrong on simulated builds: python benchmarks/verdicts.py"""

import random
from collections import Counter

import numpy as np
import torch

from workbench.judging import intervals
from workbench.judging.numeric import judge

# The relative error of a healthy build: several layers' rounding, and at int8 an SQNR of 32 dB.
NOISE = {"fp32": 1e-6, "fp16": 1e-3, "bf16": 6e-3, "int8": 0.025}
KINDS = {
    "features": lambda x: x,
    "logits on an offset": lambda x: 3 * x - 20,
    "after a ReLU": torch.relu,
    "probabilities": lambda x: (2 * x).softmax(-1),
    "columns of several units": lambda x: x * torch.logspace(-2, 2, x.shape[-1]),
}


def numeric_false_alarms(count: int = 4000) -> None:
    """The noise goes in before the last layer, as a real build's does."""
    draw, alarms = random.Random(0), Counter[str]()
    torch.manual_seed(0)
    for _ in range(count):
        sizes = [draw.choice([1, 2, 3, 8, 32]), *[draw.randint(2, 24)] * draw.randint(0, 1)]
        hidden = torch.randn(*sizes, draw.choice([2, 4, 10, 64, 256]))
        last_layer = KINDS[draw.choice(list(KINDS))]
        for precision, noise in NOISE.items():
            got = last_layer(hidden + noise * hidden.square().mean().sqrt() * torch.randn_like(hidden))
            alarms[precision] += bool(judge(got, last_layer(hidden), precision).reason)
    print(f"healthy outputs that differ: {alarms.total()} of {count * len(NOISE):,}, by precision {dict(alarms)}")


def statuses(items: int, lost: float, gained: float, runs: int = 1000, budget: float = 0.01) -> Counter[str]:
    """The reference is right on 90% of the items, and the build loses and gains the given shares of them all."""
    found = Counter[str]()
    for draws in np.random.default_rng(0).random((runs, items)):
        estimate = intervals.of_means("accuracy", (draws >= lost) & (draws < 0.9 + gained), draws < 0.9)
        metric = estimate.finished(exact=False, max_drop=budget)
        found["differs" if metric.drop > budget else "agrees" if metric.has_evidence else "unchecked"] += 1
    return found


def verdicts_by_accuracy() -> None:
    print("items  true drop of 3%: agrees | no true drop, 0.6% of answers changed: agrees, unchecked, differs")
    for items in (20, 100, 120, 150, 200, 300, 1000):
        harmful, healthy = statuses(items, 0.027, 0), statuses(items, 0.003, 0.003)
        shares = ", ".join(f"{healthy[x] / healthy.total():.1%}" for x in ("agrees", "unchecked", "differs"))
        print(f"{items:5}  {harmful['agrees'] / harmful.total():.1%} | {shares}")


if __name__ == "__main__":
    numeric_false_alarms()
    verdicts_by_accuracy()
