"""What every kind of dataset offers."""

import abc
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from workbench.core.errors import WorkbenchError
from workbench.core.tasks import DataNeeds, task_named
from workbench.loaders.model import Model


@dataclass
class Batch:
    inputs: Any  # as `compare` takes the inputs of one call
    labels: Any  # with one entry for each item; None if there are none
    count: int  # of its items; a batch of a fixed size may be filled up with more
    sources: list[str]  # each item's text or FilePath, where it has one
    first: int = 0  # the number of its first item in the dataset
    groups: list[Any] | None = None  # of each item, such as its query or its patient
    details: list[Any] | None = None  # what the task needs to read each item's outputs, such as a `Window`
    table: Any = None  # as in `Sample`

    @property
    def name(self) -> str:
        return f"item {self.first}" if self.count == 1 else f"items {self.first} to {self.first + self.count - 1}"


class Dataset(abc.ABC):
    has_pairs = False  # each item is known to be two texts
    has_queries = False  # the items have groups, or are pairs of which most share their first text with another
    advice = ""  # on how it was read, in case the model rejects it

    def __init__(self, name: str) -> None:
        self.name = name
        self.model: Model | None = None
        self.batch_size: int | None = None
        self.limit: int | None = None
        self.read_from = ""  # the path that it was given as

    def source_files(self) -> list[str]:
        return [self.read_from]

    @contextmanager
    def advising(self) -> Iterator[None]:
        """Add the advice to an error."""
        try:
            yield
        except WorkbenchError as error:
            if self.advice:
                error.args = (f"{str(error).rstrip('.')}. {self.advice}",)
            raise

    def __repr__(self) -> str:
        return f"<Dataset: {self.name}>"

    def __iter__(self) -> Iterator[tuple[Any, Any]]:
        needs = task_named(self.model and self.model.task).needs
        return ((batch.inputs, batch.labels) for batch in self.batches(self.model, needs))

    @abc.abstractmethod
    def batches(self, model: Model | None, needs: DataNeeds) -> Iterator[Batch]:
        """Make one pass over the data, prepared for the model and for what its task needs."""

    def check_labels(self, model: Model, needs: DataNeeds) -> None:
        """Raise now if the labels cannot suit the model."""
        return

    def class_names(self, model: Model) -> list[str]:
        """Return the names of the classes in the order of their numbers, as far as they are known."""
        return model.class_names

    def notes(self, model: Model) -> list[str]:
        return []


def fixed_batch_size(model: Model | None) -> int | None:
    """Return the batch size of a model file that takes only one size."""
    specs = model.signature.specs.values() if model and model.signature else ()
    sizes = {spec.shape[0] for spec in specs if spec.shape}
    return size if len(sizes) == 1 and isinstance(size := sizes.pop(), int) else None
