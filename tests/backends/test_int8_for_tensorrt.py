"""The symmetric int8 file that TensorRT takes, which ONNX Runtime can only simulate."""

import onnx
import pytest
import torch
from models import one
from onnx import numpy_helper
from torch import nn

import workbench as wb
from workbench.backends.onnxruntime.backend import OnnxRuntime, SymmetricInt8Engine


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.body = nn.Conv2d(3, 16, 3), nn.Conv2d(16, 16, 3, padding=1)
        self.mix, self.head = nn.Linear(16, 24), nn.Linear(24, 8)
        self.eval()

    def forward(self, x):
        x = self.stem(x).relu()
        x = (self.body(x) + x).relu()
        return self.head(self.mix(x.flatten(2).mT).mean(1))


class OnTheCpu(OnnxRuntime):
    name = "symmetric"

    def build(self, plan):
        return SymmetricInt8Engine(plan, "CPUExecutionProvider", {})


def assert_is_explicitly_quantised(path):
    onnx.checker.check_model(path, full_check=True)
    graph = onnx.load(path).graph
    constants = {x.name: numpy_helper.to_array(x) for x in graph.initializer}
    made_by = {x.output[0]: x for x in graph.node}
    assert {node.domain for node in graph.node} == {""}
    for node in (x for x in graph.node if x.op_type.endswith("uantizeLinear")):
        scales, zero_points = (constants[name] for name in node.input[1:])
        assert (scales > 0).all() and zero_points.dtype == "int8" and not zero_points.any()
    layers = [x for x in graph.node if x.op_type in ("Conv", "MatMul", "Gemm")]
    grids = [[constants[made_by[name].input[1]].shape for name in x.input[:2]] for x in layers]
    assert grids == [[(), (channels,)] for channels in (16, 16, 24, 8)]
    assert all(constants[name].dtype == "float32" for x in layers for name in x.input[2:])
    skip = next(x for x in graph.node if x.op_type == "Add")
    assert [made_by[name].op_type for name in skip.input] == ["Conv", "DequantizeLinear"]


@pytest.mark.parametrize(
    ("backend", "device"), [("symmetric", "cpu"), pytest.param("onnxruntime", "cuda", marks=pytest.mark.gpu)]
)
def test_it_is_judged_and_saved_and_never_timed(backend, device, tmp_path):
    wb.register_backend(OnTheCpu)
    model, x = Residual(), torch.rand(4, 3, 8, 8)
    settings = {"calibration": [torch.rand(4, 3, 8, 8) for _ in range(8)], "device": device}
    result = one(model, x, backend, "int8_calib", timing=True, **settings)
    assert result.status == "agrees" and result.sqnr_db < 70, result
    assert (result.ran_as.device, result.ran_as.dtype, result.ran_as.caveat) == (device, "int8", "simulated")
    assert result.latency_ms is None and any("speed is not measured" in note for note in result.notes)
    with pytest.raises(wb.Unsupported, match="speed is not measured"):
        wb.profile(model, x, backend, "int8_calib", **settings)
    with pytest.warns(UserWarning, match="build it with TensorRT"):
        path = wb.build(model, x, backend, "int8_calib", **settings).save(tmp_path / "int8.onnx")
    assert_is_explicitly_quantised(path)
    assert one(path, x, precision="as_is", reference=model, device=device).status == "agrees"
