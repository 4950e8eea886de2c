import math
import subprocess
import sys
from collections import OrderedDict

import onnx
import pytest
import torch
from models import CASES, case, mlp, onnx_chain
from torch import nn

import workbench as wb
from workbench.core.torch_compat import jit_trace

CAUSES = {
    "bf16_positions_collide": "lost precision",
    "buffer_state_lost": "lost state",
    "dropout_survives_eval": "random layer",
    "fp16_norm_overflow": "overflow",
    "fused_transpose_matvec": "runtime fusion",
    "int8_activation_outlier": "outlier",
    "log_epsilon_dropped": "exporter optimiser",
    "nan_swallowed_by_max": "wrong translation",
    "scatter_mean_duplicates": "wrong translation",
    "topk_ties": "ties",
    "trace_baked_branch": "frozen by tracing",
    "train_mode_batchnorm": "train mode",
}


def explain(*arguments, **settings):
    return wb.explain(*arguments, device="cpu", **settings)


def chain(**layers):
    return nn.Sequential(OrderedDict(layers)).eval()


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Around(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner, self.after = inner, nn.LeakyReLU(0.9)

    def forward(self, *inputs):
        output = self.inner(*inputs)
        return self.after(output) if isinstance(output, torch.Tensor) else output


@pytest.mark.parametrize("name", CASES)
def test_each_case_nested_three_levels_deep(name):
    model, inputs, more, expect = case(name)
    nested = Around(Around(Around(model))).train(model.training)
    why = explain(nested, inputs, expect["backend"], expect["precision"], more_inputs=more)
    assert (why.culprit, why.cause) == (
        expect["culprit"] and f"inner.inner.inner.{expect['culprit']}",
        CAUSES.get(name),
    )
    assert why.plot().data
    if why.culprit:
        assert f"{name}.py:" in why.source and why.operator and "No remedy" not in why.remedy
        assert why.culprit in set(why.to_frame()["layer"])


@pytest.mark.latest
@pytest.mark.parametrize("name", ["fp16_norm_overflow", "log_epsilon_dropped", "trace_baked_branch"])
@pytest.mark.slow
def test_a_reproducer_shows_the_fault_without_the_workbench(name, tmp_path):
    model, inputs, more, expect = case(name)
    why = explain(model, inputs, expect["backend"], expect["precision"], more_inputs=more)
    assert why.culprit == expect["culprit"]
    script = why.save_reproducer(tmp_path / "bug") / "reproduce.py"
    blocked = f"import runpy, sys; sys.modules['workbench'] = None; runpy.run_path({str(script)!r})"
    done = subprocess.run([sys.executable, "-c", blocked], capture_output=True, text=True)
    assert done.returncode == 1 and "differ from the reference" in done.stdout, done.stderr


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x):
        return self.second((self.first(x) + 4096) - 4096)


def test_a_fault_in_a_parents_own_forward():
    why = explain(chain(stem=nn.Linear(8, 8), block=Block()), torch.randn(4, 8), "eager", "fp16")
    assert (why.culprit, why.cause) == ("block", "lost precision") and "4096" in repr(why)
    assert explain(Block().eval(), torch.randn(4, 8), "eager", "fp16").culprit == "(model)"


def test_a_fault_that_needs_two_layers_fused():
    class MatVec(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.rand(12))

        def forward(self, x):
            return x @ self.weight

    model = chain(encode=nn.Linear(6, 8), act=nn.Tanh(), flip=Apply(torch.t), pool=MatVec(), head=nn.Linear(8, 3))
    why = explain(model, torch.randn(12, 6), "onnxruntime", "fp32")
    assert (why.culprit, why.cause, why.involved) == ("pool", "runtime fusion", ["flip (aten.t)", "pool (aten.matmul)"])


def test_a_large_error_that_does_no_harm_is_not_the_culprit():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.noise, self.grow = Apply(lambda x: (x * 1e-3 + 1) - 1), Apply(lambda x: (x * 20).exp().log())

        def forward(self, x):
            return self.noise(x) + self.grow(x)

    why = explain(Net().eval(), torch.rand(16), "eager", "fp16")
    assert (why.culprit, why.operator, why.cause) == ("grow", "aten.exp", "overflow")


def test_a_mask_constant_that_half_precision_refuses():
    model = chain(a=nn.Linear(8, 8), mask=Apply(lambda x: x.masked_fill(x < 0, -1e9).softmax(-1)), b=nn.Linear(8, 3))
    why = explain(model, x := torch.randn(4, 8), "eager", "fp16")
    assert (why.result.status, why.culprit, why.cause) == ("failed", "mask", "overflow") and "Keep mask" in why.remedy
    fix = wb.repair(model, x, "eager", "fp16", device="cpu", timing=False)
    assert (fix.kept_in_fp32, fix.result.status) == (["mask"], "agrees")


@pytest.mark.slow
def test_a_module_that_takes_another_path_when_exported():
    two_faced = Apply(lambda x: (x.tanh() if torch.compiler.is_exporting() else x.sin()).exp() + 1)
    why = explain(chain(a=nn.Linear(8, 8), odd=two_faced, b=nn.Linear(8, 3)), torch.randn(4, 8), "onnxruntime")
    assert (why.culprit, why.cause) == ("odd", "export path")
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 1).eval()
    padded = {"src": torch.randn(2, 3, 8), "src_key_padding_mask": torch.tensor([[0, 0, 1], [0, 0, 0]]).bool()}
    why = explain(encoder, padded, "onnxruntime")
    assert (why.culprit, why.cause) == ("(model)", "export path")


def test_a_model_that_amplifies_its_own_rounding():
    model = chain(a=nn.Linear(64, 64), squash=nn.Tanh(), phase=Apply(lambda x: (x * 1e5).sin()))
    assert explain(model, torch.randn(16, 64), "onnxruntime").cause == "ill-conditioned"


def test_underflow():
    why = explain(
        chain(a=nn.Linear(4, 4), tiny=Apply(lambda x: x * 1e-9 * 1e4 * 1e4)), torch.randn(8, 4), "eager", "fp16"
    )
    assert (why.culprit, why.cause) == ("tiny", "underflow")


@pytest.mark.parametrize("backend", ["torchscript", "onnxruntime"])
def test_a_frozen_size(backend):
    model = chain(a=nn.Linear(4, 4), mean=Apply(lambda x: x.sum(0) / int(x.shape[0])), b=nn.Linear(4, 4))
    why = explain(model, torch.randn(2, 4), backend, "fp32", more_inputs=[torch.randn(6, 4)])
    assert (why.culprit, why.cause) == ("mean", "frozen by tracing")


def test_an_operator_that_cannot_be_exported():
    why = explain(
        chain(a=nn.Linear(4, 4), odd=Apply(lambda x: torch.special.bessel_j0(x + 1))), torch.randn(2, 4), "onnxruntime"
    )
    assert (why.result.status, why.culprit, why.cause) == (
        "unsupported",
        "odd",
        "cannot run",
    ) and "bessel" in why.operator


def test_a_calibration_that_is_too_narrow():
    x = torch.randn(16, 16)
    why = explain(mlp(), x, "onnxruntime", "int8_calib", calibration=[x / 20])
    assert (why.culprit, why.cause) == ("0", "calibration range")


def test_builds_do_not_grow_with_the_number_of_layers():
    layers = {f"layer{index}": nn.LeakyReLU(0.99) for index in range(128)} | {
        "layer77": Apply(lambda x: (x * 1e5) / 1e5)
    }
    why = explain(chain(**layers), torch.randn(4, 8), "eager", "fp16")
    assert why.culprit == "layer77" and why.builds <= 2 * math.log2(128)
    rows = why.to_frame().set_index("layer")
    assert rows.own_error["layer90"] < 1e-2 < rows.accumulated_error["layer90"]


def test_a_changed_onnx_file_against_the_intact_one(tmp_path):
    changed = onnx.load(onnx_chain(tmp_path / "changed.onnx", 8, scaled=5))
    why = explain(tmp_path / "changed.onnx", None, "onnxruntime", reference=onnx_chain(tmp_path / "intact.onnx", 8))
    assert (why.culprit, why.cause) == ("matmul5", "different weights") and why.plot().data
    assert (why.save_reproducer(tmp_path / "bug") / "piece.onnx").exists()
    changed.graph.node[3].op_type = "Softsign"
    why = explain(changed, None, "openvino", reference=tmp_path / "changed.onnx")
    assert (why.culprit, why.cause) == ("tanh1", "different operator")


def test_an_onnx_file_against_the_torch_model_that_it_came_from(tmp_path):
    model, x = chain(a=nn.Linear(8, 8), act=nn.GELU(), b=nn.Linear(8, 8), norm=nn.LayerNorm(8)), torch.randn(2, 5, 8)
    proto = onnx.load(wb.build(model, x, "onnxruntime", device="cpu").save(tmp_path / "model.onnx"))
    node = [node for node in proto.graph.node if node.op_type == "MatMul"][1]
    weight = next(tensor for tensor in proto.graph.initializer if tensor.name == node.input[1])
    weight.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(weight) * 1.05, weight.name))
    assert explain(proto, x, "onnxruntime", reference=model).culprit == "b"
    assert explain(tmp_path / "model.onnx", x, "onnxruntime", reference=model).culprit is None


@pytest.mark.parametrize(
    ("name", "operator"), [("fused_transpose_matvec", "MatMul"), ("int8_activation_outlier", "MatMul")]
)
def test_a_fault_in_an_onnx_file_is_named_by_its_node(name, operator, tmp_path):
    model, inputs, _, expect = case(name)
    path = wb.build(model, inputs, "onnxruntime", device="cpu").save(tmp_path / "model.onnx")
    why = explain(path, inputs, "onnxruntime", expect["precision"])
    node = next(node for node in onnx.load(path).graph.node if node.name == why.culprit)
    assert (node.op_type, why.cause) == (operator, CAUSES[name]) and f"model.{expect['culprit']}" in str(
        node.metadata_props
    )


def test_a_torchscript_file():
    model, inputs, _, _ = case("scatter_mean_duplicates")
    why = explain(jit_trace(model, inputs), inputs, "onnxruntime")
    assert (why.culprit, why.operator, why.cause) == ("pool", "aten.scatter_reduce", "wrong translation")


@pytest.mark.parametrize("traced", [False, True])
def test_repair_is_suggested_only_where_it_can_be_used(traced):
    model, x = mlp(), torch.randn(8, 16)
    why = explain(jit_trace(model, x) if traced else model, x, "torchscript", "bf16", tolerance=1e-5)
    assert why.cause == "lost precision" and ("wb.repair" in why.remedy) != traced, why


@pytest.mark.parametrize("wrap", [Apply, lambda function: function], ids=["in a layer", "in an operator"])
def test_a_layer_whose_memory_layout_is_relied_on_is_not_blamed(wrap):
    class Contiguous(wb.Backend):
        name = "contiguous"

        def build(self, plan):
            module = self.module(plan)
            return lambda *args: torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.contiguous, module(*args))

    class Viewer(nn.Module):
        def __init__(self):
            super().__init__()
            self.flip = wrap(lambda x: x.t().tanh())

        def forward(self, x):
            return (self.flip(x).t().view(-1) + 4096) - 4096

    wb.register_backend(Contiguous())
    why = explain(Viewer().eval(), torch.randn(4, 8), "contiguous", "fp16")
    assert (why.culprit, why.cause) == ("(model)", "lost precision") and why.operator in ("aten.add", "aten.sub"), why
    assert why.to_frame()["effect"].dropna().map(math.isfinite).all()


def test_a_runtime_that_crashes_on_one_piece_does_not_end_the_search():
    class Picky(wb.Backend):
        name = "picky"

        def build(self, plan):
            module = self.module(plan)
            if hasattr(module, "stem") and not isinstance(module, nn.Sequential):
                __import__("os").abort()
            return module

    wb.register_backend(Picky())
    model, x = chain(stem=nn.Linear(8, 8), block=Block(), head=nn.Linear(8, 8)), torch.randn(4, 8)
    assert explain(model, x, "picky", "fp16").culprit == "block"
    assert wb.repair(model, x, "picky", "fp16", device="cpu", timing=False, time_limit=300).kept_in_fp32 == ["block"]


def test_a_users_own_backend_and_a_crash():
    class Fragile(wb.Backend):
        name = "fragile"

        def build(self, plan):
            module = plan.model.module()
            if any(isinstance(layer, nn.Mish) for layer in module.modules()):
                __import__("os").abort()
            return module

    wb.register_backend(Fragile())
    why = explain(chain(a=nn.Linear(4, 4), b=nn.Mish(), c=nn.Linear(4, 4)), torch.randn(2, 4), "fragile")
    assert (why.result.status, why.culprit, why.cause) == ("failed", "b", "cannot run")
