"""The model that `file.py:name` gives is the one on disk."""

import importlib
import sys

import pytest
import torch
from models import one
from safetensors.torch import save_file

import workbench as wb
from workbench.core.torch_compat import jit_trace
from workbench.loaders import reloaded

X = torch.ones(1)
BUILD = "import edited_layers\ndef build():\n    return edited_layers.Scale().eval()\n"


@pytest.fixture(autouse=True)
def own_modules(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    for name in [name for name in sys.modules if name.startswith("edited_")]:
        del sys.modules[name]


def scale(factor, imports=""):
    return f"import torch\n{imports}\nclass Scale(torch.nn.Module):\n    def forward(self, x): return x * {factor}\n"


def project(folder, **sources):
    for name, source in ({"model": BUILD} | sources).items():
        (path := folder / f"{name.replace('__', '/')}.py").parent.mkdir(exist_ok=True)
        path.write_text(source)
    return f"{folder}/model.py:build"


def test_a_model_is_loaded_anew_after_an_edit_to_a_file_that_it_imports(tmp_path):
    for factor in (2, 3):
        assert one(project(tmp_path, edited_layers=scale(factor)), X, "eager").outputs == factor


@pytest.mark.parametrize(
    "imports",
    [
        "from edited_package.sizes import FACTOR",
        "import importlib; FACTOR = importlib.import_module('edited_package' + '.sizes').FACTOR",
    ],
)
def test_an_edit_is_seen_through_modules_that_have_not_changed(imports, tmp_path):
    name = project(tmp_path, edited_layers=scale("FACTOR", imports), edited_package__sizes="FACTOR = 2")
    model = wb.load(name)
    assert model.source(X) == 2 and reloaded(model) is model
    (tmp_path / "edited_package/sizes.py").write_text("FACTOR = 3")
    assert reloaded(model).source(X) == 3


def test_a_module_that_is_imported_while_the_model_runs_is_the_one_on_disk(tmp_path):
    for factor in (2, 3):
        name = project(tmp_path, edited_layers=scale("__import__('edited_late').F"), edited_late=f"F = {factor}")
        assert one(name, X, "eager").outputs == factor


def test_a_module_that_has_not_changed_is_not_run_again(tmp_path):
    name = project(tmp_path, edited_layers=scale(2))
    assert type(wb.load(name).source) is type(wb.load(name).source)


def test_the_users_own_import_is_neither_judged_nor_replaced(tmp_path):
    name = project(tmp_path, edited_layers=scale(2))
    sys.path.append(str(tmp_path))
    mine = importlib.import_module("edited_layers")
    project(tmp_path, edited_layers=scale(3))
    assert one(name, X, "torchscript").outputs == 3
    assert sys.modules["edited_layers"] is mine and mine.Scale()(X) == 2


def test_two_folders_with_the_same_module_names_are_two_models(tmp_path):
    new, old = (project(tmp_path / f"v{factor}", edited_layers=scale(factor)) for factor in (3, 2))
    result = one(new, X, "eager", reference=old)
    assert (result.status, result.outputs, result.references[0]) == ("differs", 3, 2)


def test_a_mended_module_is_loaded_after_an_error(tmp_path):
    name = project(tmp_path, edited_layers="Scale = None")
    with pytest.raises(wb.WorkbenchError, match="not callable"):
        wb.load(name)
    assert wb.load(project(tmp_path, edited_layers=scale(2))).source(X) == 2


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("file", "save", "read"),
    [
        ("weights", torch.save, "torch.load({})['factor']"),
        ("weights", save_file, "__import__('safetensors.torch').torch.load_file({})['factor'].clone()"),
        ("weights.pt", lambda state, path: jit_trace(lambda x: x * state["factor"], X).save(str(path)), "run({})"),
    ],
    ids=["pickle", "safetensors", "script"],
)
def test_a_checkpoint_that_a_module_reads_once_is_read_again(file, save, read, tmp_path):
    run = "from workbench.core.torch_compat import jit_load\nrun = lambda path: jit_load(path)(torch.ones(1))"
    name = project(
        tmp_path, edited_layers=scale("FACTOR", f"{run}\nFACTOR = {read.format(repr(str(tmp_path / file)))}")
    )
    save({"factor": 2 * X}, tmp_path / file)
    model = wb.load(name)
    assert model.source(X) == 2 and reloaded(model) is model
    save({"factor": 3 * X}, tmp_path / file)
    assert reloaded(model).source(X) == 3


@pytest.mark.parametrize("role", ["model", "reference"])
def test_the_explorer_follows_an_imported_file_and_a_checkpoint_but_no_other_file(role, tmp_path):
    build = f"""import edited_layers, pathlib, torch
def build():
    pathlib.Path({str(tmp_path / "log")!r}).open("a+").write("built")
    layer = torch.nn.Linear(1, 1, bias=False)
    layer.weight.data = torch.load({str(tmp_path / "weights")!r})
    return torch.nn.Sequential(layer, edited_layers.Scale()).eval()
"""
    torch.save(torch.ones(1, 1), tmp_path / "weights")
    sides = {"model": torch.nn.Identity().eval(), role: project(tmp_path, model=build, edited_layers=scale(2))}
    explorer = wb.Explorer(inputs=X, backend="eager", precision="fp32", device="cpu", timing=False, **sides)

    def run(precision):
        explorer.precision.value = precision
        explorer.run()
        assert explorer.wait(200) and explorer.message.value == ""
        result = explorer.result
        return len(list(explorer.report)), float(result.outputs if role == "model" else result.references[0])

    assert run("fp32") == (1, 2)
    (tmp_path / "notes.py").write_text("")
    assert run("bf16") == (2, 2)
    (tmp_path / "edited_layers.py").write_text(scale(3))
    assert run("fp32") == (1, 3)
    torch.save(torch.full((1, 1), 2.0), tmp_path / "weights")
    assert run("bf16") == (1, 6)
