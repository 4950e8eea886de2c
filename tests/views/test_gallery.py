"""The gallery's pages on a narrow screen."""

import gallery
import nbformat
import pytest
from browser import chromium, screenshot
from models import ROOT

# The elements that are wider than their box, or reach past the right edge of the screen.
CLIPPED = """() => [...document.querySelectorAll('main *')]
    .filter(x => x.clientWidth && x.scrollWidth > x.clientWidth + 1 || x.getBoundingClientRect().right > innerWidth)
    .map(x => x.className || x.tagName)"""


@pytest.mark.slow
def test_no_text_is_cut_at_640_pixels_and_a_link_leads_back(tmp_path):
    notebook = nbformat.read(ROOT / "notebooks/09_someone_elses_file.ipynb", 4)
    notebook.cells[2].outputs = [nbformat.v4.new_output("stream", text="a long line of output " * 20)]
    (tmp_path / "index.html").write_text(gallery.index({"page": notebook}), encoding="utf-8")
    (tmp_path / "page.html").write_text(gallery.page(notebook, "page"), encoding="utf-8")
    with chromium(width=640) as page:
        page.goto((tmp_path / "page.html").as_uri())
        for solution in page.get_by_text("Solution", exact=True).all():
            solution.click()
        screenshot(page, "gallery_640")
        assert page.evaluate(CLIPPED) == []
        page.get_by_role("link", name="All the notebooks").click()
        assert page.url.endswith("index.html")
