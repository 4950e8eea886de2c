import csv
import inspect
import json
import math
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from models import ROOT, mlp, one

import workbench as wb
from workbench.comparison import timing
from workbench.core.codes import Code, Note
from workbench.reports import latency
from workbench.reports.ran_as import RanAs
from workbench.reports.report import Report
from workbench.reports.request import Request
from workbench.reports.result import Result

HOSTILE = '=<img src=x onerror="alert(1)">$x$ %{y}'


def report_of(*results, backends=(), precisions=()):
    return Report("model", "cpu", "eager fp32", list(results), [], Request(list(backends), list(precisions)))


def timed(backend, ms, status="agrees", hardware="A", jitter=0.001):
    samples = [ms * (1 + jitter * (index // 10 - 5)) for index in range(100)]
    return Result(backend, "fp32", status, samples_ms=samples, hardware=hardware)


ITSELF = Result("eager", "fp32", "agrees", is_reference=True)


@pytest.mark.parametrize(
    ("results", "backends", "precisions", "problem"),
    [
        ([ITSELF], ["eager"], ["fp32"], None),
        ([ITSELF], [], [], "Nothing was checked"),
        ([ITSELF, Result("ort", "fp32", "agrees")], ["eager", "ort"], ["fp32"], None),
        ([ITSELF, Result("ort", "fp32", "unsupported")], [], [], "Nothing was checked"),
        ([ITSELF, Result("ort", "fp32", "unavailable")], ["eager", "ort"], [], "ort was asked for"),
        ([Result("ort", "fp32", "unchecked")], [], [], "Nothing was checked"),
        (
            [Result("ort", "fp32", "agrees"), Result("ort", "bf16", "unsupported")],
            [],
            ["fp32", "bf16"],
            "bf16 was asked",
        ),
        ([Result("ort", "fp32", "agrees"), Result("ov", "fp32", "unsupported")], [], [], None),
        ([Result("ort", "fp32", "agrees"), Result("ov", "fp32", "failed", "boom")], [], [], "boom"),
        ([Result("ort", "fp32", "differs", "off")], [], [], "off"),
    ],
)
def test_assert_agrees(results, backends, precisions, problem):
    report = report_of(*results, backends=backends, precisions=precisions)
    if problem:
        with pytest.raises(AssertionError, match=problem):
            report.assert_agrees()
    else:
        assert report.assert_agrees() is None


def test_best_is_the_fastest_that_agrees_and_a_tie_is_a_tie():
    report = report_of(
        timed("wrong", 1, "differs"), timed("a", 2), timed("b", 2.01), timed("c", 2.2), timed("noisy", 2.2, jitter=0.04)
    )
    assert report.best().backend == "a"
    assert [result.backend for result in report.leaders()] == ["a", "b", "noisy"]
    assert "tie with b fp32" in report.recommendation
    assert report_of(timed("wrong", 1, "differs")).best() is None


def test_a_result_that_noise_may_have_set_back_is_timed_again():
    fastest, close, behind, disturbed = [4.0] * 10, [4.9] * 10, [5.5] * 10, [4.0] * 3 + [7.0] * 7
    assert latency.rivals([fastest, close, behind, disturbed]) == [0, 1, 3]
    assert latency.rivals([fastest, behind]) == [0]


def test_a_turn_of_a_long_call_does_not_repeat_it_to_warm_the_caches():
    calls = []
    samples = timing.turn(lambda: calls.append(time.sleep(0.11)), "cpu", 0.025)
    assert len(samples) == len(calls) == 1


def test_a_turn_waits_for_the_previous_runtimes_spinning_threads():
    spinners, met = [], []

    def spin():
        end = time.thread_time() + 0.05
        while time.thread_time() < end:
            pass

    def spinning_runtime():
        if not spinners or not spinners[-1].is_alive():
            spinners.append(threading.Thread(target=spin))
            spinners[-1].start()

    timing.measure([spinning_runtime, lambda: met.append(spinners[-1].is_alive())], "cpu")
    assert met.count(False) > met.count(True)


def test_different_hardware_is_never_ranked_as_one():
    report = report_of(timed("a", 1, hardware="H100"), timed("b", 2, hardware="T4"))
    with pytest.raises(wb.WorkbenchError, match="different hardware"):
        report.best()
    assert report.best("T4").backend == "b" and report.recommendation.count("Best on") == 2


def test_a_timed_comparison_has_everything():
    report = wb.compare(
        mlp(), torch.randn(4, 16), backends=["EAGER", "torchscript"], precisions=[torch.float32], device="cpu"
    )
    assert len(report.to_frame()) == 2 and report.reference == "eager fp32" and report.versions["torch"]
    for result in report:
        assert len(result.samples_ms) >= 10 and result.latency_ms > 0 and result.build_s > 0
    assert report.best().latency_ms == min(result.latency_ms for result in report)
    assert report["Eager", "float32"].label == "agrees (the reference itself)"
    with pytest.raises(KeyError, match="torchscript fp32"):
        report["aoti", "fp32"]


def test_peak_memory_is_what_the_model_allocates():
    def allocating(megabytes):
        return one(lambda x: x + torch.ones(megabytes * 250_000)[-1], torch.ones(2), "eager").peak_memory_mb

    assert allocating(401) - allocating(1) == pytest.approx(400, abs=60)


def test_the_request_is_saved_with_every_setting_and_its_fingerprints(tmp_path):
    model, x = mlp(), torch.randn(4, 16)

    def request(x=x, **more):
        settings_ = {"backends": "torchscript", "precisions": "fp32", "timing": False, "device": "cpu"} | more
        report = wb.compare(model, x, options={"runtime_optimiser": False}, atol=0.5, **settings_)
        assert (loaded := wb.load_report(report.save(tmp_path / "run.json"))) == report
        return loaded.request

    first = request(calibration=[x], reference=model)
    arguments = set(inspect.signature(wb.compare).parameters) - {"model", "inputs", "backends", "precisions"}
    assert first.settings.keys() == arguments and first.threads == torch.get_num_threads()
    assert (first.settings["options"], first.settings["atol"]) == ({"runtime_optimiser": False}, 0.5)
    assert first.inputs == {"inputs": {"input": "float32 [4, 16]"}}

    def changed(other):
        return {name for name, value in other.fingerprints.items() if value != first.fingerprints[name]}

    assert changed(request(x + 1, calibration=[x], reference=mlp())) == {"data", "reference"}
    model[0].bias.data += 1
    assert changed(request(calibration=[2 * x])) == {"model", "calibration"}


def test_notes_keep_their_codes_in_a_file(tmp_path):
    report = report_of(Result("ort", "fp32", "agrees", notes=[Note("Reworded.", Code.NOISY_TIMING), "Plain."]))
    [result] = wb.load_report(report.save(tmp_path / "run.json"))
    result.set_timing([1.0] * 10)
    assert result.notes == ["Plain."]


def test_a_report_is_small_enough_to_commit_and_keeps_its_statistics(tmp_path):
    samples = (torch.randn(5000).mul(0.3).exp() + torch.linspace(0, 0.2, 5000)).tolist()
    results_ = [Result(name, "fp32", "agrees") for name in "abcd"]
    for result in results_:
        result.set_timing(samples)
    assert report_of(*results_).save(tmp_path / "run.json").stat().st_size < 12_000
    assert result.latency_ms == pytest.approx(statistics.median(samples), rel=0.01)
    assert latency.interval(result.samples_ms) == pytest.approx(latency.interval(samples), rel=0.002)


def test_a_report_opens_prints_and_saves_without_torch(tmp_path):
    code = """import sys, workbench as wb
sys.modules["torch"] = None
print(report := wb.load_report(sys.argv[1]))
for name in ("run.json", "run.csv", "run.html"):
    report.save(name)"""
    command = [sys.executable, "-c", code, ROOT / "tests/stored/report_v1.json"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0 and "Best on AMD EPYC" in done.stdout, done.stderr


def test_a_report_of_format_1_loses_nothing_in_the_upgrade(tmp_path):
    stored, report = json.loads((path := ROOT / "tests/stored/report_v1.json").read_text()), wb.load_report(path)
    for name in stored.keys() - {"format", "version", "results"}:
        assert getattr(report, name) == stored[name]
    for old, result in zip(stored["results"], report, strict=True):
        ran_as = old["ran_as"] and {name: getattr(result.ran_as, name) for name in old["ran_as"]}
        new = {name: getattr(result, name) for name in old} | {"ran_as": ran_as}
        assert new == {name: float(x) if x in ("inf", "-inf") else x for name, x in old.items()}
    assert wb.load_report(report.save(tmp_path / "run.json")) == report
    assert json.loads((tmp_path / "run.json").read_text())["version"] == 3


@pytest.mark.parametrize(
    ("settings_", "message"),
    [
        ({"backends": ["onnx"]}, "eager, torchscript"),
        ({"precisions": ["fp6"]}, "fp32, tf32"),
        ({"device": "tpu"}, "cpu, cuda"),
        ({"backends": []}, "empty"),
        ({"executor": "dask"}, "get_executor"),
        ({"tolerance": math.nan}, "finite"),
        ({"options": {"magic": False}}, "runtime_optimiser"),
        ({"more_inputs": torch.ones(2, 16)}, "is a list"),
    ],
)
def test_a_wrong_argument_lists_the_right_ones(settings_, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.compare(mlp(), torch.ones(2, 16), **settings_)


figures = st.none() | st.floats(allow_nan=False)
results = st.builds(
    Result,
    st.text(),
    st.just("fp16"),
    st.sampled_from(["agrees", "differs", "failed"]),
    reason=st.text(),
    notes=st.lists(st.text(), max_size=2),
    ran_as=st.none() | st.builds(RanAs, st.text(), st.text(), st.text(), st.floats(0, 1), st.text()),
    max_error=figures,
    sqnr_db=figures,
    samples_ms=st.lists(st.floats(1e-3, 1e3), max_size=5),
    log=st.text(),
)


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(st.lists(results, max_size=3), st.text())
def test_a_report_comes_back_whole(results_, name):
    request = Request(["eager"], ["fp16"], {"atol": 0.1}, {name: {name: name}}, 2, {"model": None})
    report = Report(name, "cpu", name, results_, [name], request, name, {"torch": "2"})
    with tempfile.TemporaryDirectory() as folder:
        path = report.save(Path(folder) / "run.json")
        json.loads(path.read_text(), parse_constant=pytest.fail)
        assert wb.load_report(path) == report


def test_files_of_format_version_1_still_open():
    report = wb.load_report(ROOT / "tests/stored/report_v1.json")
    result = report["eager", "fp16"]
    assert (result.status, result.ran_as.dtype, result.max_error) == ("differs", "fp16", math.inf)
    assert report.best().name == "onnxruntime fp32" and report.plot().data
    calibration = ROOT / "tests/stored/calibration_v1.json"
    for backend in ("eager", "onnxruntime"):
        result = one(mlp(), torch.randn(8, 16) / 2, backend, "int8_calib", calibration=calibration)
        assert result.ran_as.quantised_share == 1


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"format": "inference-workbench report", "version": 99}', "upgrade"),
        ('{"format": "inference-workbench report", "version": 1}', "damaged"),
        ("[1]", "not an"),
        ("{", "damaged"),
    ],
)
def test_a_bad_report_file_is_explained(content, message, tmp_path):
    (tmp_path / "run.json").write_text(content)
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.load_report(tmp_path / "run.json")


def test_names_stay_text(tmp_path):
    model = wb.load(lambda x: {HOSTILE: x * x})
    model.name = HOSTILE
    report = wb.compare(model, torch.tensor([300.0, 1.0]), backends=["eager"], precisions=["fp16"], timing=False)
    page = report.save(tmp_path / "run.html").read_text()
    assert "<img src=x" not in page + report._repr_html_() and "&lt;img src=x" in page
    assert "<script src=" not in page and "sendChartToCloud" in page
    for figure in (report.plot(), report.results[0].plot()):
        assert "<img" not in str(figure.to_dict()) and "$x$" not in str(figure.to_dict())
    [row] = csv.DictReader(report.save(tmp_path / "run.csv").open())
    assert row["model"] == "'" + HOSTILE and row["status"] == "differs"


def test_a_huge_output_is_binned_without_losing_its_one_error():
    want = torch.randn(3_000_001)
    got = want.clone()
    got[1_234_567] += 5
    got[-1] = math.nan
    figure = Result("eager", "fp16", "differs", all_outputs=[got], references=[want], allowance=0.1).plot()
    assert len(figure.to_json()) < 100_000
    assert {1_234_567, 3_000_000} <= set(figure.data[1].x)
    assert [trace.name for trace in figure.data][2::2] == ["NaN or infinite", "tolerance, 0.1"]
