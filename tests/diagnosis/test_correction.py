"""A remedy can be applied. Each corrected file is also run on the bare runtime, at a size that it was not made on."""

import onnx
import pytest
import torch
from test_files_made_elsewhere import (
    SAME,
    Around,
    Heads,
    Limiter,
    Pictures,
    Stack,
    explain,
    export,
    gap,
    pictures,
    run,
    stale,
)
from torch import nn

import workbench as wb
from workbench.cli import main

pytestmark = pytest.mark.filterwarnings("ignore")

ANY_BATCH = {"input_names": ["image"], "output_names": ["scores"], "dynamic_axes": {"image": {0: "batch"}}}
MEAN, STD = torch.tensor([[0.3, 0.5, 0.7], [0.2, 0.4, 0.1]]).view(2, 3, 1, 1)


def test_a_file_gets_the_preprocessing_that_it_lacks_and_loses_its_softmax(tmp_path):
    net, x = Pictures(), pictures()[:1]
    model = Around(net, before=lambda image: (image - MEAN) / STD)
    path = export(Around(net, after=nn.Softmax(-1)), x, tmp_path / "theirs.onnx", opset_version=13, **ANY_BATCH)
    as_it_was = path.read_bytes()
    why = explain(path, x, model)
    assert "Around standardises its input" in why.remedy and "theirs.onnx does not" in why.remedy
    assert "theirs.onnx ends with a softmax, which Around lacks" in repr(why) and repr(why).count("def before(") == 1

    fix = why.correct()
    assert fix.result.status == "agrees", fix
    saved, more = fix.save(tmp_path / "corrected.onnx"), torch.rand(5, 3, 12, 14)
    assert gap(run(saved, more), model(more)) < SAME
    onnx.checker.check_model(saved)
    graph = onnx.load(saved).graph
    assert [port.name for port in (*graph.input, *graph.output)] == ["image", "scores"]
    assert "Softmax" not in {node.op_type for node in graph.node} and str(tmp_path).encode() not in saved.read_bytes()
    with pytest.raises(wb.WorkbenchError, match="would destroy"):
        fix.save(path)
    assert path.read_bytes() == as_it_was


def test_a_file_gets_its_layout_its_pooling_and_the_order_of_its_outputs(tmp_path):
    net, x = Pictures(), pictures()
    last = x.permute(0, 2, 3, 1).contiguous()
    path = export(Around(net, before=lambda image: image.permute(0, 3, 1, 2)), last, tmp_path / "a.onnx", **ANY_BATCH)
    more = torch.rand(3, 3, 12, 14)
    assert gap(run(explain(path, x, net).correct().save(tmp_path / "b.onnx"), more), net(more)) < SAME

    heads, tokens = Heads(), torch.randn(1, 7, 10)
    model = Around(heads, after=lambda y: (y["start_scores"].mean(1), y["end_scores"].mean(1)))
    other = Around(heads, after=lambda y: (y["end_scores"], y["start_scores"]))
    path = export(other, tokens, tmp_path / "c.onnx", input_names=["x"], dynamic_axes={"x": {0: "batch", 1: "length"}})
    saved, more = explain(path, tokens, model).correct().save(tmp_path / "d.onnx"), torch.randn(3, 4, 10)
    assert all(gap(got, want) < SAME for got, want in zip(run(saved, more), model(more), strict=True))


def test_a_stale_layer_is_corrected_by_a_new_export_and_a_further_fault_keeps_its_code(tmp_path):
    model, x = Pictures(), pictures()
    path = export(Around(stale(model, "body"), after=nn.Softmax(-1)), x, tmp_path / "m.onnx", input_names=["pixels"])
    why = explain(path, {"pixels": x}, model)
    assert why.cause == "different weights" and "m.onnx has other weights than Pictures" in why.remedy
    assert "reference[0].softmax(-1)" in repr(why) and "reference[0].softmax(-1)" in why._repr_html_()
    fix = why.correct()
    assert "Pictures is exported again" in fix.summary
    assert gap(run(fix.save(tmp_path / "new.onnx"), x), model(x)) < SAME


def test_a_saved_explanation_keeps_code_that_can_be_pasted_and_never_runs_it(tmp_path):
    model, x = Pictures(), pictures()
    path = export(Around(model, before=lambda image: image.flip(1) / 255), x, tmp_path / "m.onnx")
    saved = wb.load_report(explain(path, x, model).save(tmp_path / "why.json"))
    with pytest.raises(wb.WorkbenchError, match=r"wb.wrap\(model, inputs, before=before\)"):
        saved.correct()
    exec(saved.code, pasted := {})
    corrected = wb.wrap(path, x, before=pasted["before"])
    wb.compare(corrected, x, reference=model, backends=["onnxruntime"], device="cpu", timing=False).assert_agrees()


def test_a_torch_model_is_corrected_by_a_wrapper_whose_steps_are_part_of_its_build():
    net, x = Stack(), torch.randn(4, 12)
    original = Around(net, after=nn.Sigmoid())
    fix = explain(net, x, original, "torchscript").correct()
    assert fix.result.status == "agrees" and gap(fix.result.outputs, original(x)) < SAME

    for factor in (2, 3):
        wrapped = wb.wrap(net, after=lambda outputs, _, factor=factor: [factor * outputs[0]])
        assert gap(wb.build(wrapped, x, "torchscript", device="cpu")(x), factor * net(x)) < SAME


def test_steps_that_do_not_fit_are_refused_by_name(tmp_path):
    path = export(Stack(), x := torch.randn(4, 12), tmp_path / "m.onnx", input_names=["rows"])
    with pytest.raises(wb.WorkbenchError, match="same names: rows"):
        wb.wrap(path, x, before=lambda inputs: None)
    with pytest.raises(wb.WorkbenchError, match="KeyError.*The inputs are rows"):
        wb.wrap(path, x, before=lambda inputs: {"rows": inputs["image"]})


def test_a_frozen_branch_is_left_to_the_models_author(tmp_path):
    model, quiet = Limiter().eval(), torch.randn(3, 9)
    why = explain(export(model, quiet, tmp_path / "m.onnx"), quiet, model, more_inputs=[20 * quiet])
    assert "Apply" not in repr(why)
    with pytest.raises(wb.WorkbenchError, match="torch.where"):
        why.correct()


def test_the_command_writes_the_corrected_file(tmp_path, capsys):
    model, x = Stack(), torch.randn(4, 12)
    files = [
        export(net, x, tmp_path / name)
        for name, net in (("a.onnx", Around(model, after=nn.Sigmoid())), ("b.onnx", model))
    ]
    arguments = [files[0], "--reference", files[1], "--device", "cpu", "--repair", tmp_path / "c.onnx"]
    assert main(["explain", *map(str, arguments)]) == 1
    assert "a.onnx ends with a sigmoid, which b.onnx lacks" in capsys.readouterr().out
    assert gap(run(tmp_path / "c.onnx", x), model(x)) < SAME


def energy(x):
    centred = x - x.mean(-1, keepdim=True)
    squares = centred * centred
    return squares.mean(-1, keepdim=True)


def peak(x):
    assert bool(x.isfinite().all())
    return x.abs().max().item()


class Normalised(nn.Module):
    def forward(self, x):
        return x / energy(x).sqrt()


class Scaled(nn.Module):
    def forward(self, x):
        scale = peak(x)
        return x / scale


def test_the_source_is_the_line_inside_a_helper_function():
    why = wb.explain(nn.Sequential(Normalised()).eval(), 900 * torch.randn(4, 16), "eager", "fp16", device="cpu")
    assert why.cause == "overflow" and "squares = centred * centred" in repr(why)


def test_the_source_of_a_frozen_number_is_its_item_call(tmp_path):
    model, x = nn.Sequential(nn.Tanhshrink(), Scaled()).eval(), torch.randn(4, 16)
    traced = wb.explain(model, x, "torchscript", "fp32", more_inputs=[3 * x], device="cpu")
    exported = explain(export(model, x, tmp_path / "m.onnx"), x, model, more_inputs=[3 * x])
    for why in (traced, exported):
        assert why.cause == "frozen by tracing" and "return x.abs().max().item()" in repr(why), why
