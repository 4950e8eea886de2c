"""Regression, several labels for an item, and the user's own metric, held against scikit-learn."""

import numpy as np
import pandas as pd
import pytest
import torch
from models import Then, one, onnx_file
from onnx import helper
from sklearn import metrics
from torch import nn

import workbench as wb
from workbench.cli import main


def linear(weight):
    layer = nn.Linear(*np.shape(weight)[::-1], bias=False).eval()
    layer.weight.data = torch.tensor(weight).float()
    return layer


@pytest.fixture
def houses():
    random = np.random.default_rng(0)
    frame = pd.DataFrame(random.normal(size=(1000, 3)), columns=["rooms", "age", "area"])
    return frame.assign(target=np.float32(frame @ [1.0, -2.0, 0.5] + random.normal(0, 0.7, 1000)))


MODEL = linear([[1.0, -2.0, 0.5]])


def answers(model, frame):
    return model(torch.tensor(frame.iloc[:, :3].to_numpy()).float()).detach().double().numpy()


def test_a_small_continuous_error_gets_a_narrow_interval_and_a_picture(houses, tmp_path):
    choices = {"backends": "eager", "precisions": ["fp16"], "device": "cpu", "timing": False}
    report = wb.compare(MODEL, houses, task="regression", **choices)
    report.save(tmp_path / "report.json")
    report.save(tmp_path / "report.html")
    assert "Predicted against true" in (tmp_path / "report.html").read_text()
    for [result] in (report, wb.load_report(tmp_path / "report.json")):
        assert (result.status, result.metric.name, result.metric.lower_is_better) == ("agrees", "rmse", True)
        assert 0 < np.ptp(result.metric.interval) < 5e-4
        for name, measure in {
            "rmse": "root_mean_squared_error",
            "mae": "mean_absolute_error",
            "r2": "r2_score",
        }.items():
            expected = getattr(metrics, measure)(houses.target, answers(MODEL, houses))
            assert result.metrics[name].reference == pytest.approx(expected, rel=1e-6)
        assert set(result.plot().data[1].x) <= set(houses.target)


def test_one_command_gives_the_rmse_on_a_parquet_file(houses, tmp_path):
    nodes, weights = [helper.make_node("MatMul", ["x", "w"], ["y"])], {"w": MODEL.weight.detach().T}
    model = onnx_file(tmp_path / "model.onnx", nodes, {"x": ["n", 3]}, {"y": ["n", 1]}, weights)
    houses.rename(columns={"target": "price"}).assign(street=houses.index // 2).to_parquet(tmp_path / "houses.parquet")
    choices = "--task regression --label price --group street --backend onnxruntime --precision fp32 --no-timing"
    files = ["--inputs", tmp_path / "houses.parquet", "--out", tmp_path / "report.json"]
    assert main(["compare", *map(str, [model, *files]), *choices.split(), "--device", "cpu"]) == 0
    [result] = wb.load_report(tmp_path / "report.json")
    assert result.metric.value == pytest.approx(metrics.root_mean_squared_error(houses.target, answers(MODEL, houses)))


def test_a_few_spoilt_items_differ_and_come_first(houses):
    spoilt = Then(MODEL, lambda y: y + 5 * (y > 5.5))
    result = one(spoilt, houses, "eager", task="regression", reference=MODEL)
    assert result.status == "differs" and result.metric.value > result.metric.reference
    assert set(result.changed()["item"]) == set(np.flatnonzero(answers(MODEL, houses) > 5.5))


def test_without_labels_the_error_is_a_share_of_the_spread_and_not_of_an_offset(houses):
    high = Then(MODEL, lambda y: y + 1000)
    result = one(
        Then(high, lambda y: y + 0.2), houses.drop(columns="target"), "eager", task="regression", reference=high
    )
    assert result.status == "differs" and result.metric.max_drop == 0.03
    assert result.metric.value == pytest.approx(0.2 / answers(MODEL, houses).std(), rel=1e-3)


def test_a_small_target_cannot_hide_behind_a_large_one(houses):
    both, lost = (linear([[1000.0, -2000.0, 500.0], [1.0, -2.0, x]]) for x in (0.5, 0.0))
    data = wb.inputs.dataset(houses.assign(price=1000 * houses.target), label=["price", "target"])
    result = one(lost, data, "eager", task="regression", reference=both)
    assert result.metric.drop < 0.01 and result.status == "differs" and "the target 1 target alone" in result.reason


def test_a_metric_of_the_whole_data_gives_the_figures_of_the_built_in_task(houses):
    own = wb.metric(metrics.root_mean_squared_error, higher_is_better=False)
    ours, built_in = (one(MODEL, houses, "eager", "bf16", task=task) for task in (own, "regression"))
    assert (ours.status, ours.metric.name) == ("agrees", "root_mean_squared_error")
    assert ours.metric.drop == pytest.approx(built_in.metric.drop)
    assert np.ptp(ours.metric.interval) == pytest.approx(np.ptp(built_in.metric.interval), rel=0.25)


@pytest.mark.parametrize(
    ("function", "classes", "form"),
    [
        (metrics.accuracy_score, 3, lambda scores: scores.argmax(1)),
        (metrics.roc_auc_score, 2, lambda scores: scores[:, 1] - scores[:, 0]),
        (metrics.f1_score, 1, lambda scores: scores[:, 0] > 0),
    ],
)
def test_scikit_learns_metrics_of_classes_get_the_form_that_they_take(houses, function, classes, form):
    model, frame = linear(np.eye(3)[:classes]), houses[:80]
    scores = answers(model, frame)
    noisy = scores + np.random.default_rng(1).normal(0, 0.4, scores.shape)
    frame = frame.assign(target=noisy.argmax(1) if classes > 1 else (noisy > 0).astype(int))
    task = wb.metric(function, higher_is_better=True)
    result = one(Then(model, torch.neg), frame, "eager", task=task, reference=model)
    assert result.metric.reference == pytest.approx(function(frame.target, form(scores)))
    assert result.code == "metric_drop" and "so it was given" in result.reason


def test_labels_that_were_taken_as_an_input_are_pointed_out(houses):
    with pytest.raises(wb.WorkbenchError, match="4 columns of the DataFrame were taken as inputs.*--label"):
        one(MODEL, houses.rename(columns={"target": "price"}), "eager", task="regression")


def test_a_metric_in_the_wrong_direction_lets_no_broken_build_through(houses):
    task = wb.metric(metrics.root_mean_squared_error, higher_is_better=True)
    result = one(Then(MODEL, torch.neg), houses, "eager", task=task, reference=MODEL)
    assert result.status == "differs" and not result.metric.decides


def test_a_model_that_hardly_beats_the_mean_cannot_be_replaced_by_it(houses):
    weak = Then(MODEL, lambda y: 0.002 * y)
    result = one(Then(weak, torch.zeros_like), houses, "eager", task="regression", reference=weak)
    assert result.metric.drop < 0.01 and result.status == "differs"


def test_copies_of_a_few_items_are_no_evidence_once_they_are_grouped(houses):
    copies = pd.concat([houses[:20].assign(street=range(20))] * 50)
    result = one(MODEL, wb.inputs.dataset(copies, group="street"), "eager", "fp16", task="regression")
    assert (result.status, result.code) == ("unchecked", "too_few_items")


@pytest.mark.parametrize("form", ["columns", "flags", "numbers", "names"])
def test_several_labels_give_the_micro_averaged_f1(houses, form):
    model, worse = (wb.load(linear(np.diag([1.0, 1.0, x]))) for x in (1, -1))
    model.class_names = worse.class_names = names = ["big", "old", "wide"]
    frame = houses.drop(columns="target")[:200]
    true = (frame + np.random.default_rng(1).normal(0, 0.5, frame.shape)).to_numpy() > 0
    columns = {
        "columns": {name: true[:, n] for n, name in reversed(list(enumerate(names)))},
        "flags": {"label": true.astype(int).tolist()},
        "numbers": {"label": [np.flatnonzero(row) for row in true]},
        "names": {"label": [";".join(np.array(names)[row]) for row in true]},
    }[form]
    data = wb.inputs.dataset(frame.assign(**columns), label=list(columns), batch_size=200)
    result = one(worse, data, "eager", task="multilabel", reference=model)
    assert result.metric.reference == pytest.approx(metrics.f1_score(true, frame > 0, average="micro"))
    assert result.status == "differs" and [row["name"] for row in result.class_losses] == ["2 wide"]
