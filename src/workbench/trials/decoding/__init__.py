"""Trials in which a model generates from prompts, with a key-value cache."""
