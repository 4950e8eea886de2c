"""Weights are rounded once, to numbers that every backend can hold."""

import pytest
import torch
from torch import nn

from workbench.core.recipe import Recipe
from workbench.recipes import fitting, gptq
from workbench.recipes.fitting import RoundedWeights
from workbench.recipes.rounding import round_to_nearest
from workbench.recipes.torch_source import TorchSource, input_rows
from workbench.recipes.weight_formats import Format, Role

FOUR, EIGHT = Format("int4", 4, 32), Format("int8", 8)


def source_of(module):
    return TorchSource(module, lambda module, inputs: module(*inputs.values()))


@pytest.mark.parametrize("to", [FOUR, EIGHT])
@pytest.mark.parametrize("size", [1e-20, 0.02, 1e6])
def test_rounding_stays_near_and_bf16_holds_its_grid_exactly(to, size):
    matrix = size * torch.randn(16, 64)
    matrix[0], matrix[1] = 0, matrix[1].abs()
    rounded = round_to_nearest(matrix, to)
    steps = (rounded.values() - matrix).abs() / rounded.scales.repeat_interleave(rounded.group, 1)
    assert steps.max() <= (1 if to.group else 0.5001) and not rounded.values()[0].any()
    for held in (rounded.scales, (2 ** (to.bits - 1) - rounded.zero_points.float()) * rounded.scales):
        assert torch.equal(held.bfloat16().float(), held)


@pytest.mark.parametrize("to", [FOUR, EIGHT])
def test_gptq_halves_the_error_on_correlated_inputs_that_it_has_not_seen(to):
    matrix, mixing = torch.randn(48, 320), torch.randn(320, 320) * torch.logspace(0, -2, 320)[:, None]
    seen, unseen = torch.randn(2, 2000, 320) @ mixing
    fitted, nearest = gptq.fit(matrix, seen.T @ seen, to), round_to_nearest(matrix, to)
    errors = [(unseen @ (x.values() - matrix).T).square().mean() for x in (fitted, nearest)]
    assert errors[0] < errors[1] / 2 and torch.equal(fitted.scales, nearest.scales)


def test_gptq_on_uncorrelated_inputs_is_plain_rounding():
    matrix = torch.randn(8, 64)
    assert torch.equal(gptq.fit(matrix, torch.rand(64).diag(), FOUR).codes, round_to_nearest(matrix, FOUR).codes)


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Conv1d(3, 4, 3, stride=2, dilation=2), (2, 3, 20)),
        (nn.Conv2d(3, 4, (3, 2), stride=2, padding=(1, 2)), (2, 3, 9, 8)),
        (nn.Conv3d(2, 4, 2, padding=1), (2, 4, 4, 4)),
    ],
)
def test_a_convolution_is_a_product_with_its_patches(layer, shape):
    x = torch.randn(shape)
    want = layer(x).movedim(-len(layer.kernel_size) - 1, -1).reshape(-1, 4)
    torch.testing.assert_close(torch.cat(list(input_rows(layer, x))) @ layer.weight.flatten(1).T + layer.bias, want)


def test_a_tied_table_is_one_layer_with_both_names():
    model = nn.Sequential(nn.Embedding(50, 32), nn.Linear(32, 32), nn.Linear(32, 50))
    model[2].weight = model[0].weight
    weights = RoundedWeights(source_of(model), Recipe("int4_weights"), "")
    assert [(x.names, x.role, to.bits) for x, to in weights.formats.items()] == [
        (("0", "2"), Role.HEAD, 8),
        (("1",), Role.LINEAR, 4),
    ]


def test_the_fit_is_the_same_in_one_pass_as_in_a_pass_for_each_layer(monkeypatch):
    shared = nn.Linear(32, 32)
    model, batches = nn.Sequential(shared, nn.ReLU(), nn.Linear(32, 32), shared), [{"x": torch.rand(64, 32)}] * 2

    def codes(identity):
        weights = RoundedWeights(source_of(model), Recipe("int4_weights", method="gptq"), identity, batches)
        return torch.cat([weights.of(layer).codes for layer in weights.formats])

    at_once = codes("at once")
    monkeypatch.setattr(fitting, "_HESSIAN_BYTES", 1)
    assert torch.equal(codes("one by one"), at_once)
    assert not torch.equal(at_once[:32], round_to_nearest(shared.weight.detach(), FOUR).codes)
