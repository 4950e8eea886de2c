"""Greedy decoding with a key-value cache, on any runtime."""
