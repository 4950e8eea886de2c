"""Texts, conversations, token ids or sound files for a model to continue."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from workbench.core.codes import Code, Note
from workbench.core.disk_list import DiskList
from workbench.core.errors import InputError
from workbench.core.files import TENSOR_FILES
from workbench.core.fingerprint import fingerprint
from workbench.core.tasks import task_named
from workbench.inputs.datasets import identity
from workbench.inputs.datasets.items import Item
from workbench.inputs.prompting.reader import PromptReader
from workbench.inputs.prompting.sources import is_path, is_text, items_of, source_of
from workbench.loaders import load
from workbench.loaders.language import generation_settings_of, part_of
from workbench.loaders.model import Model


@dataclass(repr=False)
class Prompts:
    name: str
    reader: PromptReader
    new_tokens: int
    batch_size: int
    encoded: DiskList = field(default_factory=DiskList)
    sources: list[str] = field(default_factory=list)
    texts: list[Any] = field(default_factory=list)  # each text or conversation; None for token ids and sounds
    transcripts: list[str] | None = None  # the right ones, if they are known
    notes: list[str] = field(default_factory=list)
    fingerprint: str = ""
    items_fingerprint: str = ""  # the same in any order and at any batch size

    def __len__(self) -> int:
        return len(self.sources)

    def __content__(self) -> str:
        return self.fingerprint

    def only(self, numbers: Sequence[int]) -> "Prompts":
        part = replace(self, encoded=DiskList(), sources=[self.sources[number] for number in numbers])
        for number in numbers:
            part.encoded.append(self.encoded[number])
        part.texts = [self.texts[number] for number in numbers]
        part.transcripts = self.transcripts and [self.transcripts[number] for number in numbers]
        part.fingerprint = fingerprint(self.fingerprint, list(numbers))
        part.items_fingerprint = fingerprint(self.items_fingerprint, list(numbers))
        return part

    def read_by(self, model: Model) -> "Prompts":
        """Return the same prompts in the tokens of another model."""
        given = [self.encoded[number] if text is None else text for number, text in enumerate(self.texts)]
        sizes = {"new_tokens": self.new_tokens, "batch_size": self.batch_size}
        tokenizer = None if part_of(model, "tokenizer") is not None else self.reader.tokenizer
        return replace(prompts(given, model, chat=self.reader.chat, tokenizer=tokenizer, **sizes), name=self.name)

    def __repr__(self) -> str:
        return f"<Prompts: {self.name}, {len(self):,} of them, each with up to {self.new_tokens} new tokens>"


def prompts(
    texts_or_path: Any,
    model: Any,
    *,
    new_tokens: int = 64,
    batch_size: int = 1,
    chat: bool = False,
    tokenizer: Any = None,
) -> Prompts:
    """Make inputs on which `compare`, `build`, `explain` and `repair` decode with a key-value cache.

    texts_or_path: texts, conversations, rows of token ids or sound files; a .txt file with a prompt on each line; a
        table of texts, or of sound files with their transcripts; JSONL with "messages"; or a folder of sound files.
    chat: make each text a user's message in the chat template. A conversation always goes through it.
    tokenizer: for a model in memory that has none.
    """
    for name, value in (("new_tokens", new_tokens), ("batch_size", batch_size)):
        if not (isinstance(value, int) and value > 0):
            raise InputError(f"{name} is a whole number above 0, not {value!r}.")
    reader = PromptReader.of(load(model), tokenizer, chat)
    items, lengths = items_of(texts_or_path, reader.takes_sound), []
    if is_path(texts_or_path, reader.takes_sound):
        name = Path(texts_or_path).name
    else:
        name = getattr(texts_or_path, "name", None) or "prompts"
    made = Prompts(name, reader, new_tokens, batch_size, fingerprint=fingerprint(new_tokens, batch_size))
    if reader.takes_sound and items[0].label is not None:
        made.transcripts = [item.label for item in items]
    reader.read_ahead([item.content for item in items])
    for item in items:
        made.texts.append(item.content if is_text(item.content) else None)
        made.encoded.append(encoded := reader.encode(item.content, item.place, new_tokens))
        lengths.append(len(encoded))
        made.sources.append(source_of(item.content))
        made.fingerprint = fingerprint(made.fingerprint, encoded, made.transcripts and item.label)
    reader.check_batches(lengths, batch_size)
    made.items_fingerprint = identity.of_items(items)
    if not reader.takes_sound:
        made.notes.append(Note(_template_note(reader, items), Code.PROMPTS))
    if search := reader.generation.usual_search:
        made.notes.append(Note(f"The model's settings ask for {search}, but decoding here is greedy.", Code.PROMPTS))
    return made


def is_for_decoding(given: Any) -> bool:
    """Return whether these inputs were made by `prompts`. Nothing is read."""
    return isinstance(given, Prompts)


def as_prompts(given: Any, model: Model, task: Any = None) -> Prompts | None:
    """Return the prompts that `given` stands for, or None if it takes one forward pass."""
    if isinstance(given, Prompts):
        return given
    if not task_named(task or model.task).needs.decoding or isinstance(given, Mapping | tuple | torch.Tensor | None):
        return None
    if is_path(given, takes_sound=True) and Path(given).suffix.lower() in TENSOR_FILES:
        return None
    generation = generation_settings_of(model)
    room = min(200, (generation.context or 256) - len(generation.lead_in) - 1)  # more than 30 seconds of speech need
    return prompts(given, model, new_tokens=room, batch_size=getattr(given, "batch_size", None) or 1)


def for_a_language_file(given: Any, file: Model, original: Model) -> Prompts:
    """Return the prompts for a file that another tool wrote, in the tokens of its original."""
    if isinstance(given, Prompts):
        return given.read_by(original) if given.reader.is_a_files_own and original is not file else given
    if given is None or isinstance(given, Mapping):
        raise InputError(f"{file.name} is a language model: give it prompts, such as a list of texts or a .txt file.")
    return prompts(given, original)


def _template_note(reader: PromptReader, items: list[Item]) -> str:
    if count := sum(reader.is_templated(item.content) for item in items):
        return f"The chat template was applied to {count:,} of the {len(items):,} prompts."
    note = "No chat template was applied: the prompts are continued as they are."
    if getattr(reader.tokenizer, "chat_template", ""):
        note += " This tokenizer has one: pass chat=True to use it."
    return note
