"""ONNX's own operator tests. A seeded sample runs by default; WORKBENCH_ALL_ONNX_TESTS=1 runs them all."""

import ctypes
import os
import random
import re
import warnings

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from models import one, onnx_file
from onnx.backend.test.case import node

from workbench.loaders.onnx_file import ONNX_TYPES

# Seeded dropout, kernels that refuse valid inputs, and tests on which ONNX Runtime's outputs really differ.
AWKWARD = "training_dropout|maxunpool_export_4d|convinteger_with_pad|max_empty_set_bool|mask4d_padded_kv$"
AWKWARD += "|small_loss.*mean$|averagepool.*last_window"


def plain(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def onnx_runtime_is_really_wrong(case, inputs, outputs):
    """Without the workbench, and by the test's own tolerance or fp32's 1e-4, whichever is less."""
    session = onnxruntime.InferenceSession(case.model.SerializeToString(), providers=["CPUExecutionProvider"])
    wrap = onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type
    arrays = [np.asarray(x, order="C") for x in inputs]
    feeds = {
        port.name: wrap(x, port.type.tensor_type.elem_type)
        for port, x in zip(case.model.graph.input, arrays, strict=True)
    }
    for value, want in zip(session.run_with_ort_values(None, feeds), map(np.asarray, outputs), strict=True):
        got = np.frombuffer(ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes()), want.dtype)
        if tuple(value.shape()) != want.shape or not np.allclose(
            got.astype(float), want.astype(float).ravel(), min(case.rtol, 1e-4), case.atol, True
        ):
            return True
    return False


@pytest.mark.parametrize("half", [0, 1])
@pytest.mark.slow
def test_no_crash_and_no_false_alarm(half):
    with warnings.catch_warnings(action="ignore"):
        cases = sorted(node.collect_testcases(None), key=lambda case: case.name)
    if not os.environ.get("WORKBENCH_ALL_ONNX_TESTS"):
        cases = random.Random(0).sample(cases, 60) + [case for case in cases if re.search(AWKWARD, case.name)]
    statuses, alarms = [], []
    for case in cases[half::2]:
        inputs, outputs = ([plain(value) for value in side] for side in case.data_sets[0])
        result = one(case.model, tuple(inputs), expected=[outputs])
        statuses.append(result.status)
        if result.status in ("failed", "differs"):
            print(case.name, result)
        if (
            result.status == "failed"
            or result.status == "differs"
            and not onnx_runtime_is_really_wrong(case, inputs, outputs)
        ):
            alarms.append(f"{case.name}: {result}")
    print({status: statuses.count(status) for status in set(statuses)})
    assert not alarms and statuses.count("agrees") > len(statuses) / 2


@pytest.mark.parametrize("dtype", ONNX_TYPES.keys(), ids=str)
@pytest.mark.parametrize("backend", ["onnxruntime", "openvino"])
def test_every_element_type_with_scalars_and_empty_tensors(dtype, backend, tmp_path):
    ends = {"full": [2, 3], "scalar": [], "empty": [0, 3]}
    nodes = [onnx.helper.make_node("Identity", [name], [f"{name}_out"]) for name in ends]
    typed = {name: (shape, ONNX_TYPES[dtype]) for name, shape in ends.items()}
    path = onnx_file(tmp_path / "f.onnx", nodes, typed, {f"{name}_out": x for name, x in typed.items()}, opset=24)
    inputs = tuple(torch.full(shape, 2.0).to(dtype) for shape in ends.values())
    result = one(path, inputs, backend, expected=[inputs])
    if dtype.is_complex or {"onnxruntime": "e8m0", "openvino": "fnuz"}[backend] in str(dtype):  # the runtime has none
        assert result.status == "unsupported" and "cannot take this model" in result.reason, result
    else:
        assert result.status == "agrees" and result.outputs["scalar_out"].dtype == dtype, result
