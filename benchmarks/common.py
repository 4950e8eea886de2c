"""What the benchmarks share. They time with a loop of their own, so that they also check the workbench's."""

import os
import statistics
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path

import psutil
import torch

from workbench.core.devices import hardware

SENTENCES = Path(__file__).parent.parent / "data/sentences.txt"
MINILM = "hf://sentence-transformers/all-MiniLM-L6-v2"
_scratch = tempfile.TemporaryDirectory()
SCRATCH = Path(_scratch.name)


def start(device: str) -> None:
    os.environ.setdefault("WORKBENCH_CACHE", str(SCRATCH / "cache"))
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    print(f"{hardware(device)}, torch {torch.__version__}", flush=True)


def side_by_side(calls: dict[str, Callable[[], object]], rounds: int = 15, seconds: float = 0.1) -> dict[str, float]:
    """Median milliseconds. The calls take turns, and the first half of each turn is warm-up."""
    finish = torch.cuda.synchronize if torch.cuda.is_available() else lambda: None
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            time.sleep(0.1)  # until the previous runtime's threads have stopped spinning
            turn: list[float] = []
            while len(turn) < 4 or sum(turn) < 1e3 * seconds:
                begin = time.perf_counter()
                call()
                finish()
                turn.append(1e3 * (time.perf_counter() - begin))
            samples[name] += turn[len(turn) // 2 :]
    return {name: statistics.median(values) for name, values in samples.items()}


def footprint(action: Callable[[], object]) -> tuple[float, float]:
    """Seconds, and the peak in MB of this process and its workers together, above what they held before."""

    def held() -> float:
        total = 0
        for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
            try:
                total += process.memory_full_info().pss
            except psutil.Error:
                continue
        return total / 1e6

    before, peak, thread = held(), 0.0, threading.Thread(target=action)
    begin = time.perf_counter()
    thread.start()
    while thread.is_alive():
        peak = max(peak, held() - before)
        thread.join(0.1)
    return time.perf_counter() - begin, peak


def line(what: str, numerator: float, denominator: float, unit: str, target: str = "") -> None:
    figures = f"{numerator:.4g} {unit} / {denominator:.4g} {unit} = {numerator / denominator:.2f}x"
    print(f"{what}: {figures}{f'  (target {target})' if target else ''}", flush=True)


def run(sections: dict[str, Callable[[], None]]) -> None:
    """The sections named on the command line, or all of them."""
    for name in sys.argv[1:] or sections:
        sections[name]()
