"""Greedy search over a batch, on any decoder."""

import math
from collections.abc import Callable, Iterator

import torch
from torch.nn.functional import pad

from workbench.core.signature import Inputs
from workbench.engines.decoder import Decoder
from workbench.loaders.language import Rules


def choose(logits: torch.Tensor, step: int, rules: Rules) -> torch.Tensor:
    """The token that each row of `logits` leads to."""
    if step < len(rules.lead_in):
        allowed = torch.tensor(rules.lead_in[step], device=logits.device)
        return allowed[logits[..., allowed].argmax(-1)]
    if banned := rules.suppress + rules.suppress_first * (step == len(rules.lead_in)):
        logits = logits.index_fill(-1, torch.tensor(banned, device=logits.device), -math.inf)
    return logits.argmax(-1)


class Search:
    def __init__(self, decoder: Decoder, rules: Rules, batch: Inputs, new_tokens: int) -> None:
        self.decoder, self.rules, self.steps, self._batch = decoder, rules, len(rules.lead_in) + new_tokens, batch
        if rules.start is None:
            self.prompt, self._mask = batch["input_ids"], batch["attention_mask"]
        else:
            self.prompt = torch.full((len(next(iter(batch.values()))), 1), rules.start)
            self._mask = torch.ones_like(self.prompt)
        self.width = self.prompt.shape[1]

    def _start(self, positions: int) -> None:
        spare = self.decoder.capacity(positions) - self.width
        self.decoder.start(pad(self._mask, (0, spare), value=1), self._memory())

    def _memory(self) -> list[torch.Tensor]:
        return self.decoder.encode(self._batch) if self.rules.has_encoder else []

    def prefill(self) -> torch.Tensor:
        """The logits of the first step."""
        self._start(self.width + self.steps)
        return self.decoder.step(self.prompt, 0)[:, 0]

    def feed(self, tokens: torch.Tensor, step: int) -> torch.Tensor:
        """The logits of `step`, given the tokens of the one before."""
        return self.decoder.step(tokens[:, None], self.width + step - 1)[:, 0]

    def generate(self) -> list[list[int]]:
        chosen = [choose(self.prefill(), 0, self.rules)]
        stop = torch.tensor(self.rules.stop, dtype=torch.long, device=chosen[0].device)
        for step in range(1, self.steps):
            due = self.decoder.device == "cpu" or not step % 8  # a look makes the host wait for the GPU
            if due and self.rules.stop and torch.isin(torch.stack(chosen), stop).any(0).all():
                break
            chosen.append(choose(self.feed(chosen[-1], step), step, self.rules))
        return list(map(self.rules.until_stop, torch.stack(chosen, 1).tolist()))

    def follow(self, tokens: torch.Tensor) -> Iterator[torch.Tensor]:
        """The logits of each step, when it is `tokens` that are chosen."""
        yield self.prefill()
        for step in range(1, tokens.shape[1]):
            yield self.feed(tokens[:, step - 1], step)

    def in_one_pass(self, tokens: torch.Tensor) -> torch.Tensor:
        """The same logits as `follow` gives, from a single step. It leaves the cache filled."""
        self._start(self.width + self.steps)
        return self.decoder.step(torch.cat([self.prompt, tokens[:, :-1]], 1), 0, tokens.shape[1])

    def uncached(self, tokens: torch.Tensor) -> torch.Tensor:
        """Likewise, for prompts without padding, and without a cache."""
        return self.decoder.uncached(torch.cat([self.prompt, tokens[:, :-1]], 1), self._memory(), tokens.shape[1])

    def endless(self) -> Callable[[], None]:
        """For timing: each call takes one step, and after the last it goes back to the second."""
        tokens, step = choose(self.prefill(), 0, self.rules), 0

        def take_step() -> None:
            nonlocal tokens, step
            step = step % max(1, self.steps - 1) + 1
            tokens = choose(self.feed(tokens, step), step, self.rules)

        return take_step
