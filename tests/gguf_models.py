"""Tiny language models with real kinds of tokenizers, and their GGUF files."""

import pytest
import tokenizers
import torch
import transformers as tf
from models import ROOT

import workbench as wb
from workbench.backends.llamacpp import gguf_writer, runtime

needs_llamacpp = pytest.mark.skipif(not runtime.is_installed(), reason="the extra 'llamacpp' is not installed")
TEXTS = ["The train leaves at noon.", "She has two cats and", "Why is the sky"]
SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_CORPUS = [*(ROOT / "data/sentences.txt").read_text().splitlines(), *["(word) $3  7777   def\n\n\t x  1"] * 20]


def byte_level_tokenizer():
    splitters = tokenizers.pre_tokenizers
    plain = tokenizers.Tokenizer(tokenizers.models.BPE())
    plain.pre_tokenizer = splitters.Sequence([splitters.Digits(True), splitters.ByteLevel(add_prefix_space=False)])
    plain.decoder = tokenizers.decoders.ByteLevel()
    settings = {"special_tokens": SPECIAL, "initial_alphabet": splitters.ByteLevel.alphabet(), "show_progress": False}
    plain.train_from_iterator(_CORPUS, tokenizers.trainers.BpeTrainer(vocab_size=380, **settings))
    return tf.PreTrainedTokenizerFast(
        tokenizer_object=plain, bos_token=SPECIAL[1], eos_token=SPECIAL[2], chat_template=TEMPLATE
    )


def sentencepiece_tokenizer():
    letters = "▁" + "abcdefghijklmnopqrstuvwxyzSTW."
    merges = [("▁", "t"), ("h", "e"), ("▁t", "he"), ("▁", "a"), ("n", "d"), ("▁a", "nd"), ("▁", "▁")]
    words = ["<unk>", "<s>", "</s>", *(f"<0x{n:02X}>" for n in range(256)), *map("".join, merges), *letters]
    return tf.LlamaTokenizer(vocab={word: n for n, word in enumerate(words)}, merges=merges, add_bos_token=True)


def tiny(family="Llama", tokenizer=None, **changes):
    """Return a loaded model. Its weights are large enough for a wrong one to show."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    sizes |= {"num_key_value_heads": 1, "head_dim": 32, "vocab_size": 384, "max_position_embeddings": 512}
    sizes |= {"initializer_range": 0.12, "bos_token_id": 1, "eos_token_id": 2, "tie_word_embeddings": True}
    sizes["rope_parameters"] = {"rope_type": "default", "rope_theta": 100000.0}
    module = getattr(tf, f"{family}ForCausalLM")(getattr(tf, f"{family}Config")(**sizes | changes)).eval()
    for name, weight in module.named_parameters():
        if weight.ndim == 1:
            weight.data += 0.1 * torch.randn_like(weight) * (5 if "bias" in name else 1)
    model = wb.load(module)
    model.tokenizer = tokenizer or byte_level_tokenizer()
    return model


def prompts(model, **settings):
    return wb.inputs.prompts(TEXTS, model, **{"new_tokens": 10} | settings)


def written(model, path, recipe="int8_weights"):
    return wb.build(model, prompts(model), "llamacpp", recipe).save(path)


def changed(file, path, changes):
    gguf_writer.write_changed(path, wb.load(file), changes)
    return path


def judged(file, original, **settings):
    [result] = wb.compare(file, prompts(original), reference=original, timing=False, **settings)
    return result
