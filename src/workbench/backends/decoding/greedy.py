"""Greedy search over a batch, on any decoder."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property

import torch
from torch.nn.functional import pad

from workbench.backends.decoding.decoder import Decoder
from workbench.backends.decoding.token_choice import TokenChoice
from workbench.inputs.prompting.reader import PromptReader, batch_of


class GreedySearch:
    def __init__(
        self, decoder: Decoder, reader: PromptReader, encoded: Sequence[torch.Tensor], new_tokens: int
    ) -> None:
        self.decoder, self.generation, self._reader, self._encoded = decoder, reader.generation, reader, encoded
        self.steps, self._batch = len(self.generation.lead_in) + new_tokens, batch_of(encoded, self.generation)
        if self.generation.start is None:
            self.prompt, self._mask = self._batch["input_ids"], self._batch["attention_mask"]
        else:
            self.prompt = torch.full((len(encoded), 1), self.generation.start)
            self._mask = torch.ones_like(self.prompt)
        self.width = self.prompt.shape[1]

    @cached_property
    def _choice(self) -> TokenChoice:
        return TokenChoice(self.generation, self._reader.tokenizer, self._encoded, self.steps, self.decoder.device)

    def _start(self, steps: int) -> None:
        spare = self.decoder.capacity(self.width + max(steps, self.steps)) - self.width
        self.decoder.start(pad(self._mask, (0, spare), value=1), self._memory())

    def _memory(self) -> list[torch.Tensor]:
        return self.decoder.encode(self._batch) if self.generation.has_encoder else []

    def _blank(self) -> torch.Tensor:
        """Return room for the token of each row and step."""
        return torch.zeros(len(self.prompt), max(2, self.steps), dtype=torch.long, device=self.decoder.device)

    def prefill(self, steps: int = 0) -> torch.Tensor:
        """Return the logits of the first step.

        The cache gets room for `steps`, if that is more than the search takes.
        """
        self._start(steps)
        return self.decoder.step(self.prompt, 0)[:, 0]

    def feed(self, tokens: torch.Tensor, step: int) -> torch.Tensor:
        """Return the logits of `step`, given the tokens of the one before."""
        return self.decoder.step(tokens[:, None], self.width + step - 1)[:, 0]

    def generate(self) -> list[list[int]]:
        """Return each row's tokens, with the one that ends it."""
        written = self._blank()
        lengths, ended = torch.zeros_like(written[:, 0]), torch.zeros_like(written[:, 0], dtype=torch.bool)
        for step in range(self.steps):
            logits = self.feed(written[:, step - 1], step) if step else self.prefill()
            written[:, step] = self._choice.choose(logits, written[:, :step])
            lengths += ~ended
            ended |= self._choice.stops(written[:, : step + 1])
            due = self.decoder.device == "cpu" or step % 8 == 7  # a look makes the host wait for the GPU
            if due and ended.all():
                break
        return [row[:length] for row, length in zip(written.tolist(), lengths.tolist(), strict=True)]

    def beyond(self, rows: list[list[int]], steps: int) -> list[list[int]]:
        """Return the likeliest tokens that bring each of `rows` to `steps`, whether or not it has ended."""
        longer = [list(row) for row in rows]
        for step in range(steps if min(map(len, rows)) < steps else 0):
            logits = self.feed(torch.tensor([row[step - 1] for row in longer]), step) if step else self.prefill(steps)
            for row, token in zip(longer, logits.argmax(-1).tolist(), strict=True):
                if len(row) == step:
                    row.append(token)
        return [whole[len(row) :] for whole, row in zip(longer, rows, strict=True)]

    def follow(self, tokens: torch.Tensor) -> Iterator[torch.Tensor]:
        """Return the logits of each step, when it is `tokens` that are chosen."""
        yield self.prefill(tokens.shape[1])
        for step in range(1, tokens.shape[1]):
            yield self.feed(tokens[:, step - 1], step)

    def in_one_pass(self, tokens: torch.Tensor) -> torch.Tensor:
        """Return the same logits as `follow` gives, from a single step. It leaves the cache filled."""
        self._start(tokens.shape[1])
        return self.decoder.step(torch.cat([self.prompt, tokens[:, :-1]], 1), 0, tokens.shape[1])

    def uncached(self, tokens: torch.Tensor) -> torch.Tensor:
        """Return the same logits from a pass without a cache. The prompts must have no padding."""
        return self.decoder.uncached(torch.cat([self.prompt, tokens[:, :-1]], 1), self._memory(), tokens.shape[1])

    def step_for_timing(self) -> Callable[[], None]:
        """Return a function that takes one step on each call. After the last it goes back to the second."""
        written, step = self._blank(), 0
        written[:, 0] = self._choice.choose(self.prefill(), written[:, :0])

        def take_step() -> None:
            nonlocal step
            step = step % max(1, self.steps - 1) + 1
            written[:, step] = self._choice.choose(self.feed(written[:, step - 1], step), written[:, :step])

        return take_step
