import os
import shutil
import subprocess
import sys
import sysconfig

import pytest
from models import ROOT, onnx_chain

import workbench as wb
from workbench.cli import main

FP32 = ["--backend", "onnxruntime", "--precision", "fp32", "--device", "cpu"]


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx_chain("intact.onnx")
    onnx_chain("changed.onnx", scaled=2)


def test_compare_prints_the_table_and_saves_the_report(capsys):
    assert main(["compare", "intact.onnx", *FP32, "--out", "reports/run.json"]) == 0
    assert "Best on" in capsys.readouterr().out
    assert wb.load_report("reports/run.json")["onnxruntime", "fp32"].status == "agrees"


@pytest.mark.parametrize(
    ("arguments", "code"),
    [
        (["changed.onnx", "--reference", "intact.onnx", *FP32], 1),
        (["changed.onnx", "--reference", "intact.onnx", "--tolerance", "0.5", *FP32], 0),
        (["intact.onnx", "--backend", "tensorrt"], 1),
        (["missing.onnx"], 2),
        (["intact.onnx", "--inputs", "intact.onnx"], 2),
        (["intact.onnx", "--precision", "fp6"], 2),
        (["intact.onnx", "--out", "run.xlsx"], 2),
    ],
)
def test_exit_codes(arguments, code, capsys):
    assert main(["compare", "--no-timing", *arguments]) == code
    printed = capsys.readouterr()
    assert code != 2 or (printed.out == "" and printed.err.count("\n") == 1)


def test_explain(capsys):
    assert main(["explain", "changed.onnx", "--reference", "intact.onnx", "--reproducer", "bug", *FP32]) == 1
    assert "matmul2" in capsys.readouterr().out and os.path.exists("bug/reproduce.py")
    assert main(["explain", "intact.onnx", *FP32]) == 0


def test_doctor_tries_each_backend(capsys):
    assert main(["doctor"]) == 0
    printed = capsys.readouterr().out
    assert os.environ["WORKBENCH_CACHE"] in printed and "pip install tensorrt" in printed
    assert printed.partition("\ncuda")[0].count("works") == 6


def test_lab_never_overwrites_an_edit(tmp_path, capsys):
    assert main(["lab", "my lab", "--copy-only"]) == 0
    edited = tmp_path / "my lab/notebooks/03_dlrm.ipynb"
    edited.write_text("mine")
    (tmp_path / "my lab/data/sentences.txt").unlink()
    assert main(["lab", "my lab", "--copy-only"]) == 0
    assert edited.read_text() == "mine" and (tmp_path / "my lab/data/sentences.txt").exists()
    assert "Kept your own" in capsys.readouterr().out


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_outside_the_checkout(source, tmp_path):
    def run(*command):
        done = subprocess.run(
            command, capture_output=True, text=True, env={k: v for k, v in os.environ.items() if k != "PYTHONPATH"}
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    for part in ("src", "notebooks", "data"):
        shutil.copytree(ROOT / part, f"project/{part}", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, "project")
    pip, offline = [sys.executable, "-m", "pip"], ["--no-deps", "--no-index", "--no-build-isolation"]
    if source == "git":
        for command in (
            ["init"],
            ["add", "."],
            ["-c", "user.name=test", "-c", "user.email=test@example.org", "commit", "-m", "test"],
        ):
            run("git", "-C", "project", *command)
        requirement = f"git+{(tmp_path / 'project').as_uri()}"
    run(*pip, "wheel", *offline, "--wheel-dir", "wheels", requirement if source == "git" else "./project")
    shutil.rmtree("project")
    # A new environment that borrows this one's dependencies, but not its link to the checkout.
    run(sys.executable, "-m", "venv", "--without-pip", "env")
    run(*pip, "--python", "env/bin/python", "install", *offline, *(tmp_path / "wheels").iterdir())
    (next((tmp_path / "env/lib").glob("*/site-packages")) / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    assert str(tmp_path) in run("env/bin/python", "-c", "import workbench; print(workbench.__file__)")
    run("env/bin/workbench", "lab", "lab", "--copy-only")
    assert sorted(os.listdir("lab/notebooks")) == sorted(path.name for path in (ROOT / "notebooks").glob("*.ipynb"))
    if source == "git":
        assert "agrees" in run("env/bin/workbench", "compare", "intact.onnx", "--no-timing", *FP32)
    else:
        run(
            "env/bin/python",
            "-m",
            "papermill",
            "lab/notebooks/06_your_model.ipynb",
            "out.ipynb",
            "-p",
            "model",
            "intact.onnx",
        )


def test_a_name_that_the_terminal_cannot_encode(tmp_path):
    command = [sys.executable, "-m", "workbench", "compare", onnx_chain(tmp_path / "模型.onnx"), "--no-timing"]
    done = subprocess.run(
        command + FP32, env=os.environ | {"PYTHONIOENCODING": "ascii"}, capture_output=True, text=True
    )
    assert done.returncode == 0 and r"\u6a21\u578b.onnx" in done.stdout, done.stderr
