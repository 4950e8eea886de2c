import collections
import dataclasses
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from models import Nested, mlp, one
from torch import nn

import workbench as wb

BACKENDS = ["eager", "torchscript", "compile", pytest.param("aoti", marks=pytest.mark.slow), "onnxruntime", "openvino"]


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
