"""A GGUF file's own tokenizer, with the few methods of transformers' that prompts need."""

import json
from pathlib import Path
from typing import Any

from workbench.backends.llamacpp import chat_template
from workbench.backends.llamacpp.runtime import LlamaModel
from workbench.core import cache
from workbench.core.errors import InputError
from workbench.workers import supervisor

_SECONDS_FOR_A_STEP = 30
_KEPT = (
    "tokenizer.chat_template",
    "tokenizer.ggml.tokens",
    "tokenizer.ggml.bos_token_id",
    "tokenizer.ggml.eos_token_id",
)


class FileTokenizer:
    """llama.cpp may crash on a damaged vocabulary, and a template may take all memory, so both run in a worker."""

    def __init__(self, path: Path, entries: dict[str, Any]) -> None:
        self._path, self._entries = path, {key: entries[key] for key in _KEPT if key in entries}
        self.chat_template = entries.get(chat_template.TEMPLATE)
        self._adds_a_space = entries.get(
            "tokenizer.ggml.add_space_prefix", entries.get("tokenizer.ggml.model") == "llama"
        )
        self._read: dict[str, list[int] | str] = {}  # each prompt's tokens, or why its template failed
        self._pieces: list[bytes] = []

    def read_ahead(self, contents: list[Any]) -> None:
        arguments = self._path, self._entries, contents, not self._pieces
        if cache.scratch_root:  # This is a worker already.
            found, pieces = _tokenize(*arguments)
        else:
            limits = {"timeout": _SECONDS_FOR_A_STEP, "per_step": True, "measures": False}
            task = supervisor.Task.of(_tokenize, *arguments, label="the file's tokenizer", device="cpu", **limits)
            (outcome := supervisor.run(task)).raise_any_error()
            found, pieces = outcome.value
        self._read, self._pieces = dict(zip(map(_key, contents), found, strict=True)), self._pieces or pieces

    def _tokens(self, content: Any) -> list[int]:
        if _key(content) not in self._read:
            self.read_ahead([content])
        if isinstance(found := self._read[_key(content)], str):
            raise InputError(found)
        return found

    def __call__(self, text: str, **_: Any) -> dict[str, list[int]]:
        return {"input_ids": self._tokens(text)}

    def apply_chat_template(self, messages: chat_template.Messages, tokenize: bool = True, **_: Any) -> Any:
        return self._tokens(messages) if tokenize else chat_template.render(self._entries, messages)

    def decode(self, tokens: list[int], **_: Any) -> str:
        if not self._pieces:
            self.read_ahead([])
        text = b"".join(self._pieces[token] for token in tokens).decode(errors="replace")
        return text.removeprefix(" ") if self._adds_a_space else text


def _key(content: Any) -> str:
    return json.dumps(content, default=str)


def _tokenize(
    path: Path, entries: dict[str, Any], contents: list[Any], with_pieces: bool
) -> tuple[list[list[int] | str], list[bytes]]:
    model, found = LlamaModel(path, vocabulary_only=True), list[list[int] | str]()
    first, failure = chat_template.special_text(entries, "bos") if model.first_token is not None else "", ""
    for content in contents:
        if isinstance(content, str):
            found.append(model.tokenize(content))
            continue
        try:
            found.append(failure or model.tokenize(chat_template.render(entries, content).removeprefix(first)))
        except InputError as error:  # The first refusal ends the reading, so the template is not run again.
            found.append(failure := str(error))
    return found, [model.piece(token) for token in range(model.vocabulary_size if with_pieces else 0)]
