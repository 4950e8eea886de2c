"""Explain a fault, by experiments on the model and on pieces of it."""
