"""Saving loses none of the user's files, and names neither the builder's folders nor the host."""

import json
import os
import shutil
import socket
import zipfile

import language
import numpy as np
import onnx
import pytest
import torch
from models import ROOT, onnx_chain
from torch import nn

import workbench as wb
from workbench.cli import main
from workbench.core.torch_compat import jit_trace
from workbench.shipping import bundle

X = torch.linspace(-1, 1, 32).view(8, 4)
ONE_BUILD = {"backends": "onnxruntime", "precisions": "fp32", "timing": False, "device": "cpu"}


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


@pytest.fixture(scope="module")
def earlier(tmp_path_factory):
    torch.manual_seed(0)
    return wb.build(nn.Linear(4, 4).eval(), X, "onnxruntime", device="cpu").save_bundle(tmp_path_factory.mktemp("b"))


@pytest.fixture
def folder(earlier, tmp_path):
    return shutil.copytree(earlier, tmp_path / "bundle")


def save_another(folder, made_from=()):
    """The steps by which `save_bundle` fills a folder, without the cost of an engine."""
    with bundle.draft_in(folder) as draft:
        for name in ("model.pt", "tests.npz"):
            (draft / name).write_text("new")
        settings = {"format": bundle.FORMAT, "version": bundle.VERSION}
        bundle.seal(draft, settings, {"check.py": "new", "requirements.txt": "new"})
        bundle.move_in(draft, folder, bundle.to_replace(folder, os.listdir(draft), made_from))


@pytest.mark.parametrize("backend", ["onnxruntime", "openvino"])
def test_a_bundle_keeps_the_file_that_it_is_made_from(folder, backend):
    before = contents(folder)
    with pytest.raises(wb.WorkbenchError, match="would destroy .*model.onnx"):
        wb.build(folder / "model.onnx", X, backend, "fp16", device="cpu").save_bundle(folder)
    assert contents(folder) == before


def test_an_engine_or_a_report_keeps_the_files_that_it_is_made_from(folder, tmp_path):
    (tmp_path / "link.onnx").symlink_to(source := folder / "model.onnx")
    shutil.copy(source, odd := folder / "weights.bin")
    torch.save((model := nn.Linear(4, 4)).state_dict(), checkpoint := folder / "checkpoint.pt")
    wb.build(source, X, "openvino").write(xml := folder / "ir.xml")
    (table := folder / "rows.csv").write_text("a,b,c,d\n1,2,3,4\n4,3,2,1\n")
    before = contents(folder)
    for save in (
        lambda: wb.build(source, X, "onnxruntime", "fp16", device="cpu").save(tmp_path / "link.onnx"),
        lambda: wb.build(odd, X, "openvino").save(folder / "weights.xml"),
        lambda: wb.build(wb.load(model, weights=checkpoint), X, "torchscript", device="cpu").save(checkpoint),
        lambda: wb.compare(xml, X, timing=False).save(xml),
        lambda: wb.compare(source, wb.inputs.dataset(table, inputs=[*"abcd"], label=""), **ONE_BUILD).save(table),
    ):
        with pytest.raises(wb.WorkbenchError, match="would destroy"):
            save()
    assert main(["compare", str(source), "--inputs", str(table), "--out", str(table)]) == 2
    assert contents(folder) == before


def test_a_link_in_the_place_of_a_sidecar_is_not_followed(earlier, tmp_path):
    (mine := tmp_path / "mine").write_text("my checkpoint")
    (tmp_path / "model.bin").symlink_to(mine)
    wb.build(earlier / "model.onnx", X, "openvino").write(tmp_path / "model.xml")
    assert mine.read_text() == "my checkpoint" and wb.load_engine(tmp_path / "model.xml")(X).shape == (8, 4)


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_a_folder_of_links_to_an_earlier_bundle_leaves_that_bundle_alone(folder, tmp_path, link):
    (second := tmp_path / "v2").mkdir()
    for file in folder.iterdir():
        link(file, second / file.name)
    (folder / "model.pt").write_text("my checkpoint")
    before = contents(folder)
    wb.build(nn.Linear(4, 4).eval(), X, "torchscript", device="cpu").save_bundle(second)
    assert contents(folder) == before and (second / "model.pt").exists() and not (second / "model.onnx").exists()


def test_a_link_to_a_missing_file_is_not_followed(folder, tmp_path):
    (folder / "model.pt").symlink_to(tmp_path / "elsewhere.pt")
    with pytest.raises(wb.WorkbenchError, match="model.pt exists, and is not part of a bundle"):
        save_another(folder)
    assert not (tmp_path / "elsewhere.pt").exists()


def test_a_file_that_the_user_replaced_is_not_deleted(folder):
    (folder / "model.onnx").write_text("mine")
    save_another(folder)
    assert (folder / "model.onnx").read_text() == "mine" and (folder / "model.pt").read_text() == "new"


@pytest.mark.parametrize("name", ["tests.npz", "check.py", "requirements.txt", "settings.json"])
def test_a_file_that_the_user_edited_is_not_overwritten(folder, name):
    old = (folder / name).read_bytes()
    (folder / name).write_bytes(old.replace(b'"threads": ', b'"threads": 1') if "json" in name else old + b"flask\n")
    before = contents(folder)
    with pytest.raises(wb.WorkbenchError, match=f"{name} has been changed since it was bundled"):
        save_another(folder)
    assert contents(folder) == before


def test_a_bundle_without_digests_of_its_scripts_is_replaced(folder):
    settings = json.loads((folder / "settings.json").read_bytes())
    del settings["editable_sha256"]
    (folder / "settings.json").write_text(json.dumps(settings))
    save_another(folder)
    assert sorted(contents(folder)) == ["check.py", "model.pt", "requirements.txt", "settings.json", "tests.npz"]


@pytest.mark.parametrize("failing", [0, 3, 8])
def test_a_failure_midway_leaves_the_earlier_bundle_whole(folder, monkeypatch, failing):
    before, rename, calls = contents(folder), os.rename, iter(range(99))

    def rename_or_fail(old, new):
        if next(calls) == failing:
            raise OSError(5, "Input/output error")
        rename(old, new)

    monkeypatch.setattr(os, "rename", rename_or_fail)
    with pytest.raises(wb.WorkbenchError, match="Input/output error"):
        save_another(folder)
    assert contents(folder) == before


def assert_private(folder, *secrets):
    secrets = [
        str(secret).encode() for secret in (*secrets, "private-client", ROOT, np.__path__[0].partition("lib")[0])
    ]
    for name, content in contents(folder).items():
        if zipfile.is_zipfile(folder / name):
            with zipfile.ZipFile(folder / name) as archive:
                content = b"".join(map(archive.read, archive.namelist()))
        assert [secret for secret in secrets if secret in content] == [], name


@pytest.mark.parametrize("backend", ["onnxruntime", "torchscript", "eager"])
def test_a_bundle_does_not_name_its_builders_folders(backend, tmp_path):
    source = language.saved_llama(tmp_path / "private-client" / "model")
    settings = json.loads((source / "tokenizer_config.json").read_bytes())
    (source / "tokenizer_config.json").write_text(json.dumps(settings | {"special_tokens_map_file": f"{source}/a"}))
    ids = torch.tensor([[5, 9, 3]])
    assert_private(wb.build(source, {"input_ids": ids}, backend, device="cpu").save_bundle(tmp_path / "bundle"))


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_the_folders_in_another_tools_file_are_not_passed_on(tmp_path):
    (private := tmp_path / "private-client").mkdir()
    onnx_chain(private / "model.onnx")
    graph = onnx.load(private / "model.onnx")
    graph.doc_string = graph.graph.node[0].doc_string = f"{private}/train.py(12): forward"
    graph.metadata_props.add(key="description", value=f"trained on {private}/data.yaml")
    onnx.save(graph, private / "model.onnx")
    assert_private(wb.build(private / "model.onnx", None, "onnxruntime", device="cpu").save_bundle(tmp_path / "a"))
    traced = jit_trace(nn.Linear(4, 4).eval(), X)
    assert_private(wb.build(traced, X, "torchscript", device="cpu").save_bundle(tmp_path / "b"))


def test_a_report_names_neither_folders_nor_the_host(tmp_path):
    source, host = language.saved_llama(tmp_path / "private-client" / "model"), socket.gethostname()
    choices = {"backends": "eager", "precisions": "fp32", "timing": False, "device": "cpu"}
    report = wb.compare(source, {"input_ids": torch.tensor([[5, 9, 3]])}, reference=source, **choices)
    [result] = report
    assert result.host.startswith("host-")
    result.status, result.reason, result.log = "failed", f"cannot open {source}/x.bin", f'File "{__file__}", line 1'
    for suffix in (".json", ".csv", ".md", ".xml", ".html"):
        report.save(tmp_path / "out" / f"report{suffix}")
    for suffix in (".md", ".xml", ".html"):
        wb.diff(report, report).save(tmp_path / "out" / f"diff{suffix}")
    assert_private(tmp_path / "out", f'"{host}"')
    assert "cannot open x.bin" in (tmp_path / "out/report.md").read_text()
