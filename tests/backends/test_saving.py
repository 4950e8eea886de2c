"""What saving does to the user's files, and what the saved file tells of the builder's machine."""

import os
import subprocess
import sys
import sysconfig
import zipfile
from unittest import mock

import pytest
import torch
from models import ROOT, Detector, case, mlp
from torch import nn

import workbench as wb
from workbench.backends.pytorch.eager import Eager
from workbench.recipes.plan import Plan


def test_saving_keeps_a_link_and_its_permissions(tmp_path):
    report = wb.compare(nn.Linear(8, 8).eval(), torch.randn(4, 8), backends=["eager"], device="cpu", timing=False)
    target, link = tmp_path / "target.json", tmp_path / "latest.json"
    target.write_text("{}")
    target.chmod(0o600)
    link.symlink_to(target)
    report.save(link)
    assert link.is_symlink() and wb.load_report(target) == report
    assert os.stat(target).st_mode & 0o777 == 0o600


def test_a_hard_link_sees_the_new_content(tmp_path):
    (tmp_path / "a.json").write_text("{}")
    (tmp_path / "b.json").hardlink_to(tmp_path / "a.json")
    wb.Calibration("minmax", "model", "", {}).save(tmp_path / "a.json")
    assert wb.Calibration.load(tmp_path / "b.json").method == "minmax"


def test_weights_are_saved_beside_the_target_of_a_link(tmp_path):
    (tmp_path / "latest.xml").symlink_to("v1/model.xml")
    model, x = mlp(), torch.randn(2, 16)
    wb.build(model, x, "openvino").save(tmp_path / "latest.xml")
    for name in ("latest.xml", "v1/model.xml"):
        torch.testing.assert_close(wb.load_engine(tmp_path / name)(x), model(x))


@pytest.mark.parametrize(
    ("backend", "name", "advice"),
    [
        ("eager", "model.onnx", ".pt2"),
        ("eager", "model.xml", ".pt2"),
        ("torchscript", "MODEL.ONNX", ".pt"),
        ("onnxruntime", "model.pt2", ".onnx"),
        ("onnxruntime", "model.engine", ".onnx"),
        ("openvino", "model.onnx", ".xml"),
    ],
)
def test_an_engine_is_never_saved_under_another_formats_name(backend, name, advice, tmp_path):
    """An exported program in a file called model.onnx fails later, on someone else's machine."""
    (tmp_path / name).write_text("mine")
    with pytest.raises(wb.WorkbenchError, match=f"ends in {advice},"):
        wb.build(mlp(), torch.randn(4, 16), backend, device="cpu").save(tmp_path / name)
    assert (tmp_path / name).read_text() == "mine"


@pytest.mark.latest
@pytest.mark.parametrize("backend", ["eager", "torchscript", "onnxruntime"])
def test_a_saved_engine_names_no_folder_of_the_builders(backend, tmp_path):
    model, x = Detector().eval(), torch.randn(2, 32)
    path = wb.build(model, x, backend, device="cpu").save(tmp_path / "engine.bin")
    content = path.read_bytes()
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            content = b"".join(map(archive.read, archive.namelist()))
    assert [folder for folder in (str(ROOT), sysconfig.get_path("purelib")) if folder.encode() in content] == []
    torch.testing.assert_close(wb.load_engine(path, device="cpu")(x), model(x))


def test_a_saved_onnx_file_still_leads_to_the_line_at_fault(tmp_path):
    model, inputs, _, _ = case("fused_transpose_matvec")
    path = wb.build(model, inputs, "onnxruntime", device="cpu").save(tmp_path / "model.onnx")
    assert wb.explain(path, inputs, "onnxruntime", device="cpu").source.startswith("fused_transpose_matvec.py:")


FULL_DISK = """
import resource, signal, sys, torch, workbench as wb
model, x = torch.nn.Linear(512, 512).eval(), torch.randn(2, 512)
engine = wb.build(model, x, "eager", device="cpu")
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, 500_000))  # writes now fail halfway, as on a full disk
for action in (
    lambda: engine.save(sys.argv[1]),
    lambda: wb.build(model, x, "torchscript", device="cpu"),
    lambda: wb.build(model, x, "onnxruntime", device="cpu"),
    lambda: wb.compare(model, x, backends="eager", device="cpu"),
):
    try:
        action()
    except wb.WorkbenchError as error:
        print(type(error).__name__, error)
"""


@pytest.mark.slow
def test_a_full_disk_is_an_error_and_the_old_file_stays(tmp_path):
    (old := tmp_path / "model.pt2").write_text("mine")
    done = subprocess.run([sys.executable, "-c", FULL_DISK, old], capture_output=True, text=True)
    assert done.returncode == 0 and old.read_text() == "mine" and os.listdir(tmp_path) == [old.name], done.stderr
    errors = done.stdout.splitlines()
    assert len(errors) == 4 and all(x.startswith("WorkbenchError") and "too large" in x for x in errors), errors


def test_a_saved_fp8_program_takes_fp32_inputs(tmp_path):
    """Only a GPU builds it, in bf16. torch's kernel also runs on a CPU, so the program is put together here."""
    model, x = nn.Sequential(nn.Linear(32, 32), nn.GELU()).eval(), torch.randn(16, 32)
    plan = Plan(wb.load(model), [{"input": x}], wb.Recipe("fp8"))
    with mock.patch.object(Plan, "dtype", torch.bfloat16):
        Eager().build(plan).write_file(tmp_path / "model.pt2")
    got = wb.load_engine(tmp_path / "model.pt2", device="cpu")(x)
    torch.testing.assert_close(got.float(), model(x), atol=0.1, rtol=0)
