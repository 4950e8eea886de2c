"""Tokens a second, and large models' builds: python benchmarks/decoding.py [cpu|1b|1b_int4|8b|8b_int4|check|gptq]"""

import copy
import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers
from common import footprint, line, run, start

import workbench as wb

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT, NEW_TOKENS = list(range(1000, 1016)), 112
_LLAMA = {"vocab_size": 128256, "num_attention_heads": 32, "num_key_value_heads": 8, "eos_token_id": None}
SHAPES: dict[str, dict[str, Any]] = {
    "1B": {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "tie_word_embeddings": True},
    "8B": {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32},
}
Writer = Callable[[int], object]  # continues PROMPT by that many tokens, and waits for them


def tokens_per_s(writers: dict[str, Writer], rounds: int = 3) -> dict[str, float]:
    """After the first token. The writers take turns."""

    def seconds(write: Writer, count: int) -> float:
        begin = time.perf_counter()
        write(count)
        return time.perf_counter() - begin

    rates: dict[str, list[float]] = {name: [] for name in writers}
    for _ in range(rounds):
        for name, write in writers.items():
            time.sleep(0.1)  # until the previous runtime's threads have stopped spinning
            write(4)
            rates[name].append((NEW_TOKENS - 1) / (seconds(write, NEW_TOKENS) - seconds(write, 1)))
    return {name: statistics.median(values) for name, values in rates.items()}


def with_generate(model: Any) -> Writer:
    ids = torch.tensor([PROMPT], device=model.device)
    return lambda count: model.generate(ids, max_new_tokens=count, do_sample=False).tolist()


def with_engine(model: Any, backend: str, precision: str) -> Writer:
    engine: Any = wb.build(model, wb.inputs.prompts([PROMPT], model), backend, precision, device=model.device)
    engine.generate([PROMPT], 2)
    return functools.partial(engine.generate, [PROMPT])


def hand_tuned(model: Any, *, int4: bool) -> Writer:
    """A static cache, and a compiled step that chooses its token inside a CUDA graph. At 4 bits, so is the head."""
    from torchao.quantization import Int4WeightOnlyConfig, quantize_

    model = copy.deepcopy(model)
    if int4:
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
        quantize_(model, Int4WeightOnlyConfig(128, False, int4_packing_format="tile_packed_to_4d"))
    cache = transformers.StaticCache(model.config, max_cache_len=len(PROMPT) + NEW_TOKENS)
    prompt = torch.tensor([PROMPT], device=model.device)
    token, position = prompt[:, :1].clone(), prompt[:, :1].clone()

    def prefill() -> None:
        cache.reset()
        token.copy_(model(prompt, past_key_values=cache, logits_to_keep=1).logits.argmax(-1))
        position.fill_(len(PROMPT))

    @torch.compile(options={"coordinate_descent_tuning": True}, dynamic=False)
    def step() -> None:
        token.copy_(model(token, position_ids=position, past_key_values=cache).logits.argmax(-1))
        position.add_(1)

    prefill()
    step()
    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()

    def write(count: int) -> object:
        prefill()
        tokens = [token.clone()]
        for _ in range(count - 1):
            graph.replay()
            tokens.append(token.clone())
        return torch.cat(tokens).tolist()

    return write


def cpu() -> None:
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    model.generation_config.eos_token_id = None
    targets = {"int8_weights": "4.5x", "int4_weights": "6x"}
    writers = {precision: with_engine(model, "onnxruntime", precision) for precision in targets}
    rates = tokens_per_s(writers | {"generate": with_generate(model)})
    for name, target in targets.items():
        line(f"SmolLM2, onnxruntime {name} / generate at fp32", rates[name], rates["generate"], "tokens/s", target)


def llama(shape: str) -> Any:
    """Random weights, which run as fast as trained ones."""
    with torch.device("cuda"):
        config = transformers.LlamaConfig(**_LLAMA, **SHAPES[shape])
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def gpu(shape: str, precision: str, target: str) -> None:
    model = llama(shape)
    writers = {"engine": with_engine(model, "compile", precision), "generate": with_generate(model)}
    if shape == "1B":
        writers["hand-tuned"] = hand_tuned(model, int4=precision != "bf16")
    rates, title = tokens_per_s(writers), f"the {shape} shape, compile {precision}"
    line(f"{title} / generate at bf16", rates["engine"], rates["generate"], "tokens/s", target)
    if "hand-tuned" in rates:
        line(f"{title}, hand-tuned / engine", rates["hand-tuned"], rates["engine"], "tokens/s", "at most 1.10x")


def check() -> None:
    model = llama("8B").cpu()
    torch.cuda.empty_cache()
    prompts, weights = wb.inputs.prompts([PROMPT], model, new_tokens=16), model.get_memory_footprint() / 1e6
    choices: dict[str, Any] = {"backends": "eager", "precisions": "bf16", "timing": False}
    seconds, peak = footprint(lambda: print(wb.compare(model, prompts, **choices)))
    print(f"checking the 8B shape on eager at bf16: {seconds:.1f} s  (target 40 s)")
    line("host memory, with the user's copy / the weights", peak + weights, weights, "MB", "at most 2.5x")


def gptq() -> None:
    """The whole build is timed. Its tokens are new on every run, so no earlier fit is in the cache."""
    model, generator = llama("1B"), torch.Generator().manual_seed(time.time_ns())
    tokens = torch.randint(model.config.vocab_size, (32, 1000), generator=generator)
    prompts, recipe = wb.inputs.prompts([PROMPT], model), wb.Recipe("int4_weights", method="gptq")
    torch.cuda.reset_peak_memory_stats()
    begin = time.perf_counter()
    engine = wb.build(model, prompts, "eager", recipe, device=model.device, calibration=tokens)
    seconds, peak = time.perf_counter() - begin, torch.cuda.max_memory_allocated() / 1e9
    print(f"GPTQ on the 1B shape with 32,000 tokens: {seconds:.0f} s  (target 180 s), {peak:.1f} GB on the GPU")
    print(f"its weights are {engine.ran_as.weights}")


if __name__ == "__main__":
    start("cuda" if torch.cuda.is_available() else "cpu")
    run(
        {
            "cpu": cpu,
            "1b": lambda: gpu("1B", "bf16", "10x"),
            "1b_int4": lambda: gpu("1B", "int4_weights", "12x"),
            "8b": lambda: gpu("8B", "bf16", "5.5x"),
            "8b_int4": lambda: gpu("8B", "int4_weights", "10x"),
            "check": check,
            "gptq": gptq,
        }
    )
