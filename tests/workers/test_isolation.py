import copy
import os
import random
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from models import case, mlp, one, onnx_chain
from torch import nn

import workbench as wb
from workbench.core.torch_compat import jit_script
from workbench.workers import forkserver, supervisor

SLEEP = [sys.executable, "-S", "-c", "import time; time.sleep(300)"]
ABORTED = "the worker" if sys.platform == "win32" else "SIGABRT"  # Windows has several codes for it


def alive(pid):
    return psutil.pid_exists(pid) and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE


def misbehaving(how, record):
    def model(x):
        if x.dtype == torch.float16:
            children = [subprocess.Popen(SLEEP, start_new_session=escapes).pid for escapes in (False, True)]
            Path(record).write_text(" ".join(map(str, [os.getpid(), *children])))
            time.sleep(0.3)
            if how == "abort":
                os.abort()
            elif how == "exit":
                os._exit(3)
            elif how == "hang":
                time.sleep(300)
            hoard = []
            while len(hoard) < 60:
                hoard.append(torch.ones(25_000_000))
        return x + 1

    return model


@pytest.mark.parametrize(
    ("how", "cause"),
    [("abort", ABORTED), ("exit", "code 3"), ("hang", "timed out after 4 s"), ("hoard", "out of memory")],
)
def test_a_crash_costs_one_result_and_leaves_no_process(how, cause, tmp_path, monkeypatch):
    if how == "hoard":
        monkeypatch.setenv("WORKBENCH_MEMORY_GB", "1.5")
    model, timeout = misbehaving(how, tmp_path / "pids"), 4 if how == "hang" else 60
    report = wb.compare(
        model, torch.ones(2), backends=["eager"], precisions=["fp16", "bf16"], timing=False, timeout=timeout
    )
    assert report["eager", "fp16"].status == "failed" and cause in report["eager", "fp16"].reason
    assert report["eager", "fp16"].code == {"hang": "timed_out", "hoard": "out_of_memory"}.get(how, "crashed")
    assert report["eager", "bf16"].status == "agrees"
    assert not any(alive(int(pid)) for pid in (tmp_path / "pids").read_text().split())


@pytest.mark.parametrize("fail", [os.abort, lambda: 1 / 0], ids=["crash", "error"])
def test_a_failure_is_traced_to_its_input(fail):
    def model(x):
        return fail() if x.dtype == torch.float16 and len(x) == 3 else x + 1

    result = one(model, torch.ones(1), "eager", "fp16", more_inputs=[torch.ones(2), torch.ones(3)])
    assert (result.status, result.worst_input) == ("failed", 2)


def test_an_error_that_only_talks_of_a_time_out_is_not_one():
    def model(x):
        if x.dtype == torch.float16:
            raise ValueError("timed out, out of memory, no range for it")
        return x

    assert one(model, torch.ones(1), "eager", "fp16").code == "error"


def test_a_reference_that_crashes_fails_every_result():
    result = one(lambda x: os.abort(), torch.ones(2), "eager", "fp16")
    assert result.status == "failed" and "reference" in result.reason and ABORTED in result.reason


@pytest.mark.slow
def test_a_script_with_no_main_guard(tmp_path):
    script = tmp_path / "script.py"
    script.write_text("""
import torch, workbench as wb
print("started")
SCALE = 3
def helper(x):
    return x * SCALE
class Net(torch.nn.Module):
    def forward(self, x):
        return helper(x).relu()
report = wb.compare(Net().eval(), torch.ones(2), backends=["torchscript", "compile"], precisions=["fp32"], timing=False)
report.assert_agrees()
""")
    done = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "started\n"), done.stderr
    assert "%|" not in done.stderr  # no progress bar in a log


def test_workers_die_with_a_killed_kernel(tmp_path):
    record = tmp_path / "pid"
    code = f"""
import os, pathlib, time, torch, workbench as wb
def model(x):
    pathlib.Path({str(record)!r}).write_text(f"{{os.getpid()}} {{os.getppid()}}")
    time.sleep(300)
wb.compare(model, torch.ones(1))
"""
    kernel = subprocess.Popen(
        [sys.executable, "-c", code], stderr=subprocess.DEVNULL, env=os.environ | {"TMPDIR": str(tmp_path)}
    )
    while kernel.poll() is None and not (record.exists() and record.read_text()):
        time.sleep(0.1)
    family = [psutil.Process(int(pid)) for pid in record.read_text().split()]
    kernel.kill()
    kernel.wait()
    psutil.wait_procs(family, timeout=10)
    assert not any(alive(process.pid) for process in family)


@pytest.mark.skipif(forkserver.start_method() != "fork", reason="there is no fork server")
def test_with_a_gpu_the_fork_server_imports_no_library_that_might_start_cuda(monkeypatch):
    def imported():
        task = supervisor.Task.of(
            lambda: "tabnanny" in sys.modules, label="", device="cpu", timeout=60, imports=["tabnanny"]
        )
        return supervisor.run(task).value

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert imported() is False
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert imported() is True


def global_state():
    flags = torch.backends.cudnn.allow_tf32, torch.get_float32_matmul_precision(), torch.is_grad_enabled()
    return (
        torch.get_rng_state().tolist(),
        np.random.get_state()[1].tolist(),
        random.getstate(),
        flags,
        torch.get_num_threads(),
    )


@pytest.mark.parametrize("name", ["buffer_state_lost", "healthy_awkward_io", "train_mode_batchnorm"])
def test_nothing_of_the_users_changes(name):
    model, inputs, _, _ = case(name)
    weights, given, state, training = (
        copy.deepcopy(model.state_dict()),
        copy.deepcopy(inputs),
        global_state(),
        model.training,
    )
    wb.compare(model, inputs, backends=["eager", "torchscript"], precisions=["fp16"], timing=False)
    wb.build(model, inputs, "torchscript", "bf16")
    torch.testing.assert_close((model.state_dict(), inputs), (weights, given), rtol=0, atol=0)
    assert global_state() == state and model.training == training


def test_a_function_is_cast_without_touching_what_it_closes_over():
    net, offset, x = mlp(), torch.randn(8), torch.randn(2, 16)
    engine = wb.build(lambda x: net(x) + offset, x, "eager", "fp16", device="cpu")
    assert engine(x).dtype == torch.float16
    assert net[0].weight.dtype == offset.dtype == torch.float32


@pytest.mark.parametrize("setting", ["highest", "high", "medium"])
def test_tf32_settings_are_put_back(setting):
    from workbench.core.torch_compat import tf32

    torch.set_float32_matmul_precision(setting)
    try:
        before = global_state()
        for allowed in (False, True):
            with tf32(allowed):
                assert torch.backends.cudnn.allow_tf32 == torch.backends.cuda.matmul.allow_tf32 == allowed
            assert global_state() == before
    finally:
        torch.set_float32_matmul_precision("highest")


def test_a_stateful_model_is_traced_from_its_first_state():
    model, inputs, more, _ = case("buffer_state_lost")
    assert one(model, inputs, "torchscript", more_inputs=more, timing=True).status == "agrees"


def test_awkward_modules_reach_the_worker():
    class Awkward(nn.Module):
        def __init__(self):
            super().__init__()
            self.normed = nn.utils.parametrizations.weight_norm(nn.Linear(4, 4))
            self.scripted = jit_script(nn.Linear(4, 4))
            self.shared, self.lock = self.normed, threading.Lock()

        def forward(self, x):
            with self.lock:
                return self.scripted(self.shared(x))

    model, x = Awkward().eval(), torch.randn(2, 4)
    torch.testing.assert_close(one(model, x, "torchscript").outputs, model(x))


PER_THREAD = threading.local()


def unpicklable(x):
    return x + getattr(PER_THREAD, "offset", 1)


def test_code_that_cannot_be_pickled_is_imported_with_a_note():
    result = one(unpicklable, torch.ones(2), "torchscript")
    assert result.status == "agrees" and any("from disk" in note for note in result.notes)


def test_warnings_go_to_the_log(capfd):
    model, inputs, _, _ = case("trace_baked_branch")
    assert "TracerWarning" in wb.build(model, inputs, "torchscript").log
    assert "TracerWarning" in one(model, (inputs[0] + 1,), "torchscript").log
    assert "Warning" not in "".join(capfd.readouterr())


def test_an_executor_that_breaks_costs_only_the_trials_that_it_refuses():
    class Brief(ThreadPoolExecutor):
        left = 2  # the reference and one trial

        def submit(self, *arguments):
            self.left -= 1
            if self.left < 0:
                self.shutdown()
            return super().submit(*arguments)

    choices = {"backends": "torchscript", "precisions": ["fp32", "fp16"], "device": "cpu", "timing": False}
    first, second = wb.compare(mlp(), torch.randn(2, 16), executor=Brief(), **choices)
    assert (first.status, second.status) == ("agrees", "failed") and "after shutdown" in second.reason


def test_an_executor_runs_one_trial_at_a_time_on_a_device(tmp_path):
    def model(x):
        with (tmp_path / "calls").open("a") as calls:
            print(os.getpid(), file=calls)
        time.sleep(0.05)
        return x + 1

    with ThreadPoolExecutor(3) as executor:
        wb.compare(
            model,
            torch.ones(2),
            backends=["eager"],
            precisions=["fp32", "fp16", "bf16"],
            timing=False,
            executor=executor,
        ).assert_agrees()
    pids = (tmp_path / "calls").read_text().split()
    assert pids == sorted(pids, key=pids.index)


@pytest.mark.slow
def test_a_dask_cluster_needs_no_shared_disk_and_survives_a_lost_worker(tmp_path):
    distributed = pytest.importorskip("distributed")
    import dask

    class Saboteur(wb.Backend):
        name = "saboteur"

        def build(self, plan):
            psutil.Process().parent().parent().kill()  # the Dask worker that started this trial's fork server
            time.sleep(60)

    wb.register_backend(Saboteur)
    model = wb.load(onnx_chain(tmp_path / "chain.onnx", save_as_external_data=True, location="weights"))
    cluster = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with dask.config.set({"distributed.scheduler.allowed-failures": 0}), distributed.Client(**cluster) as client:
        client.run(lambda dask_worker: os.environ.update(WORKBENCH_CACHE=str(tmp_path / f"cache{dask_worker.name}")))
        executor = client.get_executor()

        class NoSharedDisk(type(executor)):
            def submit(self, *arguments):
                for file in (tmp_path / "chain.onnx", tmp_path / "weights"):
                    file.unlink(missing_ok=True)
                return executor.submit(*arguments)

        settings = {"precisions": ["fp32", "fp16"], "executor": NoSharedDisk(client), "device": "cpu"}
        report = wb.compare(model, None, backends=["onnxruntime", "openvino"], **settings)
        report.assert_agrees()
        assert all(result.hardware and result.host and result.latency_ms for result in report)
        net, batches = mlp(), torch.randn(5, 4, 16)
        data = [(x, net(x).argmax(1)) for x in batches]
        metric = one(net, data, "torchscript", task="classification", executor=executor).metric
        assert (metric.value, metric.items) == (1, 20)
        report = wb.compare(
            mlp(),
            torch.randn(2, 16),
            backends=["saboteur", "torchscript"],
            precisions=["fp32"],
            executor=executor,
            timing=False,
        )
    assert [result.status for result in report] == ["failed", "agrees"]
    assert "lost" in report["saboteur", "fp32"].reason
