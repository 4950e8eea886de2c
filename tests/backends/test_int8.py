"""What is quantised, what is left in fp32, and calibration."""

import json

import onnx
import pytest
import torch
from models import attention, convnet, mlp, one, onnx_chain
from onnx import TensorProto, helper, numpy_helper
from torch import nn
from torch.nn.utils import prune

import workbench as wb

INT8 = ["int8", "int8_calib"]


@pytest.mark.parametrize("lengths", [[5], [5, 7]])
@pytest.mark.parametrize("backend", ["eager", "onnxruntime", "openvino"])
def test_linear_layers_over_a_sequence_really_run_in_int8(backend, lengths):
    x, *more = (torch.randn(2, length, 16) for length in lengths)
    twice = nn.Linear(16, 16)
    result = one(nn.Sequential(twice, nn.Tanh(), twice, mlp()).eval(), x, backend, "int8_calib", more_inputs=more)
    assert (result.status, result.ran_as.quantised_share) == ("agrees", 1), result


@pytest.mark.parametrize("backend", ["onnxruntime", "openvino"])
def test_a_transposed_convolution_counts_as_left_in_fp32(backend):
    model = nn.Sequential(nn.Conv2d(8, 8, 3), nn.Tanh(), nn.ConvTranspose2d(8, 8, 2, 2)).eval()
    assert one(model, torch.randn(1, 8, 8, 8), backend, "int8_calib").ran_as.quantised_share == 0.5


@pytest.mark.parametrize("backend", ["onnxruntime", "openvino"])
def test_fused_attention_counts_as_left_in_fp32(backend):
    class Block(nn.Linear):
        def forward(self, x):
            return attention(super().forward(x))

    result = one(Block(16, 16).eval(), torch.randn(2, 4, 32, 16), backend, "int8_calib")
    assert result.ran_as.quantised_share == pytest.approx(1 / 3)


def test_dynamic_int8_uses_every_level_whatever_the_processor():
    layer = nn.Linear(256, 1, bias=False).eval()
    layer.weight.data = torch.arange(256.0)[None]  # symmetric levels would be two apart
    result = one(layer, torch.eye(256), precision="int8")
    assert result.ran_as.quantised_share == 1 and result.max_error < 1e-3, result


@pytest.mark.parametrize(("backend", "precision"), [("compile", "int8"), ("aoti", "int8"), ("compile", "int8_calib")])
@pytest.mark.slow
def test_inductor_runs_int8(backend, precision):
    result = one(mlp(), torch.randn(2, 16, 16), backend, precision)
    assert result.status == "agrees" and result.ran_as.quantised_share == 1, result


@pytest.mark.parametrize("method", ["minmax", "entropy", "percentile"])
def test_a_saved_calibration_serves_other_batch_sizes_and_backends(method, tmp_path):
    model = convnet()
    path = wb.calibrate(model, [torch.randn(8, 3, 16, 16) for _ in range(3)], method=method).save(tmp_path / "c.json")
    assert json.loads(path.read_text())["version"] == 2
    x, other = torch.randn(2, 3, 16, 16), torch.randn(5, 3, 16, 16)
    for backend in ("eager", "onnxruntime", "openvino"):
        result = one(model, x, backend, "int8_calib", calibration=path, more_inputs=[other])
        assert result.status == "agrees" and result.ran_as.quantised_share >= 0.5, result


@pytest.mark.parametrize("backend", ["eager", "onnxruntime"])
@pytest.mark.parametrize("lowest", [0, -55, -255])
def test_calibrated_activations_use_every_level(backend, lowest):
    layer = nn.Linear(16, 16, bias=False).eval()
    layer.weight.data = torch.eye(16)
    x = lowest + torch.arange(256.0).view(16, 16)
    result = one(layer, x, backend, "int8_calib", calibration=[x.flip(1)])
    assert result.status == "agrees" and result.ran_as.quantised_share == 1, result
    assert result.outputs.round(decimals=2).unique().numel() == 256


def test_a_calibration_needs_its_own_export_only_for_shapes_that_the_engine_refuses(tmp_path, monkeypatch):
    def files_made(rows):
        monkeypatch.setenv("WORKBENCH_CACHE", str(cache := tmp_path / str(rows)))
        settings = {"more_inputs": [torch.randn(2, 7, 16)], "calibration": [3 * torch.randn(rows, 6, 16)]}
        result = one(mlp(), torch.randn(2, 5, 16), "onnxruntime", "int8_calib", **settings)
        assert result.ran_as.quantised_share == 1, result
        return len(list(cache.rglob("model.onnx")))

    assert files_made(rows=3) == files_made(rows=2) + 1


def test_a_calibration_is_really_used():
    model, x = mlp(), torch.randn(8, 16)
    assert one(model, x, precision="int8_calib", calibration=wb.calibrate(model, [x / 100])).status == "differs"
    assert one(model, x, precision="int8_calib").status == "agrees"
    foreign = one(convnet(), torch.randn(2, 3, 16, 16), precision="int8_calib", calibration=wb.calibrate(model, [x]))
    assert foreign.status == "failed" and "another model" in foreign.reason


def test_histogram_calibrators_ignore_an_outlier(tmp_path):
    batch = torch.randn(8000, 32)
    batch[0, 0] = 500
    path = onnx_chain(tmp_path / "chain.onnx", layers=1)
    peaks = {
        m: wb.calibrate(path, [batch], method=m).tables["onnx"]["matmul0/MatMul 0/input 0"][1]
        for m in ("minmax", "entropy", "percentile")
    }
    assert peaks["minmax"] == 500 and peaks["entropy"] < 50 and peaks["percentile"] < 10


def test_a_bias_that_masks_a_logit_is_not_quantised():
    model = mlp()
    model[2].bias.data[0] = -torch.inf
    assert one(model, torch.randn(2, 4, 16), "openvino", "int8_calib").status == "agrees"


@pytest.mark.parametrize("precision", INT8)
def test_a_torch_int8_layer_takes_any_rank_and_no_rows_and_a_keyword(precision):
    class Gated(nn.Module):
        def __init__(self):
            super().__init__()
            self.shared, self.expert = nn.Linear(16, 16), nn.Linear(16, 16)

        def forward(self, x):
            y, chosen = self.shared(input=x), x[..., 0] > 0
            y[chosen] += self.expert(x[chosen])
            return y + self.shared(x[0, 0])

    x = torch.randn(2, 5, 16)
    result = one(Gated().eval(), x, "eager", precision, more_inputs=[-x.abs()], calibration=[torch.randn(64, 5, 16)])
    assert (result.status, result.ran_as.quantised_share) == ("agrees", 1), result


def test_a_pruned_layer_stays_in_fp32():
    model = mlp()
    prune.l1_unstructured(model[0], "weight", 0.3)
    result = one(model, torch.randn(8, 16), "eager", "int8")
    assert (result.status, result.ran_as.quantised_share) == ("agrees", 0.5), result


class Tied(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.layer, self.function = nn.Linear(16, 16), function

    def forward(self, x):
        return self.function(self.layer(x), self.layer.weight)


@pytest.mark.parametrize("backend", ["eager", "onnxruntime"])
@pytest.mark.parametrize("function", [torch.matmul, nn.functional.linear], ids=["matmul", "linear"])
def test_a_weight_may_also_be_read_directly(backend, function):
    x = torch.randn(8, 16)
    for precision in INT8:
        result = one(Tied(function).eval(), x, backend, precision, min_sqnr_db=35, calibration=[x.flip(1), 1.01 * x])
        assert result.status == "agrees" and result.ran_as.quantised_share >= 0.5, result


@pytest.mark.parametrize("backend", ["eager", "onnxruntime"])
def test_an_embedding_that_is_tied_to_a_quantised_layer_stays_exact(backend):
    model, x = Tied(lambda y, weight: (y, weight[(y < 1e3).long()])).eval(), torch.randn(2, 16)
    result = one(model, x, backend, "int8_calib")
    assert result.ran_as.quantised_share == 1 and torch.equal(result.outputs[1], model(x)[1])


def test_a_saved_int8_program_holds_no_fp32_weights(tmp_path):
    model = nn.Linear(1024, 1024).eval()
    path = wb.build(model, torch.randn(2, 1024), "eager", "int8", device="cpu").save(tmp_path / "int8.pt2")
    assert path.stat().st_size < model.weight.nbytes / 3


@pytest.mark.parametrize(
    ("backend", "shape", "product"),
    [
        ("eager", (1, 1), None),
        ("onnxruntime", (16,), torch.matmul),
        ("onnxruntime", (3, 16, 4), torch.matmul),
        ("onnxruntime", (16, 4), lambda x, weight: torch.addmm(weight[0], x, weight, beta=0.5, alpha=2)),
    ],
    ids=["one input", "vector", "stack", "scaled"],
)
def test_a_product_that_the_quantiser_gets_wrong_stays_in_fp32(backend, shape, product):
    weight, x = torch.randn(shape), torch.randn(8, 16 if product else 1)
    model = (lambda x: product(x, weight)) if product else nn.Linear(*shape).eval()
    for precision in INT8:
        result = one(model, x, backend, precision, min_sqnr_db=100)
        assert (result.status, result.code) == ("unsupported", "precision_not_run"), result
        assert result.sqnr_db > 100


@pytest.mark.parametrize("precision", ["int8", "int8_weights"])
def test_layers_inside_a_branch_are_quantised(tmp_path, precision):
    def rows(name):
        return helper.make_tensor_value_info(name, TensorProto.FLOAT, ["n", 64])

    def branch(name):
        product = helper.make_node("MatMul", ["x", "weight"], [name])
        return helper.make_graph([product], name, [], [rows(name)])

    choice = helper.make_node("If", ["flag"], ["y"], then_branch=branch("later"), else_branch=branch("first"))
    inputs = [rows("x"), helper.make_tensor_value_info("flag", TensorProto.BOOL, [1])]
    weight = numpy_helper.from_array(torch.randn(64, 64).numpy(), "weight")
    graph = helper.make_graph([choice], "merged", inputs, [rows("y")], [weight])
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9), tmp_path / "if.onnx")
    calls = [{"x": torch.randn(4, 64), "flag": torch.tensor([flag])} for flag in (False, True)]
    result = one(tmp_path / "if.onnx", calls[0], precision=precision, more_inputs=calls[1:])
    assert (result.status, result.ran_as.quantised_share) == ("agrees", 1), result
    assert result.sqnr_db < 60


@pytest.mark.parametrize("precision", INT8)
def test_the_default_weights_cannot_saturate_on_a_cpu_without_vnni(tmp_path, precision):
    """Such a CPU adds two products of an unsigned activation and a signed weight in 16 bits."""

    def can_saturate(path, **settings):
        engine = wb.build(mlp(), torch.randn(8, 16), "onnxruntime", precision, device="cpu", **settings)
        weights = [numpy_helper.to_array(x) for x in onnx.load(engine.save(path)).graph.initializer]
        return any(2 * 255 * abs(x.astype(int)).max() >= 2**15 for x in weights if x.dtype == "int8" and x.ndim == 2)

    assert not can_saturate(tmp_path / "default.onnx")
    with pytest.warns(UserWarning, match="VNNI"):
        assert can_saturate(tmp_path / "fast.onnx", options={"portable_int8": False})


def test_masked_attention_at_fp32_is_not_said_to_run_in_int8(tmp_path):
    class Attention(nn.Linear):
        def forward(self, x):
            q, k, v = super().forward(x).view(x.shape[0], x.shape[1], 3, 2, 16).permute(2, 0, 3, 1, 4)
            places = torch.arange(x.shape[1])
            return torch.where(places[:, None] >= places, q @ k.transpose(-1, -2) / 4, -1e4).softmax(-1) @ v

    x, file = torch.randn(2, 6, 32), tmp_path / "attention.onnx"
    axes = {"x": {0: "n", 1: "length"}}
    torch.onnx.export(Attention(32, 96).eval(), (x,), file, dynamo=False, input_names=["x"], dynamic_axes=axes)
    result = one(file, x, "openvino")
    assert (result.label, result.ran_as.quantised_share) == ("agrees", 0)
