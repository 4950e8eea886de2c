import time
from types import SimpleNamespace

import language
import numpy as np
import onnxruntime
import pytest
import torch
from models import mlp, onnx_chain
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import workbench as wb
from workbench.backends.pytorch.eager import Eager
from workbench.core import progress
from workbench.inputs import held_out
from workbench.optimizing import clock, splits
from workbench.optimizing.held_out_checks import HeldOutChecks
from workbench.workloads import workload_for
from workbench.workloads.settings import Settings
from workbench.workloads.setup import Setup

SIZE = {"goal": "size", "device": "cpu", "timing": False, "backends": "eager", "time_limit": 1200}


def with_a_delicate_layer():
    """In its second layer, huge weights that meet no activation set the scale of each group."""
    model = nn.Sequential(nn.Linear(64, 128), nn.Linear(128, 64), nn.Linear(64, 256), nn.Linear(256, 8)).eval()
    with torch.no_grad():
        model[0].weight[::32], model[0].bias[::32], model[1].weight[:, ::32] = 0, 0, 1
    return model


def test_only_the_layer_that_needs_it_gets_more_bits_and_the_recipe_builds_the_winner_again():
    model, x = with_a_delicate_layer(), torch.randn(64, 64)
    best = wb.optimize(model, x, **SIZE)
    assert best.result.status == best.baseline.status == "agrees" and best.baseline.precision == "fp32", best
    assert [x.format for x in best.layers] == ["int4_weights", "int8_weights", "int4_weights", "int4_weights"], best
    assert best.result.size_mb < best.baseline.size_mb / 4 and not best.not_tried
    [winner] = [x for x in best.builds if x.is_winner]
    assert winner.held_out and winner.on_front and winner.loss <= 1 and len(best.to_frame()) == len(best.builds)
    again = wb.build(model, x, "eager", best.recipe, calibration=best.calibration, device="cpu")
    assert torch.equal(again(x), best.result.outputs)


def test_an_onnx_file_is_made_smaller_and_the_saved_file_is_the_one_that_was_judged(tmp_path):
    path, x = onnx_chain(tmp_path / "chain.onnx"), torch.randn(32, 32)
    best = wb.optimize(path, x, **SIZE | {"backends": "onnxruntime", "min_sqnr_db": 20})
    assert best.result.sqnr_db >= 20 and {x.format for x in best.layers} == {"int4_weights", "int8_weights"}, best
    session = onnxruntime.InferenceSession(best.save(tmp_path / "best.onnx"), providers=["CPUExecutionProvider"])
    assert np.array_equal(session.run(None, {"t0": x.numpy()})[0], best.result.outputs.numpy())
    assert wb.load_recipe(best.save_bundle(tmp_path / "bundle") / "recipe.json") == best.recipe


def test_a_tasks_verdict_comes_from_items_that_the_search_did_not_see():
    model, x = mlp(64), 4 * torch.randn(640, 16)
    data = DataLoader(TensorDataset(x, model(x).argmax(1)), 40)
    best = wb.optimize(model, data, task="classification", max_drop=0.04, **SIZE)
    assert best.result.status == "agrees" and best.recipe.target.quantised, best
    assert best.result.metric.items == 400 and best.result.metric.chance_if_bad < 0.05


@pytest.mark.parametrize("kind", ["tensor", "tensor with a task", "one batch"])
def test_one_batch_is_split_by_its_items(kind):
    model, x = mlp(), torch.randn(40, 16)
    setup = Setup(model, Settings("cpu", task=None if kind == "tensor" else "classification"))
    workload = workload_for(setup, DataLoader(TensorDataset(x, torch.arange(40) % 8), 40) if "one" in kind else x)
    split = splits.split(workload.item_keys(), decodes=False, calibrates=True)
    search = {key for batch in workload.only(split.search).item_keys() for key in batch}
    calibration = held_out.digests_of(workload.calibration_from(split.calibration))
    assert (len(search), len(calibration)) == (10, 5) and search | calibration == workload.without(split.used).searched


def test_a_language_model_keeps_its_limit_on_held_out_prompts():
    model, layer = language.llama(), "model.layers.1.mlp.down_proj"
    with torch.no_grad():
        model.model.layers[1].mlp.up_proj.weight[::32] = 0
        model.get_submodule(layer).weight[:, ::32] = 3
    prompts = wb.inputs.prompts(torch.randint(3, 96, (8, 30)).tolist(), model, new_tokens=8)
    best = wb.optimize(model, prompts, max_kl=0.006, **SIZE)
    assert best.result.status == "agrees" and best.result.metric.value <= 0.006 and len(best.result.texts) == 3, best
    assert best.result.precision == "int4_weights" and layer in best.result.raised_to_8_bits, best


def test_if_nothing_keeps_the_budget_the_answer_is_fp32():
    best = wb.optimize(mlp(), torch.randn(1, 16), min_sqnr_db=100, **SIZE)
    assert best.result is best.baseline and best.result.status == "agrees" and "Nothing beats fp32" in best.summary


def test_a_build_that_is_slower_than_fp32_never_wins():
    class Slow(wb.Backend):
        name = "slow_when_reduced"

        def build(self, plan):
            module = self.module(plan)
            return (lambda x: time.sleep(0.05) or module(x)) if plan.target.reduced else module

    wb.register_backend(Slow())
    best = wb.optimize(mlp(), torch.randn(8, 16), backends="slow_when_reduced", precisions="fp16", device="cpu")
    assert best.result is best.baseline and [x.status for x in best.builds] == ["agrees", "agrees"], best


def test_a_build_that_is_faster_wins():
    class Slow(wb.Backend):
        name = "slow_in_fp32"

        def build(self, plan):
            module = self.module(plan)
            return module if plan.target.reduced else lambda x: time.sleep(0.05) or module(x)

    wb.register_backend(Slow())
    best = wb.optimize(mlp(), torch.randn(8, 16), backends="slow_in_fp32", precisions="fp16", device="cpu")
    assert (best.result.precision, best.result.status, best.baseline.precision) == ("fp16", "agrees", "fp32"), best


@pytest.mark.parametrize("judges_reduced_builds", [True, False])
def test_the_baseline_is_the_fastest_backend_at_fp32(judges_reduced_builds, monkeypatch):
    class Slow(wb.Backend):
        name = "always_slow"

        def build(self, plan):
            module = self.module(plan)
            return lambda x: time.sleep(0.05) or module(x)

    wb.register_backend(Slow())
    monkeypatch.setattr(HeldOutChecks, "are_open", judges_reduced_builds)
    best = wb.optimize(mlp(), torch.randn(8, 16), backends=[Slow.name, "eager"], precisions="fp32", device="cpu")
    assert best.result is best.baseline and (best.result.backend, best.result.status) == ("eager", "agrees"), best


@pytest.mark.parametrize(("backends", "expected"), [(["eager"], "eager"), (["eager", "onnxruntime"], "onnxruntime")])
def test_for_speed_int8_is_built_on_eager_only_if_no_runtime_has_run_it(backends, expected):
    best = wb.optimize(mlp(), torch.randn(8, 16), backends=backends, device="cpu")
    assert {x.backend for x in best.builds if x.recipe.precision == "int8"} == {expected}, best


def test_the_time_limit_leaves_an_answer_and_a_list_of_what_was_not_tried():
    best = wb.optimize(mlp(), torch.randn(8, 16), **SIZE | {"time_limit": 1e-3})
    assert best.result.status == "agrees" and "time limit" in best.summary and "int4_weights" in best.not_tried[0]


def test_the_time_limit_stops_a_build_that_is_under_way_and_keeps_an_earlier_one(monkeypatch):
    class Stuck(Eager):
        name = "stuck_in_bf16"

        def build(self, plan):
            if plan.target.name == "bf16":
                progress.step("stuck")
                time.sleep(3600)
            return super().build(plan)

    now = SimpleNamespace(monotonic=lambda: 0.0)

    def show(text, done):
        if "stuck" in text.split(": ")[-1].split():
            now.monotonic = lambda: 5000.0

    wb.register_backend(Stuck())
    monkeypatch.setattr(clock, "time", now)
    settings = SIZE | {"backends": "stuck_in_bf16", "precisions": ["fp16", "bf16"]}
    with progress.watching(progress.Watcher(show)):
        best = wb.optimize(mlp(), torch.randn(8, 16), **settings)
    assert best.result.status == "agrees" and "time limit" in best.summary and "bf16" in best.not_tried[0], best
    assert [x.recipe.name for x in best.builds] == ["fp32", "fp16"] and best.recipe.name == "fp16"


def test_on_a_dataset_a_build_whose_time_cannot_win_is_not_judged():
    class Slow(wb.Backend):
        name = "slow_but_in_fp16"

        def build(self, plan):
            module, seconds = self.module(plan), {"fp32": 0.03, "fp16": 0, "bf16": 0.09}[plan.target.name]
            return lambda x: time.sleep(seconds) or module(x)

    wb.register_backend(Slow())
    data = DataLoader(TensorDataset(torch.randn(64, 16)), 8)
    best = wb.optimize(mlp(), data, backends="slow_but_in_fp16", precisions=["bf16", "fp16"], device="cpu")
    assert [(x.recipe.name, x.status) for x in best.builds[1:]] == [("bf16", "unchecked"), ("fp16", "agrees")], best
    assert best.recipe.name == "fp16" and best.builds[1].latency_ms > 90


@pytest.mark.parametrize("by_keyboard", [False, True])
def test_an_interrupted_search_returns_the_best_so_far(by_keyboard, tmp_path):
    def show(text, done):
        if "best so far: eager int8_weights" in text:
            if by_keyboard:
                raise KeyboardInterrupt
            watcher.cancel.set()

    with progress.watching(watcher := progress.Watcher(show)):
        best = wb.optimize(mlp(), torch.randn(8, 16), **SIZE)
    assert (best.result.precision, best.result.status) == ("int8_weights", "agrees") and "cancelled" in best.summary


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"goal": "small"}, "Unknown goal"), ({"time_limit": 0}, "time_limit"), ({"timing": False}, "has to time")],
)
def test_a_bad_request_is_an_error(settings, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.optimize(mlp(), torch.randn(8, 16), **settings)
