import re

import nbformat
import numpy as np
import papermill
import pytest
import torch
from exercises import solutions
from gguf_models import needs_llamacpp, tiny
from language import saved_llama
from models import ROOT, onnx_chain

import workbench as wb

PROVIDERS = {"eager": "eager", "torchscript": "torchscript", "aoti": "aotinductor", "openvino": "openvino"}
PROVIDERS["onnxruntime"] = "CPUExecutionProvider"
# `make test` runs each notebook once. Every further run of a notebook is marked `slow`.
DEFAULTS = {
    "01_onnx_precision": "onnxruntime fp32",
    "02_strided_tensors": "onnxruntime fp32",
    "03_dlrm": "onnxruntime fp32",
    "04_tetris_aoti": "aoti fp32",
    "05_operator_conformance": "onnxruntime fp32",
    "06_your_model": "onnxruntime fp32",
    "07_find_the_fault": "eager fp16",
    "08_task_accuracy": "onnxruntime int8",
    "09_someone_elses_file": "onnxruntime as_is",
    "10_language_model": "onnxruntime int8_weights",
}
MARKS = {
    "03_dlrm": [pytest.mark.latest],
    "05_operator_conformance": [pytest.mark.latest],
}
# These run with their defaults only together with their solutions. `make test` gives them tiny models.
ON_LARGE_MODELS = ("08_task_accuracy", "10_language_model")
SHIPPING = "11_ready_to_ship"  # which precision wins depends on timings, so it has a test of its own
BEST_FILE = "12_best_file"  # the search chooses the precision, so it has a test of its own
GGUF = "13_gguf"
WITH_SOLUTIONS = [name for name in (*DEFAULTS, SHIPPING, BEST_FILE, GGUF) if name != "06_your_model"]
NEEDS = {number: [pytest.mark.hub] for number in ("01", "08", "09", "10", "11")}
NEEDS["13"] = [pytest.mark.hub, needs_llamacpp]
OTHER_CHOICES = {
    "01_onnx_precision": "openvino int8_calib",
    "02_strided_tensors": "eager bf16",
    "03_dlrm": "eager bf16",
    "04_tetris_aoti": "torchscript fp16",
    "05_operator_conformance": "eager fp16",
}


def run(name, tmp_path, edit=None, without=None, solve=False, **parameters):
    notebook = nbformat.read(ROOT / f"notebooks/{name}.ipynb", 4)
    if solve:
        notebook.cells += map(nbformat.v4.new_code_cell, solutions(notebook))
    if edit:
        [cell] = [cell for cell in notebook.cells if cell.cell_type == "code" and edit[0] in cell.source]
        cell.source = cell.source.replace(*edit)
    notebook.cells = [cell for cell in notebook.cells if not (without and re.search(without, cell.source))]
    nbformat.write(notebook, tmp_path / "in.ipynb")
    done = papermill.execute_notebook(
        tmp_path / "in.ipynb", tmp_path / "out.ipynb", parameters, progress_bar=False, cwd=ROOT / "notebooks"
    )
    streams = [output for cell in done.cells for output in cell.get("outputs", ()) if output.output_type == "stream"]
    assert [output.text for output in streams if output.name == "stderr"] == []
    return "".join(output.text for output in streams)


def test_every_notebook_is_listed_and_has_the_same_form():
    listed = [*DEFAULTS, SHIPPING, BEST_FILE, GGUF]
    assert sorted(path.stem for path in (ROOT / "notebooks").glob("*.ipynb")) == listed
    for name in listed:
        path = ROOT / f"notebooks/{name}.ipynb"
        assert {"backend", "precision", "device"} <= papermill.inspect_notebook(path).keys()
        cells = nbformat.read(path, 4).cells
        assert cells[0].source.splitlines()[0].endswith("?") and "## Exercises" in cells[-1].source
        assert "parameters" in cells[1].metadata.tags and "\ncheck_parameters()" in cells[2].source


def assert_runs_on(choice, name, tmp_path, **parameters):
    printed = run(name, tmp_path, **parameters)
    assert f"Ran: {choice} {PROVIDERS[choice.split()[0]]} on cpu in " in printed
    assert (tmp_path / "out.ipynb").stat().st_size < 2e6


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=MARKS.get(x, ())) for x in DEFAULTS if x not in ON_LARGE_MODELS]
)
def test_a_notebook_runs_with_its_defaults(name, tmp_path):
    assert_runs_on(DEFAULTS[name], name, tmp_path)


@pytest.mark.parametrize("name", WITH_SOLUTIONS)
def test_every_exercise_has_a_solution_that_checks_its_premise(name):
    found = solutions(nbformat.read(ROOT / f"notebooks/{name}.ipynb", 4))
    assert found and all(re.search("(?i)assert", code) for code in found)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=NEEDS.get(name[:2], ())) for name in WITH_SOLUTIONS if name != BEST_FILE]
)
def test_the_solutions_run_as_they_are_printed(name, tmp_path):
    printed = run(name, tmp_path, solve=True, without=r"\A(wb\.)?\w*Explorer\(")
    assert name not in DEFAULTS or f"Ran: {DEFAULTS[name]} " in printed


@pytest.mark.slow
@pytest.mark.parametrize(("name", "choice"), OTHER_CHOICES.items())
def test_a_notebook_runs_on_the_backend_that_it_was_given(name, choice, tmp_path):
    backend, precision = choice.split()
    assert_runs_on(choice, name, tmp_path, backend=backend, precision=precision)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "edit"),
    [
        ("02_strided_tensors", ("[6.6, 3.0]", "[6.6, 3.001]")),
        ("03_dlrm", ("[[0.659738]", "[[0.66]")),
        ("04_tetris_aoti", ("expected = [0, 1, 2", "expected = [1, 0, 2")),
        ("05_operator_conformance", ("expected = -23", "expected = -22")),
        ("07_find_the_fault", ("wb.compare(loud, signal,", "wb.compare(loud, signal / 600,")),
    ],
)
def test_a_wrong_expected_value_fails_the_notebook(name, edit, tmp_path):
    with pytest.raises(papermill.PapermillExecutionError, match="AssertionError"):
        run(name, tmp_path, edit, without=r"wb\.repair|meter, frames|spiky|why\.plot", backend="eager")


@pytest.mark.slow
def test_the_first_notebook_says_so_when_there_is_no_network(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    printed = run("01_onnx_precision", tmp_path, backend="eager")
    assert "ResNet-18 part is skipped" in printed and "nothing ran in int8" in printed


@pytest.mark.slow
def test_your_model_is_a_ci_check(tmp_path):
    torch.save(torch.randn(2, 32), tmp_path / "x.pt")
    files = {
        "model": onnx_chain(tmp_path / "changed.onnx", scaled=1),
        "reference": onnx_chain(tmp_path / "intact.onnx"),
    }
    with pytest.raises(papermill.PapermillExecutionError, match="openvino fp32 differs"):
        run(
            "06_your_model",
            tmp_path,
            backend="openvino",
            inputs=str(tmp_path / "x.pt"),
            **{k: str(v) for k, v in files.items()},
        )


@pytest.mark.slow
def test_a_misspelt_parameter_does_not_let_the_check_pass_on_the_example(tmp_path):
    with pytest.raises(papermill.PapermillExecutionError, match="Unknown parameter 'modle'. Choose from: model,"):
        run("06_your_model", tmp_path, modle=str(onnx_chain(tmp_path / "mine.onnx")))


def test_the_task_notebook_takes_your_own_model_and_table(tmp_path):
    (tmp_path / "model.py").write_text("import torch\nnet = torch.nn.Identity()\n")
    for number, scores in enumerate([[1, 1.001], [1, 0]]):  # bf16 cannot tell the first two apart
        np.save(tmp_path / f"{number}.npy", np.float32(scores))
    (tmp_path / "mine.csv").write_text("file,truth,source\n0.npy,1,a\n1.npy,0,b\n")
    mine = {"model": f"{tmp_path}/model.py:net", "table": str(tmp_path / "mine.csv"), "label": "truth"}
    with pytest.raises(papermill.PapermillExecutionError, match=r"accuracy 50.00% \(reference 100.00%"):
        run("08_task_accuracy", tmp_path, backend="eager", precision="bf16", **mine)


def test_the_language_model_notebook_takes_your_own_model_and_prompts(tmp_path):
    (tmp_path / "mine.txt").write_text("w5 w7 w9\nw8\n")
    mine = {"model": str(saved_llama(tmp_path / "lm")), "prompts": str(tmp_path / "mine.txt"), "new_tokens": 8}
    with pytest.raises(papermill.PapermillExecutionError, match="eager int8_weights: differs.*1e-09 is allowed"):
        run("10_language_model", tmp_path, backend="eager", max_kl=1e-9, **mine)
    cells = nbformat.read(tmp_path / "out.ipynb", 4).cells
    assert "w5 w7 w9" in str(next(x for x in cells if "side_by_side" in x.source).outputs)


def test_the_shipping_notebook_leaves_a_bundle_and_a_baseline(tmp_path):
    files = {"model": onnx_chain(tmp_path / "now.onnx"), "next_model": onnx_chain(tmp_path / "next.onnx", scaled=1)}
    mine = {name: str(path) for name, path in files.items()} | {"folder": str(tmp_path / "out"), "precision": "fp32"}
    # Whether the next version is slower rests on a timing, so the last cell is left out.
    printed = run(SHIPPING, tmp_path, without="assert_no_regression", p99_ms=1e-6, batch_sizes=[2], **mine)
    [result] = wb.load_report(tmp_path / "out/baseline.json")
    assert "Serving with onnxruntime fp32" in printed, "a budget that cannot be kept must not stop the notebook"
    assert f"Ran: {result.name}" in printed and "OK: this machine gives the verified answers" in printed
    assert (tmp_path / "out/bundle/model.onnx").exists()
    [cell] = [x for x in nbformat.read(tmp_path / "out.ipynb", 4).cells if "wb.gate" in x.source]
    assert "The model changed" in str(cell.outputs) and "not compared" not in str(cell.outputs)


@pytest.mark.hub
@pytest.mark.slow
def test_the_best_file_of_the_search_model_is_under_a_third_of_its_size(tmp_path):
    printed = run(BEST_FILE, tmp_path, solve=True, folder=str(tmp_path / "out"))
    found = wb.load_report(tmp_path / "out/findings.json")
    assert found.result.size_mb < found.baseline.size_mb / 3 and found.result.metric.name == "recall_at_10"
    assert wb.load_recipe(tmp_path / "out/bundle/recipe.json") == found.recipe
    assert "OK: this machine gives the verified answers" in printed


@needs_llamacpp
def test_the_gguf_notebook_mends_a_file_of_your_own_model(tmp_path):
    original = tiny()
    original.source.save_pretrained(tmp_path / "lm")
    original.tokenizer.save_pretrained(tmp_path / "lm")
    printed = run(GGUF, tmp_path, original=str(tmp_path / "lm"), folder=str(tmp_path), new_tokens=8)
    assert "Ran: llamacpp as_is llama.cpp on cpu in int8" in printed
    assert wb.load(tmp_path / "mended.gguf").entries["llama.rope.freq_base"] == 100000


def test_a_class_from_a_cell_is_shown_by_its_cell_and_line(tmp_path):
    define = "import torch\nclass Net(torch.nn.Module):\n    def forward(self, x):\n        return (x * x).sqrt()"
    ask = "import workbench as wb\nprint(wb.explain(Net().eval(), torch.full((4,), 900.0), 'eager', 'fp16').source)"
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source) for source in (define, ask)])
    done = papermill.execute_notebook(notebook, None, kernel_name="python3", language="python", progress_bar=False)
    assert done.cells[1].outputs[-1].text == "return (x * x).sqrt()  (cell In[1], line 4)\n"


@pytest.mark.slow
def test_someone_elses_file_is_explained_and_fails_the_notebook(tmp_path):
    files = {"file": onnx_chain(tmp_path / "changed.onnx", scaled=1), "original": onnx_chain(tmp_path / "intact.onnx")}
    with pytest.raises(papermill.PapermillExecutionError, match="onnxruntime as_is differs"):
        run("09_someone_elses_file", tmp_path, **{name: str(path) for name, path in files.items()})
    [cell] = [x for x in nbformat.read(tmp_path / "out.ipynb", 4).cells if x.source.startswith("if bool(file)")]
    assert "different weights" in str(cell.outputs)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "precision"), [("02_strided_tensors", "int8"), ("03_dlrm", "fp32")])
def test_an_unsupported_choice_runs_to_the_last_cell_and_fails_there(name, precision, tmp_path):
    with pytest.raises(papermill.PapermillExecutionError, match="was asked for, but never checked") as caught:
        run(name, tmp_path, backend="openvino", precision=precision)
    assert "fp32 was asked for" not in caught.value.evalue
    assert (
        caught.value.source
        == [x for x in nbformat.read(tmp_path / "in.ipynb", 4).cells if x.cell_type == "code"][-1].source
    )
