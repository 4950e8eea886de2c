"""What reaches the screen is words and readable figures, and nothing in it is cut off or struck through."""

import math

import pytest
import torch
from models import mlp, one

import workbench as wb
from workbench.core.errors import one_line
from workbench.reports.ran_as import RanAs
from workbench.reports.report import Report
from workbench.reports.result import Result


def timed(backend, status, ms):
    return Result(backend, "fp32", status, samples_ms=[ms] * 20, hardware="a CPU", relative_error=1e-6)


def test_what_ran_is_said_in_words():
    assert repr(RanAs("eager", "cpu", "int8", 1 / 21)) == "eager on cpu in int8 (4.76% quantised)"


def test_an_output_with_nan_has_no_cosine():
    x = torch.tensor([1.0, 2.0, 1e3])
    result = one(lambda x: x * x - x * x + x, x, "eager", "fp16", more_inputs=[x / 1e3])
    table = repr(Report("m", "cpu", "none", [result]))
    assert (result.status, result.cosine) == ("differs", None)
    assert "not finite" in table and "cosine" not in table and "m on cpu, with no reference" in table


def test_best_says_why_a_faster_row_is_passed_over():
    report = Report("m", "cpu", "eager fp32", [timed("eager", "agrees", 1540.0), timed("openvino", "differs", 700.0)])
    assert report.advice[:2] == ["Best on a CPU: eager fp32 at 1,540 ms.", "openvino fp32 is faster, but differs."]
    figure = report.plot()
    names = {x.text: x for x in figure.layout.annotations if x.bgcolor}
    assert names.keys() == {"eager fp32", "openvino fp32"} and "1.54e+03" not in figure.to_json()
    assert math.log10(1540) < names["eager fp32"].x < figure.layout.xaxis2.range[1]


def test_a_long_path_loses_its_folders_and_not_its_name():
    assert one_line(f"Cannot read {'/a_long_folder' * 40}/model.onnx: no.") == "Cannot read …/model.onnx: no."


def test_a_saved_page_is_a_baseline_and_other_documents_say_that_they_are_not(tmp_path):
    torch.save(torch.randn(4, 16), data := tmp_path / "<signals>.pt")
    report = wb.compare(mlp(), data, backends="eager", precisions="fp16", device="cpu", timing=False)
    report.notes.append("</script><!--")
    page = report.save(tmp_path / "run.html")
    assert wb.load_report(page) == wb.load_report(report.save(tmp_path / "run.json"))
    assert wb.load_report(page).data == data.name and not wb.diff(page, report).regressions
    for other in (report.save(tmp_path / "run.md"), wb.diff(page, report).save(tmp_path / "diff.html")):
        with pytest.raises(wb.WorkbenchError, match="only for reading"):
            wb.diff(other, report)
