import threading

import pytest
import torch
from models import mlp, onnx_file
from onnx import helper

import workbench as wb
from workbench.cli import main
from workbench.core import progress
from workbench.core.errors import Cancelled
from workbench.shipping.tuning import race
from workbench.workloads.tensors.batches import in_batches


def lap(items, *turns):
    return race.Lap(items, [list(turn) for turn in turns])


def test_a_race_drops_the_slow_and_the_late_and_ends_when_the_leader_has_enough_calls():
    quick, slow, close = ([[ms] * 50] * 3 for ms in (10, 20, 10.5))
    assert race.still_running([lap(1, *quick), lap(1, *slow), lap(1, *close)], None) == [0, 2]
    assert race.still_running([lap(1, *quick), lap(8, *slow)], None) == [1]
    assert race.still_running([lap(1, *quick), lap(8, *slow)], 15) == [0]
    assert race.still_running([lap(1, *quick * 4), lap(1, *close * 4)], None) == [0]
    assert race.still_running([lap(1, *quick * 6), lap(1, *close * 4)], None) == []
    assert lap(1, *quick * 6, [50] * 20).is_over(15) and not lap(1, *quick * 6, [50] * 5).is_over(15)


def test_every_item_is_checked_and_repeats_are_unlike():
    given = {"x": torch.randn(3, 4), "ids": torch.arange(3), "scale": torch.tensor(2.0)}
    assert [call["ids"].tolist() for call in in_batches(given, 2)] == [[0, 1], [2, 0]]
    [large] = in_batches(given, 8)
    assert torch.equal(large["x"][:3], given["x"]) and len(large["x"].unique(dim=0)) == 8 and large["scale"] == 2


def test_only_a_setting_that_agrees_at_its_own_batch_size_wins(tmp_path):
    @wb.register_backend
    class Mixing(wb.Backend):
        name = "mixing"

        def build(self, plan):
            module = self.module(plan)
            return lambda x: module(x).flip(0) if len(x) > 4 else module(x)

    choices = {"backends": "mixing", "precisions": "fp32", "threads": [1], "device": "cpu"}
    steps = []
    with progress.watching(progress.Watcher(lambda *step: steps.append(step))):
        tuning = wb.tune(mlp(), torch.randn(1, 16), batch_sizes=[4, 256], **choices)
    best, frame = tuning.best(), tuning.to_frame()
    assert frame.status.tolist() == ["agrees", "differs"] and (best.batch_size, best.threads) == (4, 1)
    assert best.calls >= 100 and best.p99_ms >= best.latency_ms and best.name in str(tuning)
    assert [done for _, done in steps] == sorted(done for _, done in steps) and "the leaders" in steps[-1][0]
    assert wb.load_report(tuning.save(tmp_path / "tuning.json")) == tuning
    assert list(tuning.plot().data[0].y) == frame.items_per_s.tolist()


def test_a_budget_that_nothing_meets_stops_at_the_smallest_batch(tmp_path, capsys):
    (tmp_path / "net.py").write_text("import torch\nnet = torch.nn.Linear(4, 4).eval()\n")
    flags = f"--backend eager --precision fp32 --device cpu --threads 1 --batch-sizes 1 8 --out {tmp_path}/t.json"
    assert main(["tune", f"{tmp_path}/net.py:net", *flags.split(), "--p99-ms", "1e-6"]) == 1
    assert "No setting agrees within a p99 of 1e-06 ms" in capsys.readouterr().out
    assert [bool(x.calls) for x in wb.load_report(tmp_path / "t.json")] == [True, False]


def test_on_a_dataset_the_winner_has_met_the_metric():
    model, x = mlp(), 4 * torch.randn(64, 16)
    data = torch.utils.data.TensorDataset(x, model(x).argmax(1))
    choices = {"backends": "torchscript", "precisions": "fp32", "threads": 1, "batch_sizes": 16, "device": "cpu"}
    assert wb.tune(model, data, task="classification", **choices).best().batch_size == 16
    [setting] = tuning = wb.tune(mlp(), data, task="classification", reference=model, **choices)
    assert tuning.best() is None and setting.status == "differs" and "accuracy" in setting.reason


def test_it_can_be_cancelled():
    cancel = threading.Event()
    watcher = progress.Watcher(lambda text, _: "batch" in text and cancel.set(), cancel)
    with progress.watching(watcher), pytest.raises(Cancelled):
        wb.tune(mlp(), torch.randn(2, 16), backends="eager", batch_sizes=2, device="cpu")


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"threads": [0]}, "threads"),
        ({"batch_sizes": []}, "batch_sizes"),
        ({"p99_ms": -1}, "p99_ms"),
        ({"batch_sizes": 5}, "Batch size 5"),
    ],
)
def test_bad_settings_are_named(settings, words, tmp_path):
    with pytest.raises(wb.WorkbenchError, match=words):
        wb.tune(
            onnx_file(tmp_path / "fixed.onnx", [helper.make_node("Relu", ["x"], ["y"])], {"x": [2]}, {"y": [2]}),
            device="cpu",
            **settings,
        )


@pytest.mark.parametrize("backend", ["eager", "onnxruntime", "openvino"])
def test_an_engine_keeps_its_own_threads_and_leaves_torchs_alone(backend):
    before, seen = torch.get_num_threads(), []
    model = mlp()
    engine = wb.build(model, x := torch.randn(2, 16), backend, device="cpu", threads=before + 1)
    if backend == "eager":
        engine.function.register_forward_hook(lambda *_: seen.append(torch.get_num_threads()))
    elif backend == "onnxruntime":
        seen.append(engine.session.get_session_options().intra_op_num_threads)
    else:
        seen.append(int(engine.config["INFERENCE_NUM_THREADS"]))
    torch.testing.assert_close(engine(x), model(x))
    assert seen == [before + 1] and torch.get_num_threads() == before


@pytest.mark.parametrize(
    ("search", "message"),
    [
        ({"batch_sizes": [60_000]}, "would need .* WORKBENCH_MEMORY_GB allows 0.20 GB"),
        ({"batch_sizes": [10**400]}, "would need over a billion GB"),
        ({"batch_sizes": range(1, 10**12)}, "more than 64 choices"),
        ({"threads": [10**6]}, "threads is a whole number from 1 to"),
        ({"more_inputs": (torch.ones(1) for _ in range(10**12))}, "never ends"),
    ],
)
def test_absurd_sizes_are_refused_before_anything_is_made(search, message, monkeypatch):
    monkeypatch.setenv("WORKBENCH_MEMORY_GB", "0.2")
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.tune(torch.nn.Linear(1024, 2).eval(), torch.randn(4, 1024), backends="eager", device="cpu", **search)


def test_absurd_shapes_and_batches_of_a_dataset_are_refused():
    with pytest.raises(wb.WorkbenchError, match="would need"):
        wb.inputs.random(torch.nn.Linear(4, 4), sizes={"input": (0, 10**30)})
    with pytest.raises(wb.WorkbenchError, match="batch_size is at most"):
        wb.inputs.dataset(["a text"], batch_size=10**30)
