"""Each fault of a GGUF file gets its cause, and is mended in a copy."""

import os
import subprocess
import sys

import pytest
import transformers as tf
from gguf_models import byte_level_tokenizer, changed, judged, needs_llamacpp, prompts, tiny, written

import workbench as wb
from workbench.backends.llamacpp import gguf_writer, layouts, settings, vocabulary
from workbench.loaders.generation import settings_of
from workbench.scenarios.gguf_faults import FAULTS, plant

CULPRITS = {
    "pre-tokenizer": "tokenizer.ggml.pre",
    "first token": "tokenizer.ggml.add_bos_token",
    "lost merges": "tokenizer.ggml.merges",
    "special tokens": "tokenizer.ggml.token_type",
    "other template": "tokenizer.chat_template",
    "no template": "tokenizer.chat_template",
    "rotary base": "llama.rope.freq_base",
    "epsilon": "llama.attention.layer_norm_rms_epsilon",
    "stop token": "tokenizer.ggml.eos_token_id",
    "swapped tensor": "model.layers.1.mlp.down_proj.weight",
    "norm plus one": "model.norm.weight",
    "not interleaved": "model.layers.0.self_attn.q_proj.weight",
}


@pytest.fixture(scope="module")
def original():
    return tiny()


@pytest.fixture(scope="module")
def healthy(original, tmp_path_factory):
    return written(original, tmp_path_factory.mktemp("gguf") / "model.gguf")


def explain(file, original, **more):
    return wb.explain(file, prompts(original), "llamacpp", "as_is", reference=original, **more)


def repair(file, original, **more):
    return wb.repair(file, prompts(original), "llamacpp", "as_is", reference=original, timing=False, **more)


@needs_llamacpp
def test_a_healthy_file_has_no_cause(original, healthy):
    why = explain(healthy, original)
    assert (why.result.status, why.cause) == ("agrees", None)


@needs_llamacpp
def test_a_file_may_split_as_published_where_transformers_has_rules_of_its_own(original, healthy, tmp_path):
    original.tokenizer.save_pretrained(tmp_path)
    loaded = tiny(tokenizer=tf.GPT2Tokenizer.from_pretrained(tmp_path))
    assert loaded.tokenizer("a  7").input_ids != original.tokenizer("a  7").input_ids
    assert judged(healthy, loaded).status == "agrees"
    assert wb.load(written(loaded, tmp_path / "model.gguf")).entries["tokenizer.ggml.pre"] == "smollm"


@needs_llamacpp
@pytest.mark.parametrize("fault", FAULTS)
def test_each_fault_gets_its_cause(original, healthy, tmp_path, fault):
    why = explain(plant(healthy, tmp_path / "wrong.gguf", fault), original)
    assert (why.result.status, why.cause, why.culprit) == ("differs", FAULTS[fault].cause, CULPRITS[fault]), why
    assert not why.others and "A copy with this mended agrees" in why.remedy, why


@needs_llamacpp
def test_several_faults_are_all_named_and_mended_in_a_copy(original, healthy, tmp_path):
    wrong = plant(healthy, tmp_path / "wrong.gguf", "pre-tokenizer", "other template", "epsilon", "swapped tensor")
    before, why = wrong.read_bytes(), explain(wrong, original)
    saved = wb.load_report(why.save(tmp_path / "why.json"))
    assert [x.cause for x in (saved, *saved.others)] == ["tokenizer", "chat template", "settings", "different weights"]
    assert "### user" in why.others[0].remedy and "It holds the original's model.layers.0.mlp" in why.others[2].remedy
    fix = repair(wrong, original)
    with pytest.raises(wb.WorkbenchError, match="would destroy"):
        fix.save(wrong)
    assert judged(fix.save(tmp_path / "mended.gguf"), original).status == "agrees" and wrong.read_bytes() == before
    assert wb.load(tmp_path / "mended.gguf").entries == wb.load(healthy).entries


@needs_llamacpp
def test_a_lost_tensor_and_an_unknown_pre_tokenizer_are_mended(tmp_path):
    original = tiny("Qwen2", tie_word_embeddings=False)
    changes = {"output.weight": None, "blk.0.attn_v.bias": None, "tokenizer.ggml.pre": "unheard"}
    wrong = changed(written(original, tmp_path / "model.gguf"), tmp_path / "wrong.gguf", changes)
    why = explain(wrong, original)
    assert (why.cause, why.others[0].involved) == (
        "tokenizer",
        ["model.layers.0.self_attn.v_proj.bias", "lm_head.weight"],
    )
    assert repair(wrong, original).result.status == "agrees"


@needs_llamacpp
def test_rounding_is_told_apart_and_the_fewest_tensors_get_more_bits(original, tmp_path):
    coarse = written(original, tmp_path / "coarse.gguf", "int4_weights")
    limit = judged(coarse, original).metrics["kl"].value / 1.5
    why = explain(coarse, original, max_kl=limit)
    assert (why.cause, why.others) == ("lost precision", []) and why.culprit == f"{why.layers[0].layer}.weight"
    fix = repair(coarse, original, max_kl=limit)
    assert 0 < len(fix.raised_to_8_bits) < 7 and not fix.kept_in_fp32, fix
    assert judged(fix.save(tmp_path / "mended.gguf"), original, max_kl=limit).status == "agrees"


@needs_llamacpp
def test_values_that_overflow_only_in_llamacpps_cache_are_the_runtimes_fault(tmp_path):
    original = tiny()
    attention = original.source.model.layers[0].self_attn
    attention.v_proj.weight.data *= 2**16
    attention.o_proj.weight.data /= 2**16
    why = explain(written(original, tmp_path / "model.gguf", "bf16"), original)
    assert (why.result.status, why.cause, why.others) == ("differs", "runtime", []), why


@needs_llamacpp
def test_a_setting_that_the_original_lacks_is_not_blamed_on_the_runtime(original, healthy, tmp_path):
    wrong = changed(healthy, tmp_path / "wrong.gguf", {"llama.rope.scaling.attn_factor": 2.0})
    why = explain(wrong, original)
    assert (why.cause, why.culprit) == ("settings", "llama.rope.scaling.attn_factor"), why
    assert repair(wrong, original).result.status == "agrees"


@needs_llamacpp
def test_an_architecture_that_is_not_written_here_is_explained_too(tmp_path):
    config = tf.GPT2Config(n_embd=64, n_layer=3, n_head=2, n_positions=64, vocab_size=384, eos_token_id=2)
    config.initializer_range, config.bos_token_id = 0.12, 1
    original = wb.load(module := tf.GPT2LMHeadModel(config).eval())
    original.tokenizer = byte_level_tokenizer()
    entries = {f"gpt2.{key}": x for key, x in (settings.settings_for(config) | {"feed_forward_length": 256}).items()}
    entries |= {"general.architecture": "gpt2"} | vocabulary.entries_of(original.tokenizer, settings_of(module))
    tensors = {}
    for path, name in layouts.file_names(module, "gpt2").items():
        weight = module.get_parameter(path).detach()
        weight = weight.T if ".c_" in path and weight.ndim == 2 else weight
        tensors[name] = gguf_writer.in_type("F32", tuple(weight.shape), weight.contiguous().numpy)
    gguf_writer.write(tmp_path / "model.gguf", entries, tensors)
    assert judged(tmp_path / "model.gguf", original, max_kl=1e-3).status == "agrees"
    gguf_writer.write(
        tmp_path / "wrong.gguf", entries, tensors | {"blk.1.ffn_up.weight": tensors["blk.0.ffn_up.weight"]}
    )
    why = explain(tmp_path / "wrong.gguf", original, max_kl=1e-3)
    assert (why.cause, why.culprit) == ("different weights", "transformer.h.1.mlp.c_fc.weight"), why
    assert "mended agrees" in why.remedy


WITHOUT_LLAMACPP = """
import sys, warnings, pytest, workbench as wb
from gguf_models import judged, prompts, tiny, written
from workbench.scenarios.gguf_faults import plant
original = tiny()
result = judged(healthy := written(original, "model.gguf"), original)
assert result.status == "unavailable" and "extra 'llamacpp'" in result.reason, result
assert any("were not checked" in note for note in result.notes)
faults = "pre-tokenizer", "rotary base", "swapped tensor"
call = plant(healthy, "wrong.gguf", *faults), prompts(original), "llamacpp", "as_is"
why = wb.explain(*call, reference=original)
assert [x.cause for x in (why, *why.others)] == ["tokenizer", "settings", "different weights"], why
with pytest.warns(UserWarning, match="not checked"):
    assert wb.load(wb.repair(*call, reference=original).save("mended.gguf")).entries == wb.load(healthy).entries
"""


@pytest.mark.slow
def test_without_llamacpp_a_file_is_still_written_explained_and_mended(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys\nsys.modules['llama_cpp'] = None\n")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    command = [sys.executable, "-c", WITHOUT_LLAMACPP]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
