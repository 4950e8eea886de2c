"""The gate, tuning, the profile and the bundle: python benchmarks/shipping.py [gate|tune|profile|bundle]"""

import contextlib
import itertools
import json
import statistics
import subprocess
import sys
import time
import venv
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from common import MINILM, SCRATCH, SENTENCES, line, run, side_by_side, start

import workbench as wb
from workbench.reports.profile import BETWEEN
from workbench.scenarios import onnx_precision

RESNET = "hf://timm/resnet18.a1_in1k"


def convolutions(count: int) -> torch.nn.Module:
    torch.manual_seed(0)
    return torch.nn.Sequential(*(torch.nn.Conv2d(32, 32, 3, padding=1) for _ in range(count))).eval()


@contextlib.contextmanager
def beside_a_busy_process() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
        try:
            yield
        finally:
            busy.kill()


def gate() -> None:
    """Twelve convolutions for ten are the 1.2x slowdown. The baseline is the bundle of the ten."""
    x, bundle = torch.randn(1, 32, 56, 56), SCRATCH / "baseline"
    wb.build(convolutions(10), x, "onnxruntime", device="cpu").save_bundle(bundle)
    for threads in (1, 2):
        for layers, runs, target in ((12, 10, "9 regressions"), (10, 15, "no false alarm")):
            begin = time.perf_counter()
            with beside_a_busy_process():
                model = convolutions(layers)
                changes = [wb.gate(model, x, baseline=bundle, device="cpu", threads=threads) for _ in range(runs)]
            seconds = (time.perf_counter() - begin) / runs
            outcomes = dict(Counter(change.outcome for change in changes))
            ratios = " ".join(change.pairs[0].speed.partition(" ")[0] for change in changes)
            print(f"{threads} thread(s), {layers} layers for 10: {outcomes}  (target {target})")
            print(f"    {seconds:.0f} s a run; it measured {ratios}", flush=True)


def loop(call: Callable[[], object], calls: int) -> list[float]:
    marks = [time.perf_counter()]
    for _ in range(calls + 5):
        call()
        marks.append(time.perf_counter())
    return (1e3 * np.diff(marks)[5:]).tolist()


def tune() -> None:
    """The exhaustive search checks each setting, and times 1,000 calls of it. Both start with the builds cached."""
    model, x, budget = convolutions(4), torch.randn(16, 32, 28, 28), 12.0
    backends, threads, sizes = ["eager", "onnxruntime", "openvino"], [1, 2], [1, 4, 16]
    choices: dict[str, Any] = {"precisions": "fp32", "device": "cpu"}
    for size in sizes:
        wb.compare(model, x[:size], backends=backends, timing=False, **choices)
    begin = time.perf_counter()
    tuning = wb.tune(model, x, backends=backends, threads=threads, batch_sizes=sizes, p99_ms=budget, **choices)
    middle, best, calls, rates = time.perf_counter(), tuning.best(), {}, {}
    for backend, count, size in itertools.product(backends, threads, sizes):
        wb.compare(model, x[:size], backends=backend, threads=count, timing=False, **choices).assert_agrees()
        engine = wb.build(model, x[:size], backend, device="cpu", threads=count)
        call = calls[backend, count, size] = lambda engine=engine, batch=x[:size]: engine(batch)
        if np.percentile(samples := loop(call, 1000), 99) <= budget:
            rates[backend, count, size] = size / statistics.fmean(samples)
    line("tune / an exhaustive search", middle - begin, time.perf_counter() - middle, "s", "at most 0.33x")
    assert best and best.p99_ms
    ours, theirs = (best.backend, best.threads, best.batch_size), max(rates, key=rates.__getitem__)
    ms = side_by_side({str(key): calls[key] for key in (ours, theirs)})
    rate = [1e3 * key[2] / ms[str(key)] for key in (ours, theirs)]
    line(f"its choice {ours} / that search's {theirs}", rate[0], rate[1], "items/s", "at least 0.95x")
    line(
        "its p99 / an independent loop's",
        best.p99_ms,
        float(np.percentile(loop(calls[ours], 2000), 99)),
        "ms",
        "within 20%",
    )


def profile() -> None:
    resnet, minilm = wb.load(RESNET), wb.load(MINILM)
    sentences = wb.inputs.text(SENTENCES.read_text().splitlines()[:8], minilm)
    subjects = {"ResNet-18": (resnet, onnx_precision.photograph_batch(resnet)[:1]), "MiniLM": (minilm, sentences)}
    for (name, given), backend in itertools.product(subjects.items(), ["eager", "onnxruntime", "openvino"]):
        found = wb.profile(*given, backend, "fp32", device="cpu")
        measured = sum(row.ms for row in found.rows if row.layer != BETWEEN)
        line(f"{name} on {backend}, the rows but {BETWEEN} / latency", measured, found.latency_ms, "ms", "within 15%")


def bundle() -> None:
    model = wb.load(RESNET)
    for backend, weights in (("onnxruntime", "model.onnx"), ("openvino", "model.bin")):
        engine = wb.build(model, onnx_precision.photograph_batch(model)[:2], backend, device="cpu")
        folder, python = engine.save_bundle(SCRATCH / backend), SCRATCH / f"{backend}_env/bin/python"
        venv.create(python.parent.parent, with_pip=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", "-r", folder / "requirements.txt"], check=True)
        codes = [subprocess.run([python, folder / "check.py"]).returncode]
        with (folder / weights).open("r+b") as file:
            file.seek((folder / weights).stat().st_size // 2)
            file.write(bytes(20_000))
        codes += [subprocess.run([python, folder / "check.py"]).returncode]
        (folder / "settings.json").write_text(
            json.dumps(json.loads((folder / "settings.json").read_bytes()) | {"sha256": {}})
        )
        codes += [subprocess.run([python, folder / "check.py"]).returncode]
        print(
            f"{backend} in a fresh environment; intact, damaged, and damaged with no digests: {codes}  (target 0, 1, 1)"
        )


if __name__ == "__main__":
    start("cpu")
    run({"gate": gate, "tune": tune, "profile": profile, "bundle": bundle})
