"""Decoding in llama.cpp, which keeps the cache itself. Each row of a batch is one of its sequences."""

import functools
import shutil
from pathlib import Path

import numpy as np
import torch

from workbench.backends.decoding.decoder import Decoder
from workbench.backends.decoding.decoding_step import Tensors
from workbench.backends.engines.engine import still_cached
from workbench.backends.engines.serving import Serving
from workbench.backends.llamacpp.gguf_file import GGUF, GgufModel, shares_of_types
from workbench.backends.llamacpp.runtime import LlamaContext, LlamaModel
from workbench.core import progress
from workbench.core.precisions import FP32, precision_of
from workbench.recipes.plan import Plan
from workbench.reports.ran_as import RanAs

_CACHE_STEP = 256  # llama.cpp rounds the length of a cache up to a multiple of this
_SERVING = '''import llama_cpp


def load(path, settings):
    exact = {"type_k": llama_cpp.GGML_TYPE_F32, "type_v": llama_cpp.GGML_TYPE_F32} if settings["fp32_cache"] else {}
    threads = {"n_threads": settings["threads"], "n_threads_batch": settings["threads"]}
    context = SETTINGS["longest_text"]
    return llama_cpp.Llama(path, n_ctx=context, flash_attn=not exact, verbose=False, **threads, **exact)


def follow(model, prompt, tokens, memory):
    """The logits of each step, when it is `tokens` that are chosen."""
    model.reset()
    for ids in [prompt[0].tolist(), *([int(token)] for token in tokens[:-1])]:
        model.eval(ids)
        yield np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(model.ctx, -1), [model.n_vocab()]).copy()
'''


class LlamaDecoder(Decoder):
    """llama.cpp is not loaded before the first prompt, so a file can be written where it is not installed."""

    on_torch_threads = False
    file_format = GGUF
    file: GgufModel

    def __init__(self, plan: Plan, file: GgufModel) -> None:
        super().__init__(plan)
        self.file, self._held = file, precision_of(file.holds)
        self.quantises_activations = self._held.quantised
        self._threads = plan.threads or torch.get_num_threads()
        self._contexts: dict[int, LlamaContext] = {}  # by the number of rows
        self._padding: list[int] = []  # the places before each row's first token
        self._filled = 0  # the places of the cache that are written

    @functools.cached_property
    def _model(self) -> LlamaModel:
        progress.step("loading into llama.cpp")
        return LlamaModel(still_cached(self.file.path))

    def capacity(self, positions: int) -> int:
        return -(-positions // _CACHE_STEP) * _CACHE_STEP

    def start(self, mask: torch.Tensor, memory: Tensors) -> None:
        rows, capacity = len(mask), self.capacity(mask.shape[1])
        if rows not in self._contexts or self._contexts[rows].capacity < capacity:
            self._contexts.pop(rows, None)
            self._contexts[rows] = LlamaContext(self._model, rows, capacity, self._threads, exact=self._held is FP32)
        self._context, self._padding, self._filled = self._contexts[rows], (mask == 0).sum(1).tolist(), 0
        self._context.clear()

    def step(self, ids: torch.Tensor, offset: int, keep: int = 1) -> torch.Tensor:
        if offset < self._filled:
            self._go_back(offset)
        logits = np.zeros((len(ids), keep, self._model.vocabulary_size), np.float32)
        first_kept, self._filled = ids.shape[1] - keep, offset + ids.shape[1]
        self._context.decode(
            [
                (token, row, offset + place - padding, logits[row, place - first_kept] if place >= first_kept else None)
                for row, (tokens, padding) in enumerate(zip(ids.tolist(), self._padding, strict=True))
                for place, token in enumerate(tokens)
                if offset + place >= padding
            ]
        )
        return torch.from_numpy(logits)

    def _go_back(self, offset: int) -> None:
        """Only a timing returns to an earlier step, so a model that has to start its text again is still served."""
        for row, padding in enumerate(self._padding):
            if not self._context.forget(row, offset - padding):
                self._context.forget(row, 0)
                self._padding[row] = offset

    def observe(self) -> RanAs:
        shares = shares_of_types(self.file.tensors)
        formats = {x.type: precision_of(x.precision) for x in self.file.tensors.values()}
        quantised = sum(share for name, share in shares.items() if formats[name].quantised)
        weights = ", ".join(f"{share:.0%} {name}" for name, share in shares.items()) if quantised else ""
        ran_at_all = self._held.quantised or not self.plan.target.quantised
        return RanAs("llama.cpp", self.device, self._held.arithmetic, quantised, "", weights, ran_at_all)

    def weight_bytes(self) -> int:
        return self.file.size()

    def save(self, path: Path) -> None:
        from workbench.backends.llamacpp.gguf_writer import write_changed

        if self.file.sidecars:
            write_changed(path, self.file, {})
        else:
            shutil.copyfile(still_cached(self.file.path), path)

    def serving(self) -> Serving:
        return Serving(["llama-cpp-python"], {"threads": self._threads, "fp32_cache": self._held is FP32}, _SERVING)

    def unsaved_settings(self) -> list[str]:
        return ["pass --cache-type-k f32 --cache-type-v f32 --flash-attn off"] if self._held is FP32 else []
