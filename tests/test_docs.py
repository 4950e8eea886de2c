import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from models import ROOT, mlp

import workbench as wb
from workbench.diagnosis.causes import CAUSES

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), flags=re.DOTALL)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_the_python_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = "\n".join(blocks(page, "python"))
    assert "assert" in source
    exec(compile(source, str(page), "exec"), {"__name__": "example"})


def test_the_command_examples_run(tmp_path):
    (tmp_path / "model.py").write_text("import torch\ntorch.manual_seed(0)\nfrom models import mlp as build\n")
    wb.build(mlp(), torch.ones(2, 16), "onnxruntime", device="cpu").save(tmp_path / "model.onnx")
    tools = os.environ | {
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "PYTHONPATH": str(ROOT / "tests"),
    }
    script = "\n".join(blocks(ROOT / "docs/ci.md", "sh"))
    done = subprocess.run(["sh", "-ec", script], cwd=tmp_path, env=tools, capture_output=True, text=True)
    assert done.returncode == 0 and "Ran: onnxruntime" in (tmp_path / "checked.ipynb").read_text(), done.stderr


def test_links_public_names_and_causes_are_all_there():
    for page in PAGES:
        assert [x for x in re.findall(r"]\(([\w./]+)\)", page.read_text()) if not (page.parent / x).exists()] == []
    text = "".join(page.read_text() for page in PAGES)
    assert [name for name in wb.__all__ + wb.inputs.__all__ + list(CAUSES) if name not in text] == []
    assert all(getattr(wb, name) for name in wb.__all__)
