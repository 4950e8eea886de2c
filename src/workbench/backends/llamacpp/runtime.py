"""llama.cpp's C interface, through llama-cpp-python."""

import ctypes
import functools
import importlib.util
import os
import weakref
from pathlib import Path
from typing import Any

import numpy as np

from workbench.core.errors import Unavailable, WorkbenchError, one_line

REMEDY = "install the extra 'llamacpp', or pip install llama-cpp-python, which compiles for several minutes"
TOKENS_IN_A_CALL = 2048  # llama.cpp's own default
_ERROR_LEVEL = 4
_errors: list[str] = []  # what llama.cpp has logged since the last call


def is_installed() -> bool:
    return importlib.util.find_spec("llama_cpp") is not None


@functools.cache
def library() -> Any:
    if not is_installed():
        raise Unavailable(f"llama.cpp is not installed: {REMEDY}")
    import llama_cpp

    llama_cpp.llama_log_set(_log_callback(llama_cpp.llama_log_callback), None)
    llama_cpp.llama_backend_init()
    return llama_cpp


@functools.cache  # The callback has to live for as long as llama.cpp may call it.
def _log_callback(wrap: Any) -> Any:
    def keep_errors(level: int, text: bytes, _: Any) -> None:
        if level == _ERROR_LEVEL:
            _errors.append(text.decode(errors="replace").partition(": ")[2])

    return wrap(keep_errors)


def _refusal(what: str) -> WorkbenchError:
    return WorkbenchError(f"llama.cpp {what}: {one_line(_errors[0]) if _errors else 'it gives no reason'}")


class LlamaModel:
    def __init__(self, path: Path, *, vocabulary_only: bool = False) -> None:
        self._library = llama = library()
        settings = llama.llama_model_default_params()
        settings.vocab_only, settings.n_gpu_layers = vocabulary_only, 0
        _errors.clear()
        self.pointer = llama.llama_model_load_from_file(os.fsencode(path), settings)
        if not self.pointer:
            raise _refusal(f"cannot load {path.name}")
        weakref.finalize(self, llama.llama_model_free, self.pointer).atexit = False
        self._vocabulary = llama.llama_model_get_vocab(self.pointer)
        self.vocabulary_size: int = llama.llama_vocab_n_tokens(self._vocabulary)

    def tokenize(self, text: str, *, add_special: bool = True) -> list[int]:
        data = text.encode(errors="replace")
        room = (ctypes.c_int32 * (3 * len(data) + 8))()  # A space may become the three bytes of "▁".
        return room[
            : self._library.llama_tokenize(self._vocabulary, data, len(data), room, len(room), add_special, True)
        ]

    def piece(self, token: int) -> bytes:
        """Return what a token adds to a text, which is nothing for a special one."""
        room = ctypes.create_string_buffer(1024)
        length = self._library.llama_token_to_piece(self._vocabulary, token, room, len(room), 0, False)
        return room.raw[: max(0, length)]

    def stops_at(self, token: int) -> bool:
        return 0 <= token < self.vocabulary_size and self._library.llama_vocab_is_eog(self._vocabulary, token)

    @property
    def first_token(self) -> int | None:
        """The token that llama.cpp puts before every prompt, if there is one."""
        llama, vocabulary = self._library, self._vocabulary
        return llama.llama_vocab_bos(vocabulary) if llama.llama_vocab_get_add_bos(vocabulary) else None


class LlamaContext:
    """A cache for some sequences. `exact` keeps it and attention in fp32, where llama.cpp's default is fp16."""

    def __init__(self, model: LlamaModel, sequences: int, capacity: int, threads: int, *, exact: bool) -> None:
        self._library, self._model, self.capacity = library(), model, capacity
        llama = self._library
        settings = llama.llama_context_default_params()
        settings.n_ctx, settings.n_seq_max, settings.n_batch = sequences * capacity, sequences, TOKENS_IN_A_CALL
        settings.n_threads = settings.n_threads_batch = threads
        settings.offload_kqv = settings.op_offload = False
        if exact:
            settings.type_k = settings.type_v = llama.GGML_TYPE_F32
            settings.flash_attn_type = llama.LLAMA_FLASH_ATTN_TYPE_DISABLED
        _errors.clear()
        self._pointer = llama.llama_init_from_model(model.pointer, settings)
        if not self._pointer:
            raise _refusal(f"cannot make a cache of {capacity:,} tokens for {sequences} prompts")
        self._most = llama.llama_n_batch(self._pointer)
        self._batch = llama.llama_batch_init(self._most, 0, 1)
        weakref.finalize(self, _free, llama, self._pointer, self._batch, model).atexit = False
        self._memory = llama.llama_get_memory(self._pointer)

    def clear(self) -> None:
        self._library.llama_memory_clear(self._memory, False)

    def forget(self, sequence: int, start: int) -> bool:
        """Remove a sequence's positions from `start` on. A recurrent model can only forget all of them."""
        return self._library.llama_memory_seq_rm(self._memory, sequence, start, -1)

    def decode(self, tokens: list[tuple[int, int, int, np.ndarray | None]]) -> None:
        """Feed each token with its sequence and position, and fill the row for its logits if it comes with one."""
        llama, batch = self._library, self._batch
        for start in range(0, len(tokens), self._most):
            part = tokens[start : start + self._most]
            batch.n_tokens = len(part)
            for index, (token, sequence, position, row) in enumerate(part):
                batch.token[index], batch.pos[index], batch.logits[index] = token, position, row is not None
                batch.n_seq_id[index], batch.seq_id[index][0] = 1, sequence
            _errors.clear()
            if llama.llama_decode(self._pointer, batch):
                raise _refusal("cannot decode these tokens")
            for index, (*_, row) in enumerate(part):
                if row is not None:
                    ctypes.memmove(row.ctypes.data, llama.llama_get_logits_ith(self._pointer, index), row.nbytes)


def _free(llama: Any, context: Any, batch: Any, model: LlamaModel) -> None:
    """The model is passed so that it outlives its context."""
    llama.llama_free(context)
    llama.llama_batch_free(batch)
