"""What `optimize` found: as text, figures and files, on the command line and in the Explorer."""

import json
import math
import signal
import subprocess
import sys

import numpy as np
import pytest
from browser import chromium, jupyterlab, run_all_cells, screenshot, write_notebook
from models import ROOT, onnx_chain
from test_explorer import finished

import workbench as wb
from workbench.cli import main
from workbench.core import progress
from workbench.reports.optimization import MeasuredBuild, mark_front

STORED = ROOT / "tests/stored/optimization_v1.json"


@pytest.fixture
def found():
    return wb.load_report(STORED)


def traces(found):
    return {trace.name: trace for trace in found.plot().data}


def test_the_text_names_the_winner_the_budget_and_what_was_not_tried(found):
    found.not_tried = ["There was no time for <b>int8</b>."]
    [winner] = [line for line in str(found).splitlines() if "(the best)" in line]
    assert found.recipe.name in winner and "held-out data" in winner
    assert found.budget in str(found) and str(found).endswith(found.summary)
    assert "no time for &lt;b&gt;int8" in found._repr_html_()


def test_a_long_search_shows_its_winner_and_says_how_many_builds_are_left_out(found):
    tiny = [MeasuredBuild("eager", wb.Recipe("int4_weights"), "differs", 1e-9 * n, 1, 30.0 - n) for n in range(1, 21)]
    found.builds += tiny
    mark_front(found.builds, found.goal)
    assert "(the best)" in str(found) and f"leaves out {len(found.builds) - 12} builds" in str(found)


def test_the_figure_has_the_winner_under_the_budget_and_a_bar_for_each_layer(found):
    found.builds.append(MeasuredBuild("aoti", wb.Recipe("fp16"), "differs", 0.01, 1, math.inf))
    drawn = traces(found)
    assert drawn["best"].x == (found.result.size_mb,)
    assert drawn["best"].y[0] <= drawn["budget"].y[0] < drawn["aoti"].y[0] < math.inf
    for place, layer in enumerate(found.layers):
        bars = drawn[layer.format]
        assert bars.y[bars.x.index(place)] == layer.weights
    found.goal = "speed"
    assert traces(found)["best"].x == tuple(x.latency_ms for x in found.builds if x.is_winner)


def test_a_search_that_measured_nothing_still_shows(found):
    found.builds, found.layers = [], []
    assert "no build was measured" in found.plot().to_json() and found.result.name in str(found)


def test_the_findings_are_saved_in_each_format_and_hold_no_model(found, tmp_path):
    found.builds[0].loss = math.inf
    saved = found.save_report(tmp_path / "best.json")
    assert wb.load_report(saved) == found
    assert json.loads(saved.read_text(), parse_constant=pytest.fail)["version"] == 1
    for suffix in ("html", "md", "csv"):
        assert "onnxruntime" in found.save_report(tmp_path / f"best.{suffix}").read_text()
    with pytest.raises(wb.WorkbenchError, match="use save_report"):
        found.save(saved)
    with pytest.raises(wb.WorkbenchError, match="holds no model"):
        found.save(tmp_path / "model.onnx")


def test_the_findings_open_without_torch():
    code = f"import sys; sys.modules['torch'] = None; import workbench as wb; print(wb.load_report({str(STORED)!r}))"
    assert "(the best)" in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout


@pytest.fixture
def chain(tmp_path, monkeypatch):
    """The arguments for a small ONNX file with enough items to split."""
    monkeypatch.chdir(tmp_path)
    onnx_chain("chain.onnx")
    np.save("x.npy", np.random.default_rng(0).standard_normal((64, 32), np.float32))
    return ["chain.onnx", "--inputs", "x.npy", "--backend", "onnxruntime", "--device", "cpu", "--goal", "size"]


@pytest.mark.slow
def test_the_command_bundles_the_best_file_with_its_recipe(chain, capsys):
    assert main(["optimize", *chain, "--out", "best", "--report", "best.json"]) == 0
    found = wb.load_report("best.json")
    assert found.result.size_mb < found.baseline.size_mb and found.summary in capsys.readouterr().out
    assert wb.load_recipe("best/recipe.json") == found.recipe
    assert subprocess.run([sys.executable, "best/check.py"]).returncode == 0


@pytest.mark.slow
def test_ctrl_c_keeps_the_best_file_so_far(chain, capsys, request):
    def interrupt(text, done):
        if "best so far" in text and not shown:
            shown.append(text)
            signal.raise_signal(signal.SIGINT)

    shown, before = [], signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    with progress.watching(progress.Watcher(interrupt)):
        assert main(["optimize", *chain, "--out", "best"]) == 0
    assert "best so far: onnxruntime fp32" in shown[0] and "cancelled" in capsys.readouterr().out
    assert wb.load_recipe("best/recipe.json") == wb.Recipe("fp32")


def test_the_command_refuses_a_bad_place_before_it_searches(chain, tmp_path, capsys):
    (tmp_path / "recipe.json").write_text("mine")
    for place in (["--out", "."], ["--out", "x.npy"], ["--out", "best", "--report", "best.xlsx"]):
        assert main(["optimize", *chain, *place]) == 2 and capsys.readouterr().out == ""
    assert (tmp_path / "recipe.json").read_text() == "mine"


@pytest.mark.slow
def test_the_command_fails_and_bundles_nothing_if_no_build_agrees(chain, tmp_path, capsys):
    onnx_chain("changed.onnx", scaled=1)
    assert main(["optimize", *chain, "--reference", "changed.onnx", "--out", "best"]) == 1
    assert capsys.readouterr().out.splitlines()[-1].startswith("FAILED") and not list(tmp_path.glob("best/*"))


@pytest.mark.slow
def test_the_explorer_optimizes_saves_cancels_and_forgets_after_an_edit(chain, tmp_path):
    explorer = wb.Explorer("chain.onnx", "x.npy", backends=["onnxruntime"], device="cpu")
    row = explorer.ship
    row.goal.value = "size"
    best = finished(explorer, row.optimize_button.click).best
    assert best.result.size_mb < best.baseline.size_mb and best.recipe.name in explorer._summary()
    finished(explorer, row.saves["best"].button.click)
    assert wb.load_recipe(tmp_path / "chain_best_size/recipe.json") == best.recipe

    explorer._step.observe(lambda change: "best so far" in change.new and explorer.cancel(), "value")
    assert "cancelled" in finished(explorer, explorer.optimize).best.summary

    onnx_chain("chain.onnx", scaled=1)
    row.saves["findings"].button.click()
    assert explorer.wait(60) and "have changed" in explorer.message.value and explorer.best is None


@pytest.mark.slow
def test_the_optimize_button_in_jupyterlab(chain, tmp_path):
    cell = 'import workbench as wb\nwb.Explorer("chain.onnx", "x.npy", backends=["onnxruntime"], device="cpu")'
    write_notebook(tmp_path / "best.ipynb", cell)
    with chromium(1900, 1100) as page, jupyterlab(tmp_path) as (_, address):
        page.goto(address("best.ipynb"))
        run_all_cells(page)
        panel = page.locator(".wb-panel")
        panel.get_by_role("tab", name="Ship").click()
        panel.get_by_label("Goal").select_option("size")
        panel.get_by_role("button", name="Optimize").click()
        panel.get_by_text("best so far: onnxruntime").wait_for()
        screenshot(page, "optimizing")
        panel.locator("td", has_text="(the best)").wait_for()
        panel.locator(".legendtext", has_text="budget").wait_for()
        panel.get_by_role("button", name="Save best").click()
        panel.get_by_text("Saved the bundle in").wait_for()
        screenshot(page, "optimized")
    assert (tmp_path / "chain_best_size/model.onnx").exists()
