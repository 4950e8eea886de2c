"""Tiny random language models, and faults to plant in them."""

import copy

import torch
import transformers as tf

import workbench as wb

IDS = [[5, 9, 33, 7, 12, 41, 8], [17, 4, 60], [3, 22, 22, 19, 50]]
_TOKENS = {"vocab_size": 96, "bos_token_id": 1, "eos_token_id": None, "pad_token_id": 0}


def llama(**changes):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = tf.LlamaConfig(**_TOKENS | sizes | {"num_key_value_heads": 2, "initializer_range": 0.05} | changes)
    return tf.LlamaForCausalLM(config).eval()


def gpt2():
    return tf.GPT2LMHeadModel(tf.GPT2Config(n_embd=64, n_layer=2, n_head=4, n_positions=64, **_TOKENS)).eval()


def mistral():
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1, "num_attention_heads": 4}
    config = tf.MistralConfig(**_TOKENS, **sizes, num_key_value_heads=1, sliding_window=4, initializer_range=0.1)
    return tf.MistralForCausalLM(config).eval()


def t5():
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 1, "num_heads": 4, "decoder_start_token_id": 0}
    return tf.T5ForConditionalGeneration(tf.T5Config(**_TOKENS, **sizes, initializer_factor=3.0)).eval()


def prompts(model, **settings):
    return wb.inputs.prompts(IDS, model, **{"new_tokens": 12, "batch_size": 2} | settings)


def greedy(model, new_tokens=12):
    """transformers' own search, on each prompt alone."""
    rows = [model.generate(torch.tensor([x]), max_new_tokens=new_tokens, do_sample=False)[0].tolist() for x in IDS]
    starts = [1 if model.config.is_encoder_decoder else len(x) for x in IDS]
    return [" ".join(map(str, row[start:])) for row, start in zip(rows, starts, strict=True)]


def letter_tokenizer():
    import tokenizers

    letters = tokenizers.Tokenizer(tokenizers.models.BPE({chr(n): n for n in range(128)}, []))
    letters.decoder = tokenizers.decoders.Fuse()
    return tf.PreTrainedTokenizerFast(tokenizer_object=letters)


def saved_llama(folder):
    """With a tokenizer of whole words, and a chat template."""
    import tokenizers

    words = ["<b>", "$x$", *(f"w{number}" for number in range(94))]
    plain = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}, "w0"))
    plain.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    template = "{% for x in messages %}w1 {{ x.content }} {% endfor %}w2"
    tf.PreTrainedTokenizerFast(tokenizer_object=plain, chat_template=template).save_pretrained(folder)
    llama().save_pretrained(folder)
    return folder


def _off_by_one(module, args, kwargs):
    if kwargs["input_ids"].shape[1] == 1:
        kwargs["position_ids"] = kwargs["position_ids"] + 1
    return args, kwargs


def _without_positions(module, args, kwargs):
    return args, kwargs | {"position_ids": None}


def _stale(module, args, kwargs):
    if (args[0] if args else kwargs["hidden_states"]).shape[1] == 1:
        kwargs |= {name: copy.deepcopy(kwargs[name]) for name in ("cache", "past_key_values") if name in kwargs}
    return args, kwargs


def with_fault(model, fault):
    attention = [x for x in model.modules() if type(x).__name__.endswith("Attention")][-1]
    place, hook = {
        "off by one": (model, _off_by_one),
        "padding": (model, _without_positions),
        "stale": (attention, _stale),
    }[fault]
    place.register_forward_pre_hook(hook, with_kwargs=True)
    return model
