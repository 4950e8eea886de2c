"""What every kind of workload can do. Code outside this folder uses only this, and never asks for the kind."""

import abc
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from workbench.backends.base import Backend
from workbench.backends.decoding.file_check import FileCheck
from workbench.backends.engines.engine import Engine
from workbench.backends.engines.serving import Serving
from workbench.core.errors import WorkbenchError
from workbench.core.signature import Inputs
from workbench.judging.verdict import Evidence
from workbench.loaders.model import Model
from workbench.recipes.plan import Plan
from workbench.reports.result import Result
from workbench.workloads.setup import Setup
from workbench.workloads.trial import Trial
from workbench.workloads.worst_calls import WorstCalls

Items = dict[int, list[int]]  # the chosen rows of each call, batch or prompt, by its number
Observed = Any  # what a workload's `run` returns, and its `judge` reads
AsPublished = Callable[[], Observed | None]  # runs the checkpoint in eager, at the half precision that it is stored in


@dataclass(frozen=True)
class Description:
    """What a report keeps of a workload."""

    inputs: dict[str, dict[str, str]]
    fingerprints: dict[str, str | None]  # of the "data", and of any "calibration" or expected "reference"
    items_fingerprint: str | None = None  # the same in any order and batch size
    task: str | None = None


@dataclass
class Checks:
    """What a bundle's check.py needs beside the test vectors."""

    serving: Serving
    settings: dict[str, Any]
    code: str  # defines `faults(tests)`, which yields sentences
    arguments: str = "*x"  # of a torch model, given its tensors as the list `x`


@dataclass(kw_only=True)
class Workload(abc.ABC):
    """`reference`, `judge` and `worst_calls` run in the user's process. `build`, `run` and timing run in workers."""

    identity: str = ""  # the model's fingerprint, which its builds are cached under
    calibration: Any = None  # a Calibration or batches, as the user gave them
    notes: list[str] = field(default_factory=list)
    reference_name: str = "none"
    stateful: bool = True  # a call may change the next one's outputs, unless the reference has shown otherwise
    streams: bool = False  # it may hold any amount of data, so a check is slow and a time-out is for each step
    decodes: bool = False  # its engines generate with a key-value cache
    file_check: FileCheck = FileCheck()  # of a model whose file holds a tokenizer, once the reference has run
    imports: tuple[str, ...] = ()  # what its workers need beside the backend's modules

    @property
    @abc.abstractmethod
    def batch_size(self) -> int:
        """The number of items in the call that is timed."""

    @property
    def can_calibrate(self) -> bool:
        """Whether it has enough data for a calibrated precision to be tried by default."""
        return False

    @abc.abstractmethod
    def describe(self) -> Description: ...

    @abc.abstractmethod
    def preparer(self, setup: Setup) -> Model:
        """Return the model, with the tokenizer or preprocessing that these inputs need."""

    @abc.abstractmethod
    def in_batches_of(self, size: int) -> tuple[Any, list[Any], list[str]]:
        """Return the `inputs` and `more_inputs` for the same items at another batch size, and any notes."""

    @abc.abstractmethod
    def item_keys(self) -> list[Sequence[Hashable]]:
        """Return a key for each row of each call, batch or prompt. Items that are equal or in one group share one."""

    @abc.abstractmethod
    def calibration_from(self, items: Items) -> list[Inputs] | None:
        """Return these items as batches to calibrate on, if a build can be calibrated."""

    @abc.abstractmethod
    def only(self, items: Items) -> Self:
        """Return a workload that judges just these items, for a search. It needs a run of the reference of its own."""

    @abc.abstractmethod
    def without(self, items: Items) -> Self:
        """Return a workload in which these items cannot show that a build agrees. Call this before the reference."""

    @abc.abstractmethod
    def reference(self, setup: Setup) -> None:
        """Run the reference in workers, and keep what it gives. This comes before any trial."""

    def for_file(self, setup: Setup) -> Self:
        """Return the workload for a changed copy of a language-model file, with the reference's answers."""
        raise NotImplementedError

    def for_workers(self) -> Self:
        """Return the workload without what only the user's process needs."""
        return self

    @abc.abstractmethod
    def plan(self, model: Model, trial: Trial) -> Plan: ...

    @abc.abstractmethod
    def engine(self, backend: Backend, plan: Plan) -> Engine: ...

    def build(self, model: Model, trial: Trial) -> Engine:
        return self.engine(trial.backend, self.plan(model, trial))

    @abc.abstractmethod
    def run(self, engine: Engine, trial: Trial, built: Callable[[], None] = lambda: None) -> Observed:
        """Make the calls that are judged. `built` is called after the first ones, which may still compile."""

    @abc.abstractmethod
    def timed_call(self, engine: Engine) -> Callable[[], object]: ...

    def run_warm(self, engine: Engine, trial: Trial, observed: Observed) -> Observed:
        """Add what shows only after the timing."""
        return observed

    def run_simulated(self, simulation: Engine, trial: Trial, real: Observed) -> Observed:
        """Make the calls again, on a simulation of the engine that gave `real`."""
        return self.run(simulation, trial)

    @abc.abstractmethod
    def judge(self, trial: Trial, observed: Observed, as_published: AsPublished | None = None) -> Evidence:
        """Hold what `run` observed against the reference. `as_published` is given at the checkpoint's own precision."""

    def judge_error(self, trial: Trial, error: WorkbenchError) -> Evidence:
        """Return the evidence of a trial that ended in an error."""
        return Evidence(error)

    def worst_calls(self, setup: Setup, trial: Trial, result: Result) -> WorstCalls | None:
        """Return the calls in whose activations a search can look for a fault, if there are such calls."""
        return None

    def worst_step(self, model: Model, result: Result) -> Inputs | None:
        """Return the inputs with which a file that takes past keys and values reads the text that diverges most."""
        return None

    @abc.abstractmethod
    def save_with_checks(self, model: Model, trial: Trial, result: Result, path: Path) -> Checks:
        """In a worker, save the engine at `path`, with test vectors in tests.npz beside it."""
