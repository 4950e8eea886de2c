"""ONNX files that onnx_ir would refuse, or read only in part."""

import os

import onnx
import pytest
import torch
from models import one, onnx_chain, onnx_file
from onnx import TensorProto, helper, numpy_helper

import workbench as wb


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_a_sidecar_that_is_a_link_can_be_converted_saved_and_explained(link, tmp_path):
    (tmp_path / "model").mkdir()
    path = onnx_chain(tmp_path / "model/chain.onnx", scaled=1, save_as_external_data=True, location="weights")
    link((tmp_path / "model/weights").rename(tmp_path / "blob"), tmp_path / "model/weights")
    settings = {"calibration": list(torch.empty(64, 2, 32).uniform_(-4, 4)), "device": "cpu", "timing": False}
    report = wb.compare(path, backends="onnxruntime", precisions=["fp16", "int8_calib"], **settings)
    assert [result.status for result in report] == ["agrees", "agrees"], report
    saved = wb.load_engine(path, device="cpu").save(tmp_path / "saved.onnx")
    assert one(saved, None, reference=path).max_error < 1e-6 and not wb.load(saved).sidecars
    intact = onnx_chain(tmp_path / "intact.onnx")
    assert wb.explain(path, None, "onnxruntime", reference=intact, device="cpu").culprit == "matmul1"


def test_sparse_weights_and_external_constants_survive_conversion_and_saving(tmp_path):
    dense = numpy_helper.from_array(torch.randn(32, 32).numpy())
    nodes = [helper.make_node("Constant", [], ["w"], value=dense), helper.make_node("MatMul", ["x", "w"], ["m"])]
    nodes.append(helper.make_node("Add", ["m", "bias"], ["y"]))
    model = onnx.load(path := onnx_file(tmp_path / "f.onnx", nodes, {"x": [4, 32]}, {"y": [4, 32]}))
    values = numpy_helper.from_array(torch.tensor([5.0, 7.0]).numpy(), "bias")
    indices = numpy_helper.from_array(torch.tensor([1, 30]).numpy())
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [32]))
    onnx.save(model, path, save_as_external_data=True, convert_attribute=True, location="weights")
    (tmp_path / "elsewhere").mkdir()
    for precision in ("fp32", "fp16", "int8"):
        saved = wb.build(path, None, "onnxruntime", precision, device="cpu").save(tmp_path / "elsewhere/saved.onnx")
        assert (result := one(saved, None, precision=precision, reference=path)).status == "agrees", result


def test_a_branch_reads_a_cast_value_in_fp32(tmp_path):
    def branch(operator):
        result = helper.make_tensor_value_info(operator, TensorProto.FLOAT, [8])
        return helper.make_graph([helper.make_node(operator, ["t"], [operator])], operator, [], [result])

    nodes = [helper.make_node("Tanh", ["x"], ["t"])]
    nodes.append(helper.make_node("If", ["flag"], ["y"], then_branch=branch("Exp"), else_branch=branch("Neg")))
    path = onnx_file(tmp_path / "f.onnx", nodes, {"x": [8], "flag": ([], TensorProto.BOOL)}, {"y": [8]})
    assert one(path, (torch.randn(8), torch.tensor(True)), precision="fp16").status == "agrees"
