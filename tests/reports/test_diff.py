import copy
import json
import subprocess
import sys
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from models import ROOT, mlp, onnx_chain

import workbench as wb
from workbench.cli import main
from workbench.reports.latency import MachineLoad, Turns
from workbench.reports.metric import Metric


@pytest.fixture(scope="module")
def measured():
    torch.manual_seed(0)
    return wb.compare(mlp(), torch.randn(4, 16), backends="torchscript", precisions="bf16", device="cpu", threads=1)


def timed(result, ms, waiting=0.0, lockstep=False, spread=0.01):
    samples = [ms * (1 + spread * (block - 4.5) / 4.5) for block in range(10) for _ in range(5)]
    result.set_timing(samples, MachineLoad(waiting, lockstep))


@pytest.fixture
def pair(measured):
    before = copy.deepcopy(measured)
    timed(before.results[0], 2.0)
    return before, copy.deepcopy(before)


def codes(*reports, **settings):
    return [text.code for text in wb.diff(*reports, **settings).regressions]


def test_threads_and_the_machines_load_are_measured_and_saved(measured, tmp_path):
    [result] = loaded = wb.load_report(measured.save(tmp_path / "run.json"))
    assert loaded == measured and result.threads == loaded.request.threads == 1
    assert 0 <= result.conditions.waiting <= 1
    change = wb.diff(measured, tmp_path / "run.json")
    assert (change.regressions, change.changes) == ([], []) and "No regression" in str(change)


@pytest.mark.parametrize(
    ("before", "after", "outcome"),
    [
        ({}, {"ms": 2.15}, "no regression"),
        ({}, {"ms": 2.1, "waiting": 0.5}, "no regression"),
        ({}, {"ms": 5.0}, "regression"),
        ({}, {"ms": 10.0, "waiting": 0.5}, "regression"),
        ({}, {"ms": 3.0}, "could not tell"),  # the machine may have slowed down
        ({}, {"ms": 2.0, "spread": 0.5}, "could not tell"),
        ({}, {"ms": 6.0, "waiting": 0.5}, "could not tell"),
        ({}, {"ms": 40.0, "waiting": 0.5, "lockstep": True}, "could not tell"),
        ({"waiting": 0.5}, {"ms": 1.9}, "could not tell"),  # the baseline's own time is too high
    ],
)
def test_two_reports_settle_only_what_their_noise_cannot_explain(pair, before, after, outcome):
    timed(pair[0].results[0], 2.0, **before)
    timed(pair[1].results[0], **after)
    change = wb.diff(*pair)
    assert change.outcome == outcome and ("No regression" in str(change)) == (outcome == "no regression")
    assert codes(*pair) == (["slower"] if outcome == "regression" else [])
    assert wb.diff(*pair, max_slowdown=30).outcome == "no regression"


def in_turns(pair, ratio, noise, rounds=60, seed=0):
    """The machine's speed swings threefold, and both engines feel it alike."""
    draw = np.random.default_rng(seed)
    machine = draw.uniform(1, 3, rounds)
    for report, ms in zip(pair, (2.0, 2.0 * ratio), strict=True):
        times = (ms * machine * np.exp(draw.normal(0, noise, rounds))).tolist()
        report.results[0].set_timing(times, MachineLoad(0.5, False))
        report.results[0].turns = Turns("one pairing", times)


@pytest.mark.parametrize(
    ("ratio", "noise", "rounds", "outcome"),
    [(1.0, 0.05, 60, "no regression"), (1.2, 0.05, 60, "regression")]
    + [(1.2, 0.5, 60, "could not tell"), (1.0, 0.5, 60, "could not tell"), (1.5, 0.01, 5, "could not tell")],
)
def test_turns_cancel_the_noise_that_both_engines_share(pair, ratio, noise, rounds, outcome, tmp_path):
    in_turns(pair, ratio, noise, rounds)
    saved = [report.save(tmp_path / f"{index}.json") for index, report in enumerate(pair)]
    assert wb.diff(*pair).outcome == wb.diff(*saved).outcome == outcome


def test_turns_from_different_runs_are_not_paired(pair):
    in_turns(pair, 1.2, 0.01)
    pair[1].results[0].turns.pairing = "another"
    assert wb.diff(*pair).outcome == "could not tell"


def test_could_not_tell_has_its_own_exit_code_and_shows_in_every_format(pair, tmp_path, capsys):
    timed(pair[1].results[0], 3.0)
    saved = [str(report.save(tmp_path / f"{index}.json")) for index, report in enumerate(pair)]
    assert main(["diff", *saved]) == 3
    printed = capsys.readouterr().out
    assert printed.splitlines()[-1].startswith("Could not tell whether torchscript bf16") and "FAILED" not in printed
    change = wb.diff(*pair)
    for suffix in (".md", ".html", ".xml"):
        text = change.save(tmp_path / f"out{suffix}", with_report=True).read_text()
        assert "Could not tell" in text and "No regression" not in text and "Best on" not in text.split("<script")[0]
    suites = ElementTree.parse(tmp_path / "out.xml").getroot()
    assert (suites.get("errors"), suites.get("failures")) == ("1", "0")
    with pytest.raises(AssertionError, match="Could not tell"):
        change.assert_no_regression()


@pytest.mark.parametrize(("name", "value"), [("hardware", "another CPU"), ("threads", 7)])
def test_speed_is_not_compared_across_hardware_or_threads(pair, name, value):
    timed(pair[1].results[0], 20.0)
    setattr(pair[1].results[0], name, value)
    assert not codes(*pair) and f"Speed was not compared, since the {name} differ" in str(wb.diff(*pair))
    assert wb.diff(*pair).outcome == "could not tell"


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
