"""An engine in the user's own process, from the same plan as a comparison's."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from workbench.backends import registry
from workbench.backends.building import build_here
from workbench.backends.engines.engine import Engine
from workbench.core.recipe import Recipe, as_recipe
from workbench.recipes.plan import BuildLog
from workbench.workloads import workload_for
from workbench.workloads.settings import Settings
from workbench.workloads.setup import Setup
from workbench.workloads.trial import Trial


def build(
    model: Any,
    inputs: Any,
    backend: str,
    precision: str | torch.dtype | Recipe = "fp32",
    *,
    device: str | torch.device | None = None,
    more_inputs: Sequence[Any] = (),
    calibration: Any = None,
    options: dict[str, bool] | None = None,
    threads: int | None = None,
) -> Engine:
    """Build an engine in this process. It is not checked: `compare` does that, on the same cached build."""
    chosen, recipe = registry.find(backend), as_recipe(precision)
    device = device if device or "cuda" in chosen.devices else "cpu"
    options = registry.checked_options([chosen], options)
    settings = Settings(device, more_inputs, calibration, options=options, threads=threads)
    setup = Setup(model, settings)
    registry.require(chosen, setup.model, recipe.precision, setup.device, chosen.only_decodes)
    workload = workload_for(setup, inputs)
    plan = workload.plan(setup.model, Trial(chosen, recipe, setup.device, options))
    plan = replace(plan, threads=settings.threads, log=BuildLog([*setup.notes, *workload.notes]))
    engine = build_here(plan, lambda: workload.engine(chosen, plan))
    engine.built_for = recipe, inputs, vars(settings) | {"device": setup.device, "calibration": workload.calibration}
    return engine
