"""A spawned worker runs job after job, and no job may see what an earlier one did."""

import importlib
import os
import random
import subprocess
import sys
import tempfile
import threading
import time
import warnings
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from models import mlp, one

import workbench as wb
from workbench.core import memory, progress
from workbench.core.errors import Cancelled
from workbench.workers import forkserver, supervisor


@pytest.fixture(autouse=True)
def spawned(monkeypatch):
    monkeypatch.setenv("WORKBENCH_START", "spawn")


def outcome_of(function, *arguments, **settings):
    settings = {"label": "", "device": "cpu", "timeout": 120} | settings
    return supervisor.run(supervisor.Task.of(function, *arguments, **settings))


def run(function, *arguments, **settings):
    outcome = outcome_of(function, *arguments, **settings)
    assert not outcome.failure, outcome.log
    return outcome.value


def test_one_worker_serves_whole_comparisons_and_its_server_stays_without_torch():
    worker = run(os.getpid)
    for _ in range(2):
        choices = {"backends": ["eager", "torchscript", "onnxruntime"], "precisions": ["fp32", "fp16"]}
        wb.compare(mlp(), torch.randn(2, 16), device="cpu", timing=False, **choices).assert_agrees()
    assert run(os.getpid) == worker
    assert psutil.Process(worker).parent().memory_info().rss < 100e6


def test_what_every_job_changes_is_put_back(tmp_path):
    def look_and_change():
        draws = torch.rand(1).item(), np.random.rand(), random.random()
        seen = os.getpid(), draws, os.environ.get("LEFT"), os.getcwd(), torch.get_num_threads(), list(sys.path)
        left = Path(tempfile.gettempdir(), "left")
        assert not left.exists()
        left.touch()
        os.environ["LEFT"] = "1"
        os.chdir(tmp_path)
        torch.set_num_threads(3)
        sys.path.append("left")
        warnings.warn("said once", stacklevel=1)
        warnings.simplefilter("error")
        return seen

    first, second = outcome_of(look_and_change), outcome_of(look_and_change)
    assert first.value and first.value == second.value
    assert first.log.count("UserWarning: said once") == second.log.count("UserWarning: said once") == 1


def test_a_class_arrives_as_it_is_now():
    class Net:
        scale = 2

    def look_and_mark():
        seen = hasattr(Net, "scale"), hasattr(Net, "mark")
        Net.mark = True
        return seen

    assert run(look_and_mark) == (True, False)
    del Net.scale
    assert run(look_and_mark) == (False, False)


def test_a_module_that_a_job_imports_from_disk_is_read_again(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    for scale in (1, 2):
        (tmp_path / "edited_layers.py").write_text(f"SCALE = {scale}")
        assert run(lambda: importlib.import_module("edited_layers").SCALE) == scale


def test_a_patch_ends_when_the_user_undoes_it(monkeypatch):
    def gelu_of_zero():
        return torch.nn.functional.gelu(torch.zeros(1)).item()

    with monkeypatch.context() as patch:
        patch.setattr(torch.nn.functional, "gelu", lambda x: x + 1)
        assert run(gelu_of_zero) == 1
    assert run(gelu_of_zero) == 0


LEFTOVERS = {
    "a method": lambda: setattr(torch.nn.ReLU, "forward", torch.nn.Tanh.forward),
    "a new method": lambda: setattr(torch.nn.ReLU, "train", lambda self, mode: self),
    "a constant": lambda: setattr(np, "pi", 3),
    "a late import": lambda: setattr(importlib.import_module("wave"), "open", lambda: None),
    "a setting": lambda: torch.set_default_dtype(torch.float64),
    "a hook": lambda: bool(torch.nn.modules.module.register_module_forward_hook(print)),
    "an operator": lambda: torch.library.define("left::over", "(Tensor x) -> Tensor"),
    "a thread": lambda: threading.Thread(target=time.sleep, args=[300]).start(),
    "a process": lambda: subprocess.Popen([sys.executable, "-c", "import time; time.sleep(300)"]).pid,
    "memory": lambda: setattr(torch, "hoard", torch.ones(200_000_000)),
    "an error": lambda: 1 / 0,
}


@pytest.mark.parametrize("kind", LEFTOVERS)
def test_a_worker_is_replaced_when_a_job_leaves_something_behind(kind):
    worker = psutil.Process(run(os.getpid))
    assert bool(outcome_of(LEFTOVERS[kind]).failure) == (kind == "an error")
    assert not worker.is_running()


def test_a_job_on_a_gpu_is_its_workers_last():
    assert not psutil.pid_exists(run(os.getpid, device="cuda"))


def test_a_worker_that_dies_while_it_waits_costs_no_result():
    psutil.Process(run(os.getpid)).kill()
    assert run(abs, -1) == 1


def test_a_time_out_and_a_cancel_each_cost_one_job():
    assert outcome_of(time.sleep, 300, timeout=0.5).code == "timed_out"
    worker, watcher = psutil.Process(run(os.getpid, timeout=2)), progress.Watcher()
    threading.Timer(0.5, watcher.cancel.set).start()
    with progress.watching(watcher), pytest.raises(Cancelled):
        outcome_of(time.sleep, 300)
    psutil.wait_procs([worker], timeout=30)
    assert not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE
    assert run(os.getpid) == run(os.getpid)


def test_peak_memory_is_that_of_one_trial():
    def needing(megabytes):
        def model(x):
            held = torch.ones(megabytes * 250_000)
            time.sleep(0.1)
            return x + held[0]

        return one(model, torch.ones(2), "eager", device="cpu").peak_memory_mb

    assert needing(400) > 300 > needing(100) > 50


def test_memory_is_measured_above_any_earlier_peak_too():
    with memory.Peak() as peak:
        torch.ones(25_000_000)
        held = torch.ones(25_000_000)
    assert peak.bytes > held.nbytes / 2


def test_spawning_is_the_default_without_fork_and_a_wrong_choice_is_named(monkeypatch):
    monkeypatch.delattr(os, "fork", raising=False)
    monkeypatch.delenv("WORKBENCH_START")
    assert forkserver.start_method() == "spawn"
    monkeypatch.setenv("WORKBENCH_START", "fork")
    with pytest.raises(wb.WorkbenchError, match="WORKBENCH_START must be spawn on this system, not 'fork'"):
        one(abs, torch.ones(1), "eager")
