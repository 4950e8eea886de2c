"""The entries in which a GGUF file describes a transformers tokenizer."""

import contextlib
import copy
import json
import re
from typing import Any

from workbench.backends.llamacpp.chat_template import TEMPLATE, template_of
from workbench.backends.llamacpp.entries import STOP_KEYS, TOKENS, Entries
from workbench.core.errors import Unsupported
from workbench.loaders.generation import GenerationSettings

PREFIX = "tokenizer.ggml."
KIND, PRE, MERGES, TOKEN_TYPES = (f"{PREFIX}{name}" for name in ("model", "pre", "merges", "token_type"))
NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)
# llama.cpp has its rules for splitting a text built in, under names. Each is known here by how it splits: the digits
# that stay together, and whether it keeps whole a word after a bracket, one in mixed case, and one with a vowel sign.
PRE_TOKENIZERS = {
    (7, False, True, False): "gpt-2",
    (1, False, True, False): "smollm",
    (3, True, True, False): "llama-bpe",
    (1, True, True, False): "qwen2",
    (1, True, True, True): "qwen35",
    (1, True, False, True): "tekken",
    (3, True, False, True): "gpt-4o",
}


def entries_of(tokenizer: Any, generation: GenerationSettings) -> Entries:
    """Raise `Unsupported` for a kind of tokenizer that cannot be written."""
    if tokenizer is None:
        return {KIND: "no_vocab"}
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise Unsupported(f"a {type(tokenizer).__name__} cannot be written to GGUF: load the model's fast tokenizer")
    described = json.loads(tokenizer.backend_tokenizer.to_str())
    model, size = described["model"], generation.vocabulary
    if model["type"] != "BPE":
        raise Unsupported(f"a {model['type']} tokenizer cannot be written to GGUF, and a BPE one can")
    tokens, types = [f"[PAD{number}]" for number in range(size)], [UNUSED] * size
    for text, number in model["vocab"].items():
        if number < size:
            is_byte = model.get("byte_fallback") and re.fullmatch("<0x[0-9A-F]{2}>", text)
            tokens[number], types[number] = text, BYTE if is_byte else NORMAL
    for added in (x for x in described["added_tokens"] if x["id"] < size):
        tokens[added["id"]], types[added["id"]] = added["content"], CONTROL if added["special"] else USER_DEFINED
    merges = [x.split(" ") if isinstance(x, str) else x for x in model["merges"]]
    if model.get("byte_fallback"):
        entries = _sentencepiece(tokenizer, tokens, merges)
    else:
        entries = {KIND: "gpt2", PRE: _pre_tokenizer(tokenizer), MERGES: [" ".join(pair) for pair in merges]}
    entries |= {TOKENS: tokens, TOKEN_TYPES: types, TEMPLATE: template_of(tokenizer)}
    entries |= _special_tokens(tokenizer, generation)
    return {key: value for key, value in entries.items() if value is not None}


def _sentencepiece(tokenizer: Any, tokens: list[str], merges: list[list[str]]) -> Entries:
    """llama.cpp first joins the pair whose token has the highest score, so the scores follow the merges' order."""
    ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
    scores = [-float(ranks.get(text, len(merges))) for text in tokens]
    adds_a_space = tokenizer.tokenize("a")[0].startswith("▁")
    return {KIND: "llama", f"{PREFIX}scores": scores, f"{PREFIX}add_space_prefix": adds_a_space}


def as_published(tokenizer: Any) -> Any:
    """Return the tokenizer with the splitting rules of its tokenizer.json, or itself if it has those.

    transformers' classes put in rules of their own. SmolLM2 then loses the one that sets each digit apart.
    """
    from tokenizers import Tokenizer
    from transformers.utils import cached_file

    with contextlib.suppress(OSError, ValueError, AttributeError):
        if tokenizer.name_or_path and (
            file := cached_file(tokenizer.name_or_path, "tokenizer.json", local_files_only=True)
        ):
            published, own = Tokenizer.from_file(file).pre_tokenizer, tokenizer.backend_tokenizer.pre_tokenizer
            if all(map(_is_byte_level, (published, own))) and published.__getstate__() != own.__getstate__():
                tokenizer = copy.deepcopy(tokenizer)
                tokenizer.backend_tokenizer.pre_tokenizer = published
    return tokenizer


def _is_byte_level(splitter: Any) -> bool:
    return splitter is not None and splitter.pre_tokenize_str(" a")[0][0] == "Ġa"


def _pre_tokenizer(tokenizer: Any) -> str:
    splitter = tokenizer.backend_tokenizer.pre_tokenizer
    if _is_byte_level(splitter):
        digits, *words = (splitter.pre_tokenize_str(text) for text in ("1234567", "(word", "camelCase", "कि"))
        if name := PRE_TOKENIZERS.get((len(digits[0][0]), *(len(pieces) == 1 for pieces in words))):  # type: ignore[arg-type]
            return name
    raise Unsupported(
        f"its tokenizer splits a text like none of these of llama.cpp: {', '.join(PRE_TOKENIZERS.values())}"
    )


def _special_tokens(tokenizer: Any, generation: GenerationSettings) -> Entries:
    plain, wrapped = (tokenizer("a", add_special_tokens=adds)["input_ids"] for adds in (False, True))
    first = wrapped[0] if wrapped[: len(plain)] != plain else None
    entries = {
        f"{PREFIX}bos_token_id": tokenizer.bos_token_id if first is None else first,
        f"{PREFIX}unknown_token_id": tokenizer.unk_token_id,
        f"{PREFIX}padding_token_id": tokenizer.pad_token_id,
        f"{PREFIX}add_bos_token": first is not None,
        f"{PREFIX}add_eos_token": wrapped[-len(plain) :] != plain,
    }
    return entries | stop_entries(tokenizer, generation)


def stop_entries(tokenizer: Any, generation: GenerationSettings) -> Entries:
    """A file has room for three stop tokens. The first is also the one that its chat template knows."""
    own = getattr(tokenizer, "eos_token_id", None)
    stops = [x for x in dict.fromkeys([own, *generation.stop]) if x is not None]
    return dict(zip(STOP_KEYS, [*stops, None, None, None], strict=False))
