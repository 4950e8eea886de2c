"""How a task scores the outputs of a forward pass."""

import abc
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch

from workbench.core import trees
from workbench.core.codes import Code
from workbench.core.errors import WorkbenchError
from workbench.core.signature import Spec
from workbench.core.tasks import TaskSpec
from workbench.inputs.datasets.base import Batch, Dataset
from workbench.judging.focus import Focus
from workbench.judging.intervals import Estimate, Groups
from workbench.loaders.model import Model

Row = dict[str, Any]  # plain data, for a frame and a saved report
Scores = Sequence[Any]  # one for each item
LABELLED_DROP = 0.01  # MLPerf's "99% of the reference"


class Criterion(TaskSpec, abc.ABC):
    """A task that scores each item in the worker, and turns the scores into metrics."""

    unlabelled_drops: dict[str, float] = {}  # the default `max_drop` of each metric that decides without labels

    def __init__(self) -> None:
        self.class_names: list[str] = []
        self.focus = Focus()

    def task_for(self, data: Dataset) -> str | None:
        """Return the task to use on this data if the model brings this one, and the user names none."""
        return self.name

    def follow(self, model: Model) -> None:
        """Take what is needed from the model that prepares the data, such as its processor's post-processing."""
        return

    def learn(self, reference_outputs: list[Any]) -> None:
        """Settle how outputs are read, from the reference's on a few batches."""
        return

    @abc.abstractmethod
    def answers(self, outputs: Any, batch: Batch) -> Sequence[Any]:
        """Return what the outputs say of each item, in a small form."""

    @abc.abstractmethod
    def score(self, answer: Any, reference: Any, label: Any, item: int) -> Any:
        """Return all that `estimates` and `changes` need of one item. `label` is None if there is none."""

    @abc.abstractmethod
    def estimates(self, ours: Scores, theirs: Scores, groups: Groups) -> list[Estimate]:
        """Return the metrics, of which the first decides. Their intervals count each of the `groups` as one draw."""

    @abc.abstractmethod
    def changes(self, ours: Scores, theirs: Scores) -> dict[int, Row]:
        """Return a row for each item whose answer changed, by its position. The row is also how the item is shown.

        Its `loss` is larger the worse the change is. Other entries appear beside the input under their own names,
        but `boxes` and `reference_boxes`, which hold corners as shares of the picture, are drawn on it. Its
        `drawing` may hold `marked` texts, each as pairs of a piece and its mark, or `lists` of texts that stand side
        by side. Both are dicts by heading. A row's own `item` and `input` replace those of its position.
        """

    def points(self, ours: Scores, theirs: Scores) -> dict[str, list[float]]:
        """Return some items' `answer`, `reference` and, if they have one, `label`, to be drawn against each other."""
        return {}

    def class_losses(self, ours: Scores, theirs: Scores) -> list[Row]:
        """Return the classes that lost, worst first, each with `name`, `items`, `reference` and `value`."""
        return []

    def remark(self, ours: Scores, theirs: Scores) -> str:
        """Return a sentence on something that the metric alone would not tell, if there is one."""
        return ""

    def no_evidence(self, theirs: Scores) -> str:
        """Say why any backend would agree on this data, if it would. The result is then unchecked."""
        return ""

    def blind_spot(self, theirs: Scores) -> str:
        """Say why a wrong backend could meet the metric on this data, if it could. The numeric test then decides."""
        return ""

    def fault(self, ours: Scores, theirs: Scores, budget: float) -> str:
        """Say what makes the build unusable whatever its metric is, if anything does."""
        return ""

    def is_identical(self, answer: Any, reference: Any) -> bool:
        """Say whether two answers are made of floats that match to fp32's rounding, although the outputs may not."""
        return False

    def default_drop(self, metric: str, theirs: Scores) -> float:
        """Return the budget of the metric that decides. A metric may have the same name with and without labels."""
        return self.unlabelled_drops.get(metric, LABELLED_DROP)

    def class_name(self, number: int) -> str:
        name = self.class_names[number].partition(",")[0] if 0 <= number < len(self.class_names) else ""
        if number < 0:
            return "no answer"
        return str(number) if name in ("", str(number)) else f"{number} {name}"

    def tensors(self, outputs: Any) -> dict[str, torch.Tensor]:
        """Return the outputs that the user chose. A file that has lost their names gives all of its own."""
        found = trees.tensors(outputs, "output")
        return self.focus.chosen(found) or found

    def the_output(self, outputs: Any, names: str, fits: Callable[[torch.Tensor], bool], needs: str) -> torch.Tensor:
        """Return the one output that fits. Among several, its name decides, and floats go before integers."""
        found = self.tensors(outputs)
        fitting = {path: tensor for path, tensor in found.items() if fits(tensor)}
        named = [x for path, x in fitting.items() if re.fullmatch(names, path.rpartition(".")[2], re.IGNORECASE)]
        logits = [x for path, x in fitting.items() if path == "output.logits" and re.fullmatch(names, "logits")]
        floats = [x for x in fitting.values() if x.is_floating_point()]
        for candidates in (logits, named, floats, list(fitting.values())):
            if len(candidates) == 1:
                return candidates[0]
        raise self.cannot_read(outputs, needs)

    def cannot_read(self, outputs: Any, needs: str) -> WorkbenchError:
        found = ", ".join(f"{path}: {Spec.of(x)}" for path, x in list(self.tensors(outputs).items())[:8])
        return WorkbenchError(
            f"The task {self.name} needs {needs}, and the outputs are {found or 'no tensors'}. "
            "Choose one with outputs=, or pass your own function as the task.",
            code=Code.MISMATCHED_OUTPUTS,
        )


def binary_threshold(values: list[torch.Tensor]) -> float:
    """Return the value that divides two classes: a half for probabilities, and zero for logits."""
    return 0.5 if all(((x >= 0) & (x <= 1)).all() for x in values) else 0.0
