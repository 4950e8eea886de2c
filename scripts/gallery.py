"""Run notebooks and write each as an HTML page that works offline: gallery.py FOLDER NOTEBOOK..."""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import nbformat
import papermill
import plotly.io
from nbconvert import HTMLExporter

FIGURE, WIDGET = "application/vnd.plotly.v1+json", "application/vnd.jupyter.widget-view+json"


def shown_by(widget: str, widgets: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """A widget needs a kernel, so the page gets the tables and figures that it was showing."""
    state = widgets[widget.removeprefix("IPY_MODEL_")]["state"]
    if state["_model_name"] == "HTMLModel" and state["value"]:
        yield {"text/html": state["value"]}
    yield from (output["data"] for output in state.get("outputs", ()))
    for child in state.get("children", ()) if state["_model_name"] != "GridBoxModel" else ():
        yield from shown_by(child, widgets)


def stills(output: Any, widgets: dict[str, Any]) -> list[Any]:
    """What stands for a cell's output on a page with no kernel."""
    if "data" not in output:
        return [output]
    if WIDGET not in output.data:
        shown = [output.data]
    elif "a widget" in output.data["text/plain"]:
        shown = list(shown_by(output.data[WIDGET]["model_id"], widgets))
    else:  # a progress bar
        shown = []
    return [nbformat.v4.new_output("display_data", data) for data in shown]


def page(notebook: Any, title: str) -> str:
    saved = notebook.metadata.pop("widgets", {})
    widgets, first = saved.get("application/vnd.jupyter.widget-state+json", {}).get("state", {}), True
    for cell in (cell for cell in notebook.cells if cell.cell_type == "code"):
        outputs, cell.outputs = cell.outputs, []
        for output in (still for live in outputs for still in stills(live, widgets)):
            if figure := output.get("data", {}).get(FIGURE):
                html = plotly.io.to_html(figure, include_plotlyjs=first, full_html=False, validate=False)
                output.data, first = {"text/html": html}, False
            cell.outputs.append(output)
    exporter = HTMLExporter(require_js_url="data:,", mathjax_url="data:,")
    return exporter.from_notebook_node(notebook, {"metadata": {"name": title}})[0]


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    for path in map(Path, sys.argv[2:]):
        executed = papermill.execute_notebook(path, None, cwd=path.parent)
        (folder / f"{path.stem}.html").write_text(page(executed, path.stem), encoding="utf-8")
