"""Engines write what transformers' own `generate` writes, or say why they cannot."""

import copy
import re

import pytest
import torch
import transformers as tf
from language import IDS, gpt2, greedy, letter_tokenizer, llama, prompts, t5, with_fault
from models import one

import workbench as wb

SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
TOKENS = {"vocab_size": 96, "bos_token_id": 1, "eos_token_id": None, "pad_token_id": 0}
LAYERS = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32}
LANGUAGES = {"<|en|>": 81, "<|de|>": 82, "<|fr|>": 83, "<|hi|>": 84}


def as_text(tokens):
    return " ".join(map(str, tokens.tolist()))


def engine_for(model, backend="eager", **settings):
    return wb.build(model, prompts(model, **{"batch_size": 3} | settings), backend, device="cpu")


RULES = {
    "repetition_penalty": lambda usual: {"repetition_penalty": 0.3},
    "no_repeat_ngram_size": lambda usual: {"no_repeat_ngram_size": 1},
    "encoder_repetition_penalty": lambda usual: {"encoder_repetition_penalty": 5.0},
    "bad_words_ids": lambda usual: {"bad_words_ids": [usual[:2]]},
    "sequence_bias": lambda usual: {"sequence_bias": {(usual[0], 7): 50.0}},
    "suppress_tokens": lambda usual: {"suppress_tokens": usual[:1]},
    "begin_suppress_tokens": lambda usual: {"begin_suppress_tokens": usual[:1]},
    "min_length": lambda usual: {"eos_token_id": usual[0], "sequence_bias": [[usual[:1], 50.0]], "min_length": 9},
    "min_new_tokens": lambda usual: {"eos_token_id": list(range(2, 90)), "min_new_tokens": 3, "min_length": 30},
    "forced_eos_token_id": lambda usual: {"forced_eos_token_id": 2},
}


@pytest.mark.latest
@pytest.mark.parametrize("make", [gpt2, t5])
@pytest.mark.parametrize("rule", RULES)
def test_each_row_of_a_padded_batch_follows_the_generation_config(make, rule):
    model = make()
    before = greedy(model)
    model.generation_config.update(**RULES[rule](list(map(int, before[0].split()))))
    assert engine_for(model).generate(IDS, 12) == greedy(model)
    assert greedy(model) != before or rule in ("repetition_penalty", "encoder_repetition_penalty")


@pytest.mark.slow
def test_the_rules_are_judged_and_travel_with_a_saved_engine(tmp_path):
    tokens = {"vocab_size": 96, "pad_token_id": 95, "decoder_start_token_id": 95}
    model = tf.MarianMTModel(tf.MarianConfig(**LAYERS, **tokens)).eval()
    model.final_logits_bias[0, 95] = 5
    model.generation_config.update(bad_words_ids=[[95]], forced_bos_token_id=4, sequence_bias={(4, 7): 9.0})
    want = greedy(model)
    assert want[0].startswith("4 7 ") and "95" not in want[0]
    result = one(model, prompts(model), "eager", timing=True)
    assert (result.status, result.texts, result.metrics["same_top_token"].value) == ("agrees", want, 1), result
    path = engine_for(model, "onnxruntime").save(tmp_path / "lm.onnx")
    saved = one(path, prompts(path), "onnxruntime")
    assert (saved.status, saved.texts) == ("agrees", want), saved


def test_a_stop_string_ends_the_text():
    model, tokenizer = llama(vocab_size=128), letter_tokenizer()
    model.generation_config.sequence_bias = [[[ord(a), ord(b)], 50.0] for a, b in ("ab", "bc", "cd", "de")]
    model.generation_config.stop_strings = ["cd"]
    result = one(model, wb.inputs.prompts(["a"], model, new_tokens=8, tokenizer=tokenizer), "eager")
    assert (result.status, result.texts) == ("agrees", ["bcd"]), result
    with pytest.raises(wb.WorkbenchError, match="stop_strings need a tokenizer"):
        prompts(model)


@pytest.mark.parametrize(("name", "value"), [("guidance_scale", 1.5), ("token_healing", True), ("max_time", 2.0)])
def test_a_rule_that_cannot_be_followed_is_refused_by_name(name, value):
    model = llama()
    setattr(model.generation_config, name, value)
    with pytest.raises(wb.WorkbenchError, match=f"sets {name}"):
        prompts(model)


def test_a_model_that_asks_for_beams_is_decoded_greedily_and_says_so():
    model = llama()
    want = greedy(model)
    model.generation_config.num_beams = 4
    result = one(model, prompts(model), "eager")
    assert (result.status, result.texts) == ("agrees", want)
    assert any("ask for beam search" in note for note in prompts(model).notes)


class OwnRule(tf.LlamaForCausalLM):
    def generate(self, **arguments):
        return super().generate(**arguments, suppress_tokens=list(range(90)))


class OwnPositions(tf.LlamaForCausalLM):
    def prepare_inputs_for_generation(self, input_ids, **arguments):
        inputs = super().prepare_inputs_for_generation(input_ids, **arguments)
        return inputs | {"position_ids": 2 * inputs["position_ids"]}


@pytest.mark.parametrize(("kind", "words"), [(OwnRule, "it writes token"), (OwnPositions, "its logits are")])
def test_a_model_whose_own_generate_does_something_else_is_unchecked(kind, words):
    model = kind(llama().config).eval()
    result = one(model, prompts(model), "eager", "int8_weights")
    assert (result.status, result.code) == ("unchecked", "not_as_generate") and words in result.reason, result


def whisper(**settings):
    sizes = {"encoder_attention_heads": 2, "decoder_attention_heads": 2, "max_source_positions": 20, "init_std": 0.5}
    tokens = {"decoder_start_token_id": 80, "bos_token_id": 79, "eos_token_id": 79, "pad_token_id": 79}
    config = tf.WhisperConfig(vocab_size=88, num_mel_bins=8, begin_suppress_tokens=None, **LAYERS, **sizes, **tokens)
    model = tf.WhisperForConditionalGeneration(config).eval()
    known = {"lang_to_id": LANGUAGES, "task_to_id": {"translate": 85, "transcribe": 86}, "no_timestamps_token_id": 87}
    known |= {"is_multilingual": True, "suppress_tokens": list(range(79, 88))}
    model.generation_config = tf.GenerationConfig(**tokens, **known, **settings)
    return model


@pytest.mark.latest
@pytest.mark.parametrize(
    ("settings", "lead_in"),
    [
        ({"language": "french", "task": "transcribe"}, "83 86 87"),
        ({"language": "<|fr|>", "task": "translate"}, "83 85 87"),
        ({"forced_decoder_ids": [[1, 83], [2, 86], [3, 87]]}, "83 86 87"),
        ({"forced_decoder_ids": [[1, None], [2, 86]]}, " 86 87"),
    ],
    ids=["by name", "by token", "by forced ids", "detected"],
)
def test_whisper_writes_the_language_that_its_generation_config_names(settings, lead_in):
    model, sounds = whisper(**settings), list(torch.randn(3, 8, 40))
    rows = (model.generate(x[None], max_new_tokens=6, return_dict_in_generate=True).sequences for x in sounds)
    result = one(model, wb.inputs.prompts(sounds, model, new_tokens=6, batch_size=2), "eager")
    assert result.texts == [as_text(row[0, 1:]) for row in rows] and all(lead_in in text for text in result.texts)
    assert result.status == "agrees" and not any("generate" in note for note in result.notes), result


def gpt_neo():
    sizes = {"hidden_size": 32, "num_layers": 2, "num_heads": 2, "attention_types": [[["global", "local"], 1]]}
    return tf.GPTNeoForCausalLM(tf.GPTNeoConfig(window_size=5, initializer_range=0.4, **sizes, **TOKENS)).eval()


def mixtral(**changes):
    config = tf.MixtralConfig(num_key_value_heads=2, num_local_experts=4, **SIZES, **TOKENS, **changes)
    return tf.MixtralForCausalLM(config).eval()


def dynamic_rope():
    rope = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}
    return llama(rope_parameters=rope, num_hidden_layers=1, initializer_range=0.3)


@pytest.mark.parametrize(
    ("make", "backend"),
    [
        (gpt_neo, "eager"),
        *(pytest.param(make, "onnxruntime", marks=pytest.mark.slow) for make in (gpt_neo, mixtral, dynamic_rope)),
    ],
)
def test_local_windows_experts_and_growing_tables_decode_as_in_transformers(make, backend):
    model = make()
    result = one(model, prompts(model), backend)
    assert (result.status, result.texts) == ("agrees", greedy(model)), result


def test_a_mixture_of_experts_can_be_exported_and_is_left_as_it_was():
    model = mixtral(use_cache=False)
    before = model.config._experts_implementation
    engine = wb.build(model, {"input_ids": torch.arange(6)[None]}, "onnxruntime", device="cpu")
    other = torch.arange(40, 46)[None]
    torch.testing.assert_close(engine(input_ids=other)["logits"], model(other).logits)
    assert model.config._experts_implementation == before


@pytest.mark.parametrize("backend", ["eager", "onnxruntime", "openvino"])
def test_experts_that_stay_in_floats_are_not_counted_as_quantised(backend):
    model, inputs = mixtral(use_cache=False), {"input_ids": torch.arange(6)[None]}
    weights = wb.build(model, inputs, backend, "int8_weights", device="cpu").ran_as.weights
    sizes = {name: x.numel() for name, x in model.named_parameters() if x.ndim > 1}
    in_floats = r"experts|\.gate\." if backend == "eager" else "experts"  # only an export quantises the router
    share = sum(size for name, size in sizes.items() if re.search(in_floats, name)) / sum(sizes.values())
    assert weights.startswith(f"{share:.1%} in floats"), weights


@pytest.mark.parametrize("backend", ["eager", "onnxruntime"])
def test_a_text_stays_on_one_side_of_where_the_position_table_changes(backend):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 32}
    rope |= {"short_factor": [1.0] * 8, "long_factor": [1.0 + 2 * n for n in range(8)]}
    lengths = {"max_position_embeddings": 128, "original_max_position_embeddings": 32}
    config = tf.Phi3Config(**SIZES, **TOKENS, **lengths, rope_parameters=rope, initializer_range=0.3)
    model, ids = tf.Phi3ForCausalLM(config).eval(), torch.randint(2, 96, (40,))
    engine = engine_for(model, backend)
    for length in (40, 20):
        want = model.generate(ids[None, :length], max_new_tokens=12, do_sample=False)[0, length:]
        assert engine.generate([ids[:length]], 12) == [as_text(want)]
    with pytest.raises(wb.WorkbenchError, match="take it beyond 32.*longrope"):
        engine.generate([ids[:28]], 12)
    with pytest.raises(wb.WorkbenchError, match="share a batch"):
        engine.generate([ids, ids[:5]], 12)


@pytest.mark.parametrize("new_tokens", [1, 16])
def test_the_cache_is_stepped_even_when_every_prompt_stops_at_once(new_tokens):
    model = llama()
    model.generation_config.eos_token_id = [int(model(torch.tensor([x])).logits[0, -1].argmax()) for x in IDS]
    given = prompts(model, new_tokens=new_tokens)
    healthy = one(model, given, "eager", "int8_weights")
    assert healthy.status == "agrees" and healthy.metrics["kl"].items == len(IDS), healthy
    assert one(with_fault(model, "off by one"), given, "eager").code == "cache_fault"


def test_the_cache_is_not_stepped_beyond_the_context():
    model = gpt2()
    given = wb.inputs.prompts([list(range(63))], model, new_tokens=1)
    assert one(model, given, "eager").status == "agrees"
    assert one(with_fault(model, "stale"), given, "eager").code == "cache_fault"


def test_a_word_error_rate_needs_enough_items_unless_the_build_is_exact():
    model = wb.load(whisper(language="french"))
    model.feature_extractor = tf.WhisperFeatureExtractor(feature_size=8)
    sounds = list(torch.randn(8, 8, 40))

    def judged(count, precision, **settings):
        given = wb.inputs.prompts(sounds[:count], model, new_tokens=1, batch_size=4)
        return one(model, given, "eager", precision, max_drop=0.2, **settings)

    few = judged(2, "bf16")
    assert (few.status, few.code) == ("unchecked", "too_few_items") and "About 4 items" in few.reason, few
    assert judged(8, "bf16").status == judged(1, "fp32", reference=copy.deepcopy(model.source)).status == "agrees"
