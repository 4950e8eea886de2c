"""The Explorer in notebook 06, as a user works with it. The tests share one JupyterLab, and most of them one kernel."""

import re
import shutil
import time

import nbformat
import pytest
import torch
from browser import (
    choose,
    chromium,
    in_view,
    jupyterlab,
    press,
    restart_kernel,
    run_all_cells,
    save_notebook,
    screenshot,
)
from models import ROOT, onnx_chain
from playwright.sync_api import expect

import workbench as wb

pytestmark = pytest.mark.slow
NOTEBOOK = "06_your_model.ipynb"
SLOW_BUILD = """
import pathlib, time, torch

def build():
    for step in range(6000):
        pathlib.Path("progress.txt").write_text(str(step))
        time.sleep(0.1)
    return torch.nn.Linear(32, 2).eval()
"""


class Lab:
    """The open notebook, and the steps that the tests repeat."""

    def __init__(self, page, folder, address):
        self.page, self.folder, self.address, self.panel = page, folder, address, page.locator(".wb-panel")
        self.status, self.answer = self.panel.get_by_role("status"), self.panel.locator(".wb-answer")

    def box(self, name):
        return self.panel.get_by_role("textbox", name=name, exact=True)

    def tab(self, name):
        self.panel.get_by_role("tab", name=name).click()

    def finish(self, button):
        """Press a button and wait for its job, which an earlier job of that name must not stand in for."""
        self.page.evaluate("document.querySelector('.wb-status [role=status]')?.remove()")
        press(self.panel, button)
        self.status.get_by_text(re.compile(f"{button} (took|did not finish)")).wait_for()

    def check(self, model, original="intact.onnx"):
        self.tab("Overview")
        for name, text in (("Model", model), ("Data", "signals.pt"), ("Original", original)):
            self.box(name).fill(text)
        self.finish("Run")

    def scroll_to(self, element):
        """A notebook draws only the cells that are near the screen."""
        self.page.get_by_text("| Idle").wait_for()
        self.page.get_by_role("heading", name="Explore").evaluate("x => x.scrollIntoView()")
        element.wait_for()
        element.evaluate("x => x.scrollIntoView()")

    def reload(self):
        self.page.reload()
        self.page.locator(".jp-Notebook").wait_for()


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lab")
    shutil.copy(ROOT / "notebooks" / NOTEBOOK, folder)
    for name, scaled in (("intact", None), ("good", None), ("changed", 1)):
        onnx_chain(folder / f"{name}.onnx", scaled=scaled)
    torch.save(torch.randn(4, 32, generator=torch.Generator().manual_seed(0)), folder / "signals.pt")
    (folder / "slow.py").write_text(SLOW_BUILD)
    expect.set_options(timeout=60_000)
    with chromium(900, 1366) as page, jupyterlab(folder) as (_, address):
        page.on("dialog", lambda dialog: dialog.accept())
        page.goto(address(NOTEBOOK))
        run_all_cells(page)
        lab = Lab(page, folder, address)
        lab.answer.wait_for()
        lab.scroll_to(lab.panel)
        yield lab


def test_the_answer_fits_one_screen_and_works_by_keyboard(lab):
    for name, text in (("Model", "changed.onnx"), ("Data", "signals.pt"), ("Original", "intact.onnx")):
        lab.box(name).fill(text)
    lab.page.keyboard.press("Enter")
    lab.status.get_by_text("Run took").wait_for()
    expect(lab.answer).to_contain_text("onnxruntime fp32 differs")
    parts = lab.box("Model"), lab.status, lab.answer, lab.panel.locator(".wb-results"), lab.panel.locator(".legend")
    assert all(map(in_view, parts))
    screenshot(lab.page, "one_screen")

    lab.panel.get_by_label("Backend", exact=True).press("ArrowDown")
    lab.panel.get_by_role("button", name="Run", exact=True).press("Enter")
    expect(lab.panel.locator(".wb-results tr")).to_have_count(3)
    lab.panel.locator(".wb-results td", has_text="onnxruntime").click()
    expect(lab.panel.get_by_label("Backend", exact=True)).to_have_value("onnxruntime")
    lab.panel.get_by_role("tab", name="Overview").press("ArrowRight")
    lab.page.keyboard.press("Enter")
    lab.panel.get_by_text("ran with CPUExecutionProvider").wait_for()


def test_a_mistyped_path_keeps_the_results_and_is_reported_beside_its_box(lab):
    lab.check("good.onnx")
    lab.check("godo.onnx")
    alert = lab.panel.get_by_role("alert")
    expect(alert).to_contain_text("godo.onnx: check its name")
    assert 0 < alert.bounding_box()["y"] - lab.box("Model").bounding_box()["y"] < 60
    expect(lab.panel).to_contain_text("good.onnx on signals.pt, against intact.onnx")
    expect(lab.panel.locator(".wb-results")).to_contain_text("agrees")
    screenshot(lab.page, "mistyped")


def test_save_report_is_about_the_model_that_is_typed(lab):
    lab.check("good.onnx")
    shutil.copy(lab.folder / "changed.onnx", lab.folder / "third.onnx")
    lab.box("Model").fill("third.onnx")
    lab.tab("Ship")
    lab.finish("Save report")
    report = wb.load_report(lab.folder / "third_report.html")
    assert (report.model, report.results[0].status) == ("third.onnx", "differs")
    lab.box("Baseline").fill("third_report.html")
    lab.finish("Diff")
    expect(lab.panel).to_contain_text("No regression")
    screenshot(lab.page, "ship")


def test_cancel_stops_a_slow_build_function_and_a_bundle(lab):
    lab.check("good.onnx")
    lab.box("Model").fill("slow.py:build")
    press(lab.panel, "Run")
    lab.status.get_by_text("loading slow.py:build").wait_for()
    while not (progress := lab.folder / "progress.txt").exists():
        time.sleep(0.1)
    press(lab.panel, "Cancel")
    lab.status.get_by_text("Run was cancelled").wait_for()
    expect(lab.panel.locator(".wb-results")).to_contain_text("agrees")
    time.sleep(0.5)
    last_step = progress.read_text()

    lab.box("Model").fill("good.onnx")
    lab.tab("Ship")
    press(lab.panel, "Save bundle")
    lab.page.wait_for_function("""() => {
        const cancel = [...document.querySelectorAll(".wb-bar button")].find(x => x.innerText.trim() === "Cancel");
        return document.querySelector(".wb-status").innerText.includes("check.py") && (cancel.click(), true);
    }""")
    lab.status.get_by_text("Save bundle was cancelled").wait_for()
    assert not list(lab.folder.glob("*_bundle")) and progress.read_text() == last_step


def test_the_page_saved_after_explain_has_the_findings(lab):
    lab.check("changed.onnx")
    lab.finish("Explain")
    expect(lab.panel).to_contain_text("different weights")
    lab.panel.locator(".iciclelayer .slice").first.wait_for()
    screenshot(lab.page, "layers")
    lab.panel.locator(".iciclelayer .slice").last.evaluate("x => x.scrollIntoView()")
    assert in_view(lab.status) and in_view(lab.panel.get_by_role("button", name="Cancel"))
    screenshot(lab.page, "scrolled")
    lab.tab("Ship")
    lab.finish("Save report")

    lab.page.locator(".jp-DirListing-item", has_text="changed_report.html").dblclick()
    saved = lab.page.frame_locator(".jp-HTMLViewer iframe")
    for words in ("changed.onnx on signals.pt", "matmul1", "Remedy", "press Trust HTML"):
        expect(saved.locator("body")).to_contain_text(words, use_inner_text=True)
    screenshot(lab.page, "saved_page")
    lab.page.get_by_text("Trust HTML", exact=True).click()
    saved.locator(".iciclelayer .slice").first.wait_for()
    choose(lab.page, "File", "application:close")
    lab.scroll_to(lab.panel)


def test_the_saved_copy_follows_after_a_reload_and_its_cell_comes_back_on_my_model(lab):
    page, copy = lab.page, lab.page.locator(".wb-copy")
    lab.check("good.onnx")
    save_notebook(page)
    lab.reload()
    lab.scroll_to(lab.panel)
    with page.expect_file_chooser() as chooser:
        lab.panel.locator(".widget-upload").first.click()
    chooser.value.set_files(shutil.copy(lab.folder / "changed.onnx", lab.folder / "uploaded.onnx"))
    expect(lab.box("Model")).to_have_value(re.compile("/uploaded.onnx$"))
    lab.finish("Run")
    expect(copy).to_contain_text("uploaded.onnx")
    save_notebook(page)
    [cell] = [x for x in nbformat.read(lab.folder / NOTEBOOK, 4).cells if "wb.Explorer" in x.source]
    assert "differs" in str(cell.outputs) and "Best" not in str(cell.outputs)
    restart_kernel(page)
    lab.reload()
    lab.scroll_to(copy)
    expect(copy.locator("td", has_text="differs").first).to_be_visible()
    assert "model not found" not in page.locator(".jp-Notebook").inner_text()
    screenshot(page, "copy")

    page.locator(".jp-Cell .cm-content", has_text="wb.Explorer").click()
    page.keyboard.press("Control+Enter")
    expect(lab.box("Model")).to_have_value(re.compile("/uploaded.onnx$"))
    expect(lab.panel.locator("td", has_text="differs").first).to_be_visible()
    screenshot(page, "restarted")
    lab.finish("Run")
    expect(lab.panel.locator(".wb-results")).to_contain_text("differs")

    run_all_cells(page)
    expect(lab.panel).to_contain_text("before this cell was last run")
    expect(lab.box("Model")).to_have_value(re.compile("/uploaded.onnx$"))
    expect(lab.panel).not_to_contain_text("Best on")
