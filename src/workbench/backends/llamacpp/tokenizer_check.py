"""Hold a file's tokenizer against its original's: by their tables, and by how llama.cpp splits some texts."""

import contextlib
import os
from dataclasses import replace
from typing import Any

from workbench.backends.decoding.file_check import Difference, LanguageOriginal
from workbench.backends.llamacpp import gguf_writer, vocabulary
from workbench.backends.llamacpp.chat_template import special_text
from workbench.backends.llamacpp.entries import ARCHITECTURE, STOP_KEYS, TOKENS, Entries
from workbench.backends.llamacpp.gguf_file import GgufModel
from workbench.backends.llamacpp.runtime import LlamaModel
from workbench.backends.llamacpp.vocabulary import KIND, MERGES, PRE, PREFIX, TOKEN_TYPES
from workbench.core import cache, progress
from workbench.core.codes import Code
from workbench.core.errors import Unsupported, WorkbenchError

PROBES = (
    "In 2024, 1234567 people paid $3.14159 each: 7 77 777 7777 77777.",
    "One space,  two spaces,   three,        eight,\ttab\t\ttabs \n\n\nnewlines \r\nand an end   ",
    'def area(r):\n    """It\'s 2D."""\n    return {"a": math.pi * r**2}  # x != y->z\n',
    "\n\tif (a[i]&&b) camelCase_name(0xFF);",
    "x =  7,    42\n  1. item\n\n    22) other:\n\n  (word) 3rd",
    "Café, naïve, Ærø, Straße, señor, Dvořák, İstanbul, l'été, Việt Nam.",
    "I'm sure they've said it's DON'T and WE'LL... (really?!) -- e.g. ``this''.",
    "Emoji: 🙂 🚀🚀 👩‍🔬 🇩🇪 ✅",
    "日本語の文章、中文句子。한국어 Русский текст Ελληνικά العربية हिन्दी ไทย",
)
_SAMPLED_WORDS, _MOST_SPECIAL, _AROUND = 1500, 400, 4
_ADDED = (f"{PREFIX}add_bos_token", f"{PREFIX}add_eos_token")
_LIKELIEST_FIRST = (*_ADDED, f"{PREFIX}bos_token_id", PRE, f"{PREFIX}add_space_prefix", TOKEN_TYPES, MERGES, TOKENS)
Split = tuple[str, list[int]]  # a text, with the original's tokens for it


def wanted_entries(original: LanguageOriginal) -> Entries:
    """Return the entries that split texts as the original does, or none if they cannot be written."""
    entries: Entries = original.config if isinstance(original.config, dict) else {}
    with contextlib.suppress(Unsupported):
        entries = entries or vocabulary.entries_of(original.reader.tokenizer, original.reader.generation)
    return {key: value for key, value in entries.items() if key.startswith(PREFIX) and key not in STOP_KEYS}


def differences(file: GgufModel, original: LanguageOriginal, loaded: LlamaModel | str | None) -> list[Difference]:
    """`loaded` is the file's vocabulary in llama.cpp, or why llama.cpp refused it, or None without llama.cpp.

    A file may split texts as the original's tokenizer.json does, or as transformers does with that file.
    """
    published = vocabulary.as_published(original.reader.tokenizer)
    found = _differences(file, replace(original, reader=replace(original.reader, tokenizer=published)), loaded)
    is_as_loaded = found and published is not original.reader.tokenizer and not _differences(file, original, loaded)
    return [] if is_as_loaded else found


def _differences(file: GgufModel, original: LanguageOriginal, loaded: LlamaModel | str | None) -> list[Difference]:
    wanted, tokenizer = wanted_entries(original), original.reader.tokenizer
    tables, suspects = _table_differences(file.entries, wanted)
    by_tables = {key: wanted[key] for key in tables} | ({TOKEN_TYPES: wanted[TOKEN_TYPES]} if TOKENS in tables else {})
    found = [Difference(Code.WRONG_TOKENIZER, key, x, changes=by_tables) for key, x in list(tables.items())[:1]]
    if loaded is None:
        return found or _by_name(file.entries, wanted)
    texts = [*(x for x in original.contents if isinstance(x, str)), *PROBES, *_vocabulary_probes(wanted, tokenizer)]
    texts += [tokenizer.decode([token]) for token in suspects]
    if hasattr(tokenizer, "read_ahead"):
        tokenizer.read_ahead(texts)
    splits = [(text, tokenizer(text, verbose=False)["input_ids"]) for text in texts if text]
    if isinstance(loaded, str):
        if _load(file, file.entries) or not (changes := _mend(file, wanted, by_tables, splits)):
            return found  # The vocabulary is not why it was refused.
        return [Difference(Code.WRONG_TOKENIZER, next(iter(changes)), loaded, changes=changes)]
    splits += _conversation_splits(file, original, loaded)
    if not (wrong := _first_wrong(loaded, splits)):
        return found
    changes = _mend(file, wanted, by_tables, splits)
    key = next(iter(changes), PRE if file.entries.get(KIND) == "gpt2" else KIND)
    names = file.entries.get(TOKENS, []), wanted.get(TOKENS) or file.entries.get(TOKENS, [])
    ours, theirs = _pieces_that_differ((loaded.tokenize(wrong[0]), wrong[1]), names)
    sentence = f"its tokenizer splits a part of {wrong[0][:50]!r} into {ours} where the original's gives {theirs}"
    shown = [f"text:     {wrong[0][:300]!r}", f"file:     {ours}", f"original: {theirs}"]
    for name, value in changes.items():
        if name in tables:
            shown.append(f"{name}: {tables[name]}")
        elif not isinstance(value, list):
            shown.append(f"{name} is {file.entries.get(name, 'missing')!r}, and should be {value!r}")
    return [Difference(Code.WRONG_TOKENIZER, key, sentence, tuple(shown), changes)]


def _table_differences(entries: Entries, wanted: Entries) -> tuple[dict[str, str], list[int]]:
    """Return a sentence for each table that differs, and some tokens that the differences are about."""
    found, suspects = dict[str, str](), list[int]()
    if not wanted:
        return found, suspects
    ours, theirs = entries.get(TOKENS, []), wanted[TOKENS]
    if len(ours) != len(theirs):
        found[TOKENS] = f"it has {len(ours):,} tokens, and the original has {len(theirs):,}"
    else:  # Converters spell the added and the unused tokens in their own ways.
        kinds = wanted.get(TOKEN_TYPES) or [vocabulary.NORMAL] * len(theirs)
        suspects = [n for n, kind in enumerate(kinds) if kind == vocabulary.NORMAL and ours[n] != theirs[n]]
        if suspects and entries.get(KIND) == wanted[KIND]:
            found[TOKENS] = (
                f"its token {suspects[0]} is {ours[suspects[0]]!r}, and the original's {theirs[suspects[0]]!r}"
            )
    merges = entries.get(MERGES, [])
    if MERGES in wanted and entries.get(KIND) == wanted[KIND] and merges != wanted[MERGES]:
        first = len(os.path.commonprefix([merges, wanted[MERGES]]))
        found[MERGES] = (
            f"its {len(merges):,} merges depart from the original's {len(wanted[MERGES]):,} at number {first}"
        )
        joined = {merge.replace(" ", "") for merge in wanted[MERGES][first : first + 20]}
        suspects += [number for number, text in enumerate(theirs) if text in joined]
    for key in _ADDED:
        if key in entries and key in wanted and entries[key] != wanted[key]:
            found[key] = f"its {key} is {entries[key]}, and the original's is {wanted[key]}"
    return found, suspects[:20]


def _by_name(entries: Entries, wanted: Entries) -> list[Difference]:
    """Without llama.cpp, only the names that are known to stand for different rules can be told apart."""
    ours, theirs = entries.get(PRE, "default"), wanted.get(PRE)
    if theirs and ours != theirs and ours in ("default", *vocabulary.PRE_TOKENIZERS.values()):
        sentence = f"its {PRE} is {ours!r}, and the original splits texts like {theirs!r}"
        return [Difference(Code.WRONG_TOKENIZER, PRE, sentence, changes={PRE: theirs})]
    pairs = zip(entries.get(TOKEN_TYPES, ()), wanted.get(TOKEN_TYPES, ()), wanted.get(TOKENS, ()), strict=False)
    if lost := [text for own, kind, text in pairs if (own, kind) == (vocabulary.NORMAL, vocabulary.CONTROL)]:
        sentence = f"it takes the original's special token {lost[0]!r} for plain text"
        return [Difference(Code.WRONG_TOKENIZER, TOKEN_TYPES, sentence, changes={TOKEN_TYPES: wanted[TOKEN_TYPES]})]
    return []


def _vocabulary_probes(wanted: Entries, tokenizer: Any) -> list[str]:
    """Return the special tokens, and words from all over the vocabulary, which try its rarer merges."""
    tokens, kinds = wanted.get(TOKENS, []), wanted.get(TOKEN_TYPES, [])
    special = [x for x, kind in zip(tokens, kinds, strict=False) if kind == vocabulary.CONTROL]
    sampled = range(0, len(kinds), 1 + len(kinds) // _SAMPLED_WORDS)
    words = (tokenizer.decode([number]).strip() for number in sampled if kinds[number] == vocabulary.NORMAL)
    plain = " ".join(word for word in words if word.isascii() and word.isalnum())
    return [*(special or getattr(tokenizer, "all_special_tokens", []))[:_MOST_SPECIAL], plain]


def _conversation_splits(file: GgufModel, original: LanguageOriginal, loaded: LlamaModel) -> list[Split]:
    """The original renders the user's conversations, so that a wrong template is not blamed on the tokenizer."""
    tokenizer, first, splits = original.reader.tokenizer, loaded.first_token, []
    for messages in (x for x in original.contents if not isinstance(x, str)):
        text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        tokens = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
        if first is not None:
            text = text.removeprefix(special_text(file.entries, "bos"))
            tokens = tokens if tokens[:1] == [first] else [first, *tokens]
        if first is None or original.reader.tokenizer("a")["input_ids"][:1] == [first]:
            splits.append((text, tokens))
    return splits


def _first_wrong(model: LlamaModel, splits: list[Split]) -> Split | None:
    progress.step("splitting texts with the file's tokenizer")
    return next((split for split in splits if model.tokenize(split[0]) != split[1]), None)


def _load(file: GgufModel, entries: Entries) -> LlamaModel | None:
    """Load only a vocabulary, under a plain architecture."""
    kept = {key: value for key, value in entries.items() if key.startswith(PREFIX) and value is not None}
    with cache.Scratch() as folder, contextlib.suppress(WorkbenchError):
        gguf_writer.write(folder / "vocabulary.gguf", {ARCHITECTURE: "llama"} | kept, {})
        return LlamaModel(folder / "vocabulary.gguf", vocabulary_only=True)
    return None


def _mend(file: GgufModel, wanted: Entries, known: Entries, splits: list[Split]) -> Entries:
    """Find by experiment the entries that make llama.cpp split every text as the original does."""
    others = {key: value for key, value in wanted.items() if file.entries.get(key) != value}
    alone = [{key: others[key]} for key in sorted(others, key=_likelihood) if key not in known and key != KIND]
    for changes in [*([known] if known else []), *(known | x for x in alone), known | others]:
        if changes and (model := _load(file, file.entries | changes)) and not _first_wrong(model, splits):
            return changes
    return known


def _likelihood(key: str) -> int:
    return _LIKELIEST_FIRST.index(key) if key in _LIKELIEST_FIRST else len(_LIKELIEST_FIRST)


def _pieces_that_differ(rows: tuple[list[int], list[int]], names: tuple[list[str], list[str]]) -> list[str]:
    """Write each side's tokens from where they part. Where those read alike, their numbers tell them apart."""
    start = len(os.path.commonprefix(rows))
    parts = [row[start : start + _AROUND] for row in rows]
    texts = [[known[n] if n < len(known) else "?" for n in part] for part, known in zip(parts, names, strict=True)]
    if texts[0] == texts[1]:
        return [f"the tokens {part}" for part in parts]
    return [str([text.replace("Ġ", " ").replace("▁", " ").replace("Ċ", "\n") for text in row]) for row in texts]
