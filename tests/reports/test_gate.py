"""The gate knows the data by its items, and a failing check never ends in a recommendation."""

import copy
from dataclasses import replace
from xml.etree import ElementTree

import pytest
import torch
from models import ROOT
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import workbench as wb
from workbench.core.codes import Code
from workbench.reports.metric import Metric
from workbench.reports.report import Report
from workbench.reports.result import Result

FP32 = {"backends": ["eager"], "precisions": ["fp32"], "timing": False, "device": "cpu"}
X = (torch.arange(4000) ** 2 * 7919 % 1009).view(1000, 4) / 1024  # exact, since stored baselines know these items


class Scores(nn.Module):
    def __init__(self, last=1.0):
        super().__init__()
        self.weights = nn.Parameter(torch.tensor([1.0, 1.0, 1.0, last]))

    def forward(self, x):
        return x * self.weights


class Renamed(Scores):
    def forward(self, features):
        return features * self.weights


def measure(model, x=X, size=250, shuffle=False, task="classification", **more):
    data = DataLoader(TensorDataset(x, x.argmax(1)), size, shuffle=shuffle)
    return wb.compare(model.eval(), data, task=task, **FP32 | more)


def codes(before, after):
    return [text.code for text in wb.diff(before, after).regressions]


@pytest.fixture(scope="module")
def baseline():
    return measure(Scores())


@pytest.fixture(scope="module")
def worse():
    return measure(Scores(last=0.0))


@pytest.mark.parametrize(("model", "loading"), [(Renamed, {}), (Scores, {"shuffle": True}), (Scores, {"size": 96})])
def test_the_same_items_are_compared_however_they_are_fed(baseline, model, loading):
    assert codes(baseline, measure(model(last=0.0), **loading)) == ["metric_drop"]
    change = wb.diff(baseline, measure(model(), **loading))
    assert not change.regressions and "The data changed." not in change.changes


@pytest.mark.parametrize("change", [{"task": None}, {"x": X[:900]}, {"x": X.flip(1)}])
def test_a_metric_that_cannot_be_compared_fails_the_gate(baseline, change):
    assert codes(baseline, measure(Scores(last=0.0), **change)) == ["not_comparable"]


def test_other_calibration_items_hide_no_drop_and_raise_no_alarm():
    def calibrated(last, size):
        model = nn.Linear(4, 4, bias=False)
        model.weight.data = torch.diag(torch.tensor([1.0, 1.0, 1.0, last]))
        return measure(model, size=size, backends=["onnxruntime"], precisions=["int8_calib"], max_drop=0.05)

    before = calibrated(1.0, 250)
    assert (codes(before, calibrated(1.0, 50)), codes(before, calibrated(0.0, 50))) == ([], ["metric_drop"])


@pytest.mark.parametrize("version", [2, 3])
def test_a_stored_baseline_still_gates(version, baseline, worse):
    stored = ROOT / f"tests/stored/report_v{version}_gate.json"
    assert (codes(stored, baseline), codes(stored, worse)) == ([], ["metric_drop"])
    assert codes(stored, measure(Renamed(last=0.0), size=96)) == ["metric_drop" if version > 2 else "not_comparable"]


def test_a_failing_summary_ends_with_the_failure(baseline, worse, tmp_path):
    after = copy.deepcopy(worse)
    after.results[0].set_timing([1.0] * 20)
    change = wb.diff(baseline, after)
    assert after.recommendation.startswith("Best") and str(change).splitlines()[-1].startswith("FAILED: eager fp32 has")
    text, page = (change.save(tmp_path / name, with_report=True).read_text() for name in ("a.md", "a.html"))
    assert text.splitlines()[-1].startswith("**FAILED") and "Best on" not in text + page
    after.results.append(Result("openvino", "int8", "differs", "it is far off"))
    text = after.save(tmp_path / "b.md").read_text()
    assert text.endswith("**FAILED: openvino int8 differs: it is far off.**\n") and "**Best" not in text
    assert "<b>Best" not in after.save(tmp_path / "b.html").read_text()


@pytest.mark.parametrize("code", [Code.TOO_FEW_ITEMS, Code.NOT_HELD_OUT])
def test_a_build_without_evidence_fails_the_check_beside_one_that_agrees(code, tmp_path):
    results = [Result("openvino", "int8", "agrees"), Result("onnxruntime", "int8", "unchecked", "too few", code=code)]
    report = Report("model", "cpu", "eager fp32", results)
    assert report.problems() == ["onnxruntime int8 unchecked: too few"]
    assert ElementTree.parse(report.save(tmp_path / "junit.xml")).getroot().get("failures") == "1"


@pytest.mark.parametrize("by", ["kl", "sqnr"])
def test_no_recommendation_is_slower_and_less_accurate_than_a_rejected_result(by):
    def result(precision, status, ms, error):
        made = Result("onnxruntime", precision, status, code=Code.OUT_OF_TOLERANCE, hardware="a CPU")
        made.samples_ms, made.sqnr_db = [ms] * 20, 1 / error
        made.metrics = {"kl": Metric("kl", error, 0, error, (0, 0), 9, is_distance=True)} if by == "kl" else {}
        return made

    def report(*results):
        return Report("model", "cpu", "eager fp32", list(results))

    exact, half = result("fp32", "agrees", 9, 1e-6), result("fp16", "differs", 2, 0.01)
    coarse = result("int8", "agrees", 3, 0.04)
    assert report(exact, half, coarse).best() is exact and report(half, coarse).best() is None
    assert "slower and less accurate than onnxruntime fp16" in report(half, coarse).recommendation
    for rival in (result("fp16", "differs", 4, 0.01), result("fp16", "differs", 2, 0.05)):
        assert report(exact, rival, coarse).best() is coarse
    assert report(exact, replace(half, code=Code.NOT_FINITE), coarse).best() is coarse
