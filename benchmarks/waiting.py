"""How long the user waits: python benchmarks/waiting.py [cold|repeat|growth|plot|judge|suite|spawn]"""

import functools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from common import SCRATCH, footprint, line, run, start

import workbench as wb
from workbench.judging import numeric
from workbench.scenarios import onnx_precision, operator_conformance

COLD = """
import sys, time, torch, workbench as wb
model, (x, batches) = wb.load("hf://timm/resnet18.a1_in1k"), torch.load(sys.argv[1])
choices = {"backends": ["eager", "onnxruntime", "openvino"], "precisions": ["fp32", "bf16", "int8_calib"]}
for timing in (True, False):
    wb.compare(model, x, calibration=batches, device="cpu", timing=timing, **choices)
    print(time.time())
"""


def seconds(action: Callable[[], object]) -> float:
    begin = time.perf_counter()
    action()
    return time.perf_counter() - begin


def saved_pictures() -> Path:
    model, data = wb.load("hf://timm/resnet18.a1_in1k"), SCRATCH / "pictures.pt"
    batches = [batch[:1].clone() for batch in onnx_precision.calibration_batches(model)]
    torch.save((onnx_precision.photograph_batch(model)[:1].clone(), batches), data)
    return data


def cold_and_again(data: Path, **variables: str) -> tuple[float, float]:
    """Return the seconds of the first and the second comparison of a new process, which has an empty cache."""
    begin, empty = time.time(), os.environ | variables | {"WORKBENCH_CACHE": tempfile.mkdtemp(dir=SCRATCH)}
    first, second = map(float, subprocess.check_output([sys.executable, "-c", COLD, data], env=empty).split())
    return first - begin, second - first


def cold() -> None:
    """Each side is a new process, timed from its start. The medians of three turns."""
    data, script = saved_pictures(), Path(__file__).with_name("plain_comparison.py")
    turns = []
    for _ in range(3):
        plain = seconds(lambda: subprocess.run([sys.executable, script, data], check=True, capture_output=True))
        turns.append((plain, *cold_and_again(data)))
    plain, ours, again = map(statistics.median, zip(*turns, strict=True))
    line("cold compare of ResNet-18 / plain script", ours, plain, "s", "at most 1x")
    line("again with timing=False / cold", again, ours, "s", "at most 0.2x")


def untimed(model: Any, inputs: Any, backend: str = "onnxruntime", precision: str = "fp32", **settings: Any) -> None:
    report = wb.compare(model, inputs, backends=backend, precisions=precision, device="cpu", timing=False, **settings)
    report.assert_agrees()


def repeat() -> None:
    model, x = torch.nn.Linear(8, 8).eval(), torch.randn(2, 8)
    for backend in ("eager", "torchscript", "onnxruntime", "openvino"):
        first, *later = (seconds(functools.partial(untimed, model, x, backend)) for _ in range(10))
        line(f"a repeated tiny compare on {backend} / the first", statistics.median(later), first, "s", "0.3 s")


def spawn() -> None:
    """Spawned workers against forked ones. The cold comparisons take turns."""
    model, x, methods = torch.nn.Linear(8, 8).eval(), torch.randn(2, 8), ("spawn", "fork")
    medians: dict[str, list[float]] = {"eager": [], "onnxruntime": []}
    for method in methods:
        with mock.patch.dict(os.environ, WORKBENCH_START=method):
            for backend, found in medians.items():
                found.append(
                    statistics.median(seconds(functools.partial(untimed, model, x, backend)) for _ in range(11))
                )
    for backend, (spawned, forked) in medians.items():
        line(f"a repeated tiny compare on {backend}, spawned / forked", spawned, forked, "s", "at most 2x")
    data = saved_pictures()
    turns = [[cold_and_again(data, WORKBENCH_START=method)[0] for method in methods] for _ in range(2)]
    spawned, forked = map(statistics.median, zip(*turns, strict=True))
    line("a cold compare of ResNet-18, spawned / forked", spawned, forked, "s", "at most 1.3x")


def growth() -> None:
    def stack(layers: int) -> torch.nn.Module:
        return torch.nn.Sequential(*(torch.nn.Linear(2048, 2048) for _ in range(layers))).eval()

    small, large, x = stack(6), stack(60), torch.randn(64, 2048)
    untimed(torch.nn.Linear(2048, 1).eval(), x)  # starts the fork server
    (time_1, peak_1), (time_10, peak_10) = (footprint(functools.partial(untimed, model, x)) for model in (small, large))
    weights = sum(parameter.nbytes for parameter in large.parameters()) / 1e6
    line("a 10x larger model, time", time_10, time_1, "s", "at most 10x")
    line("a 10x larger model, memory", peak_10, peak_1, "MB", "at most 10x")
    peaks = {"onnxruntime fp32": peak_10}
    for choice in ("eager fp32", "openvino fp32", "onnxruntime int8"):
        peaks[choice] = footprint(functools.partial(untimed, large, x, *choice.split()))[1]
    for choice, peak in peaks.items():
        what = f"its peak memory on {choice}, with the user's copy / its weights"
        line(what, peak + weights, weights, "MB", "under 4x plus the runtime's own")
    inputs = [[torch.randn_like(x) for _ in range(count)] for count in (9, 99)]
    (time_1, peak_1), (time_10, peak_10) = (
        footprint(functools.partial(untimed, small, x, more_inputs=more)) for more in inputs
    )
    line("10x more inputs, time", time_10, time_1, "s", "at most 10x")
    line("10x more inputs, memory", peak_10, peak_1, "MB", "at most 10x")


def plot() -> None:
    def drawing(size: int) -> float:
        [result] = wb.compare(
            torch.tanh, torch.randn(size), backends=["eager"], precisions=["bf16"], device="cpu", timing=False
        )
        result.plot()
        return seconds(lambda: result.plot().to_json())

    line("plotting 50 million elements / 5 million", drawing(50_000_000), drawing(5_000_000), "s", "2 s")


def judge() -> None:
    """A limit of the user's own that is looser than the default leaves only the figures for the whole output."""
    for shape in [(50_000_000,), (8, 125, 50_000), (16, 64, 221, 221), (12_500_000, 4)]:
        want = torch.randn(shape)
        judging = functools.partial(numeric.judge, want.bfloat16(), want, "bf16")
        full, whole = (seconds(functools.partial(judging, numeric.Limits(x))) for x in (None, 0.1))
        line(f"judging {list(shape)} / the same without slices and offsets", full, whole, "s")


def suite() -> None:
    checks = operator_conformance.original_checks()
    for backend, target in (("onnxruntime", "30 s"), ("aoti", "120 s")):
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(SCRATCH / "inductor")
        attempt = functools.partial(wb.compare_suite, backends=[backend], device="cpu")
        times = [seconds(functools.partial(attempt, some)) for some in (checks, checks[:1])]
        line(f"44 operator checks on {backend}, cold / one more check", times[0], times[1], "s", target)


if __name__ == "__main__":
    start("cpu")
    run(
        {"suite": suite, "cold": cold, "repeat": repeat, "growth": growth, "plot": plot, "judge": judge, "spawn": spawn}
    )
