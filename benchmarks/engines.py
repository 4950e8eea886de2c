"""CPU engines beside their bare runtimes and eager: python benchmarks/engines.py [resnet|minilm]"""

import functools
import statistics
from typing import Any

import torch
from common import MINILM, SCRATCH, SENTENCES, line, run, side_by_side, start

import workbench as wb
from workbench.backends.openvino.backend import runtime
from workbench.scenarios import onnx_precision


def measure(name: str, model: Any, inputs: dict[str, torch.Tensor], precisions: list[str], **settings: Any) -> None:
    import onnxruntime

    backends = ["eager", "onnxruntime", "openvino"]
    report = wb.compare(model, inputs, backends=backends, precisions=precisions, device="cpu", **settings)
    engines = {backend: wb.build(model, inputs, backend, device="cpu") for backend in backends}
    path, arrays = engines["onnxruntime"].save(SCRATCH / f"{name}.onnx"), {k: v.numpy() for k, v in inputs.items()}
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    request = runtime().Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"}).create_infer_request()
    direct = {
        "eager": functools.partial(model.source, **inputs),
        "onnxruntime": functools.partial(session.run, None, arrays),
        "openvino": functools.partial(request.infer, arrays, share_inputs=True),
    }
    print(report)
    calls = {backend: functools.partial(engine, **inputs) for backend, engine in engines.items()}
    for backend, call in calls.items():
        ms = side_by_side({"engine": call, "direct": direct[backend]}, 30, 0.1)
        line(f"{name}, {backend} engine / direct", ms["engine"], ms["direct"], "ms", "at most 1.05x")
        turns = []
        for _ in range(7):  # the machine drifts, so these take turns too
            [result] = wb.compare(model, inputs, backends=backend, precisions="fp32", device="cpu")
            turns.append((result.latency_ms, side_by_side({backend: call}, 3, 0.4)[backend]))
        reported, independent = map(statistics.median, zip(*turns, strict=True))
        line(f"{name}, {backend} latency_ms / this loop", reported, independent, "ms", "0.9x to 1.1x")
    assert (best := report.best())
    fastest = wb.build(model, inputs, best.backend, best.precision, device="cpu", **settings)
    ms = side_by_side({"eager": direct["eager"], "best": functools.partial(fastest, **inputs)}, 20, 0.2)
    line(f"{name}, eager fp32 / best that agrees ({best.name})", ms["eager"], ms["best"], "ms", "3x")


def resnet() -> None:
    model = wb.load("hf://timm/resnet18.a1_in1k")
    calibration = wb.calibrate(model, onnx_precision.calibration_batches(model))
    measure(
        "ResNet-18",
        model,
        {"x": onnx_precision.photograph_batch(model)[:1]},
        ["fp32", "int8_calib"],
        calibration=calibration,
    )


def minilm() -> None:
    model: Any = wb.load(MINILM)
    inputs = wb.inputs.text(SENTENCES.read_text().splitlines()[:1], model)
    measure("MiniLM", model, inputs, ["fp32", "int8"])
    layers = [x for x in model.source.transformer.encoder.modules() if isinstance(x, torch.nn.Linear)]
    rows = {layer.in_features: torch.randn(inputs["input_ids"].numel(), layer.in_features) for layer in layers}
    products = wb.build(lambda rows: [x(rows[x.in_features]) for x in layers], (rows,), "onnxruntime", device="cpu")
    whole = wb.build(model, inputs, "onnxruntime", device="cpu")
    ms = side_by_side({"products": lambda: products(rows), "whole": lambda: whole(**inputs)})
    line("MiniLM, its linear layers alone / the onnxruntime engine", ms["products"], ms["whole"], "ms")


if __name__ == "__main__":
    start("cpu")
    run({"resnet": resnet, "minilm": minilm})
