import zipfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import pytest
import torch
from models import CORPUS, MANIFEST, ROOT, Nested, convnet, mlp, needs_corpus, one, onnx_chain, onnx_file
from onnx import TensorProto, helper
from safetensors.torch import save_file
from torch import nn

import workbench as wb
from workbench.core.torch_compat import jit_script, jit_trace


def cut(path, write):
    write(path)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def too_old(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("old/model.json", "{}")


def without_sidecar(path):
    onnx_chain(path, save_as_external_data=True, location="model.onnx.data")
    (path.parent / "model.onnx.data").unlink()


BAD_FILES = {
    "is empty": lambda path: path.write_bytes(b""),
    "Git LFS": lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n"),
    "state dict": lambda path: torch.save(mlp().state_dict(), path),
    "state dict or": lambda path: torch.save(mlp().state_dict(), path, _use_new_zipfile_serialization=False),
    "safetensors": lambda path: save_file(mlp().state_dict(), path),
    "whole pickled module": lambda path: torch.save(mlp(), path),
    "too old": too_old,
    "model.onnx.data, which is missing": without_sidecar,
    "ONNX file but is truncated": lambda path: cut(path, onnx_chain),
    "truncated or damaged archive": lambda path: cut(path, jit_script(mlp()).save),
    "truncated library": lambda path: cut(path, lambda path: path.write_bytes(Path(torch._C.__file__).read_bytes())),
    "not a model file": lambda path: path.write_text("<html>404</html>"),
    "no file": lambda path: None,
}


@pytest.mark.latest
@pytest.mark.parametrize("message", BAD_FILES)
def test_each_bad_file_gets_its_own_message(message, tmp_path):
    BAD_FILES[message](tmp_path / "model.bin")
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.load(tmp_path / "model.bin")


def test_a_pickle_is_never_run(tmp_path):
    class Payload:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    torch.save(Payload(), tmp_path / "model.pt")
    for read in (wb.load, wb.inputs.from_file):
        with pytest.raises(wb.WorkbenchError):
            read(tmp_path / "model.pt")
    assert not (tmp_path / "ran").exists()


@pytest.mark.latest
@pytest.mark.parametrize("kind", ["torchscript", "exported", "onnx"])
def test_a_file_is_known_by_its_content_at_any_path(kind, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    model, x, path = mlp(), torch.randn(2, 16), tmp_path / "mon modèle.dat"
    if kind == "torchscript":
        jit_trace(model, x).save(path)
    elif kind == "exported":
        with path.open("wb") as file:
            torch.export.save(torch.export.export(model, (x,)), file)
    else:
        wb.build(model, x, "onnxruntime", device="cpu").save(path)
    assert wb.load("~/mon modèle.dat").kind == kind
    assert one("~/mon modèle.dat", None).status == "agrees"
    assert one(path, x.numpy().astype(np.float64), reference=model).status == "agrees"
    assert one(path, x, reference=mlp()).status == "differs"


@pytest.mark.latest
def test_an_exported_program_with_nested_and_named_inputs():
    model, inputs = Nested().eval(), Nested.inputs(3)
    program = torch.export.export(model, (inputs["pair"], inputs["extra"], 2.0), {"shift": inputs["shift"]})
    assert one(program, inputs, "eager", "bf16", accept=lambda *_: True).status == "agrees"
    assert one(program, None, "torchscript").status == "agrees"


def test_a_foreign_onnx_file_takes_its_sources_nested_inputs(tmp_path):
    path = onnx_file(
        tmp_path / "f.onnx", [helper.make_node("Sub", ["a", "b"], ["c"])], {"a": [2], "b": [2]}, {"c": [2]}
    )
    pair = [torch.randn(2), torch.randn(2)]
    assert one(path, (pair,), reference=lambda pair: {"difference": pair[0] - pair[1]}).status == "agrees"


@pytest.mark.parametrize("opset", [6, 9])
@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8_calib"])
def test_old_opsets(opset, precision, tmp_path):
    nodes = [helper.make_node("MatMul", ["x", "w"], ["m"]), helper.make_node("Relu", ["m"], ["y"])]
    path = onnx_file(tmp_path / "old.onnx", nodes, {"x": [4, 8]}, {"y": [4, 8]}, {"w": torch.randn(8, 8)}, opset)
    assert one(path, None, precision=precision).status == "agrees"


def test_external_data_is_part_of_the_model(tmp_path):
    path = onnx_chain(tmp_path / "chain.onnx", save_as_external_data=True, location="weights")
    first = one(path, None, precision="int8")
    (tmp_path / "weights").write_bytes(bytes((tmp_path / "weights").stat().st_size))
    assert first.outputs.any() and not one(path, None, precision="int8").outputs.any()


def test_an_unknown_operator_or_type_is_unsupported(tmp_path):
    path = onnx_file(tmp_path / "f.onnx", [helper.make_node("Frobnicate", ["x"], ["y"])], {"x": [1]}, {"y": [1]})
    for backend in ("onnxruntime", "openvino"):
        assert (result := one(path, None, backend)).status == "unsupported" and "Frobnicate" in result.reason
    nibbles = [2], TensorProto.INT4
    onnx_file(path, [helper.make_node("Identity", ["x"], ["y"])], {"x": nibbles}, {"y": nibbles})
    assert (result := one(path, None)).status == "unsupported" and "int4" in result.reason
    result = one(lambda x: torch.special.bessel_j0(x), torch.ones(2))
    assert result.status == "unsupported" and "bessel_j0" in result.reason


@pytest.mark.latest
def test_a_function_in_a_source_file(tmp_path):
    assert one(f"{ROOT}/tests/cases/fp16_norm_overflow.py:build", None, "eager", "fp16").status == "differs"
    (tmp_path / "my model.py").write_text("def double(x):\n    return 2 * x\n")
    assert one(f"{tmp_path}/my model.py:double", torch.ones(1), "torchscript").outputs == 2
    with pytest.raises(wb.WorkbenchError, match="It defines: double"):
        wb.load(f"{tmp_path}/my model.py:triple")


@pytest.mark.latest
@pytest.mark.slow
def test_a_package_that_torch_made_is_checked_and_never_gives_garbage(tmp_path):
    model, x, path = nn.Sequential(nn.ReLU(), nn.Linear(3, 2)).eval(), torch.randn(4, 3), tmp_path / "model.pt2"
    torch._inductor.aoti_compile_and_package(torch.export.export(model, (x,)), package_path=str(path))
    with zipfile.ZipFile(path) as package, zipfile.ZipFile(tmp_path / "gpu.pt2", "w") as other:
        (tmp_path / "model.so").write_bytes(package.read(next(x for x in package.namelist() if x.endswith(".so"))))
        for name in package.namelist():
            other.writestr(name, package.read(name).replace(b'KEY": "cpu"', b'KEY": "xpu"'))
    for file in (path, tmp_path / "model.so"):
        engine = wb.load_engine(file)
        torch.testing.assert_close(engine(x.T.contiguous().T), model(x))
        for wrong in (torch.randn(5, 3), x.double(), x.long()):
            with pytest.raises(wb.WorkbenchError, match="input_0"):
                engine(wrong)
        assert one(file, x, "aoti", reference=model).status == "agrees"
    assert [result.status for result in wb.compare(path, timing=False)] == ["unchecked"]
    with pytest.raises(wb.WorkbenchError, match="compiled for xpu"):
        wb.load(tmp_path / "gpu.pt2")


class Sized(nn.Module):
    def forward(self, x):
        half = x.shape[1] // 2
        return x[:, :half].reshape(x.shape[0] * half, 1) * 2.5 + torch.arange(x.shape[0] * half).float()[:, None]


class Branchy(nn.Module):
    def forward(self, x):
        if bool(x.sum() > 0):
            return x * 2
        return x - 1


class Span(NamedTuple):
    low: torch.Tensor
    high: torch.Tensor


class Summary(NamedTuple):
    span: Span
    scaled: dict[str, torch.Tensor]


class Scripted(nn.Module):
    def forward(self, named: dict[str, torch.Tensor], mask: torch.Tensor | None = None, gain: int = 2):
        scaled: dict[str, torch.Tensor] = {}
        for name, x in named.items():
            scaled[name] = (x if mask is None else x * mask) * gain / x.size(0)
        return Summary(Span(named["a"].min(), named["a"].max()), scaled)


def test_torchscript_with_defaults_dicts_and_named_tuples():
    calls = [{"named": {"a": torch.arange(size) * 1.0, "b": torch.ones(2)}, "gain": 3} for size in (3, 6)]
    result = one(jit_script(Scripted().eval()), calls[0], more_inputs=calls[1:])
    assert result.status == "agrees", result
    assert result.outputs.span.high == 2 and result.outputs.scaled["b"].tolist() == [1.5, 1.5]


def test_a_traced_convolution_exports_at_half_precision():
    x = torch.randn(2, 3, 8, 8)
    assert (result := one(jit_trace(convnet(), x), x, precision="fp16")).status == "agrees", result


@pytest.mark.latest
def test_torchscript_keeps_its_sizes_and_branches_on_export():
    others = [torch.randn(3, 10), -torch.ones(5, 4)]
    for script in (jit_trace(Sized(), torch.ones(2, 6)), jit_script(Branchy().eval())):
        assert (result := one(script, torch.ones(2, 6), more_inputs=others)).status == "agrees", result


@pytest.mark.latest
def test_ir_from_a_file_as_windows_saves_it(tmp_path):
    text = """# A comment.
graph(%x : Tensor, %y : Tensor):
  %zero : int = prim::Constant[value=0]()
  %none : NoneType = prim::Constant()
  %both : Tensor[] = prim::ListConstruct(%x, %y)
  %joined : Tensor = aten::cat(%both, %zero)
  %soft : Tensor = aten::softmax(%joined, %zero, %none)
  %rows : int = aten::size(%soft, %zero)
  return (%soft, %rows)
"""
    (tmp_path / "graph.ir").write_text(text, encoding="utf-8-sig", newline="\r\n")
    result = one(
        tmp_path / "graph.ir", (torch.randn(2), torch.randn(3)), more_inputs=[(torch.randn(4), torch.randn(5))]
    )
    assert result.status == "agrees" and [outputs[1] for outputs in result.all_outputs] == [5, 9]


@pytest.mark.parametrize(
    "lines",
    [
        ["%factor : float = aten::log(%rows)"],
        ["%factor : Tensor = prim::NumToTensor(%rows)", "%same : Tensor = aten::add_(%factor, %one, %one)"],
    ],
)
def test_ir_keeps_a_size_symbolic_through_arithmetic(lines):
    head = [f"%{name} : int = prim::Constant[value={value}]()" for value, name in enumerate(["zero", "one"])]
    body = [*head, "%rows : int = aten::size(%x, %zero)", *lines, "%y : Tensor = aten::mul(%x, %factor)", "return (%y)"]
    result = one("\n  ".join(["graph(%x : Tensor):", *body]), torch.ones(3), more_inputs=[torch.ones(6)])
    assert result.status == "agrees", result


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("%y : Tensor = aten::relu(%x", "line 2"),
        ("%y : Tensor = aten::relu(%nothing)", "nothing"),
        ("%y : Tensor = aten::frobnicate(%x)", "line 2.*frobnicate"),
        ("%y : Tensr = aten::relu(%x)", "line 2"),
    ],
)
def test_bad_ir_gets_its_line_and_message(line, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.load(f"graph(%x : Tensor):\n  {line}\n  return (%y)\n")


UNSUPPORTED = {
    ("nodes/adaptive_pooling_2d.pth", "onnxruntime"): "adaptive",
    ("nodes/adaptive_pooling_2d.pth", "openvino"): "adaptive",
    ("nodes/embedding_bag.pth", "openvino"): "Slice",
}


def corpus_input(entry):
    if isinstance(entry, list):
        return [corpus_input(item) for item in entry]
    return torch.tensor(entry["values"]) if "values" in entry else torch.randn(entry["shape"])


@needs_corpus
@pytest.mark.parametrize("entry", MANIFEST or [None], ids=lambda entry: entry and entry["file"])
def test_corpus(entry):
    if not entry["loads"]:
        with pytest.raises(wb.WorkbenchError, match="too old"):
            wb.load(CORPUS / entry["file"])
        return
    inputs = tuple(corpus_input(entry["inputs"]))
    report = wb.compare(
        CORPUS / entry["file"],
        inputs,
        backends=["onnxruntime", "openvino"],
        precisions=["fp32"],
        timing=False,
        device="cpu",
    )
    for result in report:
        operator = UNSUPPORTED.get((entry["file"], result.backend))
        assert result.status == "agrees" or (
            operator and result.status == "unsupported" and operator in result.reason
        ), result


@needs_corpus
def test_the_original_softmax_file():
    assert onnx.load(CORPUS / "demo/softmax.onnx").opset_import[0].version == 9
    agrees, nothing_to_quantise = ("agrees", ""), ("unsupported", "precision_not_run")
    verdicts = {"fp32": agrees, "fp16": agrees, "int8": nothing_to_quantise, "int8_calib": nothing_to_quantise}
    for precision, verdict in verdicts.items():
        result = one(CORPUS / "demo/softmax.onnx", torch.zeros(1, 3, 224, 224), precision=precision)
        assert (result.status, result.code) == verdict and (result.outputs - 1 / 3).abs().max() < 1e-3, result


def test_random_inputs_for_a_model_with_a_text_and_a_picture_tower():
    import transformers

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.CLIPConfig(text_config=sizes, vision_config=sizes | {"image_size": 16, "patch_size": 8})
    model = transformers.CLIPModel(config).eval()
    inputs = wb.inputs.random(model)
    assert inputs["pixel_values"].shape == (2, 3, 16, 16) and model(**inputs).logits_per_image.shape == (2, 2)
