"""One pass over a dataset, kept on disk.

The reference and every backend then see the same items in the same order, whatever shuffling or augmentation there
is. A bad item is found before anything is built, and pictures are decoded only once.
"""

import copy
import math
import random
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from workbench.core import progress, trees
from workbench.core.disk_list import DiskList
from workbench.core.errors import InputError, WorkbenchError, one_line
from workbench.core.fingerprint import fingerprint
from workbench.core.signature import Inputs
from workbench.core.tasks import DataNeeds
from workbench.inputs import held_out
from workbench.inputs.arguments import Sample, sample
from workbench.inputs.datasets.base import Batch, Dataset, fixed_batch_size
from workbench.inputs.datasets.identity import ItemsFingerprint
from workbench.inputs.datasets.streams import count_items
from workbench.inputs.datasets.windows import Window
from workbench.loaders.model import Model

_MOST_TO_CALIBRATE = 128  # items
_PREPARATION = (
    "tokenizer",
    "prompt",
    "preprocess",
    "preprocess_together",
    "processor",
    "feature_extractor",
    "class_names",
)


@dataclass
class Recording:
    batches: DiskList = field(default_factory=DiskList)  # with named inputs, and without their sources
    counts: list[int] = field(default_factory=list)  # of the items in each batch
    sources: list[str] = field(default_factory=list)  # each item's text or path
    groups: list[Any] = field(default_factory=list)  # of each item, if they have groups
    examples: list[Sample] = field(default_factory=list)  # what a build sees
    notes: list[str] = field(default_factory=list)
    fingerprint: str = ""  # of the batches as the model gets them; saved baselines hold it, so its recipe must stay
    items_fingerprint: str = ""  # the same however the items are batched

    def add(self, batch: Batch) -> Batch:
        self.sources += batch.sources
        self.groups += batch.groups or []
        batch = replace(batch, sources=[], first=len(self.sources) - batch.count)
        self.batches.append(batch)
        self.counts.append(batch.count)
        self.fingerprint = fingerprint(self.fingerprint, batch.inputs, batch.labels)
        return batch

    @classmethod
    def of_samples(cls, samples: list[Sample], counts: Mapping[str, int]) -> "Recording":
        """Record plain inputs as batches, so that a task can score them. `counts` is for those that are filled up."""
        recording, items = cls(examples=samples), ItemsFingerprint()
        for given in samples:
            count = counts.get(given.label) or count_items(given.inputs)
            items.add(recording.add(Batch(trees.to_host(given.inputs), None, count, [""] * count)))
        recording.items_fingerprint = items.finish()
        return recording

    @property
    def calibration_batches(self) -> list[int]:
        """Pick evenly spread batches with about a tenth of the items. A lone batch cannot be spared."""
        total = len(self.counts)
        wanted = min(math.ceil(total / 10), math.ceil(_MOST_TO_CALIBRATE / self.counts[0]), total - 1)
        return [int((index + 0.5) * total / wanted) for index in range(wanted)]

    def inputs_of(self, batches: Iterable[int]) -> list[Inputs]:
        return [self.batches[index].inputs for index in batches]

    def item_keys(self) -> list[Sequence[Hashable]]:
        """Return each row's group, long text or digest. The rows of a batch that cannot be divided share one key."""
        keys: list[Sequence[Hashable]] = []
        for batch in self.batches:
            digests = held_out.item_digests(batch.inputs)
            is_divisible = len(digests) >= batch.count
            texts = [x.item for x in batch.details or () if isinstance(x, Window)]
            own = batch.groups or texts or digests[: batch.count]
            keys.append(own if is_divisible else digests[:1] * batch.count)
        return keys

    def only(self, rows_by_batch: Mapping[int, list[int]]) -> "Recording":
        """Record some of the items again. Each batch keeps its shape."""
        part = Recording(examples=self.examples)
        for number, rows in rows_by_batch.items():
            batch = self.batches[number]
            batch.sources = self.sources[batch.first : batch.first + batch.count]
            columns = {name: getattr(batch, name) for name in ("labels", "sources", "groups", "details")}
            chosen = {name: [x[row] for row in rows] for name, x in columns.items() if x is not None}
            inputs, table = held_out.filled_with(batch.inputs, rows), held_out.table_filled_with(batch.table, rows)
            part.add(replace(batch, inputs=inputs, table=table, count=len(rows), **chosen))
        return part


def record(data: Dataset, model: Model, needs: DataNeeds, original: Model | None = None) -> Recording:
    """Read all the data once. `original` lends its preprocessing and class names to a file that has none."""
    recording, preparer = Recording(), preparer_for(data, model, original)
    extremes: dict[tuple[str, int, int], tuple[int, int]] = {}  # (tensor, axis, sign) -> its largest signed size, batch
    notes, items = data.notes(preparer), ItemsFingerprint(data)
    for index, batch in enumerate(named_batches(data, model, needs, original, notes, items)):
        recording.add(batch)
        progress.stop_if_cancelled()
        progress.step(f"reading {data.name}: {len(recording.sources):,} items")
        for path, tensor in trees.tensors(batch.inputs).items():
            for axis, sign in ((axis, sign) for axis in range(tensor.ndim) for sign in (1, -1)):
                if sign * tensor.shape[axis] > extremes.get((path, axis, sign), (-math.inf, 0))[0]:
                    extremes[path, axis, sign] = sign * tensor.shape[axis], index
    # The first batch is timed. With the smallest and largest along each axis, a build learns which sizes vary.
    for index in sorted({0, *(index for _, index in extremes.values())}):
        batch = recording.batches[index]
        recording.examples.append(Sample(batch.name, batch.inputs, table=batch.table))
    recording.notes, recording.items_fingerprint = list(dict.fromkeys(notes)), items.finish()
    return recording


def preparer_for(data: Dataset | None, model: Model, original: Model | None) -> Model:
    """Copy the model, with the preprocessing and class names of the first of these three that has them."""
    preparer = copy.copy(model)
    for name in _PREPARATION:
        values = [getattr(x, name) for x in (data and data.model, model, original) if x is not None]
        setattr(preparer, name, next((x for x in values if x not in (None, "", [])), values[0]))
    return preparer


def named_batches(
    data: Dataset,
    model: Model,
    needs: DataNeeds,
    original: Model | None = None,
    notes: list[str] | None = None,
    items: ItemsFingerprint | None = None,
) -> Iterator[Batch]:
    """Yield the batches, with their inputs named, checked and on the CPU. They add to `notes` and `items`."""
    preparer, size, seen = preparer_for(data, model, original), fixed_batch_size(model), 0
    try:
        with _keeping_random_state():
            for batch in data.batches(preparer, needs):
                where = replace(batch, first=seen).name
                try:
                    named = sample(preparer, _filled_up(batch, size), where)
                except InputError as error:
                    raise InputError(f"On {where} of {data.name}: {error}") from None
                if notes is not None:
                    notes += [note for note in named.notes if note not in notes]
                if items is not None:
                    items.add(batch)
                inputs, labels = trees.to_host(named.inputs), trees.to_host(batch.labels)
                yield replace(batch, inputs=inputs, labels=labels, table=named.table)
                seen += batch.count
    except WorkbenchError:
        raise
    except Exception as error:
        raise InputError(f"Reading {data.name} failed after {seen:,} items: {one_line(error)}") from error
    if not seen:
        raise InputError(f"There are no items in {data.name}.")


def _filled_up(batch: Batch, size: int | None) -> Any:
    """A short batch repeats its last item, for a file that takes only one size."""
    if size is None or batch.count >= size:
        return batch.inputs
    rows = torch.arange(size).clamp(max=batch.count - 1)
    return trees.map_tensors(lambda x: x[rows] if x.shape[:1] == (batch.count,) else x, trees.from_numpy(batch.inputs))


@contextmanager
def _keeping_random_state() -> Iterator[None]:
    """Restore the user's random generators afterwards, since shuffling draws from them."""
    states = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
