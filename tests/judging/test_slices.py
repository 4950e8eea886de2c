"""No part of an output may hide behind another part, an average or an offset."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from models import Detector, Then, one
from torch import nn

from workbench.judging.numeric import Limits, judge

quick = settings(max_examples=300, deadline=None, derandomize=True, database=None)
PRECISIONS = ["fp32", "fp16", "bf16", "int8"]


def scores_changed(change):
    return lambda y: torch.cat([y[..., :4], change(y[..., 4:])], -1)


@pytest.mark.parametrize("precision", ["fp16", "bf16", "int8"])
def test_lost_scores_beside_pixel_boxes_differ(precision):
    """Large columns must not hide small ones."""
    good, x = Detector().eval(), torch.randn(2, 300, 32)
    assert one(Then(good, scores_changed(torch.zeros_like)), x, "eager", precision, reference=good).status == "differs"


def test_shifted_scores_beside_pixel_boxes_differ_at_fp32():
    """A score that is 0.04 too high is no rounding error."""
    good, x = Detector().eval(), torch.randn(2, 300, 32)
    assert one(Then(good, scores_changed(lambda s: s + 0.04)), x, "eager", "fp32", reference=good).status == "differs"


@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16", "int8"])
def test_a_healthy_detector_agrees(precision):
    assert one(Detector().eval(), torch.randn(2, 300, 32), "eager", precision).status == "agrees"


@pytest.mark.parametrize("precision", ["bf16", "int8"])
def test_flat_logits_on_a_common_offset_differ(precision):
    """Language models put all their logits near a large negative number, which carries no information."""
    good, x = Then(nn.Linear(32, 500), lambda y: y - 70).eval(), torch.randn(16, 32)
    flat = Then(good, lambda y: y.mean(-1, keepdim=True).expand_as(y))
    assert one(flat, x, "eager", precision, reference=good).status == "differs"


@pytest.mark.parametrize("axis", [0, 1])
def test_one_wholly_wrong_sample_or_class_differs_at_int8(axis):
    """An average over the whole output must not hide a slice that is all wrong."""
    good, x = nn.Linear(64, 1000).eval(), torch.randn(1000, 64)
    broken = Then(good, lambda y: y.index_fill(axis, torch.tensor([17]), 0))
    assert one(broken, x, "eager", "int8", reference=good).status == "differs"


@pytest.mark.parametrize("precision", ["fp16", "bf16", "int8"])
def test_nearly_dead_channels_are_no_alarm(precision):
    """After a ReLU, some features are almost always zero, and their few values are mostly rounding."""
    layer = nn.Linear(64, 256)
    nn.init.uniform_(layer.bias, -1.6, 1)
    assert one(nn.Sequential(layer, nn.ReLU()).eval(), torch.randn(200, 64), "eager", precision).status == "agrees"


def rounded(values, precision):
    if precision == "int8":
        step = values.abs().max() / 127
        return (values / step).round() * step
    return values.to({"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}[precision])


@st.composite
def outputs(draw, least=1):
    """Normal values of any shape, scale and offset that fp16 holds. Any slice has at least `least` of them."""
    shape = draw(st.lists(st.integers(1, 40), min_size=1 + (least > 1), max_size=4).map(torch.Size))
    while shape.numel() < least * max(shape):
        shape = torch.Size(size + 4 for size in shape)
    torch.manual_seed(draw(st.integers(0, 999)))
    offset = draw(st.sampled_from([0, 0, 1, -5, 30, -70]))
    return (torch.randn(shape) + offset) * 10 ** draw(st.floats(-3, 2))


@quick
@given(outputs(), st.sampled_from(PRECISIONS))
def test_plain_rounding_agrees(want, precision):
    assert judge(rounded(want, precision), want, precision).reason == ""


@quick
@given(outputs(least=32), st.sampled_from(PRECISIONS), st.integers(0, 999), st.integers(0, 999), st.booleans())
def test_a_zeroed_or_scrambled_slice_differs(want, precision, axis, index, zeroed):
    axis, got = axis % want.ndim, rounded(want, precision).clone()
    part = got.select(axis, index % want.shape[axis])
    part.copy_(0 * part if zeroed else part.flatten()[torch.randperm(part.numel())].view(part.shape))
    assert judge(got, want, precision).reason


@pytest.mark.parametrize("precision", ["fp16", "bf16", "int8"])
@pytest.mark.parametrize(("rows", "columns"), [(3, 6), (100, 6), (500, 56)])
def test_one_lost_score_column_among_pixels_is_named(precision, rows, columns):
    want = 640 * torch.rand(1, rows, columns)
    want[..., 4] = torch.rand(rows)
    assert "the slice [:, :, 4]" in judge(want.index_fill(2, torch.tensor(4), 0), want, precision).reason


def test_a_few_strong_scores_are_not_lost_among_normalised_boxes():
    want = torch.cat([torch.rand(1, 4, 8400), 1e-4 * torch.rand(1, 80, 8400)], 1)
    want[0, 20, :10] = 0.8
    assert "[:, 20, :]" in judge(want.index_fill(1, torch.tensor(20), 0), want, "int8").reason


def test_one_token_of_one_sample_is_named_beneath_its_own_offset():
    want = torch.randn(16, 64, 200) - 60 - 20 * torch.rand(16, 64, 1)
    got = want.clone()
    got[3, 17] = got[3, 17].flip(0)
    assert "the slice [3, 17, :]" in judge(got, want, "int8").reason


def test_a_class_whose_mean_happens_to_be_near_zero_is_no_alarm():
    """An untrained network gives every sample nearly the same logits."""
    want = torch.randn(1000) + 0.02 * torch.randn(32, 1000)
    assert judge(want + 0.02 * torch.randn(1000), want, "int8").reason == ""


def test_unlikely_classes_may_move_by_more_than_their_size():
    logits = torch.randn(16, 1000) + 14 * torch.eye(16, 1000)
    noisy = logits + 0.6 * torch.randn_like(logits)
    assert judge(noisy.softmax(-1), logits.softmax(-1), "int8").reason == ""


def test_only_a_looser_limit_lifts_the_test_of_slices():
    want = Detector()(torch.randn(300, 32)).detach()
    got = scores_changed(torch.zeros_like)(want)
    assert judge(got, want, "int8", Limits(min_sqnr_db=30)).reason
    assert judge(got, want, "bf16", Limits(tolerance=0.02)).reason
    for limits in (Limits(min_sqnr_db=20), Limits(tolerance=0.1), Limits(atol=1)):
        assert judge(got, want, "int8", limits).reason == ""


@pytest.mark.parametrize("precision", ["fp16", "bf16", "int8"])
@pytest.mark.parametrize("rows", [1, 2])
def test_a_lost_score_beside_pixels_is_seen_in_one_or_two_rows(precision, rows):
    want = torch.tensor([[120.0, 310, 480, 590, 0.92, 0.4], [64, 200, 333, 410, 0.81, 0.3]])[:rows]
    assert judge(rounded(want, "fp16"), want, precision).reason == ""
    assert "the slice [:, 4]" in judge(want.index_fill(1, torch.tensor(4), 0), want, precision).reason


@pytest.mark.parametrize(("precision", "error"), [("fp32", 0.003), ("fp16", 0.05), ("int8", 0.2)])
def test_each_item_of_a_batch_is_held_to_its_own_signal(precision, error):
    want = torch.randn(16, 32)
    got = want + error * torch.randn(16, 32)
    want[0] = got[0] = 200 * want[0]
    assert "that item's own signal" in judge(got, want, precision).reason
