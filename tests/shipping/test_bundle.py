import hashlib
import importlib.metadata
import json
import subprocess
import sys

import language
import numpy as np
import onnx
import pytest
import torch
from models import ROOT, Nested, mlp
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import workbench as wb
from workbench.cli import main
from workbench.core.precisions import precision_of
from workbench.judging.focus import Focus
from workbench.judging.numeric import Limits
from workbench.workloads.tensors import checks as forward


def check(folder, without=()):
    """As a new process, in which the workbench and the modules `without` cannot be imported."""
    code = f"import runpy, sys; sys.modules.update(dict.fromkeys({['workbench', *without]}))\n"
    code += f"runpy.run_path({str(folder / 'check.py')!r}, run_name='__main__')"
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)


def reseal(folder, **changes):
    """So that it is the answers that are tested, and not the files' digests."""
    settings = json.loads((folder / "settings.json").read_bytes()) | changes
    settings["sha256"] = {name: hashlib.sha256((folder / name).read_bytes()).hexdigest() for name in settings["sha256"]}
    (folder / "settings.json").write_text(json.dumps(settings))


@pytest.mark.latest
@pytest.mark.parametrize(
    ("backend", "precision", "weights"),
    [("onnxruntime", "int8", "model.onnx"), ("openvino", "fp32", "model.bin"), ("torchscript", "bf16", "model.pt")],
)
def test_a_bundle_passes_with_only_its_runtime_and_fails_with_other_weights(backend, precision, weights, tmp_path):
    model, x, folder = mlp(), torch.randn(8, 16), tmp_path / "bundle"
    wb.build(model, x, backend, precision, device="cpu", threads=1).save_bundle(folder)
    runtime = {"torchscript": "torch"}.get(backend, backend)
    pins = dict(line.split("==") for line in (folder / "requirements.txt").read_text().split())
    assert list(pins) == ["numpy", runtime] and pins["numpy"] == importlib.metadata.version("numpy")
    others = {"torch", "onnx", "onnxruntime", "openvino"} - {runtime}
    if runtime != "torch":  # saving has just run it
        assert check(folder, others).returncode == 0
    assert str(tmp_path) not in (folder / "settings.json").read_text() + (folder / "check.py").read_text()
    model[0].weight.data[:4] *= -1
    wb.build(model, x, backend, precision, device="cpu").write(
        folder / json.loads((folder / "settings.json").read_bytes())["engine"]
    )
    if runtime != "torch":
        assert f"{weights} is missing, or is not the file" in check(folder).stderr
    reseal(folder)
    done = check(folder, others)
    assert done.returncode == 1 and "further off than allowed" in done.stderr, done.stderr


def test_small_values_do_not_hide_behind_large_ones(tmp_path):
    def detector(x):
        return torch.cat([600 * x[:, :4].abs(), x[:, 4:].sigmoid()], 1)

    folder = wb.build(detector, torch.randn(1, 8, 50), "onnxruntime", "fp16", device="cpu").save_bundle(tmp_path)
    tests = dict(np.load(folder / "tests.npz"))
    tests["call0_expected0"][:, 4:] = 0
    np.savez(folder / "tests.npz", **tests)
    reseal(folder)
    assert "values of output are further off" in check(folder).stderr


def with_other_bias(folder, change):
    """As if this machine computed wrong answers from intact files."""
    graph = onnx.load(folder / "model.onnx")
    [bias] = (item for item in graph.graph.initializer if list(item.dims) == [4])
    values = onnx.numpy_helper.to_array(bias).copy()
    values[0] += change
    bias.CopyFrom(onnx.numpy_helper.from_array(values, bias.name))
    onnx.save(graph, folder / "model.onnx")
    reseal(folder)
    return check(folder)


def test_one_loud_item_does_not_hide_that_the_others_changed(tmp_path):
    model, x = nn.Linear(4, 4).eval(), torch.randn(1000, 4)
    x[3] *= 10_000
    data = DataLoader(TensorDataset(x, model(x).argmax(1)), 100)
    folder = wb.build(model, data, "onnxruntime", "fp16", device="cpu").save_bundle(tmp_path, task="classification")
    assert "99 of the 400 values of output are further off" in with_other_bias(folder, 1).stderr


def test_changed_answers_fail_although_every_score_is_within_its_allowance(tmp_path):
    model = nn.Linear(4, 4).eval()
    model.bias.data += 50_000
    folder = wb.build(model, torch.randn(100, 4), "onnxruntime", device="cpu").save_bundle(tmp_path)
    done = with_other_bias(folder, 3)
    assert done.returncode == 1 and "answers in output have changed" in done.stderr and "further" not in done.stderr


@pytest.mark.parametrize("shape", [(100,), (100, 1), (2, 4), (100, 4), (8, 1000), (4, 16, 32), (2, 5, 8, 8)])
@pytest.mark.parametrize(("precision", "noise"), [("fp32", 1e-6), ("fp16", 1e-3), ("int8", 0.03)])
def test_another_machines_rounding_seldom_fails_the_check(shape, precision, noise):
    script, failures = {"np": np, "HERE": ROOT}, 0
    exec(forward._CHECK, script)
    script["SETTINGS"] = {"engine": "", "runtime": {}, "calls": 1, "inputs": [], "outputs": ["output"]}
    for _ in range(100):
        want = torch.randn(shape)
        here, there = (want + noise * torch.randn(shape) for _ in range(2))
        vectors = forward._vectors("output", here, want, Limits(), precision_of(precision), Focus())
        script["load"] = lambda *_, there=there: lambda _: [there.numpy()]
        failures += any(script["faults"]({f"call0_{kind}0": x for kind, x in vectors.items()}))
    assert failures <= 2


def test_nested_inputs_several_calls_and_a_torchscript_file_as_it_is(tmp_path):
    engine = wb.build(Nested().eval(), Nested.inputs(2), "onnxruntime", more_inputs=[Nested.inputs(5)], device="cpu")
    assert json.loads((engine.save_bundle(tmp_path) / "settings.json").read_bytes())["calls"] == 2
    ir = "graph(%a : Tensor[], %n : int):\n  %b : Tensor = aten::cat(%a, %n)\n  return (%b)"
    wb.build(ir, ([torch.randn(2), torch.randn(3)], 0), "torchscript", device="cpu").save_bundle(tmp_path)
    assert sorted(x.name for x in tmp_path.iterdir()) == [
        "check.py",
        "model.pt",
        "recipe.json",
        "requirements.txt",
        "settings.json",
        "tests.npz",
    ]


def test_what_was_not_verified_is_not_bundled_and_nothing_is_lost(tmp_path):
    model, x = mlp(), torch.randn(8, 16)
    engine = wb.build(model, x, "onnxruntime", "int8", device="cpu")
    with pytest.raises(wb.WorkbenchError, match="Only an engine that agrees.*SQNR"):
        engine.save_bundle(tmp_path / "strict", min_sqnr_db=90)
    (tmp_path / "requirements.txt").write_text("mine")
    with pytest.raises(wb.WorkbenchError, match="requirements.txt exists, and is not part of a bundle"):
        engine.save_bundle(tmp_path)
    assert [(x.name, x.read_text()) for x in tmp_path.iterdir()] == [("requirements.txt", "mine")]
    loaded = wb.load_engine(engine.save(tmp_path / "model.onnx"), device="cpu")
    with pytest.raises(wb.WorkbenchError, match="pass inputs="):
        loaded.save_bundle(tmp_path / "loaded")
    assert (loaded.save_bundle(tmp_path / "loaded", inputs=x, reference=model) / "check.py").exists()
    model[0].weight.data += 1
    with pytest.raises(wb.WorkbenchError, match="has changed since this engine was built"):
        engine.save_bundle(tmp_path / "edited")


def test_a_language_model_is_bundled_with_its_tokenizer(tmp_path):
    from transformers import AutoTokenizer

    (tmp_path / "prompts.txt").write_text("w5 w7 w9\nw8\n")
    flags = f"--prompts {tmp_path}/prompts.txt --new-tokens 6 --precision int8_weights --device cpu --out {tmp_path}/b"
    assert main(["bundle", str(language.saved_llama(tmp_path / "lm")), *flags.split()]) == 0
    assert AutoTokenizer.from_pretrained(tmp_path / "b")("w5 w7").input_ids == [7, 9]
    tests = dict(np.load(tmp_path / "b/tests.npz"))
    np.savez(tmp_path / "b/tests.npz", **tests | {"prompt1": tests["prompt0"]})
    reseal(tmp_path / "b")
    assert check(tmp_path / "b", ["torch"]).stderr.startswith("FAILED: prompt 1: the mean KL divergence")
    reseal(tmp_path / "b", max_kl=[10, 10])
    assert check(tmp_path / "b", ["torch"]).stderr.startswith("FAILED: the top token changes at")


def test_a_plain_save_warns_of_what_the_file_cannot_hold(tmp_path, recwarn):
    model, x = nn.Linear(4, 4).eval(), torch.randn(2, 4)
    wb.build(model, x, "onnxruntime", device="cpu").save(tmp_path / "model.onnx")
    assert not [x for x in recwarn if "save_bundle" in str(x.message)]
    with pytest.warns(UserWarning, match='use fp32.*"INFERENCE_PRECISION_HINT": "f32"'):
        wb.build(model, x, "openvino").save(tmp_path / "model.xml")
    with pytest.warns(UserWarning, match="ORT_DISABLE_ALL"):
        wb.build(model, x, "onnxruntime", device="cpu", options={"runtime_optimiser": False}).save(tmp_path / "m.onnx")


def test_the_explorer_tunes_profiles_diffs_and_bundles(tmp_path):
    model = mlp()
    choices = {"backends": ["onnxruntime"], "precisions": ["fp32"], "device": "cpu", "threads": 1}
    explorer = wb.Explorer(model, torch.randn(2, 16), **choices)
    speed, ship = explorer.speed, explorer.ship

    def press(button):
        button.click()
        assert explorer.wait(120) and not explorer.message.value, explorer.message.value

    press(explorer.run_button)
    speed.batch_sizes.value, ship.baseline.value = "4", str(explorer.save(tmp_path / "baseline.html"))
    ship.saves["bundle"].path.value = str(tmp_path / "bundle")
    for button in (*speed.buttons, ship.diff_button, ship.saves["bundle"].button):
        press(button)
    texts = speed.tuning.text, speed.profile.text, ship.diff
    for text, words in zip(texts, ("1 thread, batch 4", "a call at batch size 2", "No regression"), strict=True):
        assert words in text.value and words in explorer._summary()
    assert (tmp_path / "bundle/check.py").exists() and speed.profile.figures.outputs
    page = explorer.save(tmp_path / "all.html").read_text()
    assert all(words in page for words in ("1 thread, batch 4", "The rows add up", "No regression"))
    model[0].weight.data += 1
    explorer.precision.value = "int8"
    assert not any(text.value for text in texts) and not speed.profile.figures.outputs
