from types import SimpleNamespace

import numpy as np
import onnxruntime
import pytest
import torch
from models import case, mlp
from test_explain import Apply, Block, chain
from torch import nn

import workbench as wb
from workbench.core.torch_compat import jit_load
from workbench.optimizing import clock
from workbench.optimizing.ladder import Ladder
from workbench.optimizing.repair import speed_sentence
from workbench.reports.result import Result


def repair(*arguments, **settings):
    return wb.repair(*arguments, **{"device": "cpu", "timing": False} | settings)


def test_an_int8_outlier_is_repaired_timed_and_saved(tmp_path):
    model, (x,), _, _ = case("int8_activation_outlier")
    fix = repair(model, x, "onnxruntime", "int8", more_inputs=[torch.randn_like(x) for _ in range(2)], timing=True)
    assert (fix.kept_in_fp32, fix.result.status, len(fix.held_out)) == (["mix"], "agrees", 1)
    assert fix.result.ran_as.quantised_share == pytest.approx(2 / 3)
    assert fix.baseline.precision == "fp32" and fix.summary.endswith(speed_sentence(fix.result, fix.baseline))
    session = onnxruntime.InferenceSession(fix.save(tmp_path / "fixed.onnx"), providers=["CPUExecutionProvider"])
    assert np.array_equal(session.run(None, {"x": x.numpy()})[0], fix.result.outputs.numpy())
    again = wb.compare(tmp_path / "fixed.onnx", x, reference=model, backends="onnxruntime", device="cpu", timing=False)
    assert again["onnxruntime", "int8"].status == "agrees"


@pytest.mark.parametrize(
    ("ms", "sentence"),
    [
        (1.0, "It is 2.0x as fast as fp32 (1 ms against 2 ms)."),
        (1.99, "It is no faster than fp32 (1.99 ms against 2 ms, which the timing cannot tell apart)."),
        (4.0, "It is no faster than fp32 (4 ms against 2 ms)."),
    ],
)
def test_a_repair_is_called_faster_only_if_it_is(ms, sentence):
    assert speed_sentence(*(Result("eager", "fp16", "agrees", samples_ms=[x] * 10) for x in (ms, 2.0))) == sentence


def test_an_onnx_file_is_repaired_by_node(tmp_path):
    model, inputs, _, _ = case("int8_activation_outlier")
    path = wb.build(model, inputs, "onnxruntime", device="cpu").save(tmp_path / "model.onnx")
    for precision in ("int8", "int8_calib"):
        fix = repair(path, inputs, "onnxruntime", precision)
        assert fix.result.status == "agrees" and len(fix.kept_in_fp32) == 1, fix


@pytest.mark.parametrize(
    ("name", "backend"), [("fp16_norm_overflow", "eager"), ("bf16_positions_collide", "torchscript")]
)
def test_half_precision_is_repaired_and_runs_in_plain_torch(name, backend, tmp_path):
    model, (x,), more, expect = case(name)
    fix = repair(model, x, backend, expect["precision"], more_inputs=more)
    assert (fix.kept_in_fp32, fix.result.status) == ([expect["culprit"]], "agrees")
    path = fix.save(tmp_path / "fixed.pt2")
    plain = torch.export.load(path).module() if backend == "eager" else jit_load(path)
    torch.testing.assert_close(plain(x.to(fix.result.outputs.dtype)), fix.result.outputs)


def test_torchao_int8_is_repaired():
    model, inputs, _, _ = case("int8_activation_outlier")
    assert repair(model, inputs, "eager", "int8").kept_in_fp32 == ["mix"]


def test_two_faults_and_a_value_that_overflows_between_layers():
    layers = {
        "a": nn.Linear(8, 8),
        "up": Apply(lambda x: x * 1e6),
        "down": Apply(lambda x: x / 1e6),
        "b": nn.Linear(8, 8),
    }
    fix = repair(
        chain(**layers, shift=Apply(lambda x: x + 4096 - 4096), c=nn.Linear(8, 8)), torch.randn(4, 8), "eager", "fp16"
    )
    assert (sorted(fix.kept_in_fp32), fix.result.status) == (["down", "shift", "up"], "agrees")


def test_a_fault_between_healthy_children_keeps_their_parent():
    assert repair(chain(stem=nn.Linear(8, 8), block=Block()), torch.randn(4, 8), "eager", "fp16").kept_in_fp32 == [
        "block"
    ]


def test_inputs_that_refute_the_first_answer_are_no_longer_called_held_out():
    model = chain(
        a=Apply(lambda x: (x.relu() * 1e5) / 1e5 + x), b=Apply(lambda x: ((-x).relu() * 1e5) / 1e5 + 2 * x), c=nn.Tanh()
    )
    model.append(nn.Linear(4, 4)).eval()
    del model[2]
    fix = repair(model, torch.ones(4), "eager", "fp16", more_inputs=[-torch.ones(4)])
    assert (len(fix.kept_in_fp32), fix.held_out, fix.result.status) == (2, [], "agrees")


def test_it_says_when_there_is_nothing_to_do_or_nothing_to_be_found(tmp_path):
    assert repair(mlp(), torch.randn(4, 16), "eager", "fp16").kept_in_fp32 == []
    model, inputs, _, _ = case("fp16_norm_overflow")
    for fix in (
        repair(lambda x: x + 4096 - 4096, torch.randn(4, 8), "eager", "fp16"),
        repair(model, inputs, "eager", "fp16", time_limit=1e-3),
    ):
        assert fix.result.status == "differs" and fix.kept_in_fp32 == [] and "No repair was found" in fix.summary
        with pytest.raises(wb.WorkbenchError, match="no repaired model"):
            fix.save(tmp_path / "nothing.pt2")


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(8, 8), nn.Linear(8, 8)
        self.eval()

    def forward(self, x):
        x = self.first(x)
        return self.second(x / (x * x).mean(-1, keepdim=True).sqrt())


@pytest.mark.parametrize("backend", ["eager", "torchscript"])
def test_an_overflow_in_the_models_own_forward_keeps_those_operators(backend):
    model, x = Scaled(), 900 * torch.randn(4, 8)
    why, fix = wb.explain(model, x, backend, "fp16", device="cpu"), repair(model, x, backend, "fp16")
    assert (why.culprit, why.cause) == ("(model)", "overflow") and "own forward in fp32" in why.remedy
    assert (fix.kept_in_fp32, fix.result.status) == (["(model)"], "agrees")


def test_a_remedy_names_no_precision_that_did_not_run():
    why = wb.explain(lambda x: x + 4096 - 4096, torch.randn(4, 8), "eager", "fp16", device="cpu")
    assert why.remedy.startswith("Use fp32") and "onnxruntime" not in why.remedy


def test_a_search_that_runs_out_of_time_with_an_answer_says_so(monkeypatch):
    rounds = [Apply(lambda x: x + 4096 - 4096) for _ in range(2)]
    model = nn.Sequential(rounds[0], nn.Linear(8, 8), rounds[1], nn.Linear(8, 8)).eval()
    x, now, thin_out = torch.randn(4, 8), SimpleNamespace(monotonic=lambda: 0.0), Ladder.thin_out
    monkeypatch.setattr(clock, "time", now)
    assert "cut the search short" not in repair(model, x, "eager", "fp16").summary

    def thin_out_too_late(*arguments):
        now.monotonic = lambda: 100.0
        return thin_out(*arguments)

    monkeypatch.setattr(Ladder, "thin_out", thin_out_too_late)
    fix = repair(model, x, "eager", "fp16")
    assert fix.result.status == "agrees" and "cut the search short" in fix.summary
