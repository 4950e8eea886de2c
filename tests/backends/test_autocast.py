import language
import pytest
import torch
from models import mlp, one, onnx_chain

import workbench as wb

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("name", "dtype"), [("fp16", torch.float16), ("bf16", torch.bfloat16)])
def test_an_engine_and_its_file_compute_as_torch_autocast_does(name, dtype, device, tmp_path):
    model, x = mlp().to(device), torch.randn(4, 16, device=device)
    with torch.autocast(device, dtype):
        wanted = model(x)
    engine = wb.build(model, x, "eager", f"autocast_{name}", device=device)
    loaded = wb.load_engine(engine.save(tmp_path / "model.pt2"), device=device)
    for ours in (engine, loaded):
        torch.testing.assert_close(ours(x), wanted, atol=0, rtol=0)
        assert (ours.ran_as.dtype, ours.precision) == (name, f"autocast_{name}")


def test_only_the_backends_that_run_a_module_take_it(tmp_path):
    choices = {"precisions": ["autocast_bf16"], "timing": False, "device": "cpu"}
    report = wb.compare(mlp(), torch.randn(4, 16), **choices)
    assert {x.backend: x.status for x in report if x.status != "unsupported"} == {"eager": "agrees"}
    assert one(onnx_chain(tmp_path / "chain.onnx"), None, precision="autocast_fp16").status == "unsupported"


@pytest.mark.parametrize(("name", "dtype"), [("fp16", torch.float16), ("bf16", torch.bfloat16)])
def test_a_comparison_inside_autocast_points_to_the_preset(name, dtype):
    model, x = mlp(), torch.randn(4, 16)
    with torch.autocast("cpu", dtype):
        report = wb.compare(model, x, backends="eager", precisions="fp32", timing=False, device="cpu")
    assert f"use the precision autocast_{name}" in str(report)
    assert (report["eager", "fp32"].status, report["eager", "fp32"].ran_as.dtype) == ("agrees", "fp32")
    assert not any("autocast" in note for note in one(model, x).notes)


def test_a_language_model_decodes_under_autocast():
    model = language.llama()
    result = one(model, language.prompts(model), "eager", "autocast_bf16")
    assert (result.status, result.ran_as.dtype) == ("agrees", "bf16"), result


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("backend", ["eager", "compile", "aoti"])
def test_a_bundle_keeps_it(backend, device, tmp_path):
    model, x = mlp(), torch.randn(4, 16)
    engine = wb.build(model, x, backend, "autocast_bf16", device=device)
    [file] = engine.save_bundle(tmp_path).glob("*.pt2")
    assert engine(x).dtype == wb.load_engine(file, device=device)(x).dtype == torch.bfloat16
