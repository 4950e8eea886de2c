"""A build agrees only on data that could have shown that it does not."""

import pytest
import torch
from models import Then, mlp, one
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import workbench as wb

TASK = {"task": "classification"}


def linear(weight, bias=(0.0, 0.0, 0.0, 0.0)):
    layer = nn.Linear(4, 4).eval()
    layer.weight.data, layer.bias.data = weight.clone(), torch.tensor(bias)
    return layer


def loader(x, y, size=250):
    return DataLoader(TensorDataset(x, y), size)


def test_too_few_items_leave_it_unchecked_and_say_how_many_would_do(tmp_path):
    model, x = linear(torch.eye(4)), torch.eye(4).repeat(100, 1) + 0.1 * torch.rand(400, 4)
    choices = {"backends": ["eager"], "precisions": ["bf16"], "timing": False, "device": "cpu", **TASK}
    report = wb.compare(model, loader(x[:20], x[:20].argmax(1)), **choices)
    [few] = report
    assert (few.status, few.code, few.metric.drop) == ("unchecked", "too_few_items", 0)
    assert f"About {few.metric.items_needed} items" in few.reason and report.problems()
    assert wb.load_report(report.save(tmp_path / "few.json")) == report
    enough = x[: few.metric.items_needed]
    assert one(model, loader(enough, enough.argmax(1)), "eager", "bf16", **TASK).status == "agrees"


def test_outputs_that_match_to_fp32s_rounding_are_settled_on_few_items():
    model, x = nn.Linear(8, 3).eval(), torch.randn(20, 8)
    assert one(model, [(x, model(x).argmax(1))], **TASK).label == "agrees"


def test_class_numbers_that_match_on_few_items_do_not_settle_a_coarser_precision():
    model = Then(linear(torch.eye(4)), lambda scores: scores.argmax(1))
    x = torch.eye(4).repeat(5, 1)
    assert one(model, [(x, x.argmax(1))], "eager", "bf16", **TASK).code == "too_few_items"


def test_nan_on_some_items_differs_whatever_the_average():
    x = torch.randn(1000, 4)
    x[500::20] *= 1e7
    model = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 4)).eval()
    result = one(model, DataLoader(x, 250), "eager", "fp16", max_drop=0.2, **TASK)
    assert (result.status, result.code) == ("differs", "not_finite")


def test_a_reference_at_chance_leaves_the_verdict_to_the_numeric_test():
    x, right = torch.randn(3000, 4), linear(torch.eye(4))
    data = loader(x, (x.argmax(1) + torch.arange(3000) % 4) % 4, 1000)
    wrong = one(linear(torch.eye(4).roll(1, 0)), data, "eager", "fp16", reference=right, **TASK)
    assert wrong.metrics["same_answer"].value < 0.01 and wrong.status == "differs"
    assert one(right, data, "eager", "fp16", **TASK).label == "agrees"


def test_labels_of_one_class_do_not_pass_a_build_that_ignores_its_input():
    x = torch.randn(1000, 4) + torch.tensor([9.0, 0, 0, 0])
    constant, right = linear(torch.zeros(4, 4), (1.0, 0.0, 0.0, 0.0)), linear(torch.eye(4))
    result = one(constant, loader(x, torch.zeros(1000).long()), "eager", "fp16", reference=right, **TASK)
    assert result.status == "differs" and any("numeric test decides" in note for note in result.notes)


def test_items_on_which_the_reference_is_nan_are_left_out():
    x = torch.randn(1000, 4)
    x[100:, 0] = torch.nan
    assert one(nn.Linear(4, 4).eval(), DataLoader(x, 100), "eager", "fp16", **TASK).metric.items == 100


def test_a_rare_class_that_is_wholly_lost_differs():
    model = nn.Linear(8, 2).eval()
    model.weight.data, model.bias.data = torch.zeros(2, 8), torch.tensor([0.0, -8.0])
    model.weight.data[0, 1], model.weight.data[1, 0] = 0.1, 1.0
    x = torch.randn(3000, 8)
    ordinary = torch.randn(256, 8)
    x[::150, 0] = 20
    result = one(model, loader(x, model(x).argmax(1), 100), precision="int8_calib", calibration=[ordinary], **TASK)
    assert [(row["items"], row["reference"], row["value"]) for row in result.class_losses] == [(20, 1, 0)]
    assert (result.status, result.code) == ("differs", "lost_class")


def test_a_loud_row_does_not_hide_the_errors_of_its_batch():
    model, x = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 32)).eval(), torch.randn(16, 32)
    x[0] *= 60
    result, want = one(model, x, precision="int8"), model(x).detach()
    assert ((result.outputs - want).norm(dim=1) / want.norm(dim=1))[1:].mean() > 0.15 and result.sqnr_db > 20
    assert result.status == "differs"


@pytest.mark.parametrize("given", ["nothing", "the inputs", "a saved calibration"])
def test_an_item_cannot_be_both_the_calibration_and_the_test(given, tmp_path):
    model, x = mlp(), torch.randn(1, 16)
    calibration = {"nothing": None, "the inputs": [x]}.get(given)
    if given == "a saved calibration":
        calibration = wb.calibrate(model, [x]).save(tmp_path / "ranges.json")
    result = one(model, x, precision="int8_calib", calibration=calibration)
    assert (result.status, result.code) == ("unchecked", "not_held_out")


def test_a_build_that_fails_even_on_its_calibration_differs():
    x = torch.randn(1, 16)
    x[0, 0] = 1e4
    model = mlp()
    model[0].weight.data[:, 0] = 0
    assert one(model, x, precision="int8_calib").status == "differs"


def test_items_of_the_calibration_are_left_out_of_the_data_in_any_order():
    model, x = mlp(), 4 * torch.randn(300, 16)
    data = loader(x, model(x).argmax(1), 50)
    result = one(model, data, precision="int8_calib", calibration=[x[:64].flip(0)], max_drop=0.1, **TASK)
    assert (result.status, result.metric.items, result.metric.reference_on_all) == ("agrees", 236, 1)
