"""A result agrees only if its precision ran, or if a simulation of it agrees too."""

import language
import numpy as np
import onnx
import onnx.reference
import pytest
import torch
from models import mlp, one
from onnx import TensorProto, helper, numpy_helper
from torch import nn

import workbench as wb
from workbench.backends.pytorch.torchscript import TorchScript
from workbench.core.recipe import Recipe
from workbench.recipes.plan import Plan

QUICK = {"device": "cpu", "timing": False}
RUNTIMES = ["onnxruntime", "openvino"]


class Norm(nn.Module):
    def forward(self, x):
        return x / torch.sqrt((x * x).mean(-1, keepdim=True) + 1e-6)


def loud_model():
    """The squares inside its norm are too large for fp16."""
    model = nn.Sequential(nn.Linear(32, 64), Norm(), nn.Linear(64, 8)).eval()
    model[0].weight.data *= 800
    return model, torch.randn(16, 32)


def half_norm_file(folder):
    nodes = [
        helper.make_node("Cast", ["x"], ["half"], to=TensorProto.FLOAT16),
        helper.make_node("Mul", ["half", "half"], ["squares"], name="square"),
        helper.make_node("ReduceMean", ["squares", "axis"], ["mean"], name="mean"),
        helper.make_node("Sqrt", ["mean"], ["size"], name="root"),
        helper.make_node("Div", ["half", "size"], ["unit"]),
        helper.make_node("Cast", ["unit"], ["y"], to=TensorProto.FLOAT),
    ]
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [4, 64]) for name in "xy")
    graph = helper.make_graph(nodes, "norm", [x], [y], [numpy_helper.from_array(np.array([-1]), "axis")])
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9), folder / "half.onnx")
    return folder / "half.onnx"


def in_declared_types(path, x):
    """ONNX's reference evaluator computes each node in its own type."""
    file = onnx.load(path)
    [given] = file.graph.input
    feed = {given.name: x.numpy().astype(helper.tensor_dtype_to_np_dtype(given.type.tensor_type.elem_type))}
    return onnx.reference.ReferenceEvaluator(file).run(None, feed)[0]


@pytest.mark.parametrize("backend", RUNTIMES)
def test_an_overflow_at_fp16_differs_whatever_the_cpu_computes_in(backend):
    assert one(*loud_model(), backend, "fp16").status == "differs"


@pytest.mark.parametrize("backend", RUNTIMES)
def test_a_healthy_model_agrees_at_fp16(backend):
    result = one(mlp(), torch.randn(8, 16), backend, "fp16")
    assert (result.status, result.ran_as.dtype) == ("agrees", "fp16"), result
    assert 50 < result.sqnr_db < 90


def test_an_overflow_in_a_later_batch_of_a_dataset_is_found():
    model, x = loud_model()
    loader = torch.utils.data.DataLoader(torch.cat([torch.randn(160, 32) / 800, x]), batch_size=16)
    assert one(model, loader, precision="fp16").status == "differs"


def test_a_suite_finds_the_check_that_overflows():
    checks = [wb.Check("loud", *loud_model()), wb.Check("quiet", mlp(), torch.randn(8, 16))]
    report = wb.compare_suite(checks, backends=["onnxruntime"], precision="fp16", device="cpu")
    assert [report[x.name, "onnxruntime"].status for x in checks] == ["differs", "agrees"]


@pytest.mark.parametrize("backend", RUNTIMES)
@pytest.mark.slow
def test_prompts_are_decoded_in_fp16(backend):
    """Its norms compute in fp32, so their squares may be too large for fp16, as those of real models are."""
    model = language.llama(tie_word_embeddings=False)
    model.model.embed_tokens.weight.data *= 10_000
    result = one(model, language.prompts(model), backend, "fp16")
    assert (result.status, result.ran_as.dtype) == ("agrees", "fp16"), result


@pytest.mark.parametrize("backend", RUNTIMES)
def test_the_overflow_is_explained(backend):
    why = wb.explain(*loud_model(), backend, "fp16", **QUICK)
    assert (why.culprit, why.cause) == ("1", "overflow"), why


def test_a_repaired_fp16_file_is_right_in_the_types_that_it_declares(tmp_path):
    model, x = loud_model()
    fix = wb.repair(model, x, "onnxruntime", "fp16", **QUICK)
    assert fix.result.kept_in_fp32 == ["1"]
    np.testing.assert_allclose(in_declared_types(fix.save(tmp_path / "mixed.onnx"), x), model(x).detach(), atol=0.02)


def test_a_build_that_overflows_is_not_bundled(tmp_path):
    engine = wb.build(*loud_model(), "onnxruntime", "fp16", device="cpu")
    with pytest.raises(wb.WorkbenchError, match="differs"):
        engine.save_bundle(tmp_path / "bundle")


@pytest.mark.parametrize("precision", ["as_is", "fp32"])
@pytest.mark.parametrize("backend", RUNTIMES)
def test_an_fp16_file_differs_only_where_it_overflows(tmp_path, backend, precision):
    file, x = half_norm_file(tmp_path), torch.randn(4, 64)
    settings = {"expected": [Norm()(x)], "tolerance": 0.01}
    assert one(file, x, backend, precision, **settings).status == "agrees"
    assert one(file, 300 * x, backend, precision, **settings).status == "differs"


@pytest.mark.parametrize("has_reference", [False, True])
def test_an_fp16_file_that_overflows_is_explained_and_repaired(tmp_path, has_reference):
    file, x = half_norm_file(tmp_path), 300 * torch.randn(4, 64)
    settings = QUICK | {"reference": Norm() if has_reference else None}
    why = wb.explain(file, x, "onnxruntime", **settings)
    assert (why.culprit, why.cause) == ("square", "overflow"), why
    fix = wb.repair(file, x, "onnxruntime", "fp16", **settings)
    assert sorted(fix.result.kept_in_fp32) == ["mean", "root", "square"], fix
    np.testing.assert_allclose(in_declared_types(fix.save(tmp_path / "mended.onnx"), x), Norm()(x), atol=0.01)


@pytest.mark.parametrize(
    ("backend", "precision"), [("eager", "int8"), ("eager", "int8_weights"), ("onnxruntime", "int8")]
)
def test_a_precision_in_which_nothing_ran_is_unsupported(backend, precision):
    result = one(nn.Sequential(nn.LayerNorm(8), nn.Tanh()).eval(), torch.randn(4, 8), backend, precision)
    assert (result.status, result.code) == ("unsupported", "precision_not_run"), result


def test_quantised_weights_that_the_model_never_uses_do_not_count():
    class SkipsItsLayer(nn.Sequential):
        def forward(self, x):
            return x @ x.T

    result = one(SkipsItsLayer(nn.Linear(32, 32)).eval(), torch.randn(4, 32), "eager", "int8_weights")
    assert (result.status, result.code) == ("unsupported", "precision_not_run"), result


def test_explain_does_not_search_where_nothing_ran():
    why = wb.explain(nn.LayerNorm(8).eval(), torch.randn(4, 8), "eager", "int8", **QUICK)
    assert why.culprit is None and "nothing ran in int8" in why.notes[0]


@pytest.mark.parametrize(("precision", "allowed"), [("fp32", False), ("tf32", True)])
def test_a_traced_convolution_allows_tf32_only_if_that_was_asked_for(precision, allowed):
    plan = Plan(wb.load(nn.Conv2d(2, 2, 1).eval()), [{"input": torch.randn(1, 2, 3, 3)}], Recipe(precision))
    graph = TorchScript().build(plan)._script.inlined_graph
    [convolution] = graph.findAllNodes("aten::_convolution")
    assert list(convolution.inputs())[-1].toIValue() is allowed
