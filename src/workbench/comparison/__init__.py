"""Run a model on backends in workers, take the verdicts, and time it."""
