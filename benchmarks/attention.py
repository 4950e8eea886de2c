"""Transformers on each backend: on a GPU beside eager, and on a CPU beside ONNX Runtime's transformer optimiser.

python benchmarks/attention.py measures on the GPU if there is one.
"""

import functools
import multiprocessing
import traceback
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
from common import SCRATCH, line, run, side_by_side, start

import workbench as wb

HALF = [("eager", "fp16"), ("compile", "fp16"), ("aoti", "fp16"), ("onnxruntime", "fp16")]
EIGHT_BITS = [("compile", "fp8"), ("aoti", "fp8")]
TARGETS = {"compile": "1.15x", "aoti": "1.15x", "onnxruntime": "0.85x"}
MINILM_SHAPE = {"hidden_size": 384, "num_hidden_layers": 6, "num_attention_heads": 12, "intermediate_size": 1536}
Example = tuple[torch.nn.Module, dict[str, torch.Tensor]]


def vit(batch: int) -> Example:
    from transformers import ViTConfig, ViTForImageClassification

    return ViTForImageClassification(ViTConfig()).eval(), {"pixel_values": torch.randn(batch, 3, 224, 224)}


def bert(batch: int, tokens: int, **shape: int) -> Example:
    """Random weights run as fast as real ones. All but the first sentence are padded."""
    from transformers import BertConfig, BertModel

    mask = torch.arange(tokens) < torch.linspace(tokens, tokens // 4, batch)[:, None]
    inputs = {"input_ids": torch.randint(1, 30_000, (batch, tokens)) * mask, "attention_mask": mask.long()}
    return BertModel(BertConfig(**shape)).eval(), inputs


ON_GPU = {"ViT-B": functools.partial(vit, 64), "BERT-base": functools.partial(bert, 64, 128)}


def slowest_kernels(call: Callable[[], object]) -> str:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        call()
        torch.cuda.synchronize()
    kernels = sorted(profiler.key_averages(), key=lambda x: -x.device_time_total)[:10]
    return "\n".join(f"  {x.device_time_total / 1e3:6.3f} ms {x.count:3} x {x.key[:100]}" for x in kernels)


def time_on_gpu(name: str, backend: str, precision: str, all_built: Any, turn: Any) -> float:
    """Engines are built side by side, and timed one at a time. The profiler comes last, as it slows every launch."""
    torch.set_grad_enabled(False)
    torch.set_num_threads(1)
    try:
        model, inputs = ON_GPU[name]()
        engine = wb.build(model, inputs, backend, precision, device="cuda")
        call = functools.partial(engine, **engine.prepared_inputs(inputs))
        call()
    except wb.WorkbenchError:
        traceback.print_exc(limit=0)
        return float("inf")
    finally:
        all_built.wait()
    with turn:
        ms = side_by_side({"engine": call}, rounds=4)["engine"]
        print(f"{name} on {backend} at {precision}: {ms:.2f} ms\n{slowest_kernels(call)}", flush=True)
    return ms


def gpu() -> None:
    builds = [(name, *pair) for name in ON_GPU for pair in (*HALF, *EIGHT_BITS)]
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(len(builds), context) as pool:
        shared = manager.Barrier(len(builds)), manager.Lock()
        running = {build: pool.submit(time_on_gpu, *build, *shared) for build in builds}
        ms = {build: future.result() for build, future in running.items()}
    for name in ON_GPU:
        for backend, target in TARGETS.items():
            line(f"{name}, eager / {backend}", ms[name, "eager", "fp16"], ms[name, backend, "fp16"], "ms", target)
        best = [min(ms[name, *pair] for pair in pairs) for pairs in (HALF, EIGHT_BITS)]
        line(f"{name}, the best at 16 bits / the best at 8", best[0], best[1], "ms", "1.15x")


def cpu() -> None:
    import onnxruntime
    from onnxruntime.transformers.optimizer import optimize_model

    for name, kind, (model, inputs) in [("MiniLM", "bert", bert(8, 64, **MINILM_SHAPE)), ("ViT-B", "vit", vit(1))]:
        calls: dict[str, Callable[[], object]] = {}
        for backend in ("openvino", "onnxruntime"):
            unfused = wb.build(model, inputs, backend, "fp32", options={"fused_attention": False})
            calls[backend] = functools.partial(wb.build(model, inputs, backend, "fp32"), **inputs)
            calls[f"{backend} unfused"] = functools.partial(unfused, **inputs)
        config: Any = model.config
        path = unfused.save(SCRATCH / f"{kind}.onnx")
        optimised = optimize_model(str(path), kind, config.num_attention_heads, config.hidden_size)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        session = onnxruntime.InferenceSession(optimised.model.SerializeToString(), options, ["CPUExecutionProvider"])
        kinds = {x.name: "int32" if "int32" in x.type else None for x in session.get_inputs()}
        feeds = {key: x.numpy().astype(kinds[key] or x.numpy().dtype) for key, x in inputs.items()}
        ms = side_by_side(calls | {"by hand": functools.partial(session.run, None, feeds)}, rounds=8)
        print("The optimiser fused", {key: n for key, n in optimised.get_fused_operator_statistics().items() if n})
        line(f"{name}, onnxruntime / its own optimiser", ms["onnxruntime"], ms["by hand"], "ms", "at most 1.03x")
        for backend in ("onnxruntime", "openvino"):
            line(f"{name} on {backend}, unfused / fused", ms[f"{backend} unfused"], ms[backend], "ms")


if __name__ == "__main__":
    start("cuda" if torch.cuda.is_available() else "cpu")
    run({"gpu": gpu} if torch.cuda.is_available() else {"cpu": cpu})
