"""What can be typed into the Explorer, and the picture that it draws for each task."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from gguf_models import TEXTS, changed, judged, needs_llamacpp, tiny, written
from models import mlp, onnx_chain
from test_explorer import finished, shown
from torch import nn

import workbench as wb

QUICK = {"backend": "eager", "precision": "fp16", "device": "cpu", "timing": False}


def fill(explorer, **texts):
    for name, text in texts.items():
        explorer.sources.boxes[name].value = text if isinstance(text, bool) else str(text)
    return explorer


def refused(explorer, action):
    action()
    assert explorer.wait(200)
    return explorer.message.value


def picture(explorer):
    area = explorer.overview.picture
    return area.text.value + json.dumps(area.figures.outputs)


@pytest.mark.parametrize(("suffix", "write"), [(".csv", "to_csv"), (".parquet", "to_parquet")])
def test_a_tables_columns_limit_task_and_budget_are_typed(suffix, write, tmp_path):
    model, x = nn.Linear(2, 1).eval(), torch.randn(400, 2)
    table = pd.DataFrame({"a": x[:, 0].numpy(), "b": x[:, 1].numpy(), "other": 1.0, "shop": np.arange(400) // 2})
    table["price"] = (model(x)[:, 0] + 0.1 * torch.randn(400)).detach().numpy()
    getattr(table, write)(path := tmp_path / f"sales{suffix}", index=False)
    explorer = wb.Explorer(model, choose=True, **QUICK)
    fill(explorer, data=path, columns="a, b", label="price", group="shop", limit=300, task="regression", max_drop="2%")
    metric = finished(explorer, explorer.run).result.metric
    assert (metric.name, metric.items, metric.max_drop, explorer.report.data) == ("rmse", 300, 0.02, path.name)
    assert "Predicted against true" in picture(explorer)

    getattr(table[:200], write)(path, index=False)
    assert finished(explorer, explorer.run).result.metric.items == 200
    for typed, words in (({"label": "prize"}, "prize"), ({"limit": "many"}, "Limit is a whole number")):
        assert words in refused(fill(explorer, **typed), explorer.run) and explorer.result.metric.items == 200
        assert explorer.message in explorer.sources.place.children and explorer.sources.more_button.value


def test_feedback_and_a_pattern_of_further_calls_draw_the_drift(tmp_path):
    def step(x, state):
        return x * state, 0.9 * state + x

    for number in range(1, 12):
        np.savez(tmp_path / f"call_{number}.npz", x=np.full(4, number / 7, np.float32))
    explorer = wb.Explorer(step, {"x": torch.ones(4), "state": torch.ones(4)}, **QUICK)
    fill(explorer, more_inputs=tmp_path / "call_*.npz", feedback="state=1")
    assert len(finished(explorer, explorer.run).result.drift) == 12 and "the error of each call" in picture(explorer)
    assert "input=output" in refused(fill(explorer, feedback="state"), explorer.run)


def test_calibration_data_and_a_recipe_are_typed(tmp_path):
    np.save(tmp_path / "quiet.npy", np.random.default_rng(0).normal(size=(16, 32)).astype(np.float32) / 100)
    recipe = wb.Recipe("int8_calib", {"matmul0": "fp32"})
    explorer = wb.Explorer(onnx_chain(tmp_path / "m.onnx"), torch.randn(16, 32), device="cpu", timing=False)
    explorer.sources.recipe.value = str(recipe.save(tmp_path / "recipe.json"))
    assert "There is no file" in refused(fill(explorer, calibration=tmp_path / "quite.npy"), explorer.run)
    result = finished(fill(explorer, calibration=tmp_path / "quiet.npy"), explorer.run).result
    assert (result.recipe, result.status) == (recipe, "differs")
    assert explorer.report.request.settings["calibration"] == "quiet.npy"


def test_the_notebooks_own_further_inputs_go_only_with_its_own_data(tmp_path):
    torch.save(torch.ones(2), path := tmp_path / "x.pt")
    explorer = wb.Explorer(torch.square, torch.ones(2), more_inputs=[torch.full((2,), 1e3)], choose=True, **QUICK)
    first, own = finished(explorer, explorer.run).result, explorer.sources.texts["data"]
    assert first.status == "differs"
    assert finished(fill(explorer, data=path), explorer.run).result.status == "agrees"
    assert finished(fill(explorer, data=own), explorer.load).result is first


def test_saving_from_code_refuses_while_the_boxes_name_another_model(tmp_path):
    explorer = wb.Explorer(mlp(), torch.randn(4, 16), choose=True, **QUICK)
    fill(finished(explorer, explorer.run), model="other.onnx")
    for save in (explorer.save, explorer.save_engine, explorer.save_bundle):
        with pytest.raises(wb.WorkbenchError, match="another model"):
            save(tmp_path / "out.json")
    assert "The boxes have changed" in shown(explorer) and not list(tmp_path.iterdir())


def test_a_model_can_be_left_to_the_boxes(tmp_path):
    explorer = wb.Explorer(device="cpu", timing=False)
    assert "Name a model" in refused(explorer, explorer.run)
    assert finished(fill(explorer, model=onnx_chain(tmp_path / "m.onnx")), explorer.run).result.status == "agrees"


def test_a_classifier_is_drawn_as_answers_and_with_labels_as_its_metric():
    model, x = wb.load(mlp()), torch.randn(2000, 16)
    model.class_names = [f"<kind {number}>" for number in range(8)]
    explorer = wb.Explorer(model, x[:3], **QUICK)
    answer = int(model.source(x[:1]).argmax())
    assert f"item 0: &lt;kind {answer}&gt;" in picture(finished(explorer, explorer.run))
    assert "No answer changed" in picture(explorer)
    data = [(x, model.source(x).argmax(1))]
    explorer = wb.Explorer(model, data, task="classification", **QUICK | {"precision": "fp32"})
    assert all(words in picture(finished(explorer, explorer.run)) for words in ("No answer changed", "budget"))
    assert repr(explorer.result.changed()) == "No answer changed." and "item" in explorer.result.changed()


def test_tune_keeps_to_the_pickers():
    explorer = wb.Explorer(mlp(), torch.randn(2, 16), backend="torchscript", device="cpu", threads=1)
    explorer.speed.batch_sizes.value = "two"
    assert "whole numbers" in refused(explorer, explorer.tune) and explorer.message in explorer.speed.place.children
    explorer.speed.batch_sizes.value = "2"
    tuning = finished(explorer, explorer.tune)._session.tunings["cpu"]
    assert [(x.backend, x.precision, x.batch_size) for x in tuning] == [("torchscript", "fp32", 2)]


@pytest.mark.slow
@needs_llamacpp
def test_a_gguf_file_is_checked_explained_and_mended_against_its_original(tmp_path):
    original = tiny()
    file = changed(written(original, tmp_path / "good.gguf"), tmp_path / "bad.gguf", {"llama.rope.freq_base": 100.0})
    (tmp_path / "prompts.txt").write_text("\n".join(TEXTS))
    explorer = wb.Explorer(reference=original, device="cpu", timing=False)
    finished(fill(explorer, model=file, data=tmp_path / "prompts.txt", new_tokens=10), explorer.run)
    assert (explorer.result.name, explorer.result.status) == ("llamacpp as_is", "differs")
    assert explorer.explain_button.layout.display is None and explorer.repair_button.layout.display is None
    assert "llama.rope.freq_base" in finished(explorer, explorer.explain).layers.why.text.value
    row = finished(explorer, explorer.repair).ship.saves["engine"]
    assert row.path.value == "bad_mended.gguf"
    row.path.value = str(tmp_path / "mended.gguf")
    finished(explorer, row.button.click)
    assert judged(tmp_path / "mended.gguf", original).status == "agrees"
    assert "llama.rope.freq_base" in explorer.save(tmp_path / "page.html").read_text()
