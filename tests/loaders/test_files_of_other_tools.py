"""Another tool's file is held to the limits of what it contains, and nothing else is built from it unasked."""

import onnx
import pytest
import torch
from torch import nn

import workbench as wb
from workbench.backends.openvino.backend import runtime


def with_packed_weights(bits):
    def shrink(original):
        from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

        quantiser = MatMulNBitsQuantizer(onnx.load(original), bits=bits, block_size=32)
        quantiser.process()
        onnx.save(quantiser.model.model, small := original.with_name("small.onnx"))
        return small

    return shrink


def compressed_by_nncf(mode, **settings):
    def shrink(original):
        openvino = runtime()
        nncf = pytest.importorskip("nncf")
        model = openvino.Core().read_model(original)
        model = nncf.compress_weights(model, mode=nncf.CompressWeightsMode[mode], **settings)
        openvino.save_model(model, small := original.with_name("small.xml"))
        return small

    return shrink


def saved_by_openvino(original):
    """By default, OpenVINO stores the weights in fp16."""
    runtime().save_model(runtime().Core().read_model(original), small := original.with_name("small.xml"))
    return small


def exported(model, x, path):
    torch.onnx.export(model, (x,), path, dynamo=False)
    return path


def verdicts(file, x, reference):
    report = wb.compare(file, x, reference=reference, device="cpu", timing=False)
    return {(result.precision, result.status) for result in report}


@pytest.mark.parametrize(
    ("shrink", "holds"),
    [
        (with_packed_weights(4), "int4_weights"),
        (with_packed_weights(8), "int8_weights"),
        (compressed_by_nncf("INT4_ASYM", group_size=32, all_layers=True), "int4_weights"),
        (compressed_by_nncf("INT8_ASYM"), "int8_weights"),
        (saved_by_openvino, "fp16"),
    ],
)
def test_a_smaller_file_agrees_with_its_original_and_with_no_other(tmp_path, shrink, holds):
    model, other = (nn.Linear(128, 128, bias=False).eval() for _ in range(2))
    x = torch.randn(8, 128)
    small = shrink(exported(model, x, tmp_path / "original.onnx"))
    assert wb.load(small).holds == holds
    assert verdicts(small, x, model) == {("as_is", "agrees")}
    assert verdicts(small, x, other) == {("as_is", "differs")}


def test_a_script_that_torch_has_quantised_agrees(tmp_path):
    model, x = nn.Sequential(nn.Linear(128, 128)).eval(), torch.randn(8, 128)
    torch.jit.trace(torch.ao.quantization.quantize_dynamic(model), x).save(tmp_path / "small.pt")
    [result] = wb.compare(tmp_path / "small.pt", x, backends="torchscript", reference=model, device="cpu", timing=False)
    assert (result.precision, result.label, result.ran_as.dtype) == ("as_is", "agrees", "int8"), result


def test_an_fp32_file_that_is_held_against_its_original_is_not_converted(tmp_path):
    model, x = nn.Linear(16, 16).eval(), torch.randn(8, 16)
    assert verdicts(exported(model, x, tmp_path / "original.onnx"), x, model) == {("fp32", "agrees")}
