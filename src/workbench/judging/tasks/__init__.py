"""One file for each task: how its outputs are read, and the metric that decides."""

from typing import Any

from workbench.core.errors import unknown
from workbench.judging.tasks.classification import Classification
from workbench.judging.tasks.criterion import Criterion
from workbench.judging.tasks.detection import Detection
from workbench.judging.tasks.embedding import Embedding
from workbench.judging.tasks.own_function import OwnFunction
from workbench.judging.tasks.segmentation import Segmentation

TASKS: dict[str, type[Criterion]] = {x.name: x for x in (Classification, Embedding, Detection, Segmentation)}


def criterion_for(task: Any) -> Criterion:
    """`task` is a name, or the user's function."""
    if callable(task):
        return OwnFunction(task)
    if (name := str(task).strip().lower()) not in TASKS:
        raise unknown("task", task, [*TASKS, "transcription (of sound files)", "a function of (outputs, labels)"])
    return TASKS[name]()
