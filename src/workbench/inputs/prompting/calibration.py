"""Texts to fit a language model's weights to, and which prompts they leave for the verdict."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from workbench.core.errors import InputError
from workbench.core.signature import Inputs
from workbench.inputs import held_out
from workbench.inputs.prompting import Prompts
from workbench.inputs.prompting.reader import PromptReader
from workbench.inputs.prompting.sources import items_of

_LONGEST_ROW = 1024  # tokens; a longer text is cut into rows
_TOKENS_IN_A_BATCH = 1024  # with its padding. The model makes logits for each of them


def read_batches(given: Any, reader: PromptReader) -> list[Inputs]:
    """Read prompts, whatever `wb.inputs.prompts` takes, or batches that a tokenizer has made."""
    given = [given] if isinstance(given, Mapping) else given
    rows: list[torch.Tensor]
    if isinstance(given, Prompts):
        rows = [reader.token_ids(given.encoded[n], f"Calibration prompt {n}") for n in range(len(given))]
    elif isinstance(given, list | tuple) and given and all(isinstance(x, Mapping) and "input_ids" in x for x in given):
        rows = [reader.token_ids(row, "A row of the calibration") for row in _rows_of(given)]
    else:
        try:
            rows = [reader.token_ids(item.content, item.place) for item in items_of(given, takes_sound=False)]
        except InputError as error:
            raise InputError(f"The calibration is read as prompts are. {error}") from None
    return _batches(rows, reader)


def part_of(prompts: Prompts) -> list[Inputs]:
    """Return batches of three quarters of the prompts, so that the build can be judged on the others."""
    left_out = set(held_out.held_out_positions(len(prompts)))
    return _batches([prompts.encoded[n] for n in range(len(prompts)) if n not in left_out], prompts.reader)


def unseen_prompts(prompts: Prompts, batches: Sequence[Inputs]) -> list[bool]:
    """Say for each prompt whether it is new. One that starts a row of the batches, or starts with one, is not."""
    rows = [row.tolist() for row in _rows_of(batches)]
    encoded = (prompts.encoded[number].tolist() for number in range(len(prompts)))
    return [not any(row[: len(ids)] == ids[: len(row)] for row in rows) for ids in encoded]


def _rows_of(batches: Iterable[Mapping[str, Any]]) -> list[torch.Tensor]:
    rows = []
    for batch in batches:
        try:
            ids = torch.atleast_2d(torch.as_tensor(batch["input_ids"])).cpu()
            mask = torch.as_tensor(batch.get("attention_mask", torch.ones_like(ids))).cpu().reshape(ids.shape)
        except (TypeError, ValueError, RuntimeError):
            raise InputError("A calibration batch has rows of input_ids of one length, and a mask like them.") from None
        rows += [row[kept != 0] for row, kept in zip(ids, mask, strict=True)]
    return rows


def _batches(rows: list[torch.Tensor], reader: PromptReader) -> list[Inputs]:
    """The padding is on the right, where it moves no token's position."""
    longest = min(reader.generation.context or _LONGEST_ROW, _LONGEST_ROW)
    pieces = sorted((piece for row in rows for piece in row.split(longest)), key=lambda piece: -len(piece))
    batches: list[Inputs] = []
    while pieces:
        count = _TOKENS_IN_A_BATCH // len(pieces[0])
        batch, pieces = pieces[:count], pieces[count:]
        mask = pad_sequence([torch.ones_like(piece) for piece in batch], batch_first=True)
        batches.append({"input_ids": pad_sequence(batch, batch_first=True), "attention_mask": mask})
    return batches
