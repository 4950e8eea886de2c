"""What each backend really runs, and what it says when it cannot."""

import importlib.util
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import psutil
import pytest
import torch
from models import attention, mlp, one, onnx_chain
from torch import nn

import workbench as wb
from workbench.backends.onnx_conversion import onnx_cast
from workbench.backends.onnxruntime import tensorrt
from workbench.backends.onnxruntime.onnx_profile import CPU, CUDA, SessionProfile
from workbench.loaders import primitives
from workbench.recipes.plan import Plan
from workbench.reports.ran_as import RanAs

QUICK = ["eager", "torchscript", "onnxruntime", "openvino"]


@pytest.mark.latest
def test_each_precision_says_what_really_ran():
    x = torch.randn(8, 16)
    precisions = ["fp32", "tf32", "fp16", "bf16", "int8", "int8_calib"]
    batches = [torch.randn(64, 16) for _ in range(4)]
    report = wb.compare(
        mlp(), x, backends=QUICK, precisions=precisions, calibration=batches, timing=False, device="cpu"
    )
    missing = {(b, "tf32") for b in QUICK} | {
        ("torchscript", "int8"),
        ("torchscript", "int8_calib"),
        ("onnxruntime", "bf16"),
        ("openvino", "int8"),
    }
    assert {(r.backend, r.precision): r.status for r in report if r.status != "agrees"} == dict.fromkeys(
        missing, "unsupported"
    )
    for result in (r for r in report if r.status == "agrees"):
        as_asked = result.ran_as.dtype == result.precision.removesuffix("_calib")
        assert as_asked or (result.caveat in result.label and any("says nothing" in note for note in result.notes))
    assert [report["eager", name].ran_as.dtype for name in ("fp32", "fp16", "bf16")] == ["fp32", "fp16", "bf16"]
    assert report["openvino", "fp32"].ran_as.dtype == "fp32"
    assert report["onnxruntime", "fp32"].ran_as.provider == "CPUExecutionProvider"
    for backend in ("eager", "onnxruntime"):
        assert (
            report[backend, "int8"].ran_as.quantised_share == report[backend, "int8_calib"].ran_as.quantised_share == 1
        )


@pytest.mark.parametrize(
    ("make", "shape"),
    [(mlp, (8, 16)), (lambda: attention, (2, 4, 32, 16)), (lambda: lambda x: x.tanh().cumsum(-1), (8, 16))],
    ids=["small layers", "attention", "no products"],
)
def test_openvino_says_that_it_ran_in_fp32_only_if_its_error_is_that_small(make, shape):
    model, x = make(), torch.randn(shape)
    for result in wb.compare(model, x, backends="openvino", precisions=["fp16", "bf16"], device="cpu", timing=False):
        assert (result.ran_as.dtype == "fp32") == (result.sqnr_db > 100), result


def test_onnx_runtime_does_not_hide_an_fp16_overflow_by_computing_in_fp32():
    model, x = lambda x: x * torch.rsqrt((x * x).mean(-1, keepdim=True)), 300 * torch.randn(4, 16)
    result = one(model, x, precision="fp16")
    assert (result.label, result.ran_as.computed_in) == ("differs (simulated)", "fp32"), result
    assert one(model, x, "eager", "fp16").status == "differs"


def test_a_model_with_torch_cond_can_be_observed():
    def model(x):
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))

    for backend in ("eager", "onnxruntime"):
        assert (result := one(model, torch.ones(3), backend, more_inputs=[-torch.ones(3)])).status == "agrees", result


def test_compile_that_compiles_nothing_is_not_called_compiled():
    class Opaque(nn.Module):
        def forward(self, x):
            return x

    assert one(Opaque().eval(), torch.ones(2), "compile").status == "unsupported"


def test_an_onnx_file_is_really_cast_to_fp16(tmp_path):
    engine = wb.build(onnx_chain(tmp_path / "chain.onnx"), None, "onnxruntime", "float16", device="cpu")
    saved = onnx.load(engine.save(tmp_path / "half.onnx"))
    assert {tensor.data_type for tensor in saved.graph.initializer} == {onnx.TensorProto.FLOAT16}
    x = np.random.default_rng(0).normal(size=(5, 32))
    want = wb.load_engine(tmp_path / "chain.onnx", device="cpu")(x)
    torch.testing.assert_close(wb.load_engine(tmp_path / "half.onnx", device="cpu")(x).float(), want, atol=5e-3, rtol=0)


def test_tensorrt_is_unavailable_with_a_remedy():
    result = one(mlp(), torch.randn(2, 16), "tensorrt")
    assert result.status == "unavailable" and "pip install tensorrt" in result.reason


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
@pytest.mark.filterwarnings("ignore:Specified provider")
def test_a_fallback_to_another_provider_is_unavailable(tmp_path):
    from workbench.backends.onnxruntime.backend import OrtEngine

    file = wb.load(onnx_chain(tmp_path / "chain.onnx"))
    with pytest.raises(wb.Unavailable, match="did not start"):
        OrtEngine(Plan(file, []), file, "MisspeltExecutionProvider", {})
    assert one(file, None, device="cuda").status == "unavailable"


def test_the_runtimes_telemetry_stays_off(tmp_path):
    code = f"""
import os, sys, workbench as wb
wb.build({str(onnx_chain(tmp_path / "chain.onnx"))!r}, None, "openvino")
assert os.environ["ORT_DISABLE_TELEMETRY"] == "1" and "openvino_telemetry" not in sys.modules
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_our_own_bug_in_a_converter_is_not_called_unsupported(tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_cast, "ONNX_TYPES", {})
    monkeypatch.setitem(primitives.BY_PYTHON, "aten::size", primitives.BY_PYTHON["aten::items"])
    ir = "graph(%x : Tensor):\n  %n : int[] = aten::size(%x)\n  %y : Tensor = aten::view(%x, %n)\n  return (%y)"
    for model, inputs, bug in ((onnx_chain(tmp_path / "f.onnx", 3), None, "KeyError"), (ir, torch.ones(2), "items")):
        with pytest.raises(wb.WorkbenchError, match=bug) as caught:
            wb.build(model, inputs, "onnxruntime", "fp16", device="cpu")
        assert not isinstance(caught.value, wb.Unsupported)


@pytest.mark.parametrize(
    ("nodes", "device", "caveat"),
    [
        ([("Mod", CPU, 64), ("MemcpyFromHost", CUDA, 64)], "cpu", "no node ran on CUDA"),
        ([("Gather", CPU, 64)], "cpu", "no node ran on CUDA"),
        ([("Mod", CPU, 64), ("Add", CUDA, 64)], "cuda", "Mod on another provider"),
        ([("Mul", CPU, 5), ("Add", CUDA, 64)], "cuda", ""),
    ],
)
def test_integer_and_layout_nodes_that_stay_on_the_cpu_earn_a_caveat(nodes, device, caveat):
    events = [
        {"cat": "Node", "name": kind, "args": {"op_name": kind, "provider": on, "input_type_shape": [{"int64": [n]}]}}
        for kind, on, n in nodes
    ]
    seen = SessionProfile(events).placed(RanAs(CUDA, "cuda", "no arithmetic"), CUDA)
    assert (seen.device, seen.caveat) == (device, caveat)


def test_tensorrts_shape_profile_spans_the_inputs(tmp_path):
    file = wb.load(onnx_chain(tmp_path / "chain.onnx"))
    plan = Plan(file, [{"t0": torch.ones(rows, 32)} for rows in (4, 9, 1)], wb.Recipe("fp16"))
    shapes = {f"trt_profile_{end}_shapes": f"t0:{rows}x32" for end, rows in (("min", 1), ("opt", 4), ("max", 9))}
    assert tensorrt.provider_settings(plan, file) == {"trt_fp16_enable": True} | shapes


@pytest.mark.skipif(bool(importlib.util.find_spec("tensorrt")), reason="needs a machine without TensorRT")
def test_the_tensorrt_remedy_names_the_version_that_onnx_runtime_links_to():
    """The provider links to one major version of TensorRT, so the remedy names it instead of the newest release."""
    package = Path(importlib.util.find_spec("onnxruntime").origin).parent
    provider = package / "capi/libonnxruntime_providers_tensorrt.so"
    if not provider.exists():
        pytest.skip("this build of ONNX Runtime has no TensorRT provider")
    major = int(re.search(rb"libnvinfer\.so\.(\d+)", provider.read_bytes())[1])
    result = one(mlp(), torch.randn(2, 16), "tensorrt")
    assert result.status == "unavailable"
    assert re.search(rf"< ?{major + 1}|[=~]= ?{major}|TensorRT {major}", result.reason), result.reason


@pytest.mark.parametrize("threads", [1, 2])
def test_every_runtime_gets_as_many_threads_as_torch(threads):
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        ort, ov = (wb.build(mlp(), torch.randn(2, 16), name, device="cpu") for name in ("onnxruntime", "openvino"))
    finally:
        torch.set_num_threads(before)
    assert ort.session.get_session_options().intra_op_num_threads == threads
    assert ov.compiled.get_property("INFERENCE_NUM_THREADS") == min(threads, psutil.cpu_count(logical=False))


def test_a_users_backend_gets_a_saved_engine_at_fp32_and_unconverted(tmp_path):
    class Plain(wb.Backend):
        name = "plain"

        def build(self, plan):
            assert plan.precision == "fp32"
            module = self.module(plan)
            assert {weight.dtype for weight in module.parameters()} == {torch.bfloat16}
            return module

    wb.register_backend(Plain)
    x = torch.randn(2, 16)
    path = wb.build(mlp(), x, "eager", "bf16", device="cpu").save(tmp_path / "half.pt2")
    assert one(path, x, "plain").label == "agrees (saved at bf16)"
