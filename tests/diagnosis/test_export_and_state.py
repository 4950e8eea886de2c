"""Files that lost an operator to the exporter's optimiser, and files with or without their original's memory."""

import copy

import pytest
import torch
from models import case
from test_files_made_elsewhere import Around, explain, export
from torch import nn

import workbench as wb
from workbench.core.torch_compat import jit_trace

pytestmark = pytest.mark.filterwarnings("ignore")


def causes(why):
    return [x.cause for x in (why, *why.others)]


class UnitLength(nn.Module):
    def __init__(self, epsilon=1e-8):
        super().__init__()
        self.layer, self.epsilon = nn.Linear(8, 8, bias=False), epsilon
        self.eval()

    def forward(self, x):
        hidden = self.layer(x)
        return hidden / (hidden.norm(dim=-1, keepdim=True) + self.epsilon)


def with_a_quiet_row(level):
    x = torch.randn(4, 8)
    x[0] *= level
    return x


@pytest.mark.parametrize("level", [0, 1e-9])
def test_a_file_that_lost_an_epsilon_in_its_export_is_explained_by_that(level, tmp_path):
    model, x = UnitLength(), with_a_quiet_row(level)
    torch.onnx.export(model, (x,), tmp_path / "embed.onnx", verbose=False)
    why = explain(tmp_path / "embed.onnx", x, model)
    assert why.result.status == "differs"
    assert causes(why) == ["exporter optimiser"] and "optimize=False" in why.remedy


def test_the_layer_that_lost_its_epsilon_is_named(tmp_path):
    model, inputs, more, _ = case("log_epsilon_dropped")
    torch.onnx.export(model, inputs, tmp_path / "log.onnx", verbose=False)
    why = explain(tmp_path / "log.onnx", inputs, model, more_inputs=more)
    assert (causes(why), why.culprit) == (["exporter optimiser"], "log_power")


@pytest.mark.parametrize("level", [0, 1e-9])
def test_a_remedy_never_gives_the_reference_the_files_fault(level, tmp_path):
    model, x = UnitLength(1e-3), with_a_quiet_row(level)
    (without := copy.deepcopy(model)).epsilon = 0
    why = explain(export(without, x, tmp_path / "embed.onnx"), x, model)
    assert why.cause == "different operator" and "reference[" not in why.remedy


def test_a_step_that_would_give_the_reference_nan_is_no_remedy(tmp_path):
    model, x = UnitLength(0), with_a_quiet_row(0)
    why = explain(export(model, x, tmp_path / "embed.onnx"), x, model.layer)
    assert why.result.status == "differs" and "reference[" not in why.remedy


class Memory(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("memory", torch.zeros(1, 16))

    def forward(self, x):
        return self.memory.copy_(0.9 * self.memory + x).clone()


@pytest.fixture
def streaming():
    return nn.Sequential(nn.Linear(16, 16), nn.Tanh(), Memory()).eval()


def test_a_file_without_its_originals_state_is_explained(streaming, tmp_path):
    first, *later = torch.randn(3, 1, 16)
    why = explain(export(streaming[:2], first, tmp_path / "forgetful.onnx"), first, streaming, more_inputs=later)
    assert why.result.status == "differs"
    assert (causes(why), why.culprit) == (["lost state"], "2") and "torchscript" in why.remedy


def test_lost_state_is_explained_on_a_dataset(streaming, tmp_path):
    x = torch.randn(6, 16)
    path = export(streaming[:2], x[:1], tmp_path / "forgetful.onnx")
    assert causes(explain(path, torch.utils.data.DataLoader(x, 1), streaming)) == ["lost state"]


def test_lost_state_does_not_hide_another_fault(streaming, tmp_path):
    first, *later = torch.randn(3, 1, 16)
    path = export(Around(streaming[:2], after=nn.Softmax(-1)), first, tmp_path / "forgetful.onnx")
    why = explain(path, first, streaming, more_inputs=later)
    assert causes(why) == ["lost state", "postprocessing"] and "Apart from the lost state" in why.others[0].remedy


def test_a_file_that_keeps_state_unlike_its_original_is_explained(streaming, tmp_path):
    first, *later = torch.randn(3, 1, 16)
    traced = jit_trace(streaming, first, check_trace=False)
    streaming[2].memory.zero_()
    traced.save(str(path := tmp_path / "remembering.pt"))
    why = explain(path, first, streaming[:2], "torchscript", more_inputs=later)
    assert why.result.status == "differs" and causes(why) == ["kept state"]


def test_an_openvino_file_with_state_is_explained(tmp_path):
    import openvino
    import openvino.opset13 as ops

    x = ops.parameter([1, 16], openvino.Type.f32, name="input")
    total = ops.add(ops.read_value(ops.constant(torch.zeros(1, 16).numpy()), "total"), x)
    network = openvino.Model(results=[ops.result(total)], sinks=[ops.assign(total, "total")], parameters=[x])
    openvino.save_model(network, path := tmp_path / "total.xml", compress_to_fp16=False)
    first, *later = torch.randn(3, 1, 16)
    why = wb.explain(path, first, "openvino", reference=nn.Identity().eval(), device="cpu", more_inputs=later)
    assert causes(why) == ["kept state"]
