import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from models import CASES, case, mlp, one

import workbench as wb
from workbench.trials.verdict import TOLERANCES, Limits, judge

quick = settings(max_examples=60, deadline=None, derandomize=True, database=None)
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


def test_what_was_timed_is_checked_too():
    class WearsOut(wb.Backend):
        name = "wears_out"

        def build(self, plan):
            calls = iter(range(10**9))
            return lambda x: x * 2 + (next(calls) > 2)

    wb.register_backend(WearsOut)
    result = one(lambda x: x * 2, torch.ones(2), "wears_out", timing=True)
    assert result.status == "differs" and "warmed up" in result.reason
