"""Small models and helpers that several test files share."""

import importlib
import json
import os
from pathlib import Path

import onnx
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import nn

import workbench as wb

ROOT = Path(__file__).parent.parent
CORPUS = Path(os.environ.get("WORKBENCH_CORPUS") or "nowhere")
MANIFEST = json.loads((CORPUS / "manifest.json").read_text()) if CORPUS.exists() else []
needs_corpus = pytest.mark.skipif(not MANIFEST, reason="WORKBENCH_CORPUS does not name the corpus of model files")
CASES = sorted(path.stem for path in (ROOT / "tests/cases").glob("*.py"))


def case(name):
    """A model of tests/cases: (model, inputs, more_inputs, what is expected of it)."""
    module = importlib.import_module(f"cases.{name}")
    return *module.build(), getattr(module, "other_inputs", list)(), module.EXPECT


def one(model, inputs, backend="onnxruntime", precision="fp32", **settings):
    """The single result of an untimed comparison."""
    settings = {"timing": False, "device": "cpu"} | settings
    return wb.compare(model, inputs, backends=[backend], precisions=[precision], **settings)[backend, precision]


def mlp(width=32):
    return nn.Sequential(nn.Linear(16, width), nn.ReLU(), nn.Linear(width, 8)).eval()


def convnet():
    layers = nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(16, 8)).eval()


def attention(x):
    return (x @ (x + 1).transpose(-1, -2)).softmax(-1) @ (2 * x)


class Then(nn.Module):
    """A model, followed by a change to its output."""

    def __init__(self, model, change):
        super().__init__()
        self.model, self.change = model, change

    def forward(self, x):
        return self.change(self.model(x))


class Detector(nn.Module):
    """One tensor with four box coordinates in pixels and twenty class scores in 0..1."""

    def __init__(self):
        super().__init__()
        self.boxes, self.scores = nn.Linear(32, 4), nn.Linear(32, 20)

    def forward(self, x):
        return torch.cat([640 * self.boxes(x).sigmoid(), (3 * self.scores(x) - 3).sigmoid()], -1)


class Nested(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 3)

    def forward(self, pair, extra, scale=1.0, *, shift):
        y = self.layer(pair[0] + pair[1]) * scale + extra["bias"] + shift
        return {"y": y, "parts": [y.argmax(-1), None], "rows": y.shape[0]}

    @staticmethod
    def inputs(rows):
        pair = [torch.randn(rows, 4), torch.randn(rows, 4)]
        return {"pair": pair, "extra": {"bias": torch.randn(3)}, "scale": 2.0, "shift": torch.randn(rows, 1)}


def onnx_file(path, nodes, inputs, outputs, weights=(), opset=17, **saving):
    """`inputs` and `outputs` map a name to a shape, or to (shape, element type)."""

    def ends(named):
        typed = {name: x if isinstance(x, tuple) else (x, TensorProto.FLOAT) for name, x in named.items()}
        return [helper.make_tensor_value_info(name, kind, shape) for name, (shape, kind) in typed.items()]

    tensors = [numpy_helper.from_array(value.numpy(), name) for name, value in dict(weights).items()]
    graph = helper.make_graph(nodes, "graph", ends(inputs), ends(outputs), tensors)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=8), path, **saving)
    return path


def onnx_chain(path, layers=4, scaled=None, **saving):
    """MatMul and Tanh, repeated; the weight of layer `scaled` is 5% too large."""
    generator, nodes, weights = torch.Generator().manual_seed(0), [], {}
    for i in range(layers):
        weights[f"w{i}"] = torch.randn(32, 32, generator=generator) / 32**0.5 * (1.05 if i == scaled else 1)
        nodes.append(helper.make_node("MatMul", [f"t{i}", f"w{i}"], [f"m{i}"], f"matmul{i}"))
        nodes.append(helper.make_node("Tanh", [f"m{i}"], [f"t{i + 1}"], f"tanh{i}"))
    return onnx_file(path, nodes, {"t0": ["batch", 32]}, {f"t{layers}": ["batch", 32]}, weights, **saving)
