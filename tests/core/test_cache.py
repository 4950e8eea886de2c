import errno
import functools
import importlib
import subprocess
import sys
import warnings

import pytest
import torch
from models import mlp, one
from torch import nn

import workbench as wb
from workbench.core import cache
from workbench.core.fingerprint import fingerprint

SOURCE = """
import torch
import edited_helpers
GAIN = 2
class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.power, self.flags = torch.nn.Parameter(torch.ones(3)), 1, {"a", "b", "c"}
    def forward(self, x):
        return edited_helpers.shift(x * self.weight) ** self.power * GAIN
"""
X = torch.ones(3)


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("WORKBENCH_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def module(tmp_path, monkeypatch):
    (tmp_path / "edited_model.py").write_text(SOURCE)
    (tmp_path / "edited_helpers.py").write_text("def shift(x):\n    return x + 1\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield importlib.import_module("edited_model")
    del sys.modules["edited_model"], sys.modules["edited_helpers"]


def builds():
    return {path.name: (path / "checksum").stat().st_mtime_ns for path in (cache.folder() / "builds").iterdir()}


def test_every_kind_of_change_misses_the_cache(module, tmp_path, monkeypatch):
    model = module.Net().eval()

    def check(first, cached=False):
        result = one(model, X, "torchscript")
        assert (result.status, result.from_cache, float(result.outputs[0])) == ("agrees", cached, first)

    check(4)
    check(4, cached=True)
    model.weight.data[0] = 2
    check(6)
    model.power = 2
    check(18)
    module.GAIN = 1
    check(9)
    (tmp_path / "edited_helpers.py").write_text("def shift(x):\n    return x + 2\n")
    check(9, cached=True)  # the kernel still holds the old code
    importlib.reload(module.edited_helpers)
    check(16)
    model.register_forward_hook(lambda module, args, output: -output)
    check(-16)
    module.Net.forward = lambda self, x: x * 7
    check(-7)


def test_a_patched_library_class_is_what_runs(monkeypatch):
    model = nn.Sequential(nn.Softsign()).eval()
    assert one(model, X, "torchscript").outputs[0] == 0.5
    monkeypatch.setattr(nn.Softsign, "forward", lambda self, x: x * 3)
    assert one(model, X, "torchscript").outputs[0] == 3


def test_the_fingerprint_is_the_same_in_another_process(module, tmp_path):
    code = "import edited_model as m; from workbench.core.fingerprint import fingerprint; print(fingerprint(m.Net()))"
    done = subprocess.run([sys.executable, "-B", "-c", code], capture_output=True, text=True, cwd=tmp_path)
    assert done.stdout.strip() == fingerprint(module.Net()), done.stderr


def test_code_that_is_out_of_sight_is_never_cached(module):
    def model(x):
        from edited_helpers import shift

        return shift(x)

    assert fingerprint(model) != fingerprint(model)


def test_a_second_compare_builds_nothing_and_one_export_serves_all():
    model, x = mlp(), torch.randn(2, 16)
    settings = {
        "backends": ["onnxruntime", "openvino"],
        "precisions": ["fp32", "int8_calib"],
        "timing": False,
        "device": "cpu",
    }
    first = wb.compare(model, x, **settings)
    before = builds()
    assert len(before) == 2 and [result.from_cache for result in first] == [False, False, True, True]
    assert all(result.from_cache for result in wb.compare(model, x.clone(), **settings))
    wb.build(model, x, "onnxruntime", device="cpu")
    assert builds() == before


def test_a_trace_depends_on_the_examples_values():
    def branchy(x):
        return x * 2 if x.sum() > 0 else x * 3

    assert [one(branchy, x, "torchscript").status for x in (X, -X)] == ["agrees", "agrees"]


@pytest.mark.parametrize("users_filter", ["ignore", "error"])
def test_a_cached_build_keeps_its_warnings(users_filter):
    def branchy(x):
        return x * 2 if x.sum() > 0 else x * 3

    with warnings.catch_warnings(action=users_filter):
        engine = wb.build(branchy, X, "torchscript", device="cpu")
    result = one(branchy, X, "torchscript")
    assert result.from_cache and [x.log.count("TracerWarning") for x in (engine, result)] == [1, 1]


@pytest.mark.parametrize("mode", [torch.inference_mode, lambda: torch.autocast("cpu")])
def test_the_callers_torch_mode_stays_out_of_a_build(mode):
    model, x = mlp(), torch.randn(2, 16)
    with mode():
        seen = [wb.build(model, x, backend, device="cpu").ran_as.dtype for backend in ("eager", "torchscript")]
        wb.build(model, x, "onnxruntime", device="cpu")
    result = one(model, x)
    assert (seen, result.status, result.from_cache) == (["fp32", "fp32"], "agrees", True)


def test_a_damaged_entry_is_rebuilt():
    model, x = mlp(), torch.randn(2, 16)
    one(model, x, "torchscript")
    [file] = cache.folder().rglob("model.pt")
    file.write_bytes(file.read_bytes()[:100])
    result = one(model, x, "torchscript")
    assert (result.status, result.from_cache) == ("agrees", False)


def test_the_cache_is_bounded_and_keeps_nothing_half_written(monkeypatch):
    monkeypatch.setenv("WORKBENCH_CACHE_GB", str(2500 / 1e9))
    for key in "abc":
        cache.fetch(key, lambda folder: (folder / "file").write_bytes(bytes(1000)))
    with pytest.raises(ZeroDivisionError):
        cache.fetch("d", lambda folder: (folder / "file").write_text("half") / 0)
    assert sorted(builds()) == ["b", "c"]


def test_the_cache_evicts_only_what_it_wrote(tmp_path, monkeypatch):
    """The cache may be pointed at a folder that already has a builds/ of the user's own."""
    theirs = tmp_path / "builds" / "release-1.0" / "model.bin"
    theirs.parent.mkdir(parents=True)
    theirs.write_bytes(bytes(2_000_000))
    (theirs.parent / "checksum").write_text("sha256 0123")
    (draft := tmp_path / "builds/draft-notes").mkdir()
    monkeypatch.setenv("WORKBENCH_CACHE", str(tmp_path))
    monkeypatch.setenv("WORKBENCH_CACHE_GB", "0.001")
    wb.build(nn.Linear(8, 8).eval(), torch.randn(4, 8), "onnxruntime", device="cpu")
    assert theirs.exists() and draft.exists()


def wrapping(original):
    @functools.wraps(original)
    def patched(x, *args, **kwargs):
        return original(x, *args, **kwargs) + 1

    return patched


@pytest.mark.parametrize(
    ("name", "patch"),
    [
        ("gelu", lambda _: lambda y, **__: y.tanh()),
        ("gelu", wrapping),
        ("silu", wrapping),
        ("silu", lambda _: nn.functional.mish),
    ],
    ids=["own", "wrapped builtin", "wrapped function", "another of torch's"],
)
def test_a_patched_torch_function_is_what_is_built_and_checked(name, patch, monkeypatch):
    """Patching a function is a usual way to work around an export fault."""
    model, x = nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.SiLU()).eval(), torch.randn(4, 8)
    wb.build(model, x, "torchscript", device="cpu")
    monkeypatch.setattr(nn.functional, name, patch(getattr(nn.functional, name)))
    result = one(model, x, "torchscript")
    assert (result.status, result.from_cache) == ("agrees", False)
    torch.testing.assert_close(result.outputs, model(x))
    torch.testing.assert_close(wb.build(model, x, "torchscript", device="cpu")(x), model(x))


def test_a_global_hook_is_what_is_built_and_checked():
    model, x = mlp(), torch.randn(4, 16)
    wb.build(model, x, "onnxruntime", device="cpu")
    with nn.modules.module.register_module_forward_hook(lambda m, _, y: y + 1 if type(m) is nn.ReLU else None):
        torch.testing.assert_close(wb.build(model, x, "onnxruntime", device="cpu")(x), model(x))
        torch.testing.assert_close(one(model, x).outputs, model(x))
    torch.testing.assert_close(one(model, x).outputs, model(x))


def test_a_cache_that_cannot_be_written_still_lets_a_check_run(tmp_path, monkeypatch):
    (tmp_path / "file").touch()  # even root cannot make a folder inside it
    monkeypatch.setenv("WORKBENCH_CACHE", str(tmp_path / "file/cache"))
    model, x = mlp(), torch.randn(2, 16)
    result = one(model, x, precision="int8")
    assert result.status == "agrees" and "The build is not kept" in result.log
    assert wb.build(model, x, "torchscript", device="cpu").save(tmp_path / "model.pt").exists()


def test_a_build_that_does_not_fit_in_the_cache_is_made_elsewhere():
    def make(folder):
        if folder.is_relative_to(cache.folder()):
            raise OSError(errno.ENOSPC, "No space left on device")
        (folder / "file").write_text("built")

    assert (cache.fetch("key", make) / "file").read_text() == "built" and builds() == {}
