"""The three widgets in Chromium, in a narrow window."""

import re

import nbformat
import pytest
import torch
from browser import choose, chromium, jupyterlab, press, run_all_cells, screenshot, write_notebook
from models import onnx_chain

import workbench as wb

EXPLORER = """
import time, workbench as wb
from workbench.core import progress
from workbench.scenarios import faults
with progress.bar():
    time.sleep(1.3)
    progress.step("waiting")
model, x = faults.loud_signal()
report = wb.compare(model, x, backends=["eager", "torchscript"], precisions=["fp32", "fp16"], device="cpu")
"""
SHOW = 'wb.Explorer(model, x, backend="eager", precision="fp16", report=report, choose=True)'
OTHERS = """
import workbench as wb
from workbench.scenarios import operator_conformance, tetris
model, pieces = tetris.train(), tetris.pieces()
display(tetris.pieces_figure(pieces))
tetris.Turntable(model, wb.build(model, tetris.graph(pieces), "eager", device="cpu"))
"""
SUITE = """
checks = operator_conformance.original_checks()[-4:]
wb.SuiteExplorer(checks, backends=["onnxruntime", "tensorrt"], device="cpu")
"""


def opened(page, address, name):
    page.goto(address(name))
    page.get_by_text("| Idle").wait_for()
    page.keyboard.press("Control+b")  # closes the file browser
    run_all_cells(page)


def brightness(element):
    return min(map(int, re.findall(r"\d+", element.evaluate("x => getComputedStyle(x).color"))[:3]))


def test_from_a_red_row_to_a_saved_file_and_a_notebook_that_stays_readable(tmp_path):
    path = write_notebook(tmp_path / "job.ipynb", EXPLORER, SHOW)
    with chromium(2900, 800) as page, jupyterlab(tmp_path, "Dark") as (_, address):
        opened(page, address, "job.ipynb")
        panel = page.locator(".wb-panel")
        answer = panel.locator(".wb-answer", has_text=re.compile("eager fp16 differs.*Best on"))
        assert answer.bounding_box()["y"] < panel.locator("table").bounding_box()["y"] and brightness(answer) > 200
        assert panel.locator("tbody tr").count() == 5 and brightness(panel.locator("td").first) > 200
        press(panel, "Explain")
        panel.get_by_text("overflow: a value is too large").wait_for()
        press(panel, "Repair")
        panel.get_by_text("stays in fp32").wait_for()
        assert panel.get_by_text("overflow: a value is too large").is_visible()
        panel.get_by_role("tab", name="Overview").click()
        row = panel.locator("tr", has_text="fp16 repaired")
        assert row.locator("td").nth(2).inner_text().startswith("agrees")
        panel.get_by_role("tab", name="Ship").click()
        press(panel, "Save engine")
        panel.get_by_text("Saved eager fp16 repaired").wait_for()
        assert wb.load(tmp_path / "Sequential_eager_fp16_repaired.pt2").kind == "exported"
        panel.get_by_role("textbox", name="Report").fill("all.json")
        press(panel, "Save report")
        panel.get_by_text(re.compile("Saved .*all.json")).wait_for()
        assert wb.load_report(tmp_path / "all.json").results[-1].kept_in_fp32 == ["block.norm"]
        assert panel.evaluate("x => x.scrollWidth <= x.clientWidth + 1") and page.locator(".wb-copy").is_hidden()
        screenshot(page, "repaired_dark")

        choose(page, "File", "docmanager:save")
        page.get_by_text("Saving completed").wait_for()
        assert not any(output.data for output in nbformat.read(path, 4).cells[0].outputs)
        choose(page, "Kernel", "kernelmenu:restart")
        page.locator(".jp-Dialog .jp-mod-accept").click()
        page.wait_for_timeout(3000)
        page.on("dialog", lambda dialog: dialog.accept())
        page.reload()
        page.locator(".wb-copy tr", has_text="fp16 repaired").wait_for()
        page.get_by_text("model not found").wait_for(state="attached")
        assert "model not found" not in page.locator(".jp-Notebook").inner_text()
        screenshot(page, "reloaded_dark")


@pytest.mark.slow
def test_a_model_is_named_or_uploaded_and_an_edit_clears_its_results(tmp_path):
    cells = "import torch, workbench as wb\nnet = torch.nn.Linear(4, 4).eval()", "wb.Explorer(net, choose=True)"
    write_notebook(tmp_path / "own.ipynb", *cells, "net.bias.data += 1")
    (tmp_path / "broken.npy").write_bytes(b"not an array")
    (mine := tmp_path / "mine").mkdir()
    torch.save(torch.randn(100_000, 32)[:2], mine / "x.pt")  # larger than a websocket's usual limit
    with chromium(2000, 800) as page, jupyterlab(tmp_path) as (_, address):
        opened(page, address, "own.ipynb")
        panel = page.locator(".wb-panel")
        press(panel, "Run")
        panel.get_by_text("Best on").wait_for()
        panel.get_by_text("Run took").wait_for()  # Results show before the run ends, and until then no cell is checked.
        page.locator(".jp-Cell .cm-content").nth(2).click()
        page.keyboard.press("Control+Enter")
        panel.get_by_text("the results were dropped").wait_for()
        assert panel.locator("table").count() == 0

        for box, text, advice in (("Data", "broken.npy", "save it again"), ("Model", "no.onnx", "check its name")):
            panel.get_by_role("textbox", name=box, exact=True).fill(text)
            press(panel, "Run")
            panel.get_by_role("alert").get_by_text(advice).wait_for()
            assert not re.search("Traceback|allow_pickle", panel.inner_text())
        uploads = onnx_chain(mine / "changed.onnx", scaled=1), mine / "x.pt", onnx_chain(mine / "intact.onnx")
        for index, (box, file) in enumerate(zip(("Model", "Data", "Original"), uploads, strict=True)):
            with page.expect_file_chooser() as chooser:
                panel.locator(".widget-upload").nth(index).click()
            chooser.value.set_files(file)
            page.wait_for_function(
                "([x, name]) => x.value.endsWith(name)",
                arg=[panel.get_by_role("textbox", name=box, exact=True).element_handle(), file.name],
            )
        press(panel, "Run")
        panel.locator("td", has_text="differs").wait_for()
        assert "changed.onnx on x.pt, against intact.onnx" in panel.inner_text()
        screenshot(page, "uploaded_light")


@pytest.mark.slow
def test_the_turntable_and_the_matrix(tmp_path):
    write_notebook(tmp_path / "others.ipynb", OTHERS, SUITE)
    with chromium(2700, 800) as page, jupyterlab(tmp_path, "Dark") as (_, address):
        warnings = []
        page.on("console", lambda message: warnings.append(message.text))
        opened(page, address, "others.ipynb")
        turntable, suite = page.locator(".wb-panel").nth(0), page.locator(".wb-panel").nth(1)
        turntable.get_by_text("8 of 8 are right").wait_for()
        for move in range(18):
            turntable.locator(".noUi-handle").nth(move % 3).press("ArrowRight")
        turntable.get_by_label("Mirror").check()
        turntable.get_by_text(re.compile("8 of 8 are right .* In a mirror")).wait_for()
        assert not [text for text in warnings if "WebGL context" in text]
        turntable.locator("select").nth(1).select_option("tf32")
        press(turntable, "Build")
        turntable.get_by_role("alert").wait_for()
        turntable.locator("select").nth(1).select_option("fp32")
        turntable.get_by_role("alert").wait_for(state="detached")

        press(suite, "Run")
        suite.get_by_role("alert").get_by_text("tensorrt is unavailable").wait_for()
        suite.get_by_text("size_floordiv_neg on onnxruntime fp32: differs").first.wait_for()
        assert suite.locator(".widget-gridbox button").count() == 4
        press(suite, "Check IR")
        suite.get_by_text("your IR on onnxruntime").first.wait_for()
        screenshot(page, "others_dark")
        suite.locator("textarea").first.fill("graph(%x : Tensor):\n  %y : Tensor = aten::relu(%x)")
        press(suite, "Check IR")
        suite.get_by_text("Bad IR at line 2").wait_for()
        assert "your IR" not in suite.inner_text()
        suite.get_by_label("onnxruntime").uncheck()
        suite.locator(".widget-gridbox button").first.wait_for(state="detached")
