"""However a process ends, it ends soon and leaves nothing behind."""

import importlib.util
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

import workbench as wb
from workbench.core import cache
from workbench.core.installed import is_user_file
from workbench.workers import supervisor

COMPARE = "backends=['eager'], precisions=['fp32'], device='cpu', timing=False"


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    return condition()


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_fork_server_that_is_stuck_in_an_import_does_not_hold_up_the_exit(tmp_path):
    (tmp_path / "stuck.py").write_text("""
import os, pathlib, signal, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
pathlib.Path(__file__).with_name("pid").write_text(str(os.getpid()))
time.sleep(600)
""")
    script = """
import pathlib, time
from workbench.workers import forkserver
forkserver.get_ready("stuck")
while not (pathlib.Path("pid").exists() and pathlib.Path("pid").read_text()):
    time.sleep(0.05)
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, b"")
    assert has_ended(int((tmp_path / "pid").read_text()))


def test_a_terminated_command_leaves_no_copy_of_the_model_or_data(tmp_path):
    (tmp_path / "model.py").write_text("import torch\ndef build(): return torch.nn.Linear(2, 2), torch.randn(4, 2)\n")
    (scratch := tmp_path / "scratch").mkdir()
    command = [sys.executable, "-m", "workbench", "bundle", "model.py:build", "--backend", "torchscript", "--out", "b"]
    with subprocess.Popen(command, cwd=tmp_path, env=os.environ | {"TMPDIR": str(scratch)}) as process:
        while process.poll() is None and not any(tmp_path.glob("b/.*/settings.json")):
            time.sleep(0.02)
        process.terminate()
    assert process.returncode == (1 if sys.platform == "win32" else -signal.SIGTERM)
    assert eventually(lambda: not [*scratch.glob("workbench-*/*"), *tmp_path.glob("b/.*")])


@pytest.mark.skipif(sys.platform != "linux", reason="it mounts a small disk")
def test_a_temporary_folder_that_fills_with_the_references_outputs_is_named(tmp_path):
    mount = ["mount", "-t", "tmpfs", "-o", "size=6m", "tmpfs", tmp_path]
    if subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("a small disk cannot be mounted")
    script = f"""import torch, workbench as wb
data = torch.utils.data.DataLoader(torch.randn(2000, 4), 100)
print(wb.compare(torch.nn.Linear(4, 4000).eval(), data, task="classification", {COMPARE}))"""
    try:
        environment = os.environ | {"TMPDIR": str(tmp_path)}
        done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    finally:
        subprocess.run(["umount", "--lazy", tmp_path])
    assert "TMPDIR" in done.stdout + done.stderr and str(tmp_path) in done.stdout + done.stderr


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="there is no device that is always full")
def test_a_write_that_finds_no_room_names_the_temporary_folder():
    def write():
        Path("/dev/full").write_text("weights")

    with pytest.raises(wb.WorkbenchError, match="is full.*TMPDIR"), cache.Scratch():
        write()
    outcome = supervisor.run(supervisor.Task.of(write, label="", device="cpu", timeout=60))
    assert (outcome.failure, outcome.code) == (
        wb.WorkbenchError,
        "temporary_folder_full",
    ) and "TMPDIR" in outcome.reason


@pytest.mark.skipif(sys.platform == "win32", reason="links need a special right")
def test_torch_may_be_installed_with_target(tmp_path):
    package = Path(importlib.util.find_spec("torch").origin).parent
    for part in (package, *package.parent.glob("torch-*.dist-info"), *package.parent.glob("nvidia")):
        (tmp_path / part.name).symlink_to(part)
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    script = f"""import torch, workbench as wb
wb.compare(torch.nn.Linear(4, 4).eval(), torch.randn(2, 4), {COMPARE}).assert_agrees()"""
    done = subprocess.run([sys.executable, "-c", script], env=os.environ | {"PYTHONPATH": path}, capture_output=True)
    assert not done.returncode, done.stderr.decode()


def test_the_users_files_beside_an_installed_library_stay_the_users(tmp_path):
    (tmp_path / "layers-1.dist-info").mkdir()
    (tmp_path / "layers-1.dist-info/RECORD").write_text("layers/dense.py,,\n")
    assert not is_user_file(str(tmp_path / "layers/dense.py"))
    assert is_user_file(str(tmp_path / "model.py"))
