"""Batches of items, judged by the metric of a task or by the numeric test on each batch."""
