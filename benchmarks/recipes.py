"""What recipes gain on real models: WORKBENCH_CORPUS=FOLDER python benchmarks/recipes.py [smoothing|size]

The folder's tasks/ holds sst2_dev.tsv.
"""

import os
from pathlib import Path

import torch
from common import MINILM, SCRATCH, line, run, start

import workbench as wb

DISTILGPT2 = "hf://distilbert/distilgpt2"


def smoothing() -> None:
    """Judge MiniLM's neighbours on 300 sentences, with 64 others as the calibration."""
    model = wb.load(MINILM)
    header, *rows = (Path(os.environ["WORKBENCH_CORPUS"]) / "tasks/sst2_dev.tsv").read_text().splitlines(keepends=True)

    def sentences(name: str, chosen: list[str]) -> object:
        (SCRATCH / name).write_text("".join([header, *chosen]))
        return wb.inputs.dataset(SCRATCH / name, model, inputs="sentence", label="")

    data, calibration = sentences("judged.tsv", rows[:300]), sentences("calibration.tsv", rows[400:464])
    recipes = [wb.Recipe(name, method=x) for name in ("int8", "int8_calib") for x in ("nearest", "smoothquant")]
    print(wb.compare(model, data, backends="onnxruntime", precisions=recipes, calibration=calibration, timing=False))


def size() -> None:
    """distilgpt2's embedding table is tied to its head, and is nearly half of its weights."""
    model = wb.load(DISTILGPT2)
    inputs = {"input_ids": torch.arange(16)[None], "use_cache": False}
    original = sum(x.nbytes for x in model.module().parameters()) / 1e6
    recipes = {
        "int4_weights": wb.Recipe("int4_weights"),
        "its head too": wb.Recipe("int4_weights", {"lm_head": "int4_weights"}),
    }
    for backend, suffix in {"eager": ".pt2", "onnxruntime": ".onnx", "openvino": ".xml"}.items():
        for number, (name, recipe) in enumerate(recipes.items()):
            (folder := SCRATCH / f"{backend}{number}").mkdir()
            wb.build(model, inputs, backend, recipe, device="cpu").save(folder / f"model{suffix}")
            saved = sum(file.stat().st_size for file in folder.iterdir()) / 1e6
            line(f"distilgpt2 on {backend}, {name} / fp32", saved, original, "MB")


if __name__ == "__main__":
    start("cpu")
    run({"smoothing": smoothing, "size": size})
