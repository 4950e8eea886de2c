"""Faults between a file and its original that come together, or that look like each other."""

import copy

import pytest
import torch
from models import ROOT
from test_files_made_elsewhere import (
    Around,
    Heads,
    Pictures,
    Stack,
    explain,
    export,
    forget_names,
    pictures,
    quantise_static,
    run,
    stale,
)
from torch import nn

import workbench as wb

pytestmark = pytest.mark.filterwarnings("ignore")


def found(why):
    return [(x.cause, x.culprit) if x.culprit != "(model)" else x.cause for x in (why, *why.others) if x.cause]


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right, self.mix, self.out = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 5)
        self.eval()

    def forward(self, user, item):
        return self.out(self.mix(self.left(user).tanh() * self.right(item)).relu())


class Swapped(Around):
    def forward(self, user, item):
        return self.net(item, user)


def normalised():
    layers = [nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8), nn.ReLU()]
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 5))
    for _ in range(30):
        model(pictures())
    return model.eval()


def test_bgr_with_255_is_mended_by_the_code_in_the_remedy(tmp_path):
    model, x = Pictures(), pictures()
    path = export(Around(model, before=lambda image: image.flip(1) / 255), x, tmp_path / "m.onnx")
    why = explain(path, x, model)
    assert found(why) == ["preprocessing"] and "BGR" in why.remedy and "255 times" in why.remedy
    exec(why.code, scope := {})
    torch.testing.assert_close(run(path, scope["before"]({"x": x})["x"]), model(x), atol=1e-5, rtol=0)


def test_a_mean_and_deviation_of_ones_own_are_fitted(tmp_path):
    mean, std = torch.tensor([[0.3, 0.5, 0.7], [0.2, 0.4, 0.1]]).view(2, 3, 1, 1)
    model, x = Around(Pictures(), before=lambda image: (image - mean) / std), pictures()
    why = explain(export(model.net, x, tmp_path / "m.onnx"), x, model)
    assert found(why) == ["preprocessing"] and "[0.3, 0.5, 0.7]" in why.remedy and "[0.2, 0.4, 0.1]" in why.remedy


def test_a_table_that_only_the_original_standardises(tmp_path):
    mean, std, x = torch.randn(12), 1 + torch.rand(12), torch.randn(16, 12)
    model = Around(Stack(), before=lambda rows: (rows - mean) / std)
    assert found(explain(export(model.net, x, tmp_path / "m.onnx"), x, model)) == ["preprocessing"]


def test_swapped_outputs_with_a_softmax(tmp_path):
    net, x = Heads(), torch.randn(4, 10)
    model = Around(net, after=lambda y: (y["start_scores"], y["end_scores"]))
    other = Around(net, after=lambda y: (y["end_scores"].softmax(-1), y["start_scores"].softmax(-1)))
    assert found(explain(export(other, x, tmp_path / "m.onnx"), x, model)) == ["output order", "postprocessing"]


@pytest.mark.parametrize("layer", ["body", "head"])
def test_preprocessing_with_a_stale_layer(layer, tmp_path):
    model, x = Pictures(), pictures()
    path = forget_names(export(Around(stale(model, layer), before=lambda image: image / 255), x, tmp_path / "m.onnx"))
    why = explain(path, x, model)
    assert found(why) == ["preprocessing", ("different weights", layer)]
    assert "With all 2 faults mended" in why.remedy and "With this code, it agrees" not in why.remedy


def test_swapped_inputs_with_a_stale_layer(tmp_path):
    model, x = Towers(), (torch.randn(6, 8), torch.randn(6, 8))
    path = export(Swapped(stale(model, "out")), x, tmp_path / "m.onnx")
    assert found(explain(path, x, model)) == ["input order", ("different weights", "out")]


def test_a_stale_last_layer_under_a_softmax(tmp_path):
    model, x = Stack(), torch.randn(8, 12)
    path = export(Around(stale(model, "leave"), after=nn.Softmax(-1)), x, tmp_path / "m.onnx")
    assert found(explain(path, x, model)) == [("different weights", "leave"), "postprocessing"]


@pytest.mark.parametrize("layer", ["stem", "head"])
@pytest.mark.parametrize("fault", ["noise", "scale", "bias"])
def test_a_fault_in_a_first_or_last_layer_is_not_explained_away(layer, fault, tmp_path):
    model, x = Pictures(), pictures()
    other = stale(model, *[layer] * (fault == "noise"))
    other.get_submodule(layer).weight.data *= 1.3 if fault == "scale" else 1
    other.get_submodule(layer).bias.data += 0.2 * (fault == "bias")
    why = explain(forget_names(export(other, x, tmp_path / "m.onnx")), x, model)
    assert found(why) == [("different weights", layer)]


@pytest.mark.parametrize("layer", ["3", "4"])
def test_a_convolution_and_the_batch_norm_folded_into_it_are_told_apart(layer, tmp_path):
    model, x = normalised(), pictures()
    other = stale(model, "3") if layer == "3" else copy.deepcopy(model)
    other[4].running_var *= 1 + torch.rand(8) * (layer == "4")
    why = explain(forget_names(export(other, x, tmp_path / "m.onnx")), x, model)
    assert found(why) == [("different weights", layer)]


@pytest.mark.parametrize("file_has_it", [False, True])
def test_an_operator_on_one_side_only(file_has_it, tmp_path):
    model, x = Stack(), torch.randn(8, 12)
    other = copy.deepcopy(model)
    other.blocks[1][1] = nn.Identity()
    file, original = (model, other) if file_has_it else (other, model)
    why = explain(export(file, x, tmp_path / "m.onnx"), x, original)
    assert (why.cause, why.others) == ("different operator", []) and "tanh" in why.remedy.lower()


def test_two_torch_models_and_a_reference_in_train_mode(tmp_path):
    model, x = normalised(), pictures()
    assert found(explain(stale(model, "8"), x, model, "eager")) == [("different weights", "8")]
    path = export(model, x, tmp_path / "m.onnx")
    why = explain(path, x, model.train())
    assert why.cause == "train mode" and "Sequential is in train mode" in why.remedy


@pytest.mark.slow
def test_expected_outputs_are_enough_for_a_cause_outside_the_layers(tmp_path):
    model, x = Pictures(), pictures()
    path = export(model, x, tmp_path / "m.onnx")
    causes = [
        explain(path, x, None, expected=[want.detach()]).cause
        for want in (model(x).softmax(-1), model(x / 255), stale(model, "body")(x))
    ]
    assert causes == ["postprocessing", "preprocessing", "unknown"]


@pytest.mark.slow
def test_faults_show_through_another_tools_quantisation(tmp_path):
    model, x = Pictures(), torch.rand(16, 3, 12, 14)

    def explained(other):
        path = quantise_static(export(other, x, tmp_path / "m.onnx"), tmp_path / "int8.onnx", [x])
        return found(wb.explain(path, x, "onnxruntime", reference=model, device="cpu"))

    assert explained(model) == []
    assert explained(Around(model, after=nn.Sigmoid())) == ["postprocessing"]
    assert explained(stale(model, "body")) == [("different weights", "body")]


@pytest.mark.hub
@pytest.mark.slow
def test_a_published_encoder_lacks_the_pooling_of_its_original():
    try:
        original, file = wb.load("hf://sentence-transformers/all-MiniLM-L6-v2"), "hf://Xenova/all-MiniLM-L6-v2"
    except wb.Unavailable as reason:
        pytest.skip(str(reason))
    texts = (ROOT / "data/sentences.txt").read_text().splitlines()
    why = explain(file, wb.inputs.text(texts[:4], original), original)
    assert found(why) == ["postprocessing"]
    assert "masked mean pooling and normalising to unit length" in why.remedy

    settings = {"reference": original, "task": "embedding", "backends": ["onnxruntime"], "device": "cpu"}
    [plain], [quantised] = (
        wb.compare(source, wb.inputs.text(texts, original), precisions=["as_is"], timing=False, **settings)
        for source in (file, f"{file}/onnx/model_quantized.onnx")
    )
    assert plain.status == "agrees" and plain.metrics["cosine"].value > 0.99999
    assert 0.8 < quantised.metrics["recall_at_10"].value < 1
