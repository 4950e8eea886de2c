"""Attention reaches the fused kernels, however the model wrote it, and gives the same results."""

from collections import Counter

import onnx
import pytest
import torch
from models import one
from torch import nn
from torch.nn.functional import scaled_dot_product_attention as attend

import workbench as wb
from workbench.backends.engines.profiling import KernelTime, has_unfused_attention
from workbench.backends.torch_conversion.torch_attention import make_fusable

LOWEST = torch.finfo(torch.float32).min
UNFUSED = {"fused_attention": False}


def weighted(scores, value):
    return scores.softmax(-1) @ value


WAYS = {
    "torch's own": lambda q, k, v, keep: attend(q, k, v, keep),
    "causal": lambda q, k, v, keep: attend(q, k, v, is_causal=True, scale=0.7),
    "filled in": lambda q, k, v, keep: weighted((q @ k.mT / 3).masked_fill(~keep, LOWEST), v),
    "added": lambda q, k, v, keep: weighted((q * 0.5) @ k.mT + q[..., :1] + ~keep * LOWEST, v),
    "without heads": lambda q, k, v, keep: attend(q[:, 0], k[:, 0], v[:, 0], keep[:, 0])[:, None],
}
NOT_ATTENTION = {
    "its weights are an output": lambda q, k, v, keep: (w := (q @ k.mT).softmax(-1)) @ v + w[..., :1],
    "a softmax over the queries": lambda q, k, v, keep: (q @ k.mT).softmax(2) @ v,
    "keys that a batch shares": lambda q, k, v, keep: weighted(q @ k[:1].mT, v),
    "scaled after its mask": lambda q, k, v, keep: weighted((q @ k.mT + keep * 3.0) * 0.1, v),
    "a mask that is not low enough": lambda q, k, v, keep: weighted((q @ k.mT).masked_fill(~keep, -2.0), v),
}


class Attending(nn.Module):
    def __init__(self, ways):
        super().__init__()
        self.ways, self.query, self.key, self.value = list(ways), *(nn.Linear(32, 32) for _ in range(3))
        self.eval()

    def forward(self, x, mask):
        q, k, v = (layer(x).unflatten(2, (4, 8)).transpose(1, 2) for layer in (self.query, self.key, self.value))
        return [way(q, k, v, mask[:, None, None] > 0).transpose(1, 2).flatten(2) for way in self.ways]


def padded(batch, tokens):
    """The first row hides everything, and the second a half."""
    mask = torch.ones(batch, tokens, dtype=torch.long)
    mask[0], mask[1, tokens // 2 :] = 0, 0
    return torch.randn(batch, tokens, 32), mask


def operators(engine, folder):
    return Counter(node.op_type for node in onnx.load(engine.save(folder / "model.onnx")).graph.node)


@pytest.mark.latest
def test_every_way_to_write_attention_is_fused_and_keeps_its_results(tmp_path):
    model, calls = Attending(WAYS.values()), [padded(3, 6), padded(4, 9)]
    engines = [wb.build(model, calls[0], x, "fp32", more_inputs=calls[1:]) for x in ("onnxruntime", "openvino")]
    found = operators(engines[0], tmp_path)
    assert (found["Attention"], found["Softmax"]) == (len(WAYS), 0)
    for engine in engines:
        for call in (*calls, padded(2, 17)):
            got, want = (dict(zip(WAYS, run(*call), strict=True)) for run in (engine, model))
            torch.testing.assert_close(got, want, atol=1e-5, rtol=1e-4)


def test_what_only_looks_like_attention_is_left_alone(tmp_path):
    model, call = Attending(NOT_ATTENTION.values()), padded(3, 6)
    engine = wb.build(model, call, "onnxruntime", "fp32")
    assert operators(engine, tmp_path)["Attention"] == 0
    torch.testing.assert_close(engine(*call), model(*call), atol=1e-5, rtol=1e-4)


def test_a_users_file_is_fused_only_when_it_is_converted(tmp_path):
    model, call = Attending([WAYS["causal"]]), padded(3, 6)
    path = wb.build(model, call, "onnxruntime", "fp32", options=UNFUSED).save(tmp_path / "theirs.onnx")
    assert operators(wb.build(path, call, "onnxruntime", "fp32"), tmp_path)["Attention"] == 0
    for precision in ("fp16", "int8", "int8_weights"):
        assert operators(wb.build(path, call, "onnxruntime", precision), tmp_path)["Attention"] == 1
    report = wb.compare(path, call, backends="onnxruntime", precisions=["fp16", "int8_weights"], timing=False)
    report.assert_agrees()


def test_a_profile_says_when_attention_ran_unfused():
    model, call = Attending([WAYS["causal"]]), padded(3, 6)
    profiles = [wb.profile(model, call, "onnxruntime", "fp32", options=options) for options in ({}, UNFUSED)]
    assert [any("Attention ran unfused" in note for note in x.notes) for x in profiles] == [False, True]


@pytest.mark.parametrize(
    ("kernels", "is_unfused"),
    [
        ("linear bmm triton_per_fused__safe_softmax_3 bmm linear", True),
        ("FullyConnected MatMul Eltwise Softmax MatMul", True),
        ("linear _scaled_dot_product_attention_math", True),
        ("MatMul Attention MatMul Softmax", False),
        ("MatMul Softmax TopK MatMul", False),
    ],
)
def test_a_classifier_or_a_router_is_not_unfused_attention(kernels, is_unfused):
    assert has_unfused_attention([KernelTime((), name, 1.0) for name in kernels.split()]) == is_unfused


def test_explain_blames_fused_attention():
    """A softmax of nothing but -inf is NaN, where the fused operator gives zeros."""
    model = Attending([lambda q, k, v, keep: weighted((q @ k.mT).masked_fill(~keep, -torch.inf), v).nan_to_num(5.0)])
    why = wb.explain(model, padded(3, 6), "onnxruntime", "fp32")
    assert why.cause == "fused attention" and "'fused_attention': False" in why.remedy


def positions(x):
    return torch.arange(x.shape[2], device=x.device)[None, None, :, None]


def with_a_hole(x):
    mask = torch.ones(x.shape[2], x.shape[2], dtype=torch.bool)
    mask[0][1:] = False
    return mask


@pytest.mark.parametrize("tracer", ["export", "dynamo"])
@pytest.mark.parametrize(
    ("make_mask", "is_dropped"),
    [
        (lambda x: (positions(x) + 0 >= 0).expand(-1, -1, -1, x.shape[2]), True),
        (lambda x: x.new_ones((), dtype=torch.bool) & (positions(x) >= 0), True),
        (lambda x: (positions(x) + -1 >= 0).expand(-1, -1, -1, x.shape[2]), False),
        (lambda x: (positions(x) >= 0) & (x[..., 0].unsqueeze(2) > 0), False),
        (with_a_hole, False),
    ],
)
def test_a_mask_is_dropped_only_if_it_never_hides_anything(tracer, make_mask, is_dropped):
    class Masked(nn.Module):
        def forward(self, x):
            return attend(x, x, x, attn_mask=make_mask(x))

    x, graphs = torch.randn(2, 2, 5, 8), []

    def rewritten(graph, _=None):
        make_fusable(graph)
        graphs.append(graph.graph)
        return graph

    if tracer == "export":
        program = torch.export.export(Masked(), (x,))
        rewritten(program.graph_module)
        got = program.module()(x)
    else:
        torch.compiler.reset()
        got = torch.compile(Masked(), backend=rewritten, fullgraph=True)(x)
    torch.testing.assert_close(got, Masked()(x))
    [call] = [node for node in graphs[0].nodes if "scaled_dot_product_attention" in str(node.target)]
    mask = call.kwargs.get("attn_mask") or next(iter(call.args[3:]), None)
    assert (mask is None) == is_dropped
    assert is_dropped or mask.meta.get("val", mask.meta.get("example_value")).stride(-1) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["compile", "aoti", "onnxruntime"])
def test_fused_attention_on_a_gpu(backend):
    ways = [WAYS[name] for name in ("torch's own", "causal", "without heads")]
    x, mask = padded(3, 16)
    mask[0] = 1  # In half precision, torch's own kernels do not agree on a row that hides everything.
    result = one(Attending(ways), (x, mask), backend, "fp16", device="cuda")
    assert (result.status, result.ran_as.caveat) in [("agrees", ""), ("agrees", "fp32 inside fused kernels")], result


@pytest.mark.gpu
def test_onnx_runtimes_cuda_kernel_keeps_the_results_for_a_row_that_hides_everything():
    result = one(Attending(WAYS.values()), padded(3, 16), "onnxruntime", "fp32", device="cuda")
    assert result.status == "agrees", result.reason
