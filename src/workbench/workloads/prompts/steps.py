"""What a worker does with an engine that decodes: follow the reference's tokens, and then write its own."""

import statistics
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch.nn.utils.rnn import pad_sequence

from workbench.backends.decoding.file_check import FileCheck
from workbench.backends.decoding.generator import Generator
from workbench.backends.decoding.greedy import GreedySearch
from workbench.backends.decoding.token_choice import TokenChoice
from workbench.backends.engines.engine import Engine
from workbench.core import progress
from workbench.core.disk_list import DiskList
from workbench.core.errors import InputError
from workbench.inputs.prompting import Prompts
from workbench.judging.cache_check import CacheErrors, entry_errors
from workbench.judging.divergence import Divergence, logit_error


class Expected(NamedTuple):
    """The reference on one prompt."""

    tokens: list[int]
    logits: torch.Tensor  # for each token, from an uncached pass over this prompt alone
    beyond: list[int]  # more tokens to feed, where the text ends too soon to try the cache


@dataclass
class Decoded:
    """The lists have an entry for each prompt."""

    divergences: list[Divergence] = field(default_factory=list)
    cache_errors: list[CacheErrors] = field(default_factory=list)
    tokens: list[list[int]] = field(default_factory=list)  # when it is left to itself
    first_token_ms: float | None = None
    quantises_activations: bool = False
    file_check: FileCheck = FileCheck()  # of a file that this trial wrote


def batches_of(prompts: Prompts) -> Iterator[range]:
    total, size = len(prompts), prompts.batch_size
    for start in range(0, total, size):
        progress.step(f"decoding prompt {start + 1:,} of {total:,}")
        yield range(start, min(total, start + size))


def search_of(engine: Engine, prompts: Prompts, numbers: range | list[int]) -> GreedySearch:
    assert isinstance(engine, Generator)
    return engine.search([prompts.encoded[number] for number in numbers], prompts.new_tokens)


def first_search(engine: Engine, prompts: Prompts) -> GreedySearch:
    return search_of(engine, prompts, next(batches_of(prompts)))


def follow(engine: Engine, prompts: Prompts, wanted: DiskList) -> Decoded:
    """`wanted` holds the `Expected` of each prompt."""
    assert isinstance(engine, Generator)
    found = Decoded(quantises_activations=engine.decoder.quantises_activations)
    for batch in batches_of(prompts):
        _check_batch(engine, prompts, wanted, batch, found)
    return found


def _check_batch(engine: Engine, prompts: Prompts, wanted: DiskList, batch: range, found: Decoded) -> None:
    expected: list[Expected] = [wanted[number] for number in batch]
    search = search_of(engine, prompts, batch)
    tokens = pad_sequence([torch.tensor(x.tokens + x.beyond) for x in expected], batch_first=True)

    def on_host(logits: torch.Tensor) -> torch.Tensor:
        return logits.to("cpu", torch.float32, copy=True)

    def entries() -> list[torch.Tensor]:
        return search.decoder.cache_entries(search.width, search.width + tokens.shape[1] - 1)

    stepped, written = torch.stack(list(map(on_host, search.follow(tokens))), 1), entries()
    if stepped.shape[-1] != expected[0].logits.shape[-1]:
        raise InputError(f"it has {stepped.shape[-1]:,} tokens, and the reference has {expected[0].logits.shape[-1]:,}")
    at_once, rewritten = on_host(search.in_one_pass(tokens)), entries()
    chosen = [
        _choices(prompts, number, want.tokens, logits[: len(want.tokens)])
        for number, want, logits in zip(batch, expected, stepped, strict=True)
    ]
    parts = any(ours != want.tokens for ours, want in zip(chosen, expected, strict=True))
    found.tokens += search.generate() if parts else chosen
    widest = max(len(prompts.encoded[number]) for number in batch)
    for row, (number, want) in enumerate(zip(batch, expected, strict=True)):
        judged, fed = len(want.tokens), len(want.tokens) + len(want.beyond)
        ours, once = stepped[row, :fed], at_once[row, :fed]
        alone = on_host(search_of(engine, prompts, [number]).uncached(tokens[row : row + 1, :fed]))[0]
        theirs = _choices(prompts, number, want.tokens, want.logits)
        found.divergences.append(Divergence.of(ours[:judged], want.logits, want.tokens, chosen[row], theirs))
        cached = entry_errors(*([x[row, :, : fed - 1] for x in side] for side in (written, rewritten)))
        errors = logit_error(ours, once), logit_error(once, alone), logit_error(alone[:judged], want.logits)
        found.cache_errors.append(CacheErrors(cached, *errors, len(prompts.encoded[number]) < widest))


def _choices(prompts: Prompts, number: int, tokens: list[int], logits: torch.Tensor) -> list[int]:
    """Return the token that each step's logits lead to, after the earlier ones of `tokens`."""
    reader, written = prompts.reader, torch.tensor([tokens])
    steps = len(reader.generation.lead_in) + prompts.new_tokens
    choice = TokenChoice(reader.generation, reader.tokenizer, [prompts.encoded[number]], steps, "cpu")
    return [int(choice.choose(row[None], written[:, :step])) for step, row in enumerate(logits)]


def first_token_ms(search: GreedySearch) -> float:
    """The time includes the encoder, if there is one."""
    samples: list[float] = []
    while len(samples) < 3 or (len(samples) < 15 and sum(samples) < 300):
        start = time.perf_counter()
        search.prefill().argmax(-1).tolist()
        samples.append(1e3 * (time.perf_counter() - start))
    return statistics.median(samples)
