import language
import pytest
import torch
from torch import nn

import workbench as wb
from workbench.backends.onnx_conversion.onnx_graph import module_in
from workbench.backends.onnxruntime.onnx_trace import on_device
from workbench.cli import main


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.act = nn.Conv2d(32, 32, 5, padding=2, bias=False), nn.BatchNorm2d(32), nn.ReLU()
        self.norm.running_mean.normal_()

    def forward(self, x):
        return self.act(self.norm(self.conv(x))) + x


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.block, self.head = Block(), nn.Linear(32, 4)

    def forward(self, x):
        return self.head(self.block(x).permute(0, 2, 3, 1).contiguous()).half()


X = torch.randn(2, 32, 48, 48)


@pytest.mark.latest
@pytest.mark.parametrize("backend", ["eager", "torchscript", "onnxruntime", "openvino"])
def test_the_rows_are_the_models_own_modules(backend, tmp_path):
    found = wb.profile(Net().eval(), X, backend, "fp32", device="cpu")
    frame = found.to_frame()
    rows = [row.layers for row in found.rows]
    fused = backend in ("onnxruntime", "openvino")
    assert (["block.conv", "block.norm", "block.act"] if fused else ["block.conv"]) in rows, found
    assert ["head"] in rows and ["(copies)"] in rows and (["(casts)"] in rows or backend == "openvino"), found
    assert frame.share.sum() == pytest.approx(1) and (frame.ms > 0).all() and frame.layer.is_unique
    assert wb.load_report(found.save(tmp_path / "profile.json")) == found


def test_a_quantised_engine_and_saved_files_keep_the_names(tmp_path, capsys):
    model = Net().eval()
    found = wb.profile(model, X, "onnxruntime", "int8_calib", device="cpu")
    assert {"block.conv", "head", "(casts)"} <= {name for row in found.rows for name in row.layers}, found
    path = wb.build(model, X, "eager", device="cpu").save(tmp_path / "net.pt2")
    assert main(["profile", str(path), "--backend", "eager", "--device", "cpu", "--out", str(tmp_path / "p.csv")]) == 0
    assert "\nblock.conv," in (tmp_path / "p.csv").read_text() and "block.conv" in capsys.readouterr().out


@pytest.mark.parametrize("backend", ["eager", "onnxruntime"])
def test_a_decoding_step_is_profiled_by_layer(backend):
    model = language.llama()
    found = wb.profile(model, language.prompts(model), backend, "int8_weights", device="cpu")
    named = {name for row in found.rows for name in row.layers}
    assert {"lm_head", *(f"model.layers.1.mlp.{x}_proj" for x in ("up", "gate", "down"))} <= named, found


def test_each_layers_error_stands_beside_its_time():
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64)).eval()
    given = model, torch.randn(64, 64), "eager", "int8"
    why = wb.explain(*given, min_sqnr_db=80, device="cpu")
    figure = wb.profile(*given, device="cpu").plot(why)
    drawn = dict(zip(figure.layout.yaxis.ticktext, figure.data[-1].x, strict=True))
    assert drawn["2"] == next(x.own_error for x in why.layers if x.layer == "2") > 0


@pytest.mark.parametrize(
    ("name", "path"),
    [
        ("/layer1/layer1.0/conv1/Conv", "layer1.0.conv1"),
        ("/Add", "(model)"),
        ("__module.a.b/aten::linear", "a.b"),
        ("n3", "n3"),
    ],
)
def test_other_exporters_names_become_module_paths(name, path):
    assert module_in(name) == path


def test_a_gpu_kernel_counts_for_the_node_that_launched_it():
    spans = [(10, 5, "CUDA"), (20, 5, "CUDA"), (30, 7, "CPU")]
    nodes = [{"ts": ts, "dur": dur, "args": {"provider": f"{on}ExecutionProvider"}} for ts, dur, on in spans]
    launches = [(2, 900), (11, 100), (14, 20), (19, 3), (50, 900)]  # the first and last are outside the run
    assert on_device(nodes, [{"ts": 8, "dur": 32}], launches) == [120, 3, 7]


def test_what_cannot_run_is_refused():
    with pytest.raises(wb.Unsupported, match="tf32"):
        wb.profile(Net().eval(), X, "eager", "tf32", device="cpu")
