import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from models import CASES, Then, case, mlp, one
from torch import nn

import workbench as wb
from workbench.backends.openvino.backend import runtime
from workbench.judging.numeric import Limits, judge

quick = settings(max_examples=60, deadline=None, derandomize=True, database=None)
TOLERANCES = {"fp32": 1e-4, "tf32": 1e-2, "fp16": 1e-2, "bf16": 5e-2}
NAN, INF, T = math.nan, math.inf, torch.tensor


@pytest.mark.parametrize("name", CASES)
def test_each_case_gets_its_status(name):
    model, inputs, more, expect = case(name)
    result = one(model, inputs, expect["backend"], expect["precision"], more_inputs=more)
    assert result.status == expect["status"], result
    if more:
        assert "more_inputs[0]" in result.reason
    assert model.training == any("train mode" in note for note in result.notes)


@quick
@given(st.lists(st.floats(width=32), max_size=20), st.sampled_from([*TOLERANCES, "int8"]))
def test_anything_agrees_with_itself(values, precision):
    assert judge(T(values), T(values), precision).reason == ""


@quick
@given(st.integers(0, 999), st.integers(-20, 20), st.sampled_from(list(TOLERANCES)), st.sampled_from([0.5, 2.0]))
def test_one_wrong_element_is_judged_against_the_scale(seed, exponent, precision, factor):
    want = torch.randn(50, generator=torch.Generator().manual_seed(seed)) * 10.0**exponent
    got = want.clone()
    got[seed % 50] += factor * TOLERANCES[precision] * want.abs().max()
    reason = judge(got, want, precision).reason
    assert (f"at [{seed % 50}]" in reason) if factor > 1 else reason == ""


@quick
@given(st.permutations([NAN, INF, -INF, 1.0]), st.sampled_from(["fp32", "int8"]))
def test_special_values_must_be_in_the_same_places(values, precision):
    assert judge(T([2.0, values[0]]), T([2.0, values[1]]), precision, Limits(tolerance=1e9)).reason


@pytest.mark.parametrize(
    "masks",
    [
        [-1e4],
        [-1e9],
        [1e9],
        [-1e9, -2e9],
        [-65504, -3.4e38],
        [-1000],
        [-1.25e8],
        [-1e9 * k for k in range(1, 9)],
        [-9998.0, -10003.0],
    ],
)
@pytest.mark.parametrize("precision", ["fp32", "bf16", "int8"])
def test_a_mask_value_does_not_hide_an_error(masks, precision):
    want = T([1.0, -2.0, 0.5, *masks])
    assert judge(T([1.0, -2.0, 0.9, *masks]), want, precision).reason
    assert judge(T([1.0, -2.0, 0.5, masks[0] / 2, *masks[1:]]), want, precision).reason
    assert not judge(want * (1 + 1e-6), want, precision).reason


def test_a_large_output_is_not_taken_for_a_mask():
    want = torch.cat([1e6 * torch.randn(50), T([0.01, 0.0])])
    assert not judge(want + 1, want, "fp32").reason


def test_outputs_near_a_round_number_keep_their_figures_and_the_users_limits():
    pressures = T([1013.0, 998.0, 1005.0])
    assert judge(pressures + 2, pressures, "fp16").max_error == 2
    for want in (pressures, T([*pressures, 0.0])):
        assert judge(want * 1.01, want, "int8", Limits(min_sqnr_db=60)).reason
        assert not judge(want * 1.0001, want, "int8", Limits(min_sqnr_db=60)).reason


def test_a_mask_does_not_hide_an_error_among_zeros():
    assert judge(T([0.5, -1e9]), T([0.0, -1e9]), "fp32").reason


@pytest.mark.parametrize(
    ("got", "want", "words"),
    [
        (torch.ones(2, 1), torch.ones(2), "shape"),
        (torch.ones(2).long(), torch.ones(2), "dtype"),
        (T([True]), T([1]), "dtype"),
        (T([2**60 + 1]), T([2**60]), "exactly"),
        ({"a": T(1.0)}, {"b": T(1.0)}, "structure"),
        ((T(1.0), None), (T(1.0), T(1.0)), "None"),
        ({1: T(1.0), "1": T(2.0)}, {1: T(1.0), "1": T(3.0)}, "off by"),
        (T([1 + 1j]), T([1 - 1j]), "off by"),
        ("cat", "dog", "dog"),
        (T([2.0, 4.0]), T([1.0, 2.0]), "off by"),  # the cosine is 1
    ],
)
def test_differences_are_named(got, want, words):
    assert words in judge(got, want, "bf16").reason


def test_limits_that_are_given_replace_the_defaults():
    want, got = T([1000.0, 1.0, 500.0]), T([1000.0, 1.01, 500.0])
    assert not judge(got, want, "fp32").reason
    assert judge(got, want, "fp32", Limits(atol=1e-4)).reason
    assert judge(got, want, "fp32", Limits(tolerance=1e-7), {"output": 1.0}).reason
    assert judge(got, want, "fp32", Limits(tolerance=1, min_sqnr_db=120)).reason
    assert judge(T([1.1]), T([1.0]), "int8").sqnr_db == pytest.approx(20)


def test_noise_buys_at_most_1e_5():
    assert not judge(T([9e-6]), T([0.0]), "fp32", noise={"output": 1.0}).reason
    assert judge(T([2e-5]), T([0.0]), "fp32", noise={"output": 1.0}).reason
    assert judge(T([1e-9]), T([0.0]), "fp32").reason


def test_accept_replaces_only_the_numeric_test():
    always = Limits(accept=lambda got, want: True)
    assert not judge(T([5.0]), T([1.0]), "fp32", always).reason
    assert judge(T([5.0, 1.0]), T([1.0]), "fp32", always).reason
    assert judge(T([NAN]), T([1.0]), "fp32", always).reason
    assert judge(T([1.0]), T([1.0]), "fp32", Limits(accept=lambda got, want: False)).reason


@pytest.mark.parametrize(
    ("model", "words"),
    [
        (lambda x: x + (torch.rand(()) < 0.15), "random"),
        (lambda x: x + __import__("numpy").random.rand(), "random"),
        (lambda x: None, "no tensors"),
        (lambda x: x * NAN, "NaN"),
    ],
)
def test_an_unsound_reference_gives_unchecked(model, words):
    result = one(model, torch.ones(3), "eager", "bf16")
    assert result.status == "unchecked" and words in result.reason


def test_tensors_inside_any_object_are_checked():
    class Holder:
        def __init__(self, value):
            self.hidden = value

    assert one(lambda x: (x, Holder(x * x)), T([300.0]), "eager", "fp16").status == "differs"


def test_expected_outputs():
    model, x = mlp(), torch.randn(2, 16)
    assert one(model, x, "eager", expected=[model(x).detach().numpy()]).status == "agrees"
    assert one(model, x, "eager", expected=[model(x) + 1]).max_error == pytest.approx(1)
    with pytest.raises(wb.WorkbenchError, match="one entry for each"):
        one(model, x, "eager", expected=[model(x)] * 2)


def test_a_slow_drift_is_state_and_not_a_fault():
    level = torch.zeros(())
    assert one(lambda x: x + level.add_(1e-5), torch.ones(2), "eager", timing=True).status == "agrees"


def test_an_sqnr_limit_is_drawn_as_the_rms_error_that_it_allows():
    result = one(lambda x: x * 1.001, torch.full((8,), 10 / 1.001), "eager", "bf16", min_sqnr_db=20)
    assert result.rms_allowance == pytest.approx(1) and result.plot().data[-1].name == "tolerance for the RMS error, 1"


@pytest.mark.parametrize("against", [{}, {"reference": lambda x: x + x}, {"expected": [T([2.0, 2.0])]}])
def test_what_was_timed_is_checked_too(against):
    class WearsOut(wb.Backend):
        name = "wears_out"

        def build(self, plan):
            calls = iter(range(10**9))
            return lambda x: x * 2 + (next(calls) > 2)

    wb.register_backend(WearsOut)
    result = one(lambda x: x * 2, torch.ones(2), "wears_out", timing=True, **against)
    assert result.status == "differs" and "warmed up" in result.reason


def test_an_all_zero_reference_proves_nothing():
    """Every wrong backend would agree with it."""
    model = Then(nn.Linear(8, 8), lambda y: (y - 100).relu()).eval()
    assert one(model, torch.randn(4, 8), "onnxruntime", "fp32").status == "unchecked"


def test_no_detections_and_a_count_of_zero_prove_nothing():
    """A detector finds nothing in noise, so nothing that it computes was compared."""
    model = Then(nn.Linear(8, 4), lambda y: (y[y[:, 0] > 100], (y[:, 0] > 100).sum())).eval()
    assert one(model, torch.randn(4, 8), "torchscript", "fp32").status == "unchecked"


def test_atol_applies_to_integer_pictures():
    """A model that returns uint8 pixels is off by one at fp16, and its user may allow that."""
    model = Then(nn.Linear(16, 256), lambda y: (255 * y.sigmoid()).round().to(torch.uint8)).eval()
    x = torch.randn(64, 16)
    assert one(model, x, "eager", "fp16").status == "differs"
    assert one(model, x, "eager", "fp16", atol=1).status == "agrees"


def test_a_mask_at_the_formats_limit_is_no_alarm():
    """finfo(dtype).min means "masked" at every precision."""
    model = Then(nn.Linear(8, 8), lambda y: y.masked_fill(torch.arange(8) > 4, torch.finfo(y.dtype).min)).eval()
    assert one(model, torch.randn(4, 8), "eager", "fp16").status == "agrees"


@pytest.mark.parametrize("outputs", [torch.zeros(3), torch.empty(0, 4), torch.full((3,), NAN), ()], ids=str)
@pytest.mark.parametrize("given_as", ["reference", "expected"])
def test_a_given_reference_without_evidence_gives_unchecked(outputs, given_as):
    def model(x):
        return outputs

    result = one(model, torch.ones(3), "eager", **{given_as: model if given_as == "reference" else [outputs]})
    assert result.status == "unchecked" and ("real inputs" in result.reason or outputs == ())


def test_a_zero_reference_can_still_be_contradicted_or_backed_by_another_call():
    assert one(torch.cos, torch.zeros(3), "eager", reference=torch.sin).status == "differs"
    assert one(torch.sin, torch.zeros(3), "torchscript", more_inputs=[torch.ones(3)]).status == "agrees"
    assert "no search" in wb.explain(torch.sin, torch.zeros(3), "torchscript", device="cpu").notes[0]


def test_a_picture_size_beside_no_boxes_is_no_evidence_and_features_earn_a_note():
    assert one(lambda x: (x[x > 9], T([640, 480])), torch.ones(3), "eager", "bf16").status == "unchecked"
    result = one(lambda x: {"boxes": x[x > 9], "features": x}, torch.ones(3), "eager", "bf16")
    assert result.status == "agrees" and "output.boxes is empty" in result.notes[0]


@pytest.mark.parametrize("answer", [(False, "too far apart"), 0.73, "no", 1, None, T([True, True]), T(0.5)], ids=str)
def test_accept_must_return_a_boolean(answer):
    """An error figure or a message is truthy, and must not count as a yes."""
    with pytest.raises(wb.WorkbenchError, match="accept must return True or False"):
        judge(T([1.0]), T([1.0]), "fp32", Limits(accept=lambda *_: answer))


@pytest.mark.parametrize("kind", [bool, np.bool_, np.array, T, lambda x: T([x])])
@pytest.mark.parametrize("answer", [True, False])
def test_accept_may_return_a_boolean_of_numpy_or_torch(kind, answer):
    assert bool(judge(T([1.0]), T([1.0]), "fp32", Limits(accept=lambda *_: kind(answer))).reason) != answer


def test_atol_has_no_hold_on_booleans_and_does_not_overflow():
    assert judge(T([True]), T([False]), "fp32", Limits(atol=1)).reason
    assert judge(T([2**63 - 1]), T([-(2**63)]), "fp32", Limits(atol=1)).reason
    assert "within 1" in judge(T([2**60 + 2]), T([2**60]), "fp32", Limits(atol=1)).reason


def test_only_the_formats_limit_stands_for_fp32s():
    want = T([1.0, torch.finfo(torch.float32).min])
    assert [bool(judge(T([1.0, x]).half(), want, "fp16").reason) for x in (-65504, -INF, -1e4, 65504, NAN)] == [
        False,
        False,
        True,
        True,
        True,
    ]
    assert judge(T([1.0, -65504]), want, "fp32").reason


@pytest.mark.parametrize(
    ("make", "count"),
    [
        (lambda x: {"logits": x[None], "hidden_states": [x[None]] * 3, "pred_boxes": x[None, :, :4]}, 4),
        (lambda x: x, 4),
        (lambda x: x[None].softmax(-1), 4),
        (lambda x: x[None], None),
        (lambda x: (x, x), None),
        (lambda x: x.view(1, 2, 2, 8), None),
        (lambda x: nn.functional.normalize(x), None),
    ],
    ids=["named", "classifier", "probabilities", "tokens", "unnamed", "feature map", "embedding"],
)
def test_top_1_is_counted_only_where_it_is_an_answer(make, count):
    x = torch.randn(4, 8)
    assert judge(make(-x), make(x), "fp32").top1_changed == count


def test_a_stateful_model_is_not_held_to_a_reference_once_warm():
    level = torch.zeros(())
    result = one(lambda x: x * level.add_(1), torch.ones(2), "eager", reference=lambda x: x, timing=True)
    assert result.status == "agrees" and any("keeps state" in note for note in result.notes)


def test_a_stateful_openvino_file_is_no_alarm(tmp_path):
    ov = runtime()
    ops = ov.opset13
    x = ops.parameter([2], np.float32)
    total = ops.add(ops.read_value(ops.constant(np.zeros(2, np.float32)), "total", np.float32, ov.Shape([2])), x)
    ov.save_model(ov.Model([ops.result(total)], [ops.assign(total, "total")], [x]), tmp_path / "sum.xml")
    ones = torch.ones(2)
    for second, status in ((2 * ones, "agrees"), (ones, "differs")):
        result = one(tmp_path / "sum.xml", ones, "openvino", more_inputs=[ones], expected=[ones, second], timing=True)
        assert result.status == status, result
