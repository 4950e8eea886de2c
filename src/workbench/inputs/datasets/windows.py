"""Texts that are read in overlapping windows, each of which remembers what its tokens stand for."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from workbench.core.errors import InputError, one_line
from workbench.inputs import reading
from workbench.loaders.model import Model
from workbench.loaders.tasks import transformers_config

_PASSAGE_LENGTH, _OVERLAP = 384, 128  # tokens, as in BERT's own evaluation on SQuAD
_LENGTH_IF_UNKNOWN, _NO_LIMIT = 512, 10**6


class Window(NamedTuple):
    item: int | None  # its number in the dataset
    text: Any  # all the item's words, or its question and its passage
    places: dict[int, Any]  # by token: the word that it starts, or the start and end of its characters in the passage


class Tokenized(NamedTuple):
    window: Window
    tokens: dict[str, list[int]]


def of_words(item: int, words: list[str], model: Model) -> list[Tokenized]:
    # A byte-level tokenizer marks a word's start by the space before it.
    spaced = [f" {word}" for word in words] if getattr(model.tokenizer, "add_prefix_space", None) is False else words
    length = _length(model)
    settings = {"is_split_into_words": True, "truncation": True, "stride": min(_OVERLAP, length // 4)}
    encoded = model.tokenizer(spaced, max_length=length, return_overflowing_tokens=True, **settings)
    found = []
    for index in range(len(encoded["input_ids"])):
        starts = {word: token for token, word in reversed(list(enumerate(encoded.word_ids(index)))) if word is not None}
        places = {token: word for word, token in sorted(starts.items())}
        found.append(Tokenized(Window(item, words, places), _tokens(encoded, index)))
    return found


def words_of(text: str, model: Model) -> list[str]:
    """Split a text as the model's tokenizer does."""
    encoded = model.tokenizer(text, add_special_tokens=False, verbose=False)
    spans = (encoded.word_to_chars(word) for word in dict.fromkeys(encoded.word_ids()))
    return [word for start, end in spans if (word := text[start:end].strip())] or [text]


def of_passage(item: int, question: str, passage: str, model: Model) -> list[Tokenized]:
    tokenizer, question = model.tokenizer, question.lstrip()
    length = reading.fixed_length(model) or min(_length(model), _PASSAGE_LENGTH)
    room = length - len(tokenizer.tokenize(question)) - tokenizer.num_special_tokens_to_add(pair=True)
    if room < 2:
        raise InputError(f"The question {one_line(question, 60)!r} fills all of the model's {length} tokens.")
    settings = {"truncation": "only_second", "stride": min(_OVERLAP, room // 2), "return_offsets_mapping": True}
    encoded = tokenizer(question, passage, max_length=length, return_overflowing_tokens=True, **settings)
    found = []
    for index, offsets in enumerate(encoded["offset_mapping"]):
        places = {token: offsets[token] for token, part in enumerate(encoded.sequence_ids(index)) if part == 1}
        found.append(Tokenized(Window(item, (question, passage), places), _tokens(encoded, index)))
    return found


def batch_of(parts: Sequence[Tokenized], model: Model) -> tuple[Any, list[Window]]:
    """Return the padded inputs, and the windows with the positions that their tokens have there."""
    inputs = reading.padded([part.tokens for part in parts], model)
    if model.tokenizer.padding_side == "right":
        return inputs, [part.window for part in parts]
    length, windows = next(iter(inputs.values())).shape[1], []
    for window, tokens in parts:
        shift = length - len(tokens["input_ids"])
        windows.append(window._replace(places={token + shift: x for token, x in window.places.items()}))
    return inputs, windows


def by_item(scores: Sequence[Any]) -> list[list[int]]:
    """Return the positions of each item's windows among these scores, each of which names its `item`."""
    positions = defaultdict(list)
    for position, score in enumerate(scores):
        positions[score.item].append(position)
    return list(positions.values())


def _length(model: Model) -> int:
    limits = model.tokenizer.model_max_length, getattr(transformers_config(model), "max_position_embeddings", None)
    return reading.fixed_length(model) or min(
        (x for x in limits if x and 0 < x < _NO_LIMIT), default=_LENGTH_IF_UNKNOWN
    )


def _tokens(encoded: Any, index: int) -> dict[str, list[int]]:
    return {name: rows[index] for name, rows in encoded.items() if not name.endswith("_mapping")}
