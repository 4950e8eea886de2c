import copy
import json
from concurrent.futures import ThreadPoolExecutor

import language
import onnx
import pytest
import torch
from models import ROOT, Nested, case, convnet, mlp, one, onnx_chain, onnx_file
from onnx import TensorProto, helper
from torch import nn

import workbench as wb

pytestmark = pytest.mark.gpu
GRAPH = "It runs as a CUDA graph."


@pytest.fixture(scope="module")
def resnet():
    import torchvision

    torch.manual_seed(0)
    model, x = torchvision.models.resnet50(), torch.randn(2, 3, 224, 224)
    with torch.no_grad():
        for block in model.modules():  # as in a trained network, each block only adjusts its input
            if hasattr(block, "bn3"):
                block.bn3.weight.fill_(0.2)
        for _ in range(20):
            model(x)
        return model.eval(), x, copy.deepcopy(model).double()(x.double())


@pytest.mark.parametrize("precision", ["fp32", "tf32", "fp16", "bf16"])
@pytest.mark.parametrize("backend", ["eager", "torchscript", "onnxruntime", "compile", "aoti"])
def test_resnet50(resnet, backend, precision):
    model, x, exact = resnet
    result = one(model, x, backend, precision, device="cuda", timing=True)
    if (backend, precision, result.status) == ("onnxruntime", "bf16", "unsupported"):
        assert "MaxPool" in result.reason
        pytest.skip(result.reason)
    assert result.status == "agrees", result.reason
    error = float((result.outputs.double() - exact).abs().max() / exact.abs().max())
    print(f"{result!r} | {error:.1e} of fp64 | {result.ran_as} | {result.notes}")
    assert (result.ran_as.device, result.ran_as.dtype) == ("cuda", precision)
    assert (error < 1e-5) == (precision == "fp32")
    assert (GRAPH in result.notes) == (backend in ("aoti", "onnxruntime"))


@pytest.mark.parametrize("backend", ["aoti", "onnxruntime"])
def test_a_cuda_graph_takes_any_input_and_never_overwrites_an_output(backend, tmp_path):
    model, inputs = convnet(), [torch.randn(2, 3, 8, 8) for _ in range(4)]
    engine = wb.build(model, inputs[0], backend, "fp32", device="cuda")
    given = inputs[0].cuda(), inputs[1], inputs[2].pin_memory(), inputs[3].cuda().to(memory_format=torch.channels_last)
    names = ["engine.bin", "engine.so"] if backend == "aoti" else ["engine.bin"]
    for runner in (engine, *(wb.load_engine(engine.save(tmp_path / name)) for name in names)):
        outputs = [runner(x) for x in given]
        for x, output in zip(inputs, outputs, strict=True):
            assert output.is_cuda
            torch.testing.assert_close(output.cpu(), model(x))
    assert GRAPH in engine.notes
    if backend == "aoti":
        with pytest.raises(wb.WorkbenchError, match="compiled for cuda"):
            wb.load_engine(tmp_path / "engine.so", device="cpu")


@pytest.mark.parametrize("backend", ["aoti", "onnxruntime"])
def test_threads_and_streams_share_a_cuda_graph_without_mixing_their_answers(backend):
    model, inputs = convnet(), torch.randn(4, 2, 3, 8, 8, device="cuda")
    engine = wb.build(model, inputs[0], backend, "fp32", device="cuda")
    with torch.inference_mode():  # the first call is the one that captures
        expected = [engine(x) for x in inputs]
    torch.cuda.synchronize()

    def serve(x):
        with torch.cuda.stream(torch.cuda.Stream()):
            return torch.stack([engine(x) for _ in range(200)]).cpu()

    with ThreadPoolExecutor(4) as pool:
        for outputs, output in zip(pool.map(serve, inputs), expected, strict=True):
            torch.testing.assert_close(outputs, output.cpu().expand_as(outputs))
    assert GRAPH in engine.notes


@pytest.mark.parametrize("backend", ["aoti", "onnxruntime"])
def test_dynamic_shapes_fall_back_from_a_cuda_graph_with_a_note(backend):
    result = one(Nested().eval(), Nested.inputs(2), backend, device="cuda", more_inputs=[Nested.inputs(5)])
    assert result.status == "agrees", result.reason
    assert any("without a CUDA graph" in note for note in result.notes)


@pytest.mark.parametrize("backend", ["aoti", "onnxruntime"])
def test_a_size_that_depends_on_the_data_is_not_captured(backend):
    result = one(lambda x: x[x > 0] * 2, torch.randn(50), backend, device="cuda", more_inputs=[torch.randn(50)])
    assert result.status == "agrees", result.reason
    assert any("without a CUDA graph" in note for note in result.notes)


@pytest.mark.parametrize(
    "model",
    [lambda x: (x + 1, torch.ones(2)), lambda x: (x + 1, x, x[:0], x.shape[0]), nn.LSTM(4, 6, 2).eval()],
    ids=["a constant", "an input", "a wrong declared shape"],
)
def test_outputs_that_onnx_runtime_cannot_capture(model):
    result = one(model, torch.randn(2, 5, 4), device="cuda", more_inputs=[torch.randn(2, 5, 4)])
    assert result.status == "agrees", result.reason


def test_an_input_that_is_read_on_the_cpu_is_not_frozen_into_a_cuda_graph(tmp_path):
    nodes, pads = [helper.make_node("Pad", ["x", "pads", "fill"], ["y"])], {"pads": torch.tensor([1, 1])}
    path = onnx_file(tmp_path / "pad.onnx", nodes, {"x": [2], "fill": []}, {"y": [4]}, pads)
    engine = wb.load_engine(path, device="cuda")
    for fill in (1.0, 2.0, 3.0, 4.0):
        assert engine(torch.zeros(2), torch.tensor(fill)).tolist() == [fill, 0, 0, fill]


def test_a_model_that_names_the_gpu_can_be_explained_and_repaired():
    class Offset(nn.Module):
        def forward(self, x):
            return x + torch.full((8,), 3000, dtype=x.dtype).cuda() - 3000

    model, x = nn.Sequential(nn.Linear(8, 8), Offset(), nn.Linear(8, 3)).eval(), torch.randn(4, 8)
    why = wb.explain(model, x, "eager", "fp16", device="cuda")
    assert (why.culprit, why.cause) == ("1", "lost precision")
    assert wb.repair(model, x, "eager", "fp16", device="cuda", timing=False).kept_in_fp32 == ["1"]


def test_a_model_that_makes_cpu_tensors_can_still_be_exported():
    model, inputs, more, _ = case("bf16_positions_collide")
    assert one(model, inputs, device="cuda", more_inputs=more).status == "agrees"


def test_a_model_that_names_the_gpu_in_its_code_can_be_exported():
    assert one(lambda x: x + torch.arange(4).cuda(), torch.randn(2, 4), device="cuda").status == "agrees"


@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_unregistered_tensors_on_the_gpu_follow_the_model(device):
    class Loose(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.layers = torch.randn(4, 3, device="cuda"), [nn.Linear(3, 2).cuda()]
            self.order = torch.tensor([1, 0])  # meant to stay on the CPU

        def forward(self, x):
            return self.layers[0](x @ self.table)[self.order.numpy().tolist()]

    model, x = Loose().eval(), torch.randn(2, 4, device="cuda")
    result = one(model, x, "eager", device=device)
    assert result.status == "agrees" and not result.notes, result
    torch.testing.assert_close(wb.build(model, x, "eager", device=device)(x).cpu(), model(x).cpu())
    assert model.table.is_cuda


def test_a_bad_index_costs_only_its_own_input():
    table, x = nn.Embedding(10, 4).eval(), torch.rand(2, 4)
    result = one(lambda x: table(x.long()), x, "torchscript", device="cuda", more_inputs=wb.inputs.edge_cases(x))
    assert result.status == "agrees" and any("(large magnitudes)" in note for note in result.notes), result
    with pytest.raises(wb.WorkbenchError, match="index out of range"):
        one(table, torch.tensor([1, 20]), "eager", device="cuda")


def test_a_transformers_model_leaves_cuda_usable_in_workers():
    from transformers import BertConfig, BertModel

    model = BertModel(
        BertConfig(hidden_size=32, num_hidden_layers=1, num_attention_heads=2, intermediate_size=32)
    ).eval()
    assert one(model, None, device="cuda").status == "agrees"


def test_state_survives_aoti():
    model, inputs, more, _ = case("buffer_state_lost")
    assert one(model, inputs, "aoti", device="cuda", more_inputs=more * 3).status == "agrees"


def test_onnx_runtime_runs_a_bf16_convolution_with_its_batch_norm():
    result = one(convnet(), torch.randn(2, 3, 8, 8), precision="bf16", device="cuda")
    assert (result.status, result.ran_as.dtype) == ("agrees", "bf16"), result


def test_an_onnx_file_really_runs_in_half_precision(tmp_path):
    report = wb.compare(onnx_chain(tmp_path / "chain.onnx"), timing=False)
    assert {r.precision: (r.status, r.ran_as.dtype) for r in report} == {
        name: ("agrees", name) for name in ("fp32", "tf32", "fp16", "bf16")
    }


@pytest.mark.parametrize("precision", ["int8", "int8_calib"])
def test_torchao_int8(precision):
    result = one(mlp(), torch.randn(32, 16), "eager", precision, device="cuda")
    assert result.status == "agrees" and result.ran_as.quantised_share == 1, result


@pytest.mark.parametrize("backend", ["eager", "compile", "aoti"])
def test_fp8_runs_and_is_saved(backend, tmp_path):
    model, x = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.GELU()).eval(), torch.randn(32, 64)
    result = one(model, x, backend, "fp8", device="cuda")
    assert result.status == "agrees" and result.ran_as.dtype == "fp8", result
    saved = wb.build(model, x, backend, "fp8", device="cuda").save(tmp_path / "model.pt2")
    torch.testing.assert_close(wb.load_engine(saved, device="cuda")(x).cpu(), result.outputs, atol=0.05, rtol=0.05)


def test_the_users_tf32_settings_and_cuda_model_are_left_alone():
    model, x = nn.Conv2d(64, 64, 3).cuda().eval(), torch.randn(2, 64, 32, 32, device="cuda")
    before = torch.backends.cudnn.allow_tf32, torch.get_float32_matmul_precision()
    exact = copy.deepcopy(model).double()(x.double())
    assert (wb.build(model, x, "eager", "fp32")(x) - exact).abs().max() < 1e-5 * exact.abs().max()
    wb.compare(model, x, backends=["torchscript"], precisions=["fp16"], timing=False).assert_agrees()
    assert (torch.backends.cudnn.allow_tf32, torch.get_float32_matmul_precision()) == before
    assert model.weight.is_cuda and model.weight.dtype == torch.float32


@pytest.mark.parametrize("backend", ["eager", "onnxruntime"])
def test_an_overflow_is_explained_and_repaired(backend):
    model, inputs, _, _ = case("fp16_norm_overflow")
    why = wb.explain(model, inputs, backend, "fp16", device="cuda")
    assert (why.culprit, why.cause) == ("norm", "overflow")
    assert wb.repair(model, inputs, backend, "fp16", device="cuda", timing=False).kept_in_fp32 == ["norm"]


def test_a_graph_with_no_node_on_cuda_says_so(tmp_path):
    ends = [2, 8], TensorProto.INT64  # the CUDA provider has no kernel for this operator
    node = helper.make_node("ArrayFeatureExtractor", ["x", "at"], ["y"], domain="ai.onnx.ml")
    proto = onnx.load(onnx_file(tmp_path / "pick.onnx", [node], {"x": ends}, {"y": ends}, {"at": torch.arange(8)}))
    proto.opset_import.append(helper.make_opsetid("ai.onnx.ml", 2))
    result = one(proto, torch.arange(16).view(2, 8), device="cuda")
    assert (result.label, result.ran_as.device) == ("agrees (no node ran on CUDA)", "cpu"), result


def test_a_dataset_with_a_short_last_batch_is_scored_on_the_gpu():
    model, x = mlp().cuda(), 4 * torch.randn(203, 16, device="cuda")
    y = model(x).argmax(1).roll(1).where(torch.arange(203, device="cuda") < 20, model(x).argmax(1))
    data = list(zip(x.split(16), y.split(16), strict=True))
    choices = {"backends": ["eager", "torchscript", "aoti", "onnxruntime"], "precisions": ["fp16"], "max_drop": 0.03}
    report = wb.compare(model, data, task="classification", **choices)
    assert report.device.startswith("cuda") and report["eager", "fp16"].status == "agrees"
    for result in (x for x in report if x.status != "unavailable"):
        assert result.status == "agrees" and result.metric.items == 203, result
        assert result.metric.reference == (model(x).argmax(1) == y).double().mean().item()


@pytest.mark.parametrize("backend", ["eager", "compile", "onnxruntime"])
def test_decoding_at_fp32_gives_transformers_own_texts(backend):
    model = language.llama()
    result = one(model, language.prompts(model), backend, device="cuda", timing=True)
    assert result.status == "agrees" and result.texts == language.greedy(model), result
    assert result.ran_as.device == "cuda" and result.tokens_per_s
    assert (GRAPH in result.notes) == (backend == "compile")


@pytest.mark.parametrize(
    ("backend", "precision", "dtype"),
    [
        ("eager", "int8_weights", "int8"),
        ("eager", "fp8", "fp8"),
        ("compile", "int4_weights", "int4"),
        ("onnxruntime", "int4_weights", "int4"),
    ],
)
def test_decoding_with_quantised_weights(backend, precision, dtype):
    model = language.llama()
    result = one(model, language.prompts(model), backend, precision, device="cuda")
    assert (result.status, result.ran_as.dtype, result.ran_as.quantised_share) == ("agrees", dtype, 1), result


@pytest.mark.parametrize("fault", ["off by one", "stale"])
def test_a_cache_fault_shows_among_4_bit_weights_and_bf16_activations(fault):
    model = language.with_fault(language.llama(), fault)
    result = one(model, language.prompts(model), "eager", "int4_weights", device="cuda", max_kl=10)
    assert result.code == "cache_fault", result.log


@pytest.mark.parametrize("backend", ["eager", "onnxruntime", "compile"])
def test_a_profile_on_cuda_finds_the_heavy_layer(backend):
    model = nn.Sequential(nn.Linear(64, 4096), nn.GELU(), nn.Linear(4096, 4096), nn.Linear(4096, 8)).eval()
    found = wb.profile(model, torch.randn(2048, 64), backend, "fp32", device="cuda")
    print(found)
    heaviest = max((x for x in found.rows if not x.layer.startswith("(")), key=lambda x: x.ms)
    assert heaviest.layer in (("mm", "addmm") if backend == "compile" else ("2",)), found


@pytest.mark.parametrize(("backend", "precision"), [("onnxruntime", "fp32"), ("eager", "bf16")])
def test_a_bundle_for_cuda_holds_what_a_plain_file_cannot(backend, precision, tmp_path):
    engine = wb.build(convnet(), torch.randn(2, 3, 8, 8), backend, precision, device="cuda")
    settings = json.loads((engine.save_bundle(tmp_path) / "settings.json").read_bytes())
    assert settings["verified_on"] == torch.cuda.get_device_name()
    if backend == "onnxruntime":
        assert settings["runtime"]["provider_options"]["use_tf32"] == 0
        with pytest.warns(UserWarning, match="use_tf32=0"):
            engine.save(tmp_path / "plain.onnx")


def test_tuning_on_cuda_says_what_it_left_out():
    tuning = wb.tune(mlp(), torch.randn(4, 16), precisions="fp16", batch_sizes=[1, 256], device="cuda")
    assert tuning.best().batch_size == 256 and "Not tried: compile and aoti" in str(tuning), tuning


@pytest.mark.parametrize("number", ["02", "03", "04", "05"])
def test_a_notebook_runs_on_cuda(number, monkeypatch, capsys):
    """Cell by cell in this process, which needs no Jupyter server."""
    [path] = (ROOT / "notebooks").glob(f"{number}_*.ipynb")
    monkeypatch.chdir(path.parent)
    names = {"__name__": "notebook", "display": print}
    for cell in (x for x in json.loads(path.read_bytes())["cells"] if x["cell_type"] == "code"):
        exec("".join(cell["source"]), names)
        names["device"] = "cuda"
    assert any(line.startswith("Ran:") and "device='cuda'" in line for line in capsys.readouterr().out.splitlines())
