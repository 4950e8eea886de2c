"""GPU engines beside tuned scripts and Polygraphy, and the wait for a comparison.

python benchmarks/gpu.py [batch1|batch32|small|repeat|vit|head_starts]
"""

import copy
import functools
import multiprocessing
import os
import statistics
import tempfile
import time
import timeit
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from common import SCRATCH, line, run, side_by_side, start

import workbench as wb
from workbench.comparison.compare import Comparison
from workbench.workloads.settings import Settings


def tuned_aoti(model: torch.nn.Module, x: torch.Tensor) -> Callable[[], object]:
    """Channels-last, frozen and in a CUDA graph. The input is copied in, and the output is left in the graph."""
    model = copy.deepcopy(model).cuda().half().to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    fixed = x.clone(memory_format=torch.channels_last)
    settings = {"package_path": str(SCRATCH / f"tuned{len(x)}.pt2"), "inductor_configs": {"freezing": True}}
    path = torch._inductor.aoti_compile_and_package(torch.export.export(model, (fixed,)), **settings)  # type: ignore[arg-type]
    compiled, graph, stream = (
        torch._inductor.aoti_load_package(path, run_single_threaded=True),
        torch.cuda.CUDAGraph(),
        torch.cuda.Stream(),
    )
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        compiled(fixed)
    with torch.cuda.graph(graph, stream=stream):
        output = compiled(fixed)

    def call() -> object:
        fixed.copy_(x)
        graph.replay()
        return output, compiled  # the graph needs the loaded kernels

    return call


def tuned_onnxruntime(path: Path, x: torch.Tensor) -> Callable[[], object]:
    """I/O binding, NHWC and a CUDA graph. The input is copied in, and the output is left in its buffer."""
    import numpy as np
    import onnxruntime

    session = onnxruntime.InferenceSession(
        path, providers=[("CUDAExecutionProvider", {"prefer_nhwc": 1, "enable_cuda_graph": 1})]
    )
    fixed, output, binding = x.clone(), x.new_empty(len(x), 1000), session.io_binding()
    binding.bind_input(session.get_inputs()[0].name, "cuda", 0, np.float16, fixed.shape, fixed.data_ptr())
    binding.bind_output(session.get_outputs()[0].name, "cuda", 0, np.float16, output.shape, output.data_ptr())

    def call() -> object:
        fixed.copy_(x)
        torch.cuda.current_stream().synchronize()
        session.run_with_iobinding(binding)
        return output

    return call


def resnet50(batch: int) -> None:
    import torchvision
    from polygraphy.backend.onnxrt import OnnxrtRunner, SessionFromOnnx

    model, host = torchvision.models.resnet50().eval(), torch.randn(batch, 3, 224, 224).half()
    x = host.cuda()
    engines = {name: wb.build(model, host, name, "fp16", device="cuda") for name in ("aoti", "onnxruntime")}
    path = engines["onnxruntime"].save(SCRATCH / f"resnet{batch}.onnx")
    calls = {"tuned aoti": tuned_aoti(model, x), "tuned onnxruntime": tuned_onnxruntime(path, x)}
    for name, engine in engines.items():
        calls[name] = functools.partial(engine, x)
        calls[f"{name} host"] = lambda engine=engine: engine(host).cpu()  # type: ignore[misc]
    with OnnxrtRunner(SessionFromOnnx(str(path), providers=["cuda"])) as runner:
        assert runner.sess.get_providers()[0] == "CUDAExecutionProvider"
        ms = side_by_side(calls | {"polygraphy": functools.partial(runner.infer, {"x": host.numpy()})})
    title, best = f"ResNet-50 fp16 batch {batch}", min(engines, key=ms.__getitem__)
    for name in engines:
        line(f"{title}, {name} engine / hand-tuned", ms[name], ms[f"tuned {name}"], "ms", "at most 1.10x")
    line(
        f"{title}, Polygraphy / {best}, device tensors",
        ms["polygraphy"],
        ms[best],
        "ms",
        "3x" if batch == 1 else "2.5x",
    )
    line(f"{title}, Polygraphy / {best}, host to host", ms["polygraphy"], ms[f"{best} host"], "ms")


def small_models() -> dict[str, tuple[torch.nn.Module, Any]]:
    from sentence_transformers.sentence_transformer.modules import Normalize, Pooling
    from transformers import BertConfig, BertModel

    from workbench.loaders.sentence_encoder import SentenceEncoder
    from workbench.scenarios import dlrm, strided_tensors, tetris

    # MiniLM's architecture with random weights, which run as fast as the real ones and need no network.
    bert = BertModel(BertConfig(hidden_size=384, num_hidden_layers=6, num_attention_heads=12, intermediate_size=1536))
    ids = torch.randint(30_000, (8, 32))
    return {
        "softmax": (torch.nn.Softmax(1).eval(), torch.randn(1, 3, 224, 224)),
        "strided linear": (strided_tensors.linear_layer(), wb.inputs.strided(torch.randn(12), (4, 3))),
        "DLRM": (dlrm.DLRM(), dlrm.random_batch(dlrm.DLRM(), 2)),
        "Tetris": (tetris.train(), tetris.graph(tetris.pieces())),
        "MiniLM": (SentenceEncoder(bert, [Pooling(384), Normalize()]).eval(), (ids, torch.ones_like(ids))),
    }


def small() -> None:
    one = torch.zeros(1, device="cuda")
    floor = side_by_side({"launch": one.zero_})["launch"]  # no engine can be faster than one empty kernel
    for name, (model, inputs) in small_models().items():
        report = wb.compare(
            model, inputs, backends=["eager", "aoti", "onnxruntime"], precisions=["fp32"], device="cuda"
        )
        print(report)
        best, eager = report.best(), report["eager", "fp32"]
        assert best and best.latency_ms and eager.latency_ms
        line(f"{name}, eager fp32 / best that agrees ({best.name})", eager.latency_ms, best.latency_ms, "ms", "3x")
        line(f"{name}, eager fp32 / launching one empty kernel", eager.latency_ms, floor, "ms")


def repeated_compare_s(device: str = "cuda", pause: float = 1.5) -> float:
    model, x = torch.nn.Linear(8, 8).eval(), torch.randn(2, 8)
    again = functools.partial(
        wb.compare, model, x, backends="onnxruntime", precisions="fp32", device=device, timing=False
    )
    return statistics.median(timeit.repeat(again, lambda: time.sleep(pause), number=1, repeat=5))


def repeat() -> None:
    on_cpu = repeated_compare_s("cpu", pause=0)
    line("a repeated tiny compare on the GPU, after a pause / on the CPU", repeated_compare_s(), on_cpu, "s", "0.5 s")
    line("the same with no pause", repeated_compare_s(pause=0), on_cpu, "s", "0.5 s")


def vit_compare_s() -> float:
    import timm

    model, x = timm.create_model("vit_base_patch16_224").eval(), torch.randn(1, 3, 224, 224)
    return timeit.timeit(lambda: print(wb.compare(model, x)), number=1)


def vit() -> None:
    """Run this as the first command on a fresh machine. The clock starts once the model is in memory."""
    from attention import ON_GPU

    model, inputs = ON_GPU["ViT-B"]()
    begin = time.perf_counter()
    comparison = Comparison.of(model, inputs, Settings())
    results = []
    for result in comparison.run(comparison.trials([], [])):
        print(f"{time.perf_counter() - begin:5.1f} s: {result}", flush=True)
        results.append(result)
    comparison.retime_leaders(comparison.report(results))
    print(f"The default compare of ViT-B/16 took {time.perf_counter() - begin:.1f} s  (target 35 s; the first in 20 s)")


def measure_without(functions: list[str], measure: Callable[[], float]) -> float:
    """Measure with an empty cache, and with these functions of `head_start` switched off."""
    from workbench.comparison import head_start

    os.environ["WORKBENCH_CACHE"] = tempfile.mkdtemp(dir=SCRATCH)
    torch.set_grad_enabled(False)
    for name in functions:
        mock.patch.object(head_start, name, return_value=[]).start()
    return measure()


def in_fresh_process(functions: list[str], measure: Callable[[], float]) -> float:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure_without, functions, measure).result()


def head_starts() -> None:
    """Add the head starts one at a time, and hold each step against the one before."""
    functions = {"spare workers": "start_workers", "ONNX exports": "_exports", "traces": "_traces"}
    switched_off = list(functions.values())
    before = in_fresh_process(switched_off, vit_compare_s)
    for title, function in functions.items():
        switched_off.remove(function)
        after = in_fresh_process(switched_off, vit_compare_s)
        line(f"the cold compare of ViT-B/16, after / before adding {title}", after, before, "s")
        before = after
    without = in_fresh_process(["start_workers"], repeated_compare_s)
    line(
        "a repeated tiny compare, with / without spare workers", in_fresh_process([], repeated_compare_s), without, "s"
    )


if __name__ == "__main__":
    start("cuda")
    resnets = {"batch1": lambda: resnet50(1), "batch32": lambda: resnet50(32)}
    run(resnets | {"small": small, "repeat": repeat, "vit": vit, "head_starts": head_starts})
