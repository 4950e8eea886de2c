"""Run one backend at one precision in a worker: the verdict, the timing and the report."""
