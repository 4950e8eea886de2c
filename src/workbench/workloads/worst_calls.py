"""What a workload hands to a search for the layer at fault."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol, Self

from workbench.backends.engines.engine import Engine
from workbench.inputs.arguments import Sample
from workbench.loaders.model import Model
from workbench.recipes.plan import Plan
from workbench.workloads.tensors.judge import Judge
from workbench.workloads.trial import Trial


class ScoredData(Protocol):
    """Batches whose scores decide whether a whole model agrees."""

    identity: str
    calibration: Any

    @property
    def has_metric(self) -> bool:
        """Whether a task's metric decides, in place of the numeric test on every batch."""

    def with_changes(self, **changes: Any) -> Self: ...

    def plan(self, model: Model, trial: Trial) -> Plan: ...

    def judged(self, trial: Trial) -> list[int]:
        """Return the numbers of the batches that the trial is judged on."""

    def count_items(self, batches: Sequence[int]) -> int: ...

    def differs(self, engine: Engine, trial: Trial) -> bool: ...


@dataclass(frozen=True)
class WorstCalls:
    """A few calls whose activations fit in memory, among them the one that differs most."""

    judge: Judge  # holds the calls' inputs, and the reference's outputs
    failing: int  # the index of the worst call
    samples: list[Sample]  # what a build sees
    calibration: Any  # as in `Workload`
    identity: str
    data: ScoredData | None = None
