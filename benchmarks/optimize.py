"""The search for the best file: WORKBENCH_CORPUS=FOLDER python benchmarks/optimize.py [SECTION...]

The sections are smollm2, distilbert, resnet, speed_distilbert, speed_resnet and speed_minilm. The folder's tasks/ holds
wikitext2_paragraphs.txt, sst2_dev.tsv, and animals/ with ImageNet pictures. Each search starts with an empty cache.
"""

import functools
import os
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from common import MINILM, SCRATCH, line, run, side_by_side, start
from decoding import PROMPT, tokens_per_s

import workbench as wb
from workbench.backends import registry
from workbench.backends.openvino.backend import runtime
from workbench.core import trees
from workbench.reports.optimization import Optimization

SMOLLM2 = "hf://HuggingFaceTB/SmolLM2-135M"
DISTILBERT = "hf://distilbert/distilbert-base-uncased-finetuned-sst-2-english"
RESNET = "hf://timm/resnet18.a1_in1k"


def corpus(name: str) -> Path:
    return Path(os.environ["WORKBENCH_CORPUS"]) / "tasks" / name


def search(model: Any, data: Any, **settings: Any) -> tuple[Optimization, Path, float]:
    """Return the findings, the saved file and the seconds that the search took."""
    os.environ["WORKBENCH_CACHE"] = tempfile.mkdtemp(dir=SCRATCH)
    begin = time.perf_counter()
    best = wb.optimize(model, data, device="cpu", **settings)
    seconds = time.perf_counter() - begin
    print(best, flush=True)
    suffix = registry.find(best.result.backend).suffix(model)
    return best, best.save(Path(tempfile.mkdtemp(dir=SCRATCH)) / f"model{suffix}"), seconds


def smallest(model: Any, data: Any, megabytes: float, minutes: float, **settings: Any) -> Path:
    best, path, seconds = search(model, data, goal="size", time_limit=60 * minutes, **settings)
    on_disk = sum(file.stat().st_size for file in path.parent.iterdir()) / 1e6
    print(f"{model.name}: {best.result.name} is {on_disk:.1f} MB on disk  (target {megabytes} MB)")
    print(f"{model.name}: the search took {seconds / 60:.1f} minutes  (target {minutes} minutes)", flush=True)
    return path


def smollm2() -> None:
    model = wb.load(SMOLLM2)
    prompts = wb.inputs.prompts(corpus("wikitext2_paragraphs.txt"), model, new_tokens=16)
    engines: dict[str, Any] = {
        "best": wb.load_engine(smallest(model, prompts, 95, 15, max_kl=0.04), device="cpu"),
        "preset": wb.build(model, prompts, "onnxruntime", "int4_weights", device="cpu"),
    }
    rates = tokens_per_s({name: functools.partial(engine.generate, [PROMPT]) for name, engine in engines.items()})
    line("decoding, the best file / int4_weights", rates["best"], rates["preset"], "tokens/s", "at least 0.9x")


def distilbert() -> None:
    model = wb.load(DISTILBERT)
    smallest(model, wb.inputs.dataset(corpus("sst2_dev.tsv"), model), 45, 5)


def resnet() -> None:
    model = wb.load(RESNET)
    smallest(model, wb.inputs.dataset(corpus("animals"), model), 10, 5)


@dataclass
class PeerBatch:
    """A batch as NNCF's validation function gets it."""

    arrays: list[np.ndarray]
    labels: Any
    reference: np.ndarray


Score = Callable[[np.ndarray, list[PeerBatch]], float]


def accuracy(outputs: np.ndarray, batches: list[PeerBatch]) -> float:
    return float(np.mean(outputs.argmax(1) == np.concatenate([x.labels for x in batches])))


def same_answer(outputs: np.ndarray, batches: list[PeerBatch]) -> float:
    return float(np.mean(outputs.argmax(1) == np.concatenate([x.reference for x in batches]).argmax(1)))


def recall_at_10(outputs: np.ndarray, batches: list[PeerBatch]) -> float:
    def neighbours(vectors: np.ndarray) -> np.ndarray:
        units = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
        return np.argsort(-units @ units.T, axis=1)[:, 1:11]

    pairs = zip(neighbours(outputs), neighbours(np.concatenate([x.reference for x in batches])), strict=True)
    return float(np.mean([np.isin(ours, theirs).mean() for ours, theirs in pairs]))


def as_arrays(inputs: Any, network: Any) -> list[np.ndarray]:
    if isinstance(inputs, Mapping):
        return [inputs[port.any_name].numpy() for port in network.inputs]
    return [tensor.numpy() for tensor in trees.tensors(inputs).values()]


def answers(compiled: Any, arrays: list[np.ndarray]) -> np.ndarray:
    """Return the logits or the sentence embeddings, which are the last output with one row for each item."""
    return [output for output in compiled(arrays).to_tuple() if output.ndim == 2][-1]


def with_nncf(model: Any, data: Any, score: Score, max_drop: float) -> tuple[Callable[[], object], float]:
    """Return a call of NNCF's file on the first batch, and the seconds that NNCF took, without the export.

    It searches on every other batch, and the rest show what its file loses.
    """
    core = runtime().Core()
    os.environ["NNCF_CI"] = "1"  # This switches NNCF's telemetry off.
    import nncf

    network = core.read_model(wb.build(model, data, "openvino", device="cpu").save(SCRATCH / "fp32.xml"))
    original = core.compile_model(network, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    batches = [PeerBatch(x := as_arrays(inputs, network), labels, answers(original, x)) for inputs, labels in data]

    def validate(compiled: Any, given: Iterable[PeerBatch]) -> tuple[float, Any]:
        chosen = list(given)
        outputs = [answers(compiled, batch.arrays) for batch in chosen]
        # One batch has no recall of its own, so NNCF then ranks the batches by the error of their outputs.
        return score(np.concatenate(outputs), chosen), [[x] for x in outputs] if score is recall_at_10 else None

    searched, held_out = nncf.Dataset(batches[::2], lambda batch: batch.arrays), batches[1::2]
    settings: dict[str, Any] = {"max_drop": max_drop, "drop_type": nncf.DropType.RELATIVE}
    settings["model_type"] = nncf.ModelType.TRANSFORMER if model.tokenizer else None
    begin = time.perf_counter()
    quantised = nncf.quantize_with_accuracy_control(network, searched, searched, validate, **settings)
    seconds = time.perf_counter() - begin
    compiled = core.compile_model(quantised, "CPU", {"INFERENCE_NUM_THREADS": torch.get_num_threads()})
    drop = 1 - validate(compiled, held_out)[0] / validate(original, held_out)[0]
    print(f"{model.name}: NNCF's file loses {drop:.2%} of {score.__name__} on held-out data, of {max_drop:.0%} allowed")
    return functools.partial(compiled, batches[0].arrays), seconds


def fastest(source: str, items: Path, score: Score, max_drop: float, **reading: Any) -> None:
    model = wb.load(source)
    data = wb.inputs.dataset(items, model, **reading)
    best, path, seconds = search(model, data, goal="speed", max_drop=max_drop)
    peer, peer_seconds = with_nncf(model, data, score, max_drop)
    engine, (first, _) = wb.load_engine(path, device="cpu"), next(iter(data))
    if isinstance(first, Mapping):
        ours = functools.partial(engine, **first)
    else:
        ours = functools.partial(engine, *trees.tensors(first).values())
    ms = side_by_side({"ours": ours, "NNCF": peer})
    line(f"{model.name}: {best.result.name} / NNCF's file", ms["ours"], ms["NNCF"], "ms", "at most 1x")
    line(f"{model.name}: optimize / NNCF's search", seconds, peer_seconds, "s", "at most 0.5x")


def speed_distilbert() -> None:
    fastest(DISTILBERT, corpus("sst2_dev.tsv"), accuracy, 0.01)


def speed_resnet() -> None:
    fastest(RESNET, corpus("animals"), same_answer, 0.03)


def speed_minilm() -> None:
    fastest(MINILM, corpus("sst2_dev.tsv"), recall_at_10, 0.05, inputs="sentence", label="")


if __name__ == "__main__":
    start("cpu")
    run({x.__name__: x for x in (smollm2, distilbert, resnet, speed_distilbert, speed_resnet, speed_minilm)})
