"""Run a model on backends in workers, check it against its reference, and time it."""
