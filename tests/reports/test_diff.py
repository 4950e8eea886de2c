import copy
import json
import subprocess
import sys
from dataclasses import replace
from xml.etree import ElementTree

import pytest
import torch
from models import ROOT, mlp, onnx_chain

import workbench as wb
from workbench.cli import main
from workbench.reports.latency import MachineLoad
from workbench.reports.metric import Metric


@pytest.fixture(scope="module")
def measured():
    torch.manual_seed(0)
    return wb.compare(mlp(), torch.randn(4, 16), backends="torchscript", precisions="bf16", device="cpu", threads=1)


def timed(result, ms, yardstick=0.1, waiting=0.0, lockstep=False, spread=0.01):
    samples = [ms * (1 + spread * (block - 4.5) / 4.5) for block in range(10) for _ in range(5)]
    result.set_timing(samples, MachineLoad([yardstick] * 10, waiting, lockstep))


@pytest.fixture
def pair(measured):
    before = copy.deepcopy(measured)
    timed(before.results[0], 2.0)
    return before, copy.deepcopy(before)


def codes(*reports, **settings):
    return [text.code for text in wb.diff(*reports, **settings).regressions]


def test_threads_and_the_yardstick_are_measured_and_saved(measured, tmp_path):
    [result] = loaded = wb.load_report(measured.save(tmp_path / "run.json"))
    assert loaded == measured and result.threads == loaded.request.threads == 1
    assert len(result.conditions.yardstick_ms) == 10 and min(result.conditions.yardstick_ms) > 0
    change = wb.diff(measured, tmp_path / "run.json")
    assert (change.regressions, change.changes) == ([], []) and "No regression" in str(change)


@pytest.mark.parametrize(
    ("after", "slower"),
    [
        ({"ms": 3.0}, True),
        ({"ms": 2.15}, False),
        ({"ms": 3.0, "yardstick": 0.15}, False),  # the machine slowed down
        ({"ms": 4.5, "yardstick": 0.15}, True),
        ({"ms": 2.0, "yardstick": 0.05}, False),  # only the yardstick sped up
        ({"ms": 3.0, "spread": 0.5}, False),
        ({"ms": 3.9, "waiting": 0.5}, False),
        ({"ms": 6.0, "waiting": 0.5}, True),
        ({"ms": 40.0, "waiting": 0.5, "lockstep": True}, False),
    ],
)
def test_a_slowdown_must_survive_the_yardstick_and_both_intervals(pair, after, slower):
    timed(pair[1].results[0], **after)
    assert codes(*pair) == ["slower"] * slower and not codes(*pair, max_slowdown=30)
    assert ("Speed was not compared" in str(wb.diff(*pair))) == ("lockstep" in after)


@pytest.mark.parametrize(("name", "value"), [("hardware", "another CPU"), ("threads", 7)])
def test_speed_is_not_compared_across_hardware_or_threads(pair, name, value):
    timed(pair[1].results[0], 20.0)
    setattr(pair[1].results[0], name, value)
    assert not codes(*pair) and f"Speed was not compared, since the {name} differ" in str(wb.diff(*pair))


@pytest.mark.parametrize("status", ["differs", "failed", "unsupported", "unavailable", "unchecked"])
def test_only_losing_an_agreement_is_a_regression(pair, status):
    before, after = pair
    after.results[0].status = status
    assert codes(before, after) == ["no_longer_agrees"] and codes(after, before) == codes(after, after) == []
    assert codes(before, replace(after, results=[])) == ["vanished"]
    with pytest.raises(AssertionError, match=f"torchscript bf16 agreed, and now .*{status}"):
        wb.diff(before, after).assert_no_regression()


def test_another_precision_running_is_a_regression_and_the_right_one_returning_is_not(pair):
    result = pair[1].results[0]
    result.ran_as = replace(result.ran_as, dtype="fp32", caveat="ran in fp32")
    assert codes(*pair) == ["other_precision"] and not codes(*pair[::-1])


@pytest.mark.parametrize(
    ("name", "was", "now", "lost"),
    [("accuracy", 0.9, 0.85, True), ("accuracy", 0.9, 0.895, False), ("wer", 0.1, 0.2, True), ("wer", 0.2, 0.1, False)]
    + [("rmse", 20, 20.3, True), ("rmse", 20, 20.1, False), ("rmse", 20, 10, False)],
)
def test_a_worse_model_that_agrees_with_itself_is_past_its_budget(pair, name, was, now, lost):
    for report, value in zip(pair, (was, now), strict=True):
        kind = {"is_share": name != "rmse", "lower_is_better": name != "accuracy"}
        report.results[0].metrics = {name: Metric(name, value, value, 0, (0, 0), 1000, max_drop=0.01, **kind)}
    assert codes(*pair) == ["metric_drop"] * lost
    pair[1].request.fingerprints["data"] = "other data"
    assert codes(*pair) == ["not_comparable"]


def test_a_renamed_argument_hides_no_slowdown_but_another_shape_does(pair):
    timed(pair[1].results[0], 6.0)
    pair[1].request.inputs = {"inputs": {"pixels": "float32 [4, 16]"}}
    assert codes(*pair) == ["slower"]
    pair[1].request.inputs = {"inputs": {"pixels": "float32 [12, 16]"}}
    assert not codes(*pair) and "other shapes" in str(wb.diff(*pair))


def test_it_says_what_changed(pair):
    before, after = pair
    after.request.fingerprints |= {"model": "edited", "data": "edited"}
    after.request.settings["tolerance"], after.versions["torch"], after.hardware = 0.5, "3.0", "another CPU"
    said = " ".join(wb.diff(before, after).changes)
    for words in ("model changed", "data changed", "tolerance from none to 0.5", "to 3.0", "to another CPU"):
        assert words in said


def test_a_report_of_format_1_is_diffed_as_far_as_it_goes(tmp_path):
    stored = ROOT / "tests/stored/report_v1.json"
    content = json.loads(stored.read_bytes())
    for result in content["results"]:
        result["samples_ms"] = [6 * ms for ms in result["samples_ms"]]
    (tmp_path / "slow.json").write_text(json.dumps(content))
    assert not codes(stored, stored) and set(codes(stored, tmp_path / "slow.json")) == {"slower"}
    assert "no fingerprints" in str(wb.diff(stored, stored))
    code = (
        f"import sys, workbench as wb; wb.diff(*[{str(stored)!r}] * 2).save('d.md'); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True, cwd=tmp_path)


def test_users_text_stays_text_in_markdown_and_junit(pair, tmp_path):
    before, after = pair
    after.model = hostile = "a|b <img src=x> [c](http://d) @e `f` _g_ \x00\x1b\n# h ]]>"
    after.results[0].status, after.results[0].reason = "differs", hostile
    for subject in (after, wb.diff(before, after)):
        text = subject.save(tmp_path / "out.md").read_text()
        assert (
            r"a\|b &lt;img src=x&gt; \[c\](http:&#8203;//d) @&#8203;e \`f\` \_g\_ \# h" in text and "<img" not in text
        )
        assert "<img" not in subject.save(tmp_path / "out.html").read_text().partition("<script")[0]
        suite = ElementTree.parse(subject.save(tmp_path / "out.xml")).getroot()
        assert suite.get("failures") == "1" and "a|b <img src=x>" in suite.find(".//failure").get("message")
    after.results[0].status = "unsupported"
    assert "never checked" in ElementTree.parse(after.save(tmp_path / "out.xml")).find(".//failure").text


def test_the_gate_on_the_command_line(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    onnx_chain(tmp_path / "intact.onnx"), onnx_chain(tmp_path / "changed.onnx", scaled=1)
    usual = "--reference intact.onnx --device cpu --no-timing"

    def run(command):
        return main(command.split())

    assert run(f"compare intact.onnx {usual} --backend onnxruntime --precision fp32 --out a.json") == 0
    assert run(f"compare intact.onnx {usual} --baseline a.json --max-slowdown 0.2 --out same.md") == 0
    assert run(f"compare changed.onnx {usual} --baseline a.json --out b.json --out b.xml") == 1
    assert ElementTree.parse("b.xml").getroot().get("failures") == "2"
    baseline = (tmp_path / "a.json").read_bytes()
    assert run(f"compare changed.onnx {usual} --baseline a.json --out a.json") == 1
    assert (tmp_path / "a.json").read_bytes() == baseline and capsys.readouterr().out.splitlines()[-1][:6] == "FAILED"
    assert run("diff a.json b.json --out change.md") == 1 and run("diff b.json a.json") == 0
    assert "The model changed" in (tmp_path / "change.md").read_text()
    capsys.readouterr()
    for bad in (
        "a.json none.json",
        "a.json intact.onnx",
        "a.json b.json --out x.csv",
        "a.json b.json --max-slowdown -1",
    ):
        assert run(f"diff {bad}") == 2 and not capsys.readouterr().out


def test_a_default_comparison_on_a_gpu_says_what_was_not_tried(pair):
    report = replace(pair[0], device="cuda")
    assert "Not tried" not in report.recommendation
    report.request.backends = []
    assert "Not tried: compile and aoti" in report.recommendation and "Not tried" not in pair[0].recommendation
