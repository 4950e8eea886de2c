"""Streams, in which each side gets its own earlier outputs."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from models import one, onnx_file
from onnx import helper
from torch import nn

import workbench as wb
from workbench import cli

FEEDBACK = {"state": 1}


class RunningSum(nn.Module):
    """In half precision, a small step is lost once the sum is large."""

    def __init__(self, gain=1.0):
        super().__init__()
        self.step, self.head = nn.Linear(4, 4, bias=False), nn.Linear(4, 2, bias=False)
        self.step.weight.data, self.head.weight.data = gain * torch.eye(4), torch.ones(2, 4)

    def forward(self, x, state):
        state = state + self.step(x)
        return self.head(state), state


def stream(calls=40):
    """The first call, and the later ones without their state."""
    first, *later = 4e-4 * (1 + torch.rand(calls, 1, 4) / 8)
    return (first, torch.ones(1, 4)), later


def summing_file(path):
    nodes = [helper.make_node("Add", ["x", "state"], ["next"]), helper.make_node("MatMul", ["next", "w"], ["y"])]
    return onnx_file(
        path, nodes, {"x": [1, 4], "state": [1, 4]}, {"y": [1, 2], "next": [1, 4]}, {"w": torch.ones(4, 2)}
    )


def test_a_state_that_agrees_on_every_recorded_call_drifts(tmp_path):
    model, (first, later) = RunningSum().eval(), stream()
    settings = {"more_inputs": later, "feedback": FEEDBACK, "device": "cpu", "timing": False}
    report = wb.compare(model, first, backends=["eager"], precisions=["fp32", "fp16"], **settings)
    exact, half = report
    assert (exact.status, half.status, len(half.drift)) == ("agrees", "differs", 40)
    total = first[1] + first[0] + sum(later)
    assert torch.allclose(exact.all_outputs[-1][1], total)
    assert half.drift[0] < 1e-3 and half.drift[-1] == pytest.approx(float(1 - 1 / total.max()), rel=0.02)
    assert "first passes the limit on call" in half.reason

    saved = wb.load_report(report.save(tmp_path / "report.json"))["eager", "fp16"]
    assert saved.drift == half.drift and list(saved.plot().data[0].y) == half.drift
    assert "the error of each call" in report.save(tmp_path / "report.html").read_text()

    why = wb.explain(model, first, "eager", "fp16", **settings)
    assert (why.cause, why.culprit) == ("accumulated rounding", "state") and why.remedy.startswith("Use fp32")
    assert any("nothing but its state is rounded" in note for note in why.notes)


def test_a_small_difference_that_adds_up_is_not_called_rounding():
    steps = [torch.full((1, 4), 1.0)] * 20 + [torch.full((1, 4), -0.99)] * 20
    settings = {"more_inputs": steps, "feedback": FEEDBACK, "reference": RunningSum().eval(), "device": "cpu"}

    class Leaky(RunningSum):
        def forward(self, x, state):
            return super().forward(x, state * (1 - 3e-5))

    first = torch.ones(1, 4), torch.ones(1, 4)
    assert wb.explain(Leaky().eval(), first, "eager", **settings).cause == "accumulated error"


def test_a_fault_in_one_call_is_not_blamed_on_the_state():
    first, later = (torch.ones(1, 4), torch.ones(1, 4)), [torch.ones(1, 4)] * 3
    settings = {"more_inputs": later, "feedback": FEEDBACK, "reference": RunningSum().eval(), "device": "cpu"}
    why = wb.explain(RunningSum(1.5).eval(), first, "eager", **settings)
    assert why.culprit == "step" and why.cause.startswith("different"), why


def test_a_nested_state_and_a_state_that_grows():
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.cell = nn.LSTMCell(3, 5)

        def forward(self, state, x, history):
            state = self.cell(x, state)
            return {"history": torch.cat([history, state[0]]), "state": state}

    model, xs, state = Recurrent().eval(), torch.randn(4, 1, 3), (torch.zeros(1, 5), torch.zeros(1, 5))
    feedback, later = {"state": "state", "history": 0}, [xs[1], (xs[2],), {"x": xs[3]}]
    result = one(model, (state, xs[0], torch.zeros(2, 5)), "torchscript", more_inputs=later, feedback=feedback)
    for x in xs:
        state = model.cell(x, state)
    assert result.status == "agrees" and result.all_outputs[-1]["history"].shape == (6, 5), result
    assert torch.allclose(result.all_outputs[-1]["state"][1], state[1], atol=1e-6)


def test_a_file_is_wired_by_its_own_names_and_its_bundle_runs_the_stream(tmp_path):
    path, (first, later) = summing_file(tmp_path / "f.onnx"), stream(12)
    settings = {"more_inputs": later, "feedback": {"state": "next"}, "reference": RunningSum().eval()}
    folder = wb.load_engine(path, device="cpu").save_bundle(tmp_path / "bundle", inputs=first, **settings)
    saved = json.loads((folder / "settings.json").read_text())
    assert (saved["calls"], saved["feedback"]) == (12, [[1, 1]])
    (folder / "settings.json").write_text(json.dumps(saved | {"feedback": [[0, 1]]}))
    assert "call 1:" in subprocess.run([sys.executable, folder / "check.py"], capture_output=True, text=True).stderr


def test_the_command_line_takes_the_calls_in_the_order_of_their_numbers(tmp_path):
    path, (first, later) = summing_file(tmp_path / "f.onnx"), stream()
    np.savez(tmp_path / "first.npz", x=first[0], state=first[1])
    for number, x in enumerate(later):
        np.save(tmp_path / f"call{number}.npy", x)
    arguments = ["compare", path, "--inputs", tmp_path / "first.npz", "--more-inputs", tmp_path / "call*.npy"]
    arguments += ["--feedback", "state=1", "--backend", "onnxruntime", "--precision", "fp16", "--device", "cpu"]
    assert cli.main([*map(str, arguments), "--no-timing", "--out", str(tmp_path / "report.json")]) == 1
    [result] = wb.load_report(tmp_path / "report.json")
    assert result.status == "differs" and result.drift == pytest.approx(
        one(path, first, precision="fp16", more_inputs=later, feedback=FEEDBACK).drift
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"feedback": {"memory": 1}}, "names the input 'memory'"),
        ({"feedback": {"state": 2}}, "names the output 2"),
        ({"feedback": ["state"]}, "maps an input's name"),
        ({"more_inputs": []}, "pass those as more_inputs"),
        ({"task": "classification"}, "not with a task"),
    ],
)
def test_feedback_that_cannot_work_is_refused(settings, message):
    first, later = stream(3)
    with pytest.raises(wb.WorkbenchError, match=message):
        one(RunningSum().eval(), first, "eager", **{"more_inputs": later, "feedback": FEEDBACK} | settings)
