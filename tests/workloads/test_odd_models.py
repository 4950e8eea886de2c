"""Models whose inputs, outputs or side effects are not plain fp32 tensors."""

import collections
import dataclasses
import enum
from pathlib import Path

import numpy as np
import pytest
import torch
from models import case, mlp, one
from torch import nn

import workbench as wb

X = torch.tensor([[1.0, -2.0], [0.5, 3.0]])


class Mode(enum.Enum):
    FAST = 1


@dataclasses.dataclass(slots=True)
class Slotted:
    value: torch.Tensor


@pytest.mark.parametrize("backend", ["torchscript", "onnxruntime"])
def test_slots_deques_and_constants_are_compared(backend):
    def model(given):
        return Slotted(given.value + 1), collections.deque([given.value * 2]), Mode.FAST, given.value.dtype

    result = one(model, Slotted(X), backend)
    assert result.status == "agrees", result
    assert torch.equal(result.outputs[0].value, X + 1) and result.outputs[2:] == (Mode.FAST, torch.float32)
    wrong = [(Slotted(X + 1), collections.deque([X * 3]), Mode.FAST, torch.float32)]
    assert "output.1.0 is off by 3" in one(model, Slotted(X), backend, expected=wrong).reason


def test_a_plain_class_with_slots_is_opened_and_a_path_is_not():
    class Box:
        __slots__ = ("value", "unset")

        def __init__(self, value):
            self.value = value

    result = one(lambda x: (Box(x + 1), Path("a")), X, "torchscript")
    assert result.status == "agrees" and result.outputs[1] == Path("a"), result
    assert "value is off by 1" in one(lambda x: Box(x + 1), X, "eager", expected=[Box(X)]).reason


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
def test_an_eager_engine_takes_a_nested_tensor():
    engine = wb.build(torch.relu, X, "eager", device="cpu")
    assert engine(torch.nested.nested_tensor([X[0], X[1, :1]]))[0].tolist() == [1, 0]


@pytest.mark.parametrize(("model", "kind"), [(lambda x: {x + 1}, "set"), (lambda x: (row for row in x), "generator")])
def test_an_output_that_cannot_be_compared_is_named(model, kind):
    with pytest.raises(wb.WorkbenchError, match=f"returns a {kind}, which cannot be compared"):
        one(model, X, "eager")


@pytest.mark.parametrize("model", [lambda x: float(x.sum()), lambda x: x.argmax(1).tolist(), lambda x: (x, x.numpy())])
def test_a_trace_that_only_remembers_its_answer_does_not_agree(model):
    result = one(model, X, "torchscript")
    assert result.status == "unsupported" and "built in as a constant" in result.reason


def test_a_trace_that_froze_a_value_says_so_from_the_cache_too():
    def model(x):
        return x + torch.from_numpy(np.tanh(x.numpy()))

    for _ in range(2):
        result = one(model, X, "torchscript")
        assert any("pass unlike ones as more_inputs" in note for note in result.notes)
    assert result.from_cache and one(model, X, "torchscript", more_inputs=[-X]).status == "differs"
    assert one(torch.tanh, X, "torchscript").notes == []


def test_writing_into_an_input_earns_a_note():
    def model(x, cache):
        cache[0] = x[0]
        return x + 1

    assert any("writes into its input cache." in note for note in one(model, (X, torch.zeros(2, 2))).notes)


def test_state_that_one_call_cannot_show_earns_a_note():
    model, inputs, more, _ = case("buffer_state_lost")
    assert any("keeps state" in note for note in one(model, inputs, "eager", "bf16").notes)
    assert one(model, inputs, "eager", "bf16", more_inputs=more).notes == []


@pytest.mark.parametrize("precision", ["fp32", "int8_calib"])
def test_a_half_model_with_half_inputs(precision):
    result = one(mlp().half(), torch.randn(8, 16).half(), "onnxruntime", precision)
    assert (result.status, result.ran_as.dtype) == ("agrees", precision.removesuffix("_calib")), result


@pytest.mark.filterwarnings("ignore:Sparse CSR")
@pytest.mark.parametrize("sparse", [torch.Tensor.to_sparse, torch.Tensor.to_sparse_csr])
def test_sparse_inputs(sparse):
    choices = {"backends": ["eager", "torchscript", "onnxruntime"], "precisions": "fp32", "device": "cpu"}
    report = wb.compare(lambda a, x: a @ x, (sparse(torch.eye(2)), X), timing=False, **choices)
    assert [result.status for result in report] == ["agrees", "agrees", "unsupported"]
    assert "'a' is sparse" in report["onnxruntime", "fp32"].reason


def test_hooks_that_a_worker_adds_do_not_take_the_numbers_of_the_models_own(monkeypatch):
    monkeypatch.setattr(torch.utils.hooks.RemovableHandle, "next_id", 0)
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)).eval()
    for _ in range(20):
        model[0].register_forward_pre_hook(lambda _, args, kwargs: ((1.1 * args[0],), kwargs), with_kwargs=True)
    recipe = wb.Recipe("fp16", {"0": "fp32"})
    assert one(model, torch.randn(4, 8), "eager", recipe).status == "agrees"
