"""Run notebooks and write each as an HTML page that works offline, with an index: gallery.py FOLDER NOTEBOOK..."""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jinja2
import nbformat
import papermill
import plotly.io
from nbconvert import HTMLExporter

FIGURE, WIDGET = "application/vnd.plotly.v1+json", "application/vnd.jupyter.widget-view+json"
NARROW = """<style>
.jp-InputPrompt, .jp-OutputPrompt, .jp-Collapser { display: none !important }
.jp-OutputArea-child, .jp-InputArea { display: block !important }
.jp-OutputArea-output, .jp-InputArea-editor { display: block !important; max-width: 100%; overflow-x: auto }
.jp-OutputArea-output { margin-left: 0 !important }
.jp-RenderedHTMLCommon { padding-right: 0 }
.jp-Cell, .jp-Cell-inputWrapper, .jp-Cell-outputWrapper, .jp-OutputArea, .jp-RenderedMarkdown { min-width: 0 }
.jp-RenderedMarkdown { display: block !important; overflow-wrap: anywhere }
.jp-InputArea-editor pre, .jp-RenderedText pre, .jp-RenderedMarkdown pre code { white-space: pre-wrap !important }
.jp-InputArea-editor pre, .jp-RenderedText pre { overflow-wrap: anywhere }
.jp-InputArea-editor, .jp-RenderedMarkdown, .jp-OutputArea-output { box-sizing: border-box }
body.jp-Notebook { max-width: 1100px; margin: auto; padding: 1em }
</style>"""
BACK = '<nav style="font: 14px system-ui"><a href="index.html" style="color: #1d4ed8">← All the notebooks</a></nav>'
INDEX = jinja2.Environment(autoescape=True).from_string("""<!DOCTYPE html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>The inference workbench</title>
<body style="font: 16px/1.5 system-ui, sans-serif; max-width: 46em; margin: 2em auto; padding: 0 1em">
<h1>The inference workbench</h1>
{% for name, question, text in entries %}
<h3><a href="{{ name | urlencode }}.html">{{ question.lstrip("# ") }}</a></h3>
<p>{{ text.replace("`", "") }}</p>
{% endfor %}
</body>
</html>
""")


def shown_by(widget: str, widgets: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """A widget needs a kernel, so the page gets the tables and figures that it was showing."""
    state = widgets[widget.removeprefix("IPY_MODEL_")]["state"]
    layout = widgets[state["layout"].removeprefix("IPY_MODEL_")]["state"]
    if layout.get("display") == "none":
        return
    if state["_model_name"] == "HTMLModel" and state["value"]:
        yield {"text/html": state["value"]}
    yield from (output["data"] for output in state.get("outputs", ()))
    for child in state.get("children", ()) if state["_model_name"] != "GridBoxModel" else ():
        yield from shown_by(child, widgets)


def stills(output: Any, widgets: dict[str, Any]) -> list[Any]:
    """What stands for a cell's output on a page with no kernel."""
    if "data" not in output:
        return [output]
    if WIDGET in output.data:
        shown = list(shown_by(output.data[WIDGET]["model_id"], widgets))
    else:  # without finished progress bars, and the widgets' own copies, which have no figures
        shown = [output.data] if output.data and "wb-copy" not in output.data.get("text/html", "") else []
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
    text = exporter.from_notebook_node(notebook, {"metadata": {"name": title}})[0]
    text = text.replace("<main>", f"<main>{BACK}", 1)
    return text.replace("</head>", f"{NARROW}</head>", 1)


def index(notebooks: dict[str, Any]) -> str:
    """Each notebook's question, and the paragraph under it."""
    entries = [(name, *notebook.cells[0].source.split("\n\n")[:2]) for name, notebook in notebooks.items()]
    return INDEX.render(entries=entries)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    notebooks = {}
    for path in map(Path, sys.argv[2:]):
        executed = notebooks[path.stem] = papermill.execute_notebook(path, None, cwd=path.parent)
        (folder / f"{path.stem}.html").write_text(page(executed, path.stem), encoding="utf-8")
    (folder / "index.html").write_text(index(notebooks), encoding="utf-8")
