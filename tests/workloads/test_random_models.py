"""Files that draw random numbers are judged on the same draws, or else their random nodes are named."""

import onnx
import pytest
import torch
from huggingface_hub import hf_hub_download
from models import one, onnx_file
from onnx import TensorProto, helper

import workbench as wb

X = torch.linspace(-1, 1, 64 * 32).reshape(64, 32)


def noisy(path, operator="RandomNormalLike", inputs=("h",), opset=17, gain=1.0, **attributes):
    """A layer, plus one draw, minus another."""
    weight = gain * torch.randn(32, 32, generator=torch.Generator().manual_seed(0)) / 32**0.5
    nodes = [
        helper.make_node("MatMul", ["x", "w"], ["m"], "layer"),
        helper.make_node("Sigmoid", ["m"], ["h"]),
        helper.make_node(operator, inputs, ["a"], "noise", **attributes),
        helper.make_node(operator, inputs, ["b"], **attributes),
        helper.make_node("Sub", ["a", "b"], ["draws"]),
        helper.make_node("Add", ["m", "draws"], ["y"]),
    ]
    return onnx_file(path, nodes, {"x": ["n", 32]}, {"y": ["n", 32], "draws": ["n", 32]}, {"w": weight}, opset)


def test_every_backend_gets_the_same_draws_and_the_saved_file_keeps_its_own(tmp_path):
    path = noisy(tmp_path / "f.onnx", scale=2.0)
    report = wb.compare(path, X, more_inputs=[X[:3]], precisions=["fp32", "fp16"], device="cpu", timing=False)
    assert [x.status for x in report] == ["agrees"] * 4, report
    assert any("same draws at RandomNormalLike:b, noise" in note for note in report.notes)
    assert report["onnxruntime", "fp32"].outputs["draws"].std() == pytest.approx(2 * 2**0.5, rel=0.1)
    engine = wb.build(path, X, "onnxruntime", device="cpu")
    assert not torch.equal(engine(X)["y"], engine(X)["y"])
    assert [x.op_type for x in onnx.load(engine.save(tmp_path / "saved.onnx")).graph.node].count(
        "RandomNormalLike"
    ) == 2
    with pytest.raises(wb.WorkbenchError, match="draws random numbers"):
        engine.save_bundle(tmp_path / "bundle")


@pytest.mark.parametrize(
    "node",
    [
        {"operator": "RandomUniform", "inputs": [], "shape": [64, 32], "seed": 3.0},
        {"operator": "RandomUniformLike", "opset": 11},
        {"operator": "Bernoulli"},
    ],
    ids=lambda node: node["operator"],
)
def test_the_other_random_operators(node, tmp_path):
    result = one(noisy(tmp_path / "f.onnx", **node), X)
    assert result.status == "agrees" and result.outputs["draws"].std() > 0.3, result


def test_a_fault_is_not_hidden_by_the_noise(tmp_path):
    original = noisy(tmp_path / "original.onnx")
    assert one(noisy(tmp_path / "louder.onnx", scale=1.1), X, reference=original).status == "differs"
    why = wb.explain(noisy(tmp_path / "f.onnx", gain=1.05), X, "onnxruntime", reference=original, device="cpu")
    assert (why.result.status, why.culprit, why.cause) == ("differs", "layer", "different weights"), why


@pytest.mark.slow
@pytest.mark.hub
def test_a_piper_voice_agrees_on_shared_draws():
    path = hf_hub_download("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")
    phonemes = torch.tensor([[1, 0, 20, 0, 59, 0, 24, 0, 120, 0, 27, 0, 100, 0, 2]])
    inputs = {"input": phonemes, "input_lengths": torch.tensor([15]), "scales": torch.tensor([0.667, 1, 0.8])}
    [result] = report = wb.compare(path, inputs, backends="onnxruntime", precisions="fp32", device="cpu", timing=False)
    assert result.status == "agrees" and any("/dp/RandomNormalLike" in note for note in report.notes)


def test_draws_that_cannot_be_shared_are_named_with_a_next_step(tmp_path):
    sampler = helper.make_node("Multinomial", ["x"], ["y"], "sampler", sample_size=8)
    path = onnx_file(tmp_path / "f.onnx", [sampler], {"x": [64, 32]}, {"y": ([64, 8], TensorProto.INT32)})
    result = one(path, X)
    assert result.status == "unchecked" and "draws at sampler. Export it again" in result.reason
    result = one(noisy(tmp_path / "g.onnx"), X, expected=[(X, X)])
    assert result.status == "unchecked" and "no reference= or expected=" in result.reason
