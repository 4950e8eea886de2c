"""GGUF files of SmolLM2: WORKBENCH_CORPUS=FOLDER python benchmarks/gguf_files.py [faults] [healthy] [speed] [best]

The folder's tasks/ holds wikitext2_paragraphs.txt. llama.cpp's programs must be on the PATH. conda-forge's will do,
except for `speed`: they use only SSE3, so compile llama-bench for this CPU, as pip does with llama-cpp-python.
"""

import copy
import functools
import json
import statistics
import subprocess
import time
from pathlib import Path
from typing import Any

import torch
from common import SCRATCH, line, run, start
from optimize import corpus, search

import workbench as wb
from workbench.scenarios.gguf_faults import FAULTS, plant

_NEW_TOKENS = 128  # for a timing, as in llama-bench


@functools.cache
def original() -> Any:
    return wb.load("hf://HuggingFaceTB/SmolLM2-135M-Instruct")


def paragraphs() -> list[str]:
    return corpus("wikitext2_paragraphs.txt").read_text(encoding="utf-8").splitlines()


def prompts(count: int = 4) -> Any:
    return wb.inputs.prompts([" ".join(x.split()[:30]) for x in paragraphs()[:count]], original(), new_tokens=24)


@functools.cache
def ours(precision: str) -> Path:
    return wb.build(original(), prompts(), "llamacpp", precision).save(SCRATCH / f"{precision}.gguf")


@functools.cache
def theirs(kind: str) -> Path:
    subprocess.run(
        ["llama-quantize", ours("fp16"), path := SCRATCH / f"{kind}.gguf", kind], check=True, capture_output=True
    )
    return path


def explained(name: str, file: Path, cause: str | None, reference: Any = None) -> None:
    begin = time.perf_counter()
    why = wb.explain(file, prompts(), "llamacpp", "as_is", reference=reference or original())
    assert why.result
    found = ", ".join(str(x.cause) for x in (why, *why.others))
    verdict = f"{why.result.status}, KL {why.result.metrics['kl'].value:.2g}"
    print(
        f"{name}: {verdict}; {found} (expected: {cause}) in {time.perf_counter() - begin:.0f} s\n  {why.remedy}",
        flush=True,
    )


def repaired(name: str, file: Path, **settings: Any) -> None:
    fix = wb.repair(file, prompts(), "llamacpp", "as_is", reference=original(), timing=False, **settings)
    print(f"{name}, repaired: {fix.result}. {fix.summary}", flush=True)


def faults() -> None:
    for name, fault in FAULTS.items():
        explained(name, plant(ours("int8_weights"), SCRATCH / "wrong.gguf", name), fault.cause)
    together = [name for name in FAULTS if name != "no template"]
    repaired("all of those", plant(ours("int8_weights"), SCRATCH / "wrong.gguf", *together))
    explained("4 bits, rounded to nearest", ours("int4_weights"), "lost precision")
    repaired("4 bits", ours("int4_weights"), time_limit=180)
    loud = copy.deepcopy(original().source)  # It computes the same, with values that do not fit llama.cpp's fp16 cache.
    loud.model.layers[3].self_attn.v_proj.weight.data *= 2**16
    loud.model.layers[3].self_attn.o_proj.weight.data /= 2**16
    explained(
        "large values", wb.build(loud, prompts(), "llamacpp", "bf16").save(SCRATCH / "loud.gguf"), "runtime", loud
    )


def healthy() -> None:
    for precision in ("fp16", "int8_weights"):
        explained(precision, ours(precision), None)
    for kind in ("Q8_0", "Q5_K_M", "Q4_K_M"):
        explained(kind, theirs(kind), None)


def speed() -> None:
    threads = str(torch.get_num_threads())
    for precision in ("int8_weights", "int4_weights"):
        file, rates = ours(precision), list[tuple[float, float]]()
        first_token = wb.inputs.prompts([[1]], original(), new_tokens=_NEW_TOKENS)
        for _ in range(3):
            [result] = wb.compare(file, first_token, max_kl=1)
            command = ["llama-bench", "-m", str(file), *f"-t {threads} -p 0 -n {_NEW_TOKENS} -r 2 -o json".split()]
            [peer] = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
            rates.append((result.tokens_per_s or 0, peer["avg_ts"]))
        medians = map(statistics.median, zip(*rates, strict=True))
        line(f"{precision}: ours / llama-bench", next(medians), next(medians), "tokens/s", "at least 0.9x")
    command = ["llama-cli", "-m", str(ours("int8_weights")), "-p", "Name a colour.", "-n", "12", "--single-turn"]
    print("llama-cli:", subprocess.run(command, check=True, capture_output=True, text=True).stdout[-200:])


def best() -> None:
    """Both files are judged on paragraphs that the search was not given. The budget is just under Q4_K_M's KL."""
    searched = wb.inputs.prompts(paragraphs()[8:], original(), new_tokens=16)
    _, file, seconds = search(original(), searched, goal="size", backends="llamacpp", max_kl=0.03, time_limit=900)
    unseen = wb.inputs.prompts(paragraphs()[:8], original(), new_tokens=48)
    [found], [peer] = (wb.compare(x, unseen, reference=original(), timing=False) for x in (file, theirs("Q4_K_M")))
    line(f"optimize's file, after {seconds:.0f} s / Q4_K_M", found.size_mb or 0, peer.size_mb or 0, "MB", "at most 1x")
    line("their KL", found.metrics["kl"].value, peer.metrics["kl"].value, "nats", "below 1x")


if __name__ == "__main__":
    start("cpu")
    run({x.__name__: x for x in (faults, healthy, speed, best)})
