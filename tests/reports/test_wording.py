"""How figures, changes and facts are written."""

import pytest

from workbench.reports.metric import Metric
from workbench.reports.outline import Outline
from workbench.reports.report import Report
from workbench.reports.result import Result
from workbench.reports.suite import Check, SuiteReport
from workbench.reports.tuning import Setting, Tuning
from workbench.views import outlines


def report_with(metric):
    result = Result("onnxruntime", "int8", "agrees", metrics={metric.name: metric}, samples_ms=[1234.5], hardware="cpu")
    return Report("model", "cpu", "eager fp32", [result])


def test_a_gain_has_a_plus_sign_and_the_frame_keeps_the_drop():
    report = report_with(Metric("accuracy", 0.9083, 0.906, -0.0025, (-0.0138, 0.0087), 872, max_drop=0.01))
    _, headings, row, advice = str(report).splitlines()
    assert headings.split()[3:6] == ["accuracy", "reference", "change"]
    assert row.split()[3:9] == ["90.83%", "90.60%", "+0.25%", "-0.87%", "to", "+1.38%"]
    assert advice.endswith("Accuracy: 90.83% (reference 90.60%).")
    assert report.to_frame()["accuracy_drop"].tolist() == [-0.0025]
    assert list(report.plot().data[-1].y) == [pytest.approx(0.25)]


@pytest.mark.parametrize(
    ("name", "value", "drop", "text"),
    [
        ("accuracy", 0.4, 0.2, "accuracy 40.00% (reference 50.00%, change -20.00%)"),
        ("accuracy", 0.5, 0.0, "accuracy 50.00% (reference 50.00%, change 0.00%)"),
        ("wer", 0.6, 0.2, "wer 60.00% (reference 50.00%, change in 1 - wer -20.00%)"),
        ("rmse", 0.6, 0.2, "rmse 0.6 (reference 0.5, gain -20.00%)"),
    ],
)
def test_a_loss_has_a_minus_sign(name, value, drop, text):
    kind = {"is_share": name != "rmse", "lower_is_better": name != "accuracy"}
    assert str(Metric(name, value, 0.5, drop, (drop, drop), 100, **kind)) == text


def test_a_report_and_a_tuning_write_a_figure_alike():
    report = report_with(Metric("accuracy", 0.5, 0.5, 0.0, (0.0, 0.0), 100))
    tuning = Tuning("model", "cpu", None, [Setting("eager", "fp32", 1, 1, "agrees", 2.5e6, 1234.5, 1300, 500, True)])
    assert " 1,234 " in str(report).splitlines()[2] and "at 1,234 ms" in report.recommendation
    assert str(tuning).splitlines()[2].split()[5:8] == ["2,500,000", "1,234", "1,300"]


def test_facts_keep_their_code_in_text_and_in_html():
    outline = Outline(facts=[("Cause", "overflow"), ("Remedy", "Run this:\nx < 1")])
    assert outlines.as_text(outline) == "Cause:  overflow\nRemedy: Run this:\n        x < 1"
    page = outlines.as_html(outline)
    assert "Run this:<pre" in page and "x &lt; 1</pre>" in page and "<table" not in page


def test_a_suite_shows_like_any_other_result():
    results = {("add", "eager"): Result("eager", "fp32", "agrees"), ("div", "eager"): Result("eager", "fp32", "failed")}
    suite = SuiteReport({name: Check(name, None) for name in ("add", "div")}, ["eager"], "fp32", "cpu", results)
    assert str(suite) == "eager fp32: 1 of 2 agree" and "1 of 2 agree" in suite._repr_html_()
