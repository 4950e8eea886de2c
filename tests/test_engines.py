import collections
import dataclasses
import importlib.util
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import psutil
import pytest
import torch
from models import Nested, attention, mlp, one, onnx_chain
from torch import nn

import workbench as wb
from workbench.backends import onnx_cast, tensorrt
from workbench.backends.onnx_profile import CPU, CUDA, Profile
from workbench.backends.plan import Plan
from workbench.backends.ran_as import RanAs
from workbench.loaders import primitives

BACKENDS = ["eager", "torchscript", "compile", "aoti", "onnxruntime", "openvino"]
QUICK = ["eager", "torchscript", "onnxruntime", "openvino"]


@pytest.mark.latest
@pytest.mark.parametrize("backend", BACKENDS)
def test_nested_inputs_and_dynamic_shapes_survive_building_saving_and_loading(backend, tmp_path):
    model, unseen = Nested().eval(), Nested.inputs(9)
    engine = wb.build(model, Nested.inputs(1), backend, "fp32", device="cpu", more_inputs=[Nested.inputs(5)])
    path = engine.save(tmp_path / ("engine é.xml" if backend == "openvino" else "engine é.bin"))
    for runner in (engine, wb.load_engine(path, device="cpu")):
        got, want = runner(unseen["pair"], unseen["extra"], 2.0, shift=unseen["shift"]), model(**unseen)
        torch.testing.assert_close(got["y"], want["y"])
        assert got["parts"][0].tolist() == want["parts"][0].tolist()
        assert (got["parts"][1], got["rows"]) == (None, 9)
        assert runner(**Nested.inputs(1))["y"].shape == (1, 3)


@pytest.mark.parametrize("backend", BACKENDS)
def test_every_layout_gives_the_right_answer_and_copies_are_reported(backend):
    model = nn.Sequential(nn.ReLU(), nn.Linear(3, 2)).eval()
    view = wb.inputs.columns(torch.randn(96), (4, 3))
    engine = wb.build(model, view, backend, "fp32", device="cpu")
    buffer = np.full(64, -7, dtype=np.float32)
    engine.run_into(wb.inputs.columns(buffer, (4, 2)), view)
    torch.testing.assert_close(torch.from_numpy(buffer).view(2, 32)[:, :4].T, model(view))
    assert (buffer.reshape(2, 32)[:, 4:] == -7).all()
    first = engine(view)
    torch.testing.assert_close(first, model(view))
    assert engine.copied == (["input"] if backend in ("aoti", "onnxruntime", "openvino") else [])
    kept = first.clone()
    engine(torch.randn(4, 3))
    assert engine.copied == [] and torch.equal(first, kept)


@pytest.mark.parametrize(
    ("out", "message"),
    [
        (torch.zeros(1, 8), "but the output is"),
        (torch.zeros(8).expand(4, 8), "overlap"),
        (torch.zeros(4, 8, dtype=torch.int64), "int64"),
        (np.zeros((4, 8), np.float32)[::-1], "positive strides"),
    ],
)
def test_run_into_refuses_a_buffer_that_cannot_hold_the_output(out, message):
    x = torch.randn(4, 16)
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.build(mlp(), x, "eager", device="cpu").run_into(out, x)


def test_a_wrong_input_is_named():
    engine = wb.build(Nested().eval(), Nested.inputs(1), "onnxruntime", device="cpu", more_inputs=[Nested.inputs(5)])
    good = Nested.inputs(2)
    for change, message in [
        ({"shift": torch.randn(2, 2)}, r"'shift' is float32 \[2, 2\]"),
        ({"extra": {"bias": torch.ones(3, dtype=torch.int64)}}, "'extra.bias' is int64"),
        ({"scale": 3.0}, "2.0 was built in"),
        ({"extra": {}}, "'extra.bias' is missing"),
        ({"other": 1}, "no input 'other'"),
    ]:
        with pytest.raises(wb.WorkbenchError, match=message):
            engine(**good | change)


@pytest.mark.parametrize("backend", ["onnxruntime", "openvino"])
def test_a_call_like_the_last_one_gets_its_own_tensors_and_checks(backend):
    def model(a, rest, power=2):
        return (gap := a - rest["b"] ** power), gap, gap.sum()

    a, b = torch.randn(2, 3)
    engine = wb.build(model, (a, {"b": b}, 2), backend, device="cpu")
    for x, y in [(a, a), (a, b), (b, a), (b, b)]:
        torch.testing.assert_close(engine(rest={"b": y}, power=2, a=x), model(x, {"b": y}))
    for wrong in ({"rest": {"c": b}}, {"rest": {"b": b[:2]}}, {"power": 3}, {"a": a.double()}):
        with pytest.raises(wb.WorkbenchError):
            engine(**{"rest": {"b": b}, "power": 2, "a": a} | wrong)


@pytest.mark.parametrize("change", [lambda batch: batch.pop("x"), lambda batch: batch.update(x=batch["x"] * 2)])
def test_a_model_that_edits_its_argument_never_gets_the_users_own(change):
    def model(batch):
        x = batch["x"]
        change(batch)
        return x + 1

    batch = {"x": (x := torch.randn(3))}
    engine = wb.build(model, (batch,), "eager", device="cpu")
    for _ in range(3):
        assert torch.equal(engine(batch), x + 1) and batch["x"] is x


def test_threads_can_share_an_openvino_engine():
    model, inputs = mlp(512), torch.randn(4, 64, 16)
    engine = wb.build(model, inputs[0], "openvino")
    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(engine, list(inputs) * 50))
    torch.testing.assert_close(torch.stack(outputs), model(inputs).repeat(50, 1, 1))


def test_a_repeated_eager_call_still_converts_and_records_no_gradient():
    engine, x = wb.build(mlp(), torch.randn(2, 16), "eager", "bf16", device="cpu"), torch.randn(2, 16)
    half = x.bfloat16().requires_grad_()
    for given in (half, half, x, x):
        assert engine(given).dtype == torch.bfloat16 and not engine(given).requires_grad
        assert bool(engine.copied) == (given is x)


@pytest.mark.latest
@pytest.mark.parametrize(
    ("backend", "precision"), [("eager", "int8"), ("torchscript", "bf16"), ("openvino", "int8_calib")]
)
def test_a_saved_engine_is_checked_as_it_is_at_its_own_precision(backend, precision, tmp_path):
    model, x = mlp(), torch.randn(8, 16)
    engine = wb.build(model, x, backend, precision, device="cpu")
    path = engine.save(tmp_path / ("engine.xml" if backend == "openvino" else "engine.pt"))
    [result] = wb.compare(path, x, reference=model, backends=backend, device="cpu", timing=False)
    assert (result.precision, result.label) == (precision, "agrees") and torch.equal(result.outputs, engine(x))
    assert one(path, x, backend, "fp32", reference=model).label == f"differs (saved at {precision})"
    assert any("its own reference" in note for note in one(path, x, backend, precision).notes)


Pair = collections.namedtuple("Pair", "low high")


@dataclasses.dataclass
class Boxed:
    pair: Pair
    name: str


def boxed(x):
    return Boxed(Pair(x - 1, x + 1), "range")


@pytest.mark.parametrize("backend", ["torchscript", "onnxruntime"])
def test_outputs_come_back_in_the_models_own_classes(backend):
    x = torch.randn(3)
    for outputs in (one(boxed, x, backend).outputs, wb.build(boxed, x, backend, device="cpu")(x)):
        assert (type(outputs), type(outputs.pair), outputs.name) == (Boxed, Pair, "range")
        torch.testing.assert_close(outputs.pair.high, x + 1)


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


def test_onnx_runtime_hides_an_fp16_overflow_and_says_that_it_ran_in_fp32():
    result = one(lambda x: x * torch.rsqrt((x * x).mean(-1, keepdim=True)), 300 * torch.randn(4, 16), precision="fp16")
    assert result.status == "differs" or "fp32" in result.label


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
    from workbench.backends.onnxruntime import OrtEngine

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


def test_engines_can_be_built_from_several_threads():
    """A server warms its models up side by side."""
    models, x, stdout = [nn.Linear(8, 8 + i).eval() for i in range(4)], torch.randn(4, 8), sys.stdout
    try:
        with ThreadPoolExecutor(4) as pool:
            engines = list(pool.map(lambda model: wb.build(model, x, "onnxruntime", device="cpu"), models))
        assert sys.stdout is stdout
    finally:
        sys.stdout = stdout
    for model, engine in zip(models, engines, strict=True):
        torch.testing.assert_close(engine(x), model(x), atol=1e-4, rtol=0)


def test_another_threads_prints_are_not_taken_for_a_builds(capsys):
    def model(x):
        talker = threading.Thread(target=print, args=["from elsewhere"])
        talker.start()
        talker.join()
        return x + 1

    assert "elsewhere" not in wb.build(model, torch.ones(2), "torchscript", device="cpu").log
    assert "from elsewhere" in capsys.readouterr().out


@pytest.mark.parametrize("backend", ["torchscript", "onnxruntime"])
def test_an_argument_that_was_built_in_is_not_taken_for_the_default(backend, tmp_path):
    def model(x, gain=1.0, shift=0.0, **more):
        return gain * x.sin() + shift + more.get("extra", 0)

    x = torch.randn(4)
    built = wb.build(model, {"x": x, "gain": 3.0, "shift": 0.0, "extra": 2}, backend, device="cpu")
    for engine in (built, wb.load_engine(built.save(tmp_path / "engine.bin"), device="cpu")):
        torch.testing.assert_close(engine(x, 3.0, extra=2), 3 * x.sin() + 2)
        with pytest.raises(wb.WorkbenchError, match="'gain' was left out"):
            engine(x, extra=2)
        with pytest.raises(wb.WorkbenchError, match="'extra' was left out"):
            engine(x, 3.0)


def test_our_own_bug_in_a_converter_is_not_called_unsupported(tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_cast, "ONNX_TYPES", {})
    monkeypatch.setitem(primitives.BY_PYTHON, "aten::dim", primitives.BY_PYTHON["aten::items"])
    ir = "graph(%x : Tensor):\n  %n : int = aten::dim(%x)\n  %y : Tensor = aten::mul(%x, %n)\n  return (%y)"
    for model, inputs, bug in ((onnx_chain(tmp_path / "f.onnx"), None, "KeyError"), (ir, torch.ones(2), "items")):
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
    seen = Profile(events).placed(RanAs(CUDA, "cuda", "no arithmetic"), CUDA)
    assert (seen.device, seen.caveat) == (device, caveat)


def test_tensorrts_shape_profile_spans_the_inputs(tmp_path):
    file = wb.load(onnx_chain(tmp_path / "chain.onnx"))
    plan = Plan(file, [{"t0": torch.ones(rows, 32)} for rows in (4, 9, 1)], "fp16")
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
    assert ort._session.get_session_options().intra_op_num_threads == threads
    assert ov._compiled.get_property("INFERENCE_NUM_THREADS") == min(threads, psutil.cpu_count(logical=False))
