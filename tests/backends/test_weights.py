import onnx
import pytest
import torch
import transformers
from models import one, onnx_chain
from torch import nn

import workbench as wb


def layers():
    return nn.Sequential(nn.Linear(96, 576), nn.GELU(), nn.Linear(576, 40), nn.GELU(), nn.Linear(40, 10)).eval()


@pytest.mark.parametrize("backend", ["eager", "onnxruntime", "openvino"])
def test_any_model_with_linear_layers_takes_4_bits_where_a_group_fits(backend, tmp_path):
    model, x = layers(), torch.randn(3, 5, 96)
    eight, four = (one(model, x, backend, precision) for precision in ("int8_weights", "int4_weights"))
    assert eight.label == four.label == "agrees" and eight.sqnr_db > 35 > four.sqnr_db, (eight, four)
    assert four.ran_as.weights == "99.5% in int4, 0.5% in int8" and four.size_mb < eight.size_mb < 0.12
    suffix = {"eager": ".pt2", "onnxruntime": ".onnx", "openvino": ".xml"}[backend]
    saved = wb.build(model, x, backend, "int4_weights", device="cpu").save(tmp_path / f"model{suffix}")
    assert torch.allclose(wb.load_engine(saved, device="cpu")(x), four.outputs, atol=1e-6)


@pytest.mark.parametrize("backend", ["eager", "onnxruntime"])
def test_the_share_counts_weights_and_not_layers(backend):
    model = nn.Sequential(nn.Conv2d(8, 32, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 8)).eval()
    result = one(model, torch.randn(2, 8, 6, 6), backend, wb.Recipe("int8_weights", {"0": "fp32"}))
    assert result.ran_as.quantised_share == pytest.approx(0.1) and result.label == "agrees (only 10% in int8)"


def test_an_onnx_file_is_quantised_and_repaired_at_8_bits(tmp_path):
    given = onnx_chain(tmp_path / "chain.onnx"), torch.randn(4, 32), "onnxruntime", "int4_weights"
    plain = one(*given)
    fix = wb.repair(*given, min_sqnr_db=plain.sqnr_db + 1, timing=False, device="cpu")
    assert fix.result.status == "agrees" and fix.raised_to_8_bits and "at 8 bits" in fix.summary, fix
    assert fix.result.ran_as.quantised_share == 1


class Siblings(nn.Module):
    def __init__(self):
        super().__init__()
        self.parts = nn.ModuleList(nn.Linear(64, width, bias=bias) for width, bias in [(64, 1), (24, 0), (8, 1)])

    def forward(self, x):
        x = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6)
        return [part(x) for part in self.parts]


@pytest.mark.parametrize("precision", ["int8_weights", "int4_weights"])
def test_layers_with_one_input_become_one_product_with_the_same_answers(precision, tmp_path):
    given, x = (Siblings().eval(), torch.randn(3, 5, 64), "onnxruntime", precision), torch.randn(3, 5, 64)
    merged, apart = (wb.build(*given, device="cpu", options={"runtime_optimiser": on}) for on in (True, False))
    torch.testing.assert_close(merged(x), apart(x), atol=1e-4, rtol=0)
    operators = [node.op_type for node in onnx.load(merged.save(tmp_path / "model.onnx")).graph.node]
    assert operators.count("MatMulNBits") == 1 and "Reciprocal" not in operators
    assert merged.ran_as.quantised_share == 1


def test_a_transformers_model_that_reads_its_weights_directly_takes_8_bit_weights():
    """WavLM hands the weights of its projections to torch's attention."""
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    sound = {"conv_dim": [16, 16], "conv_stride": [5, 4], "conv_kernel": [10, 4], "num_conv_pos_embeddings": 16}
    model = transformers.WavLMModel(transformers.WavLMConfig(**sizes, **sound)).eval()
    result = one(model, {"input_values": torch.randn(2, 800)}, "eager", "int8_weights")
    assert result.status == "agrees", result
