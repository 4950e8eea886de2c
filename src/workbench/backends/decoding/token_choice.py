"""Choose and stop as `generate` does, with transformers' own logits processors and stopping criteria."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from workbench.loaders.generation import GenerationSettings


class _Group(NamedTuple):
    """The rows of a batch whose prompts are equally long. The rules would take padding for part of a text."""

    rows: torch.Tensor
    prompts: torch.Tensor
    processors: Any
    criteria: Any


class TokenChoice:
    """The rules for one batch. `written` always holds the tokens that follow the prompts, as [rows, steps]."""

    def __init__(
        self, settings: GenerationSettings, tokenizer: Any, encoded: Sequence[torch.Tensor], steps: int, device: str
    ) -> None:
        self._settings, self._tokenizer, self._steps, self._device = settings, tokenizer, steps, device
        self._lead_in = [torch.tensor(allowed, device=device) for allowed in settings.lead_in]
        by_length: dict[int, list[int]] = {}
        for row, prompt in enumerate(encoded):
            by_length.setdefault(len(prompt), []).append(row)
        self._groups = [self._group(rows, encoded) for rows in by_length.values()]

    def _group(self, rows: list[int], encoded: Sequence[torch.Tensor]) -> _Group:
        from transformers import GenerationConfig, GenerationMixin

        settings, device = self._settings, self._device
        given = None if encoded[0].is_floating_point() else torch.stack([encoded[row] for row in rows]).to(device)
        if settings.start is not None:
            prompts = torch.full((len(rows), 1), settings.start, device=device)
        else:
            assert given is not None
            prompts = given
        begin = prompts.shape[1] + len(settings.lead_in)

        config = GenerationConfig(**settings.config | {"eos_token_id": settings.stop or None})
        config.max_length = prompts.shape[1] + self._steps
        if config.min_new_tokens is not None:
            config.min_length = None  # `generate` overrides this too.
        if config.sequence_bias:
            config.sequence_bias = {tuple(tokens): bias for tokens, bias in config.sequence_bias}
        config._eos_token_tensor = torch.tensor(settings.stop, device=device) if settings.stop else None

        library: Any = GenerationMixin()  # a saved engine has no model to ask
        library.config = SimpleNamespace(is_encoder_decoder=settings.has_encoder)
        processors = library._get_logits_processor(config, begin, given, device=device)
        criteria = library._get_stopping_criteria(config, [], self._tokenizer)
        return _Group(torch.tensor(rows, device=device), prompts, processors, criteria)

    def choose(self, logits: torch.Tensor, written: torch.Tensor) -> torch.Tensor:
        """Return the token that each row of `logits` leads to."""
        logits = logits.to(self._device)
        if (step := written.shape[1]) < len(self._lead_in):
            allowed = self._lead_in[step]
            return allowed[logits[:, allowed].argmax(-1)]
        if not any(group.processors for group in self._groups):
            return logits.argmax(-1)
        chosen = written.new_empty(len(written))
        for group in self._groups:
            scores = group.processors(self._texts(group, written), logits[group.rows].float())
            chosen[group.rows] = scores.argmax(-1)
        return chosen

    def stops(self, written: torch.Tensor) -> torch.Tensor:
        """Say for each row whether its last token ends it."""
        ended = written.new_zeros(len(written), dtype=torch.bool)
        if written.shape[1] > len(self._lead_in):
            for group in self._groups:
                ended[group.rows] = group.criteria(self._texts(group, written), None)
        return ended

    @staticmethod
    def _texts(group: _Group, written: torch.Tensor) -> torch.Tensor:
        return torch.cat([group.prompts, written[group.rows]], 1)
