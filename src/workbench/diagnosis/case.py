"""The result that `explain` and `repair` start from, and the workers that search for its cause."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import torch

from workbench.backends import registry
from workbench.comparison.compare import Comparison
from workbench.core.codes import Code
from workbench.core.errors import Unavailable, WorkbenchError
from workbench.core.recipe import Recipe, as_recipe
from workbench.core.torch_compat import EXPORT_IMPORTS
from workbench.diagnosis.experiments import SearchSetup
from workbench.reports.result import Result
from workbench.workers.worker import Outcome
from workbench.workloads.settings import Settings
from workbench.workloads.trial import Trial
from workbench.workloads.worst_calls import WorstCalls


@dataclass
class JudgedTrial:
    """One untimed trial of a comparison, with its result."""

    comparison: Comparison
    trial: Trial
    result: Result

    @classmethod
    def of(
        cls,
        model: Any,
        inputs: Any,
        backend: str,
        precision: str | torch.dtype | Recipe | None,
        settings: dict[str, Any],
    ) -> Self:
        chosen, asked = registry.find(backend), as_recipe(precision) if precision else None
        comparison = Comparison.of(model, inputs, Settings.of(settings))
        recipe = asked or Recipe(comparison.model.first_precision)
        if not comparison.settings.executor:
            registry.require(chosen, comparison.model, recipe.precision, comparison.device, comparison.workload.decodes)
        trial = replace(comparison.trial(chosen, recipe), timing=False)
        [result] = comparison.run([trial])
        can_be_read = comparison.model.holds_tokenizer and comparison.setup.other  # without its runtime
        if result.status == "unavailable" and not can_be_read:
            raise Unavailable(result.reason)
        return cls(comparison, replace(trial, stateful=comparison.workload.stateful), result)

    @functools.cached_property
    def calls(self) -> WorstCalls | None:
        """The calls whose activations can be searched, if the workload has any."""
        return self.comparison.workload.worst_calls(self.comparison.setup, self.trial, self.result)

    def search(self, attempt: Callable[[SearchSetup], Outcome]) -> Outcome:
        """Attempt a search of the calls. After a crash, attempt it with each experiment in a process of its own.

        A runtime that takes the whole model may still crash on a piece of it.
        """
        assert self.calls
        if not self.result.crashed:
            outcome = attempt(SearchSetup(self.calls, self.trial))
            if not outcome.crashed or outcome.code == Code.TIMED_OUT:
                return outcome
        return attempt(SearchSetup(self.calls, self.trial, isolated_timeout=self.comparison.settings.timeout))

    def in_worker(self, label: str, function: Callable[..., Any], *arguments: Any, **limits: Any) -> Outcome:
        """Call `function(model, *arguments)` in a worker that can export the model and build it."""
        setup, model = self.comparison.setup, self.comparison.model
        exporter = () if model.has_editable_graph else EXPORT_IMPORTS
        imports = [*exporter, *self.trial.backend.imports(model, self.trial.asked)]
        return setup.run(setup.task(label, function, setup.frozen.snapshot, *arguments, imports=imports, **limits))

    def check_search(self, outcome: Outcome) -> None:
        """Raise an error that keeps the result, if the search for its cause failed."""
        if outcome.failure:
            message = f"{self.result!r}. The search itself failed: {outcome.reason}"
            raise WorkbenchError(message) from RuntimeError(outcome.log)
