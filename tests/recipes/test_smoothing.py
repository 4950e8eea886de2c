import language
import pytest
import torch
from models import mlp, one, onnx_chain
from torch import nn

import workbench as wb
from workbench.core.recipe import methods_for


def smoothed(precision):
    return wb.Recipe(precision, method="smoothquant")


class WithOutliers(nn.Module):
    """Two channels are a hundred times as large as the others, and count no more in the output."""

    def __init__(self):
        super().__init__()
        self.sizes = nn.Buffer(torch.ones(64).index_fill(0, torch.tensor([3, 40]), 100))
        self.wide, self.beside, self.narrow = nn.Linear(64, 128), nn.Linear(64, 128), nn.Linear(128, 32)
        for layer in (self.wide, self.beside):
            layer.weight.data /= self.sizes

    def forward(self, x):
        x = x * self.sizes
        return self.narrow((self.wide(x) + self.beside(x)).flatten(0, 1))


@pytest.mark.parametrize("precision", ["int8", "int8_calib"])
@pytest.mark.parametrize("backend", ["eager", "onnxruntime"])
def test_outliers_move_into_the_weights(backend, precision):
    model, x, data = WithOutliers().eval(), torch.randn(4, 6, 64), list(torch.randn(8, 4, 6, 64))
    plain, better = (
        wb.build(model, x, backend, recipe, device="cpu", calibration=data)
        for recipe in (precision, smoothed(precision))
    )
    errors = [(engine(x) - model(x)).norm() / model(x).norm() for engine in (plain, better)]
    assert errors[1] < 0.03 < 0.1 < errors[0] and better.ran_as.quantised_share == 1, errors


def test_openvino_runs_a_smoothed_graph_in_int8():
    model, x, data = WithOutliers().eval(), torch.randn(4, 6, 64), list(torch.randn(8, 4, 6, 64))
    engine = wb.build(model, x, "openvino", smoothed("int8_calib"), device="cpu", calibration=data)
    assert (engine(x) - model(x)).norm() < 0.03 * model(x).norm() and engine.ran_as.quantised_share == 1


@pytest.mark.parametrize("precision", ["int8", "int8_calib"])
def test_the_search_is_offered_it(precision):
    assert methods_for(wb.Recipe(precision).target) == ("nearest", "smoothquant")


def test_a_small_token_beside_a_large_one_survives_in_an_onnx_graph():
    model, x = nn.Linear(64, 16, bias=False).eval(), torch.randn(8, 64) * torch.tensor([1000.0, *[1] * 6, 0])[:, None]
    ours = wb.build(model, x, "onnxruntime", smoothed("int8"), device="cpu", calibration=[torch.randn(8, 64)])(x)
    assert ((ours - model(x)).norm(dim=1) <= 0.03 * model(x).norm(dim=1)).all()


def test_an_onnx_file_is_smoothed_and_judged_on_other_items(tmp_path):
    given = onnx_chain(tmp_path / "chain.onnx"), torch.randn(4, 32), "onnxruntime", smoothed("int8")
    assert one(*given).status == "agrees"
    assert one(*given, calibration=[given[1]]).code == "not_held_out"


@pytest.mark.parametrize("backend", ["eager", pytest.param("onnxruntime", marks=pytest.mark.slow)])
def test_a_language_model_is_smoothed_by_texts(backend):
    model = language.llama()
    result = one(model, language.prompts(model), backend, smoothed("int8"), calibration=torch.randint(96, (4, 20)))
    assert (result.status, result.ran_as.dtype) == ("agrees", "int8"), result


@pytest.mark.parametrize("recipe", [smoothed("int8_calib"), wb.Recipe("int8_weights", method="gptq")])
def test_saved_ranges_cannot_serve_a_fit(recipe):
    ranges = wb.Calibration("minmax", "model", "", {})
    with pytest.raises(wb.WorkbenchError, match=f"holds only ranges, and {recipe.method} needs the data"):
        wb.build(mlp(), torch.randn(4, 16), "eager", recipe, device="cpu", calibration=ranges)


@pytest.mark.parametrize("precision", ["int8", "int8_calib"])
def test_the_calibration_may_have_another_batch_size_than_the_engine(precision):
    model, recipe = nn.Sequential(nn.Linear(32, 32)).eval(), wb.Recipe(precision, method="smoothquant")
    settings = {"calibration": [torch.randn(256, 32)], "device": "cpu", "timing": False}
    [result] = wb.compare(model, torch.randn(4, 32), backends="onnxruntime", precisions=recipe, **settings)
    assert result.status == "agrees", result
