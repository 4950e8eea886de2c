"""An engine that continues prompts."""

import copy
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from workbench.backends.decoding.decoder import Decoder
from workbench.backends.decoding.greedy import GreedySearch
from workbench.backends.engines.engine import Engine
from workbench.backends.engines.profiling import KernelTime, MakeCall
from workbench.core.arithmetic import plain_torch
from workbench.core.errors import InputError
from workbench.core.signature import Inputs
from workbench.inputs.prompting.reader import PromptReader
from workbench.inputs.prompting.sources import items_of
from workbench.loaders.language import save_settings
from workbench.reports.ran_as import RanAs


class Generator(Engine):
    def __init__(self, decoder: Decoder, reader: PromptReader, batch_size: int) -> None:
        super().__init__(decoder.plan)
        self.decoder, self._reader, self._batch_size, self._turn = decoder, reader, batch_size, threading.Lock()
        self.on_torch_threads, self.file_format = decoder.on_torch_threads, decoder.file_format

    def generate(self, texts: Any, new_tokens: int = 64) -> list[str]:
        """Return the greedy continuations of whatever `wb.inputs.prompts` takes, in batches of the size that it was
        built for.
        """
        if not (isinstance(new_tokens, int) and new_tokens > 0):
            raise InputError(f"new_tokens is a whole number above 0, not {new_tokens!r}.")
        items = items_of(texts, self._reader.takes_sound)
        self._reader.read_ahead([item.content for item in items])
        encoded = [self._reader.encode(item.content, item.place, new_tokens) for item in items]
        self._reader.check_batches(list(map(len, encoded)), self._batch_size)
        with self._turn, plain_torch(self.device):  # there is one cache
            batches = (encoded[start : start + self._batch_size] for start in range(0, len(encoded), self._batch_size))
            return [self._reader.text(row) for batch in batches for row in self.search(batch, new_tokens).generate()]

    __call__ = generate  # type: ignore[assignment]

    def search(self, encoded: Sequence[torch.Tensor], new_tokens: int) -> GreedySearch:
        return GreedySearch(self.decoder, self._reader, encoded, new_tokens)

    def observe(self, inputs: Inputs) -> RanAs:
        return self.decoder.observe()

    @property
    def ran_as(self) -> RanAs:  # type: ignore[override]
        with self._turn:
            return super().ran_as if self.plan.inputs else self.decoder.observe()

    def weight_bytes(self) -> int | None:
        return self.decoder.weight_bytes()

    def unsaved_settings(self) -> list[str]:
        return self.decoder.unsaved_settings()

    def simulation(self) -> Engine | None:
        if (decoder := self.decoder.simulation()) is None:
            return None
        simulated = copy.copy(self)
        simulated.decoder = decoder
        return simulated

    def simulated_as(self, real: RanAs, precision: str) -> RanAs:
        return self.decoder.simulated_as(real, precision)

    def kernel_times(self, make_call: MakeCall, calls: int) -> list[KernelTime]:
        return self.decoder.kernel_times(make_call, calls)

    def write_file(self, path: Path) -> None:
        reader = self._reader
        self.decoder.save(path)
        tokenizer = None if self.decoder.file else reader.tokenizer
        parts = {"tokenizer": tokenizer, "feature_extractor": reader.feature_extractor}
        save_settings(path, reader.generation, parts, chat=reader.chat, batch_size=self._batch_size)
