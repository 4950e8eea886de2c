"""The user's own score for each item."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from workbench.core import trees
from workbench.core.errors import WorkbenchError, one_line
from workbench.inputs.datasets.base import Batch
from workbench.judging import intervals
from workbench.judging.tasks.criterion import Criterion, Row, Scores


class OwnFunction(Criterion):
    def __init__(self, function: Callable[[Any, Any], Any]) -> None:
        super().__init__()
        self.function, name = function, getattr(function, "__name__", "")
        self.name = name if name.isidentifier() else "score"

    def answers(self, outputs: Any, batch: Batch) -> Sequence[float]:
        """Call the function on the outputs in fp32, without the rows that only fill up a batch."""
        rows = max((len(x) for x in trees.tensors(batch.inputs).values() if x.ndim), default=0)

        def plain(x: torch.Tensor) -> torch.Tensor:
            x = x[: batch.count] if batch.count < rows and x.shape[:1] == (rows,) else x
            return x.float() if x.is_floating_point() and x.itemsize < 4 else x

        try:
            scores = torch.as_tensor(self.function(trees.map_tensors(plain, outputs), batch.labels)).double()
        except Exception as error:
            raise WorkbenchError(f"The task {self.name} raised {one_line(error)}") from error
        if scores.numel() != batch.count:
            raise WorkbenchError(
                f"The task {self.name} must give a score for each of the {batch.count} items in a batch, "
                f"and gave the shape {list(scores.shape)}. A metric of the whole data goes in wb.metric(function)."
            )
        return scores.flatten().tolist()

    def score(self, answer: float, reference: float, label: Any, item: int) -> float:
        if not math.isfinite(reference):
            raise WorkbenchError(f"The task {self.name} gives {reference} for the reference, on item {item}.")
        return answer if math.isfinite(answer) else -math.inf

    def estimates(self, ours: Scores, theirs: Scores, groups: intervals.Groups) -> list[intervals.Estimate]:
        return [intervals.of_means(self.name, ours, theirs, groups, is_share=False)]

    def changes(self, ours: Scores, theirs: Scores) -> dict[int, Row]:
        """List the items whose score changed by more than a thousandth of the usual score."""
        least = 1e-3 * sum(map(abs, theirs)) / len(theirs)
        return {
            index: {"reference": want, "answer": got if math.isfinite(got) else None, "loss": min(want - got, 1e300)}
            for index, (got, want) in enumerate(zip(ours, theirs, strict=True))
            if abs(got - want) > least
        }
