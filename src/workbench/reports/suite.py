"""The checks of a suite, and what `compare_suite` found for each."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from workbench.core import late
from workbench.reports.outline import Outline, Outlined
from workbench.reports.result import Result


@dataclass
class Check:
    """A model with its inputs. `tolerance` and `atol` hold at fp32; other precisions have their usual limits."""

    name: str
    model: Any
    inputs: Any = None
    more_inputs: Sequence[Any] = ()
    tolerance: float | None = None
    atol: float | None = None


@dataclass(repr=False)
class SuiteReport(Outlined):
    checks: dict[str, Check]
    backends: list[str]
    precision: str
    device: str
    results: dict[tuple[str, str], Result]  # by check and backend

    def __getitem__(self, key: tuple[str, str]) -> Result:
        return self.results[key]

    def __iter__(self) -> Iterator[Result]:
        return iter(self.results.values())

    def disagreements(self, backend: str) -> dict[str, Result]:
        """Return the checks that do not agree on a backend, whatever the reason."""
        return {name: self[name, backend] for name in self.checks if self[name, backend].status != "agrees"}

    def outline(self) -> Outline:
        total = len(self.checks)
        agreeing = {backend: total - len(self.disagreements(backend)) for backend in self.backends}
        return Outline(facts=[(f"{x} {self.precision}", f"{count} of {total} agree") for x, count in agreeing.items()])

    def to_frame(self) -> Any:
        import pandas as pd

        return pd.DataFrame({x: {name: self[name, x].label for name in self.checks} for x in self.backends})

    def plot(self) -> Any:
        """Draw the status of each check on each backend."""
        return late.suite_figure(self)
