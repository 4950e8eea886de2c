"""The box for a reader's own IR, used in JupyterLab."""

import pytest
from browser import chromium, jupyterlab, run_all_cells, screenshot, write_notebook

CELL = """import workbench as wb
from workbench.scenarios import operator_conformance
wb.SuiteExplorer(operator_conformance.stronger_checks(), backends=["torchscript"], device="cpu")"""
REMAINDER = """graph(%x : Long(2), %y : Long(2)):
  %z : Tensor = aten::remainder(%x, %y)
  return (%z)"""
VALUES = "x = [-701, 905]\ny = [400, -600]"


@pytest.mark.slow
def test_edited_ir_is_judged_on_the_values_that_were_typed_with_it(tmp_path):
    write_notebook(tmp_path / "suite.ipynb", CELL)
    with jupyterlab(tmp_path) as (_, address), chromium() as page:
        page.goto(address("suite.ipynb"))
        run_all_cells(page)
        check, boxes = page.get_by_role("button", name="Check IR"), page.locator(".jp-OutputArea textarea")
        check.click()
        page.get_by_text("All the values").wait_for()
        assert boxes.last.input_value().startswith("x = [[")

        boxes.first.fill(REMAINDER)
        boxes.last.fill(VALUES)
        check.click()
        page.get_by_text("int64 [2]  99, -295").first.wait_for()
        assert boxes.last.input_value() == VALUES
        screenshot(page, "typed_values")
