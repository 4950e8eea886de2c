"""On a GPU these give trials a head start. Here the same processes run on the CPU."""

import os
import time

import psutil
import torch
from models import mlp

import workbench as wb
from workbench.comparison import head_start
from workbench.workers import ahead, forkserver, supervisor


def children():
    """Run a job, and return the server's other workers."""
    warm = run(os.getpid).value
    assert warm
    with forkserver.reserved() as server:
        found = [x for x in psutil.Process(server.process.pid).children() if x.status() != "zombie"]
        return [x for x in found if x.pid != warm and "resource_tracker" not in " ".join(x.cmdline())]


def run(function, *arguments):
    return supervisor.run(supervisor.Task.of(function, *arguments, label="", device="cpu", timeout=60))


def test_exports_are_made_ahead_and_spares_that_cannot_start_cost_no_result(monkeypatch):
    monkeypatch.setattr(head_start, "applies", lambda setup: True)
    monkeypatch.setattr(head_start, "cores", lambda: 8)
    model = mlp()
    model[0].bias.data.fill_(0.123)  # in no other test's cache
    report = wb.compare(
        model, torch.randn(3, 16), backends="onnxruntime", precisions=["fp32", "fp16"], device="cpu", timing=False
    )
    assert [(x.status, x.from_cache) for x in report] == [("agrees", True)] * 2
    assert children() == []


def test_a_build_that_hangs_ends_with_its_comparison():
    with ahead.building([supervisor.Task.of(time.sleep, 600, label="", device="cpu", timeout=600)]):
        assert len(children()) == 1
    assert children() == []


def test_traces_are_made_ahead_and_are_over_before_anything_is_measured(monkeypatch):
    monkeypatch.setattr(head_start, "applies", lambda setup: True)
    monkeypatch.setattr(head_start, "cores", lambda: 12)
    monkeypatch.setattr(head_start, "start_workers", lambda *_: None)
    choices = {"backends": "torchscript", "precisions": ["fp32", "fp16", "bf16"], "device": "cpu", "timing": False}
    report = wb.compare(mlp(), torch.rand(3, 16), **choices)
    assert [(x.status, x.from_cache) for x in report] == [("agrees", True)] * 3
    with ahead.building([], [supervisor.Task.of(time.sleep, 1, label="", device="cpu", timeout=60)]):
        assert children() == []
