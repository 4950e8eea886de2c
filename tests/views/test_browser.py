import re
import time
import urllib.error
import urllib.request

import gallery
import nbformat
import papermill
import pytest
import torch
from browser import chromium, jupyterlab, run_all_cells, screenshot, write_notebook
from models import ROOT, mlp

import workbench as wb

NOTEBOOK = ROOT / "notebooks/06_your_model.ipynb"
CELL = """
import time, torch, workbench as wb
class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(16, 64)
    def forward(self, x):
        if torch.compiler.is_exporting():
            time.sleep(600)  # a long build
        return self.layer(x).tanh()
wb.Explorer(Net().eval(), torch.randn(2, 16), backend="eager", device="cpu")
"""


@pytest.mark.slow
def test_the_explorer_in_jupyterlab(tmp_path):
    write_notebook(tmp_path / "explore.ipynb", CELL)
    with chromium() as page, jupyterlab(tmp_path) as (server, address):
        with pytest.raises(urllib.error.HTTPError, match="403"):
            urllib.request.urlopen(address("").partition("/lab")[0] + "/api/contents")
        page.goto(address("explore.ipynb"))
        run_all_cells(page)
        output = page.locator(".jp-OutputArea-output").first
        run, cancel = (output.get_by_role("button", name=name, exact=True) for name in ("Run", "Cancel"))
        backend, precision = (output.get_by_label(name, exact=True) for name in ("Backend", "Precision"))

        def figure_of(name):
            output.locator(".legendtext", has_text=name).wait_for()
            return output.locator(".js-plotly-plot").first.evaluate("plot => JSON.stringify(plot.data[1].y)")

        run.click()
        exact = figure_of("eager fp32")
        backend.select_option(label="torchscript")
        precision.select_option(label="bf16")
        output.get_by_text("Press Run to check torchscript at bf16").wait_for()
        run.click()
        assert figure_of("torchscript bf16") != exact
        output.get_by_text(re.compile("Best on")).wait_for()
        screenshot(page, "explorer")

        backend.select_option(label="aoti")
        run.click()
        output.get_by_text("aoti bf16: compiling with AOTInductor").wait_for()
        screenshot(page, "building")
        backend.select_option(label="torchscript")  # the kernel still answers
        figure_of("torchscript bf16")
        worker = max(server.children(recursive=True), key=lambda process: len(process.parents()))
        cancel.click()
        output.get_by_text("Run was cancelled").wait_for()
        time.sleep(0.5)
        assert not worker.is_running() or worker.status() == "zombie"
        screenshot(page, "cancelled")


@pytest.mark.slow
def test_reports_and_the_gallery_draw_their_figures_offline(tmp_path):
    report = wb.compare(
        mlp(), torch.randn(4, 16), backends=["eager"], precisions=["fp32", "bf16"], tolerance=1e-4, device="cpu"
    )
    source = f"import torch, workbench as wb\nr = wb.load_report({str(report.save(tmp_path / 'run.json'))!r})\n"
    source += "display(r.plot())\nm, x = torch.nn.Linear(4, 4).eval(), torch.ones(2, 4)\n"
    source += "wb.Explorer(m, x, report=wb.compare(m, x, backends='eager', precisions='fp32', timing=False))"
    executed = papermill.execute_notebook(write_notebook(tmp_path / "n.ipynb", source), None, progress_bar=False)
    (tmp_path / "gallery.html").write_text(gallery.page(executed, "n"))
    with chromium(width=600) as page:
        requests = []
        page.route(re.compile("^https?:"), lambda route: (requests.append(route.request.url), route.abort()))
        for path in (report.save(tmp_path / "run.html"), tmp_path / "gallery.html"):
            page.goto(path.as_uri())
            page.locator(".js-plotly-plot .main-svg").last.wait_for()
            assert page.locator(".js-plotly-plot").count() == 2
            assert page.evaluate("document.documentElement.scrollWidth <= window.innerWidth")
            screenshot(page, path.stem)
        (tmp_path / "index.html").write_text(gallery.index({"gallery": nbformat.read(NOTEBOOK, 4)}))
        page.goto((tmp_path / "index.html").as_uri())
        page.get_by_role("link", name="Is my own model right on this backend?").click()
        assert page.url.endswith("gallery.html")
    assert requests == []
