"""A GGUF file's metadata, and the keys that several modules read."""

from typing import Any

Entries = dict[str, Any]
ARCHITECTURE, TOKENS = "general.architecture", "tokenizer.ggml.tokens"
STOP_KEYS = tuple(f"tokenizer.ggml.{name}_token_id" for name in ("eos", "eot", "eom"))
