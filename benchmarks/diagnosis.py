"""explain beside Polygraphy, and repair on MiniLM: python benchmarks/diagnosis.py [explain|original|repair]"""

import copy
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import onnx
import torch
from common import MINILM, SCRATCH, SENTENCES, line, run, start

import workbench as wb


def command(text: str) -> tuple[float, str]:
    tools = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    begin = time.perf_counter()
    done = subprocess.run(text.split(), cwd=SCRATCH, env=tools, capture_output=True, text=True)
    return time.perf_counter() - begin, done.stdout + done.stderr


def explain() -> None:
    """One convolution of ResNet-18 is scaled by 1.05. Polygraphy's preparation is not counted."""
    x = torch.randn(1, 3, 224, 224)
    np.save(SCRATCH / "x.npy", x.numpy())
    model = onnx.load(
        wb.build("hf://timm/resnet18.a1_in1k", x, "onnxruntime", device="cpu").save(SCRATCH / "intact.onnx")
    )
    node = [node for node in model.graph.node if node.op_type == "Conv"][11]
    weight = next(tensor for tensor in model.graph.initializer if tensor.name == node.input[1])
    weight.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(weight) * 1.05, weight.name))
    onnx.save(model, SCRATCH / "faulty.onnx")

    command(
        "polygraphy run intact.onnx --onnxrt --onnx-outputs mark all --save-inputs in.json --save-outputs golden.json"
    )
    command("polygraphy data merge in.json golden.json -o layers.json")
    check = "polygraphy run polygraphy_debug.onnx --onnxrt --load-inputs layers.json --load-outputs golden.json"
    check += " --atol 1e-3 --rtol 1e-3"
    assert "PASSED" in command(check.replace("polygraphy_debug", "intact"))[1]
    theirs, log = command(
        f"polygraphy debug reduce faulty.onnx -o reduced.onnx --mode bisect --load-inputs layers.json --check {check}"
    )
    assert (SCRATCH / "reduced.onnx").exists(), log
    print(
        "Polygraphy reduced it to",
        [x.name for x in onnx.load(SCRATCH / "reduced.onnx").graph.node],
        "; the fault is",
        node.name,
    )

    cold, printed = command("workbench explain faulty.onnx --reference intact.onnx --inputs x.npy --device cpu")
    assert f"{node.name} (Conv)" in printed, printed
    line("`workbench explain` as a new process / polygraphy debug reduce", cold, theirs, "s", "at most 0.2x")
    wb.compare(torch.relu, x, backends=["eager"], precisions=["fp32"], timing=False)  # as any live kernel has done
    begin = time.perf_counter()
    assert (
        wb.explain(SCRATCH / "faulty.onnx", x, "onnxruntime", reference=SCRATCH / "intact.onnx", device="cpu").culprit
        == node.name
    )
    line(
        "wb.explain in a live kernel / polygraphy debug reduce",
        time.perf_counter() - begin,
        theirs,
        "s",
        "at most 0.2x",
    )


def original() -> None:
    """A file of ResNet-18 against its torch model. Each search runs twice, and the second is timed."""
    model, x = wb.load("hf://timm/resnet18.a1_in1k").module(), torch.rand(1, 3, 224, 224)
    stale, bgr = copy.deepcopy(model), copy.deepcopy(model)
    stale.get_parameter("layer3.0.conv2.weight").data += 0.01 * torch.randn(256, 256, 3, 3)
    bgr.get_parameter("conv1.weight").data = model.get_parameter("conv1.weight").flip(1) / 255
    faulty = {"different weights": stale, "preprocessing": bgr}
    faulty["postprocessing"] = torch.nn.Sequential(model, torch.nn.Softmax(-1)).eval()
    seconds = {}
    for cause, other in faulty.items():
        path = wb.build(other, x, "onnxruntime", device="cpu").save(SCRATCH / "other.onnx")
        for _ in range(2):
            begin = time.perf_counter()
            why = wb.explain(path, x, "onnxruntime", reference=model, device="cpu")
            seconds[cause] = time.perf_counter() - begin
        assert why.cause == cause, why
    for cause in ("preprocessing", "postprocessing"):
        line(f"{cause} / one stale layer", seconds[cause], seconds["different weights"], "s", "at most 1x")


def repair() -> None:
    model, sentences = wb.load(MINILM), SENTENCES.read_text().splitlines()
    first, second = (wb.inputs.text(part, model) for part in (sentences[:24], sentences[24:]))
    begin = time.perf_counter()
    fix = wb.repair(model, first, "onnxruntime", "int8", more_inputs=[second], min_sqnr_db=28, device="cpu")
    print(
        f"{fix}\n{fix.result.sqnr_db:.1f} dB in {time.perf_counter() - begin:.0f} s  (target: at most 12 layers, 90 s)"
    )


if __name__ == "__main__":
    start("cpu")
    run({"repair": repair, "original": original, "explain": explain})
