"""The search for the most items a second within a p99 budget.

Every setting that could win is checked and timed briefly. The leaders then race, until the first has had enough calls.
"""

import itertools
import math
import numbers
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from workbench.comparison.choices import backend_list, recipe_list
from workbench.core import progress
from workbench.core.devices import thread_count
from workbench.core.errors import WorkbenchError
from workbench.core.recipe import Recipe
from workbench.reports.tuning import Tuning
from workbench.shipping.tuning.batches import comparisons_by_size
from workbench.shipping.tuning.search import TuningSearch
from workbench.workloads.settings import Settings

_MOST_CHOICES = 64  # of threads or batch sizes, each of which costs a build of every backend


def tune(
    model: Any,
    inputs: Any = None,
    *,
    backends: Sequence[str] | str | None = None,
    precisions: Sequence[str | torch.dtype | Recipe] | str | torch.dtype | Recipe | None = None,
    threads: Sequence[int] | int | None = None,
    batch_sizes: Sequence[int] | int | None = None,
    p99_ms: float | None = None,
    **settings: Any,
) -> Tuning:
    """Which backend, precision, thread count and batch size give the most items a second, and still agree?

    threads: by default, the powers of two up to torch's own count, and that count. On a GPU, only that count.
    batch_sizes: by default 1, 8 and 32, or the one size that the inputs allow.
    p99_ms: the time within which 99% of the calls must end.
    It also takes `compare`'s other arguments.
    """
    if p99_ms is not None and not (isinstance(p99_ms, numbers.Real) and 0 < p99_ms < math.inf):
        raise WorkbenchError(f"p99_ms is a positive number of milliseconds, not {p99_ms!r}.")
    checked = Settings.of(settings | {"timing": True})
    chosen, named = backend_list(backends), recipe_list(precisions)
    counts, sizes = _counts(threads, "threads"), _counts(batch_sizes, "batch_sizes")
    for count in counts:
        thread_count(count)
    with progress.bar():
        comparisons, notes = comparisons_by_size(model, inputs, checked, sizes)
        return TuningSearch(comparisons, chosen, named, counts, p99_ms and float(p99_ms), notes).run()


def _counts(given: Any, name: str) -> list[int]:
    if given is None:
        return []
    counts = list(itertools.islice(given, _MOST_CHOICES + 1)) if isinstance(given, Iterable) else [given]
    if len(counts) > _MOST_CHOICES:
        raise WorkbenchError(f"{name} has more than {_MOST_CHOICES} choices. Try a few, such as powers of two.")
    if not (counts and all(isinstance(x, numbers.Integral) and int(x) > 0 for x in counts)):
        raise WorkbenchError(f"{name} is a list of whole numbers above 0, not {given!r}.")
    return sorted(set(map(int, counts)))
