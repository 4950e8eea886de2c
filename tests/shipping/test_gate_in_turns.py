"""The gate with an earlier bundle or model as its baseline. The slower versions do many times the work."""

import json
import shutil

import pytest
import torch
from models import ROOT, mlp
from PIL import Image
from tiny_transformers import word_tokenizer
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import workbench as wb
from workbench.cli import main
from workbench.shipping.baseline import open_baseline

CPU = {"device": "cpu", "threads": 1}
LENIENT = CPU | {"max_slowdown": 4}
MODEL = """import torch
from blocks import Repeated

def build():
    torch.manual_seed(0)
    return Repeated().eval(), torch.randn(64, 128)
"""
BLOCKS = """import torch

class Repeated(torch.nn.Linear):
    def __init__(self):
        super().__init__(128, 128)

    def forward(self, {name}):
        for _ in range({count}):
            {name} = super().forward({name}).tanh()
        return {name}
"""


@pytest.fixture
def versions(tmp_path, monkeypatch):
    """Two checkouts, whose modules have the same names."""
    monkeypatch.chdir(tmp_path)
    for folder, name, count in (("before", "x", 1), ("after", "features", 60)):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "model.py").write_text(MODEL)
        (tmp_path / folder / "blocks.py").write_text(BLOCKS.format(name=name, count=count))


def run(command):
    return main(f"{command} --device cpu --threads 1".split())


def test_an_earlier_checkout_runs_its_own_code(versions, capsys):
    choice = "--backend eager --precision fp32 --max-slowdown 4"
    assert run(f"compare after/model.py:build --baseline before/model.py:build {choice}") == 1
    printed = capsys.readouterr().out
    assert "eager fp32 is slower" in printed and "rounds of turns" in printed and "The model changed" in printed


def test_a_bundle_gives_the_backend_and_is_never_overwritten(versions, tmp_path, capsys):
    assert run("bundle before/model.py:build --backend torchscript --out v1") == 0
    assert run("compare before/model.py:build --baseline v1 --max-slowdown 4 --out same.md --out run.json") == 0
    summary = (tmp_path / "same.md").read_text()
    assert "No regression" in summary and "changed:" not in summary
    [result] = wb.load_report("run.json")
    assert result.name == "torchscript fp32" and len(result.turns.rounds_ms) >= 12
    assert run("compare after/model.py:build --baseline v1 --max-slowdown 4") == 1
    assert run("compare after/model.py:build --baseline v1 --out v1/settings.json") == 2
    with (tmp_path / "v1/model.pt").open("ab") as engine:
        engine.write(b"0")
    capsys.readouterr()
    assert run("compare after/model.py:build --baseline v1") == 2 and "is damaged" in capsys.readouterr().err


@pytest.mark.parametrize("precision", ["fp16", "int8", wb.Recipe("int8_weights", {"2": "fp32"})], ids=str)
def test_a_model_does_not_regress_from_its_own_bundle(precision, tmp_path):
    torch.manual_seed(0)
    model, x = mlp(), torch.randn(64, 16)
    folder = wb.build(model, x, "onnxruntime", precision, **CPU).save_bundle(tmp_path / "bundle")
    change = wb.gate(model, x, baseline=folder, **LENIENT)
    [pair] = change.pairs
    assert change.outcome == "no regression" and not change.changes
    assert pair.before.turns.pairing == pair.after.turns.pairing


def test_a_bundle_of_the_first_release_is_a_baseline():
    change = wb.gate(mlp(), torch.randn(4, 16), baseline=ROOT / "tests/stored/bundle_v1", **LENIENT)
    [pair] = change.pairs
    assert (pair.name, change.outcome) == ("onnxruntime fp32", "no regression") and pair.before.turns


@pytest.mark.parametrize("backend", ["torchscript", "openvino"])
def test_a_bundle_shows_that_new_weights_are_less_accurate(backend, tmp_path):
    right, worse, x = nn.Linear(4, 4, bias=False).eval(), nn.Linear(4, 4, bias=False).eval(), torch.randn(1000, 4)
    right.weight.data, worse.weight.data = torch.eye(4), torch.diag(torch.tensor([1.0, 1.0, 1.0, 0.0]))
    data = DataLoader(TensorDataset(x, x.argmax(1)), 250)
    folder = wb.build(right, data, backend, **CPU).save_bundle(tmp_path / "bundle", task="classification")
    change = wb.gate(worse, data, baseline=folder, task="classification", timing=False, **CPU)
    assert [text.code for text in change.regressions] == ["metric_drop"]


def test_a_baseline_that_cannot_be_run_never_passes(tmp_path):
    stored = ROOT / "tests/stored/bundle_v1"
    with pytest.raises(wb.WorkbenchError, match="The baseline cannot run on these inputs"):
        wb.gate(nn.Linear(3, 3).eval(), torch.randn(4, 3), baseline=stored, backends="eager", **CPU)
    with pytest.raises(wb.WorkbenchError, match="The baseline runs on none"):
        wb.gate(mlp(), torch.randn(4, 16), baseline=stored / "model.onnx", backends="eager", **CPU)
    with pytest.raises(wb.WorkbenchError, match="not a bundle, a model or a report"):
        wb.gate(mlp(), baseline=tmp_path)
    newer = shutil.copytree(stored, tmp_path / "newer") / "settings.json"
    newer.write_text(json.dumps(json.loads(newer.read_text()) | {"version": 99}))
    with pytest.raises(wb.WorkbenchError, match="upgrade it"):
        wb.gate(mlp(), baseline=newer.parent)


def test_a_baseline_that_fails_to_build_leaves_the_speed_untold():
    def old(x):
        return torch.from_numpy(x.numpy() * 2)

    change = wb.gate(lambda x: x * 2, torch.randn(4), baseline=old, backends="onnxruntime", precisions="fp32", **CPU)
    assert change.outcome == "could not tell" and "Its baseline did not run" in change.undecided[0]


def test_a_bundle_brings_its_own_tokenizer_and_preprocessing(tmp_path):
    model = wb.load(mlp())
    model.tokenizer = word_tokenizer()
    model.processor = {"input_size": (3, 8, 8), "interpolation": "bilinear", "mean": (0.5,) * 3, "std": (0.25,) * 3}
    model.processor |= {"crop_pct": 1.0, "crop_mode": "center"}
    earlier = open_baseline(wb.build(model, torch.randn(4, 16), "eager", **CPU).save_bundle(tmp_path / "bundle")).model
    assert earlier.tokenizer("w3 w7")["input_ids"] == model.tokenizer("w3 w7")["input_ids"]
    assert torch.equal(earlier.preprocess(Image.new("RGB", (20, 20), "white")), torch.full((3, 8, 8), 2.0))
