"""Writing GGUF files, and running them on llama.cpp."""

import shutil
import subprocess
import sys

import gguf
import language
import pytest
import torch
from gguf_models import TEXTS, changed, judged, needs_llamacpp, prompts, sentencepiece_tokenizer, tiny, written

import workbench as wb
from workbench.backends.llamacpp import layouts
from workbench.backends.torch_conversion.rounded import rounded_weights
from workbench.cli import main

LLAMA_3 = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 128}


@pytest.fixture(scope="module")
def original():
    return tiny()


@pytest.fixture(scope="module")
def file(original, tmp_path_factory):
    return written(original, tmp_path_factory.mktemp("gguf") / "model.gguf")


@needs_llamacpp
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("Llama", {"rope_parameters": LLAMA_3 | {"original_max_position_embeddings": 16}}),
        ("Llama", {"rope_parameters": {"rope_type": "linear", "rope_theta": 500.0, "factor": 4.0}}),
        ("Mistral", {"tie_word_embeddings": False, "sliding_window": None}),
        ("Qwen2", {"rope_parameters": YARN}),
        ("Qwen3", {"head_dim": 64}),
    ],
)
def test_each_family_is_written_exactly(family, changes):
    model = tiny(family, sentencepiece_tokenizer() if family == "Mistral" else None, **changes)
    [result] = wb.compare(model, prompts(model, batch_size=2), backends="llamacpp", precisions="fp32", timing=False)
    assert result.status == "agrees", result
    assert result.metrics["kl"].value < 1e-8 and result.texts == result.reference_texts


@needs_llamacpp
def test_each_precision_runs_and_is_timed(original):
    precisions = ["fp16", "bf16", "int8_weights", "int4_weights"]
    report = wb.compare(original, prompts(original, batch_size=2), backends="llamacpp", precisions=precisions)
    assert [x.status for x in report][:3] == ["agrees"] * 3, report
    assert [x.ran_as.dtype for x in report] == ["fp16", "bf16", "int8", "int4"]
    assert all(x.tokens_per_s and x.first_token_ms for x in report)
    assert report["llamacpp", "int4_weights"].size_mb < report["llamacpp", "int8_weights"].size_mb


def test_the_file_holds_the_very_weights_of_its_recipe(original, tmp_path):
    recipe = wb.Recipe("int4_weights", layers={"*.v_proj": "int8_weights", "*.1.mlp.up_proj": "fp32"}, method="gptq")
    engine = wb.build(original, prompts(original), "llamacpp", recipe)
    stored, rounded = wb.load(engine.save(tmp_path / "model.gguf")), rounded_weights(engine.plan)
    names = layouts.file_names(original.source, "llama")
    for layer in rounded.formats:
        name = names[f"{layer.name}.weight"]
        back = layouts.family_layout("llama", name, original.config).to_torch(torch.from_numpy(stored.values(name)))
        assert torch.equal(back, rounded.of(layer).values()), name
    types = [stored.tensors[f"blk.1.{kind}.weight"].type for kind in ("attn_q", "attn_v", "ffn_up")]
    assert types == ["Q4_1", "Q8_0", "F32"]


def test_another_architecture_is_refused_by_name():
    model = language.gpt2()
    with pytest.raises(wb.Unsupported, match="Llama, Mistral, Qwen2 and Qwen3 models, and not for gpt2"):
        wb.build(model, language.prompts(model), "llamacpp")
    [result] = wb.compare(torch.nn.Linear(2, 2), torch.ones(1, 2), backends="llamacpp", precisions="fp32", device="cpu")
    assert (result.status, "only continues prompts" in result.reason) == ("unsupported", True)


@needs_llamacpp
def test_a_file_is_checked_alone_and_generates_with_its_own_tokenizer(original, file, tmp_path):
    alone = shutil.copy(file, tmp_path / "alone.gguf")
    own = wb.inputs.prompts(TEXTS, alone, new_tokens=10, chat=True)
    assert own.encoded[0].tolist() == prompts(original, chat=True).encoded[0].tolist()
    result = wb.compare(alone, own, timing=False)["llamacpp", "as_is"]
    assert result.status == "agrees" and any(note.code == "own_reference" for note in result.notes)
    assert wb.load_engine(alone).generate(TEXTS, 10) == judged(alone, original).texts
    assert wb.compare(alone, own, reference=file, timing=False)["llamacpp", "as_is"].status == "agrees"


@needs_llamacpp
def test_a_split_file_is_read_from_any_part_and_from_the_hubs_cache(original, file, tmp_path, monkeypatch):
    whole, commit = wb.load(file), "0" * 40
    (folder := tmp_path / "models--owner--name/snapshots" / commit).mkdir(parents=True)
    writer = gguf.GGUFWriter(folder / "model.gguf", "llama", split_max_tensors=8)
    for key, value in list(whole.entries.items())[1:]:
        writer.add_key_value(key, value, *whole.entry_types[key])
    for name, tensor in whole.tensors.items():
        writer.add_tensor(name, whole.stored_bytes(name), raw_dtype=gguf.GGMLQuantizationType[tensor.type])
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()
    first, second, third = sorted(folder.iterdir())
    assert judged(second, original).metrics["kl"].value == judged(file, original).metrics["kl"].value
    assert wb.load(wb.load_engine(first).save(tmp_path / "joined.gguf")).tensors.keys() == whole.tensors.keys()
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert wb.load(f"hf://owner/name@{commit}/{first.name}").tensors.keys() == whole.tensors.keys()
    third.unlink()
    with pytest.raises(wb.WorkbenchError, match=f"{third.name} is missing"):
        wb.load(first)


@pytest.mark.parametrize("kept", [20, 3000, -100])
def test_a_truncated_file_is_refused(file, tmp_path, kept):
    (cut := tmp_path / "cut.gguf").write_bytes(file.read_bytes()[:kept])
    with pytest.raises(wb.WorkbenchError, match="truncated or damaged"):
        wb.load(cut)


def test_a_git_lfs_pointer_is_refused(tmp_path):
    (pointer := tmp_path / "model.gguf").write_text("version https://git-lfs.github.com/spec/v1\nsize 5\n")
    with pytest.raises(wb.WorkbenchError, match="git lfs pull"):
        wb.load(pointer)


@needs_llamacpp
def test_an_unknown_architecture_is_named(original, file, tmp_path):
    odd = changed(file, tmp_path / "odd.gguf", {"general.architecture": "unheard"})
    result = judged(odd, original)
    assert result.status == "failed" and "unknown model architecture: 'unheard'" in result.reason, result


@needs_llamacpp
@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "does not end"),
        ("{{ raise_exception('no such role') }}", "no such role"),
        ("{{ messages.__class__.__mro__[1].__subclasses__() }}", "SecurityError"),
    ],
)
def test_a_template_that_loops_or_raises_gets_a_clear_error(original, file, tmp_path, template, message):
    odd = changed(file, tmp_path / "odd.gguf", {"tokenizer.chat_template": template})
    result = judged(odd, original)
    assert (result.status, result.code) == ("differs", "wrong_template") and message in result.reason
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.inputs.prompts(TEXTS, odd, chat=True)


@needs_llamacpp
def test_a_file_is_tuned_and_bundled(original, file, tmp_path):
    tuning = wb.tune(file, prompts(original), reference=original, batch_sizes=[1, 2], threads=[1])
    assert tuning.best().backend == "llamacpp"
    bundle = wb.load_engine(file).save_bundle(tmp_path / "bundle", inputs=prompts(original), reference=original)
    assert "llama-cpp-python==" in (bundle / "requirements.txt").read_text()
    assert (bundle / "model.gguf").read_bytes() == file.read_bytes()
    assert subprocess.run([sys.executable, bundle / "check.py"], capture_output=True).returncode == 0


@needs_llamacpp
def test_optimize_can_choose_llamacpp(original, tmp_path):
    texts = wb.inputs.prompts([f"{text} {n}" for n in range(3) for text in TEXTS], original, new_tokens=8)
    best = wb.optimize(original, texts, goal="size", backends="llamacpp", precisions="int8_weights", timing=False)
    assert (best.result.backend, best.result.precision) == ("llamacpp", "int8_weights"), best
    assert judged(best.save(tmp_path / "best.gguf"), original).status == "agrees"


@needs_llamacpp
def test_the_commands_take_a_file(original, file, tmp_path, capsys):
    original.source.save_pretrained(tmp_path / "original"), original.tokenizer.save_pretrained(tmp_path / "original")
    (tmp_path / "prompts.txt").write_text("\n".join(TEXTS))
    wrong = changed(file, tmp_path / "wrong.gguf", {"llama.rope.freq_base": 10000.0})
    common = ["--prompts", tmp_path / "prompts.txt", "--reference", tmp_path / "original", "--new-tokens", 8, "--chat"]
    assert main(list(map(str, ["compare", file, *common, "--no-timing", "--out", tmp_path / "report.json"]))) == 0
    assert wb.load_report(tmp_path / "report.json")["llamacpp", "as_is"].status == "agrees"
    assert main(list(map(str, ["explain", wrong, *common, "--repair", tmp_path / "mended.gguf"]))) == 1
    assert "llama.rope.freq_base is 10000, and the original's is 100000" in capsys.readouterr().out
    assert wb.load(tmp_path / "mended.gguf").setting("rope.freq_base") == 100000
