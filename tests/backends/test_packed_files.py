"""Every backend packs the same rounded numbers, which are read back here from the files that it saves."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from models import one, onnx_chain, onnx_file
from onnx import helper
from torch import nn

import workbench as wb
from workbench.backends.onnx_conversion.rounded_uses import weights_of
from workbench.loaders import load
from workbench.recipes.plan import Plan

SUFFIXES = {"eager": ".pt2", "onnxruntime": ".onnx", "openvino": ".xml"}
ONNX_BACKENDS = ["onnxruntime", "openvino"]
LAYERS = {"table": "int4_weights", "narrow": "int8_weights"}


class EveryKind(nn.Module):
    """Each layer has its own input and output, so that unit vectors read its weight out of any engine."""

    def __init__(self):
        super().__init__()
        self.linear, self.narrow = nn.Linear(64, 48, bias=False), nn.Linear(40, 24, bias=False)
        self.conv, self.norm = nn.Conv2d(8, 16, 2, bias=False), nn.BatchNorm2d(16)
        self.table, self.tied, self.head = nn.Embedding(50, 96), nn.Embedding(50, 40), nn.Linear(40, 50, bias=False)
        self.head.weight = self.tied.weight
        nn.init.normal_(self.norm.weight)

    def forward(self, rows, narrow_rows, pictures, ids):
        return {
            "linear": self.linear(rows),
            "narrow": self.narrow(narrow_rows),
            "conv": self.norm(self.conv(pictures)).flatten(1),
            "table": self.table(ids),
            "tied": self.tied(ids),
            "head": self.head(narrow_rows),
        }


def unit_vectors():
    pictures = torch.eye(64, 32).reshape(64, 8, 2, 2)
    return {"rows": torch.eye(64), "narrow_rows": torch.eye(64, 40), "pictures": pictures, "ids": torch.arange(64) % 50}


def correlated(seed):
    """GPTQ only moves a weight if its inputs are correlated."""
    generator, batch = torch.Generator().manual_seed(seed), unit_vectors()
    for name in ("rows", "narrow_rows", "pictures"):
        batch[name] = torch.randn(batch[name].shape, generator=generator).cumsum(1)
    return batch


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    return EveryKind().eval()


def saved(model, backend, recipe, folder, **settings):
    engine = wb.build(model, unit_vectors(), backend, recipe, device="cpu", **settings)
    return engine.save(folder / f"model{SUFFIXES[backend]}")


def expected_weights(model, recipe, calibration):
    """Return what the model gives for the unit vectors with the rounded weights, in fp32."""
    rounded = weights_of(Plan(load(model), [unit_vectors()], recipe, calibration=calibration))
    copy = EveryKind().eval()
    copy.load_state_dict(model.state_dict())
    for layer in rounded.formats:
        weight = copy.get_submodule(layer.name).weight
        weight.data = rounded.of(layer).values().reshape(weight.shape)
    with torch.no_grad():
        return copy(**unit_vectors())


@pytest.mark.parametrize("method", ["nearest", "gptq"])
@pytest.mark.parametrize("backend", SUFFIXES)
def test_a_saved_file_holds_the_rounded_weights(model, backend, method, tmp_path):
    recipe = wb.Recipe("int4_weights", LAYERS, method)
    calibration = [correlated(1), correlated(2)] if method == "gptq" else None
    path = saved(model, backend, recipe, tmp_path, calibration=calibration)
    engine = wb.load_engine(path, device="cpu")
    torch.testing.assert_close(
        engine(**unit_vectors()), expected_weights(model, recipe, calibration), atol=1e-6, rtol=1e-5
    )
    assert load(path).holds == "int4_weights"
    if backend in ONNX_BACKENDS:
        assert engine.ran_as.weights == "73.9% in int4, 26.1% in int8"


def test_a_tied_table_is_stored_once_and_the_size_is_the_files(tmp_path):
    table, head = nn.Embedding(2000, 64), nn.Linear(64, 2000, bias=False)
    head.weight = table.weight
    given = nn.Sequential(table, head).eval(), torch.arange(6)
    for backend in ONNX_BACKENDS:
        engine = wb.build(*given, backend, "int8_weights", device="cpu")
        path = engine.save(tmp_path / f"model{SUFFIXES[backend]}")
        size = sum(x.stat().st_size for x in (path, path.with_suffix(".bin")) if x.exists())
        assert 2000 * 66 < size < 2000 * 72 and engine.weight_bytes() == pytest.approx(size, abs=100)
        assert engine.ran_as.weights == "100.0% in int8" and load(path).holds == "int8_weights"


@pytest.mark.parametrize("level", ["ORT_DISABLE_ALL", "ORT_ENABLE_BASIC", "ORT_ENABLE_ALL"])
def test_the_file_is_right_in_plain_onnx_runtime_at_any_level_of_optimisation(model, level, tmp_path):
    """MatMulNBits gives zeros if only its codes are constants, as they would be behind a cast of the scales."""
    recipe, options = wb.Recipe("int4_weights", LAYERS), onnxruntime.SessionOptions()
    options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, level)
    path = saved(model, "onnxruntime", recipe, tmp_path)
    onnx.checker.check_model(path, full_check=True)
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    outputs = session.run(None, {name: x.numpy() for name, x in unit_vectors().items()})
    for got, want in zip(outputs, expected_weights(model, recipe, None).values(), strict=True):
        np.testing.assert_allclose(got, want, atol=1e-6, rtol=1e-5)


def test_openvino_runs_the_file_that_was_packed_for_onnx_runtime(model, tmp_path):
    recipe = wb.Recipe("int4_weights", LAYERS)
    path = saved(model, "onnxruntime", recipe, tmp_path)
    outputs = wb.build(path, unit_vectors(), "openvino", "as_is", device="cpu")(**unit_vectors())
    torch.testing.assert_close(outputs, expected_weights(model, recipe, None), atol=1e-6, rtol=1e-5)


@pytest.mark.parametrize("precision", ["int8_weights", "int4_weights"])
@pytest.mark.parametrize(
    ("layer", "x"),
    [(nn.Conv1d(16, 4, 2), torch.ones(2, 16, 5)), (nn.Embedding(9, 32), torch.arange(3))],
    ids=["convolution", "lookup"],
)
def test_a_file_without_products_is_recognised_for_what_it_holds(layer, x, precision, tmp_path):
    engine = wb.build(
        nn.Sequential(layer).eval(), x, "onnxruntime", wb.Recipe(precision, {"0": precision}), device="cpu"
    )
    file = load(engine.save(tmp_path / "model.onnx"))
    assert file.holds == precision and not file.has_halves
    assert engine.ran_as.weights == f"100.0% in {precision[:4]}"


def test_an_onnx_file_is_fitted_like_the_model_that_it_came_from(model, tmp_path):
    recipe, calibration = wb.Recipe("int4_weights", LAYERS, "gptq"), [correlated(1), correlated(2)]
    file = saved(model, "onnxruntime", "fp32", tmp_path)
    want = expected_weights(model, recipe, calibration)
    for backend in ONNX_BACKENDS:
        got = wb.build(file, unit_vectors(), backend, recipe, calibration=calibration, device="cpu")(**unit_vectors())
        for name in ("linear", "narrow", "table", "tied", "head"):
            torch.testing.assert_close(got[name], want[name], atol=1e-6, rtol=1e-5)
    layers = weights_of(Plan(load(file), [unit_vectors()], recipe)).source.layers
    assert {x.name: x.role for x in layers} == {
        "linear": "linear",
        "narrow": "linear",
        "conv": "convolution",
        "table": "embedding",
        "tied": "head",
    }


@pytest.mark.parametrize("padding", [{"pads": [1, 0, 1, 2]}, {"auto_pad": "SAME_LOWER"}])
def test_gptq_brings_the_convolution_of_a_file_closer(padding, tmp_path):
    torch.manual_seed(0)
    node = helper.make_node("Conv", ["x", "w"], ["y"], "conv", strides=[2, 1], **padding)
    file = onnx_file(tmp_path / "conv.onnx", [node], {"x": [8, 8, 9, 9]}, {"y": None}, {"w": torch.randn(6, 8, 2, 2)})
    calibration, x = (torch.randn(8, 8, 9, 9).cumsum(1).cumsum(2) for _ in range(2))
    want, errors = wb.load_engine(file, device="cpu")(x), {}
    for method in ("nearest", "gptq"):
        recipe = wb.Recipe("int4_weights", method=method)
        engine = wb.build(file, calibration, "onnxruntime", recipe, device="cpu")
        errors[method] = (engine(x) - want).norm()
    assert errors["gptq"] < 0.7 * errors["nearest"]


def test_a_saved_recipe_builds_the_same_weights_again(model, tmp_path, monkeypatch):
    recipe, contents = wb.Recipe("int4_weights", LAYERS, "gptq"), []
    file = saved(model, "onnxruntime", "fp32", tmp_path)
    for number, given in enumerate([recipe, recipe.save(tmp_path / "recipe.json")]):
        monkeypatch.setenv("WORKBENCH_CACHE", str(tmp_path / f"cache{number}"))
        engine = wb.build(file, unit_vectors(), "onnxruntime", given, calibration=[correlated(1)], device="cpu")
        assert not engine.plan.log.from_cache
        contents.append(list(onnx.load(engine.save(tmp_path / f"{number}.onnx")).graph.initializer))
    assert contents[0] == contents[1]


@pytest.mark.parametrize("precision", ["int4_weights", "int8", "fp16"])
def test_a_name_that_is_no_layer_of_a_file_is_refused(precision, tmp_path):
    recipe = wb.Recipe(precision, {"matmul9": "fp32"})
    with pytest.raises(wb.WorkbenchError, match="'matmul9', which is no layer of chain.onnx.*matmul0"):
        wb.build(onnx_chain(tmp_path / "chain.onnx"), torch.randn(4, 32), "onnxruntime", recipe, device="cpu")


@pytest.mark.parametrize("precision", ["int4_weights", "int8"])
def test_explain_runs_pieces_of_a_file_that_lack_the_layers_of_the_recipe(precision, tmp_path):
    given = onnx_chain(tmp_path / "chain.onnx"), torch.randn(4, 32), "onnxruntime"
    why = wb.explain(*given, wb.Recipe(precision, {"matmul0": "fp32"}), min_sqnr_db=60, device="cpu")
    assert "no layer of" not in str(why) and why.culprit in ("matmul1", "matmul2", "matmul3"), why


def test_a_product_inside_a_branch_is_packed(tmp_path):
    def branch(name):
        result = helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [4, 64])
        return helper.make_graph([helper.make_node("MatMul", ["x", "w"], [name])], name, [], [result])

    nodes = [
        helper.make_node("ReduceMax", ["x"], ["largest"], keepdims=0),
        helper.make_node("Cast", ["largest"], ["any"], to=onnx.TensorProto.BOOL),
        helper.make_node("If", ["any"], ["y"], then_branch=branch("one"), else_branch=branch("other")),
    ]
    file = onnx_file(tmp_path / "branch.onnx", nodes, {"x": [4, 64]}, {"y": [4, 64]}, {"w": torch.randn(64, 64)})
    result = one(file, torch.randn(4, 64), "onnxruntime", "int8_weights")
    assert result.status == "agrees" and result.ran_as.weights == "100.0% in int8" and result.sqnr_db < 50, result


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", [wb.Recipe("int8_weights"), wb.Recipe("int4_weights", LAYERS)])
def test_the_cuda_provider_runs_the_same_weights(model, recipe):
    engine = wb.build(model, unit_vectors(), "onnxruntime", recipe, device="cuda")
    want = expected_weights(model, recipe, None)
    torch.testing.assert_close(engine(**unit_vectors()), want, atol=2e-3, rtol=2e-3, check_device=False)
    assert (engine.ran_as.device, engine.ran_as.quantised_share) == ("cuda", 1)
    assert "another provider" not in engine.ran_as.caveat


class Copies(nn.Module):
    """Its attention layers start as copies of each other, and `mixer` belongs to no layer."""

    def __init__(self):
        super().__init__()
        self.first, self.second = (nn.MultiheadAttention(64, 2, batch_first=True) for _ in range(2))
        self.second.load_state_dict(self.first.state_dict())
        self.mixer = nn.Parameter(torch.randn(64, 32))

    def forward(self, x, memory):
        x = self.first(x, x, x, need_weights=False)[0]
        return self.second(x, memory, memory, need_weights=False)[0] @ self.mixer


@pytest.mark.parametrize("backend", ONNX_BACKENDS)
def test_weights_are_found_when_they_are_copies_or_slices_or_in_no_layer(backend):
    torch.manual_seed(0)
    given = Copies().eval(), (torch.randn(2, 5, 64), torch.randn(2, 7, 64)), backend
    engine = wb.build(*given, wb.Recipe("int4_weights", {"second": "int8_weights"}), device="cpu")
    assert engine.ran_as.weights == "52.9% in int4, 47.1% in int8"


@pytest.mark.parametrize("backend", ONNX_BACKENDS)
def test_a_profile_names_the_packed_layers(model, backend):
    found = wb.profile(model, unit_vectors(), backend, wb.Recipe("int4_weights", LAYERS), device="cpu")
    named = {name for row in found.rows for name in row.layers if not name.startswith("(")}
    assert named == {"linear", "narrow", "conv", "norm", "table", "tied", "head"}, found


@pytest.mark.parametrize("backend", ONNX_BACKENDS)
def test_a_recipe_takes_the_names_in_the_profile_of_a_file(backend, tmp_path):
    given = onnx_chain(tmp_path / "chain.onnx"), torch.randn(4, 32), backend
    found = wb.profile(*given, "int4_weights", device="cpu")
    products = sorted(name for row in found.rows for name in row.layers if name.startswith("matmul"))
    assert products == ["matmul0", "matmul1", "matmul2", "matmul3"], found
    engine = wb.build(*given, wb.Recipe("int4_weights", {products[2]: "int8_weights"}), device="cpu")
    assert engine.ran_as.weights == "75.0% in int4, 25.0% in int8"
