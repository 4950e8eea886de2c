"""A dataset, from `compare` to the saved report."""

import json

import pandas as pd
import pytest
import torch
from models import Then, mlp, one
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import workbench as wb
from workbench.cli import main

TASK = {"task": "classification"}


def labelled(model, items=203, **settings):
    """Mostly as the model answers. The last batch is short."""
    x = 4 * torch.randn(items, 16)
    y = model(x).argmax(1)
    y[::10] = 0
    return x, y, DataLoader(TensorDataset(x, y), 16, **settings)


def accuracy(scores, y):
    return (scores.argmax(1) == y).double().mean().item()


class Loud(nn.Module):
    """int8 loses the signal in its second layer, beside one huge activation."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.third = nn.Linear(16, 32), nn.Linear(32, 32), nn.Linear(32, 8)
        self.first.bias.data[0], self.second.weight.data[:, 0] = 3000, 0

    def forward(self, x):
        return self.third(self.second(self.first(x)).relu())


@pytest.mark.parametrize("backend", ["eager", "onnxruntime", "openvino"])
def test_accuracy_equals_an_independent_count_although_the_loader_shuffles(backend):
    x, y, loader = labelled(model := mlp(), shuffle=True)
    changed, state = Then(model, lambda scores: scores + torch.eye(8)[3]), torch.get_rng_state()
    result = one(changed, loader, backend, reference=model, **TASK)
    metric = result.metrics["accuracy"]
    assert (metric.value, metric.reference, metric.items) == (accuracy(changed(x), y), accuracy(model(x), y), 203)
    assert metric.drop == pytest.approx(1 - metric.value / metric.reference) and metric.interval[0] > 0.01
    assert (result.status, result.code) == ("differs", "metric_drop") and "are now 3" in result.reason
    assert len(result.changed()) == (changed(x).argmax(1) != model(x).argmax(1)).sum()
    assert torch.equal(torch.get_rng_state(), state)


def test_the_budget_decides_and_the_recommendation_gives_the_cost(tmp_path):
    *_, loader = labelled(model := Loud().eval())
    choices = {"backends": ["eager"], "precisions": ["fp32", "int8"], "device": "cpu", **TASK}
    strict = wb.compare(model, loader, **choices)
    assert strict["eager", "int8"].status == "differs" and strict.best().precision == "fp32"
    lax = wb.compare(model, loader, max_drop=0.99, **choices | {"precisions": ["int8"]})
    assert lax.best().precision == "int8" and lax.best().metric.sentence in lax.recommendation

    assert wb.load_report(strict.save(tmp_path / "run.json")) == strict
    metric, again = strict["eager", "int8"].metric, wb.load_report(tmp_path / "run.json")
    assert again["eager", "int8"].changed().equals(strict["eager", "int8"].changed())
    assert pd.read_csv(again.save(tmp_path / "run.csv"))["accuracy_drop"].tolist() == pytest.approx([0, metric.drop])
    page = again.save(tmp_path / "run.html").read_text()
    assert f"{metric.value:.2%}" in str(again) and f"{metric.value:.2%}" in page and "answers changed" in page
    assert json.loads((tmp_path / "run.json").read_text())["request"]["settings"]["task"] == "classification"


def test_a_bug_that_spares_the_metric_gets_a_note():
    *_, loader = labelled(model := mlp())
    result = one(Then(model, lambda scores: 2 * scores), loader, "eager", reference=model, **TASK)
    assert result.status == "agrees" and any("fails the numeric test" in note for note in result.notes)


def test_without_a_task_every_batch_takes_the_numeric_test():
    x = torch.rand(100, 4)
    x[70] = 1e3
    result = one(torch.square, DataLoader(x, 8), "eager", "fp16")
    assert result.status == "differs" and "items 64 to 71" in result.reason


def test_a_longer_sequence_late_in_the_data_needs_no_other_build():
    model = Then(nn.Embedding(20, 8), lambda vectors: vectors.mean(1)).eval()
    batches = [(torch.randint(20, shape), torch.randint(8, shape[:1])) for shape in [(4, 5)] * 5 + [(4, 9), (1, 3)]]
    result = one(model, batches, **TASK)
    assert result.status == "agrees" and result.metric.items == 25


def test_a_file_with_a_fixed_batch_size_takes_a_short_last_batch(tmp_path):
    x, y, loader = labelled(model := mlp())
    path = wb.build(model, x[:16], "onnxruntime", device="cpu").save(tmp_path / "fixed.onnx")
    assert one(path, loader, **TASK).metric.value == accuracy(model(x), y)


def test_int8_is_not_judged_on_what_it_was_calibrated_on():
    *_, loader = labelled(model := mlp())
    alone = one(model, loader, precision="int8_calib", max_drop=0.1, **TASK)
    assert alone.metric.items == 171 and "It was calibrated on 32 of the items" in " ".join(alone.notes)
    given = one(model, loader, precision="int8_calib", max_drop=0.1, calibration=labelled(model)[2], **TASK)
    assert given.status == "agrees" and given.metric.items == 203


def test_calibrate_leaves_a_loaders_labels_out():
    x, _, loader = labelled(model := mlp(), items=32)
    assert wb.calibrate(model, loader).tables == wb.calibrate(model, list(x.split(16))).tables


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"task": "clasification"}, "Unknown task"),
        ({"max_drop": 0.01}, "Name the task"),
        ({"max_drop": float("nan"), **TASK}, "max_drop"),
        ({"max_drop": 5, **TASK}, "max_drop"),
        ({"task": "segmentation"}, "needs one output of"),
    ],
)
def test_a_bad_request_is_an_error(settings, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        one(mlp(), labelled(mlp())[2], "eager", **settings)


def test_a_label_beyond_the_classes_is_an_error():
    with pytest.raises(wb.WorkbenchError, match="Item 1 has the label 8, but the model's classes are 0 to 7"):
        one(mlp(), [(torch.randn(2, 16), torch.tensor([1, 8]))], "eager", **TASK)


def test_explain_and_repair_work_to_the_budget():
    *_, loader = labelled(model := Loud().eval(), items=400)
    settings = {"device": "cpu", "max_drop": 0.05, **TASK}
    why = wb.explain(model, loader, "eager", "int8", **settings)
    assert why.culprit == "second" and any("where most was lost" in note for note in why.notes)
    fix = wb.repair(model, loader, "eager", "int8", timing=False, **settings)
    assert fix.kept_in_fp32 == ["second"] and fix.result.status == "agrees"
    assert fix.result.metric.items <= 208 and "which the search did not use" in fix.summary


@pytest.mark.parametrize("wrap", [dict, lambda state: {"state_dict": {f"module.{k}": x for k, x in state.items()}}])
def test_weights_go_into_a_copy(wrap, tmp_path):
    trained, fresh, x = mlp(), mlp(), torch.randn(2, 16)
    before = fresh(x)
    torch.save(wrap(trained.state_dict()), path := tmp_path / "checkpoint.pt")
    assert torch.equal(wb.build(wb.load(fresh, weights=path), x, "eager", device="cpu")(x), trained(x))
    assert torch.equal(fresh(x), before)
    with pytest.raises(wb.WorkbenchError, match="does not fit"):
        wb.load(mlp(8), weights=path)


def test_the_command_line_takes_a_table_and_weights(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    torch.save((model := nn.Linear(1, 2)).state_dict(), "weights.pt")
    (tmp_path / "model.py").write_text("import torch\nnet = torch.nn.Linear(1, 2)\n")
    x = torch.linspace(-9, 9, 30)[:, None]
    pd.DataFrame({"x": x[:, 0], "truth": model(x).argmax(1), "guess": 0}).to_csv("x.csv", index=False)
    command = "compare model.py:net --weights weights.pt --inputs x.csv --backend torchscript --precision fp32"
    command += " --task classification --max-drop 0.02 --limit 20 --no-timing"
    assert main(command.split()) == 2 and "'x', 'truth', 'guess'" in capsys.readouterr().err
    assert main([*command.split(), "--column", "x", "--label", "truth"]) == 0
    printed = capsys.readouterr().out
    assert "by accuracy on 20 items, with a drop of 2% allowed" in printed and "100.00%" in printed
