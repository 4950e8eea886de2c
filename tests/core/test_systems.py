"""What differs between Linux, macOS and Windows. These tests run on each of them."""

import os
import sys
from pathlib import Path

import pytest

from workbench.core import cache, files, installed, privacy, system


def test_the_users_code_is_told_from_a_librarys(tmp_path):
    assert installed.is_user_file(str(tmp_path / "model.py"))
    assert not any(map(installed.is_user_file, [os.__file__, pytest.__file__, installed.__file__, "<stdin>"]))
    (tmp_path / "layers-1.dist-info").mkdir()
    (tmp_path / "layers-1.dist-info/RECORD").write_text("layers/conv/dense.py,,\n")
    assert installed.is_installed(str(tmp_path / "layers/conv/dense.py"))
    assert installed.is_installed(str(tmp_path / "layers/conv/__init__.py"))


@pytest.mark.parametrize(
    ("text", "shared"),
    [
        (r"at C:\Users\ana\model.py:3", "at model.py:3"),
        (r"No such file: 'C:\\Users\\ana\\a.onnx'", "No such file: 'a.onnx'"),
        ("d:/data/ana/a.onnx failed", "a.onnx failed"),
        (r"\\server\ana\a.onnx", "a.onnx"),
        (r"C:\ana\Lib\site-packages\torch\nn\conv.py", "torch/nn/conv.py"),
        ("hf://owner/name, /layer1/Conv and a:/b", "hf://owner/name, /layer1/Conv and a:/b"),
    ],
)
def test_a_windows_path_loses_its_folders(text, shared):
    assert privacy.without_folders(text) == shared


def test_a_folder_with_a_space_is_cut_too(tmp_path):
    (folder := tmp_path / "Ana Lopez" / "my models").mkdir(parents=True)
    assert privacy.without_folders(f"in {folder / 'a.onnx'} and b") == "in a.onnx and b"


@pytest.mark.parametrize(
    ("code", "said"),
    [(3, "exited with code 3"), (0xC0000005, "segmentation fault (0xC0000005)"), (-200, "crashed (signal 200)")],
)
def test_an_exit_code_is_put_in_words(code, said):
    assert said in system.describe_exit(code)


def test_a_missing_compiler_has_a_remedy(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert "CXX" in system.compiler_remedy()
    monkeypatch.setenv("CXX", sys.executable)
    assert system.compiler_remedy() == ""


@pytest.mark.parametrize("content", [b"\n", b"a longer\ncontent"])
def test_a_file_with_two_names_is_replaced_under_both(tmp_path, content):
    (tmp_path / "a").write_bytes(b"old")
    os.link(tmp_path / "a", tmp_path / "b")
    with files.writing(tmp_path / "a") as draft:
        draft.write_bytes(content)
    assert (tmp_path / "b").read_bytes() == content


def test_a_build_that_is_in_use_is_evicted_wholly_or_not_at_all(tmp_path, monkeypatch):
    monkeypatch.setenv("WORKBENCH_CACHE", str(tmp_path))
    monkeypatch.setenv("WORKBENCH_CACHE_GB", "0")
    first = cache.fetch("first", lambda folder: Path(folder, "engine").write_bytes(b"1"))
    with (first / "engine").open("rb"):
        cache.fetch("second", lambda folder: Path(folder, "engine").write_bytes(b"2"))
    assert {x.name for x in first.glob("*")} in (set(), {"engine", "checksum"})
