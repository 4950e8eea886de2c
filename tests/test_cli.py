import os
import shutil
import subprocess
import sys
import sysconfig

import numpy as np
import pytest
from models import ROOT, onnx_chain

import workbench as wb
from workbench.backends.llamacpp import runtime as llamacpp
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


def test_a_failure_gives_its_reason_once(capsys):
    check = ["--reference", "intact.onnx", "--no-timing", *FP32]
    assert main(["compare", "intact.onnx", *check, "--out", "good.json"]) == 0
    for command in (
        ["compare", "changed.onnx", *check, "--out", "bad.json"],
        ["compare", "changed.onnx", *check, "--baseline", "good.json"],
        ["diff", "good.json", "bad.json"],
    ):
        capsys.readouterr()
        assert main(command) == 1
        printed, reason = "".join(capsys.readouterr()), wb.load_report("bad.json").results[0].reason
        assert printed.count(reason) == printed.count("FAILED") == 1 and reason in printed.splitlines()[-1]


@pytest.mark.slow
def test_a_recipes_file_is_a_precision_for_every_command(tmp_path, capsys):
    (tmp_path / "net.py").write_text("from models import mlp\nnet = mlp()\n")
    recipe = wb.Recipe("bf16", {"2": "fp32"})
    model = ["net.py:net", "--inputs", "x.npy", "--device", "cpu"]
    np.save("x.npy", np.random.default_rng(0).standard_normal((4, 16), np.float32))
    chosen = [*model, "--backend", "eager", "--precision", str(recipe.save("recipe.json"))]
    for command in (
        ["compare", *chosen, "--no-timing", "--out", "run.json"],
        ["compare", *model, "--no-timing", "--baseline", "run.json"],
        ["explain", *chosen],
        ["profile", *chosen],
        ["bundle", *chosen, "--out", "bundle"],
        ["tune", *chosen, "--threads", "1", "--batch-sizes", "4", "--out", "tuning.json"],
    ):
        assert main(command) == 0 and recipe.name in capsys.readouterr().out, command
    assert wb.load_report("tuning.json").best().recipe == wb.load_recipe("bundle/recipe.json") == recipe
    assert main(["compare", *chosen, "--out", "recipe.json"]) == 2 and wb.load_recipe("recipe.json") == recipe


def test_explain(capsys):
    assert main(["explain", "changed.onnx", "--reference", "intact.onnx", "--reproducer", "bug", *FP32]) == 1
    assert "matmul2" in capsys.readouterr().out and os.path.exists("bug/reproduce.py")
    assert main(["explain", "intact.onnx", *FP32]) == 0


def test_doctor_tries_each_backend(capsys):
    assert main(["doctor"]) == 0
    printed = capsys.readouterr().out
    assert os.environ["WORKBENCH_CACHE"] in printed and "pip install tensorrt" in printed
    assert printed.partition("\ncuda")[0].count("works") == 6 + llamacpp.is_installed()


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
