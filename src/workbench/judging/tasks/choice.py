"""The criterion that `task=` asks for."""

import copy
from typing import Any

from workbench.core.errors import unknown
from workbench.core.tasks import TASKS, task_named
from workbench.judging.tasks.criterion import Criterion
from workbench.judging.tasks.own_function import OwnFunction
from workbench.judging.tasks.own_metric import OwnMetric


def criterion_for(task: Any) -> Criterion:
    """Return a new criterion for a task's name, or for the user's function or metric."""
    if isinstance(task, OwnMetric):
        return copy.copy(task)
    if callable(task):
        return OwnFunction(task)
    if issubclass(found := task_named(str(task).strip().lower()), Criterion):
        return found()
    choices = [f"{name} {task_named(name).only_for}".strip() for name in TASKS]
    raise unknown("task", task, [*choices, "a function of (outputs, labels)", "wb.metric(function)"])
