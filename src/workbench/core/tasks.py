"""What a task declares about itself, and the registry in which every part of the package looks it up.

The tasks are in `judging/tasks`, which fills the registry. A task's file is imported on first use, so that the
command line can list the names without torch.
"""

import pkgutil
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

TASKS: dict[str, str] = {}  # each task's name, and its class as "module:Class"


@dataclass(frozen=True)
class DataNeeds:
    """How a dataset is prepared for a task."""

    # "numbers" are read as numbers or class names where all of them can be, and "classes" must be the model's.
    # "values" must be numbers. "sets" are lists of classes, or a 0 or 1 for each class. "tags" are the names of one
    # tag for each word. "texts" stay as they are written, for the task to read.
    labels: Literal["numbers", "classes", "values", "sets", "tags", "texts", "unused"] = "numbers"
    # A "whole" text is cut off at the model's length. "words" and "passages" are read in windows, which keep the
    # places of a text's words, or of a passage's characters after its question.
    texts: Literal["whole", "words", "passages"] = "whole"
    queries: bool = False  # the items are the candidates of queries; without groups, a pair's first text is its query
    whole_pictures: bool = False  # the labels describe all of a picture, so it is not cropped
    small_batches: bool = False  # the pictures are large, and differ in size
    padding_token: bool = False  # a decoder finds the end of a text by it, and takes no batch without one
    decoding: bool = False  # the items are prompts, whose answers are decoded token by token


class TaskSpec:
    """All that is known of a task before anything is scored. The base class stands for no task at all."""

    name: str
    only_for = ""  # follows the name in a list of the tasks, if the task takes only one kind of input
    architectures = ""  # a pattern for the class names of the models that are made for this task
    needs = DataNeeds()
    has_class_scores = True  # False if an output's largest entry means nothing, so that no change of it is counted

    @classmethod
    def is_task_of(cls, config: Mapping[str, Any]) -> bool:
        """Say whether the model with this config.json is made for the task."""
        architecture = (config.get("architectures") or [""])[0]
        return bool(cls.architectures and re.search(cls.architectures, architecture))


def task_named(name: object) -> type[TaskSpec]:
    """Return the registered task of this name, and the base class for anything else."""
    return pkgutil.resolve_name(TASKS[name]) if isinstance(name, str) and name in TASKS else TaskSpec


def task_of(config: Mapping[str, Any]) -> str | None:
    """Return the name of the first task that claims the model with this config.json."""
    return next((name for name in TASKS if task_named(name).is_task_of(config)), None)
