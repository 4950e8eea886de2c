"""Prompts that a model continues with a key-value cache, judged by divergence and by the cache check."""
