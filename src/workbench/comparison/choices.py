"""Which backends and precisions a comparison tries."""

from collections.abc import Iterable
from typing import Any

from workbench.backends import registry
from workbench.backends.base import Backend
from workbench.core.errors import WorkbenchError
from workbench.core.precisions import precision_of, usual_precisions
from workbench.core.recipe import Recipe, as_recipe
from workbench.core.torch_compat import cpu_has_bf16
from workbench.workloads.base import Workload
from workbench.workloads.setup import Setup


def _as_list(given: Any, what: str) -> list[Any]:
    if given is None:
        return []
    names = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not names:
        raise WorkbenchError(f"The list of {what} is empty. Leave it out to get the usual ones.")
    return names


def backend_list(given: Any) -> list[Backend]:
    return list(dict.fromkeys(map(registry.find, _as_list(given, "backends"))))


def recipe_list(given: Any) -> list[Recipe]:
    return list(dict.fromkeys(map(as_recipe, _as_list(given, "precisions"))))


def pairs_to_try(
    setup: Setup, workload: Workload, backends: list[Backend], recipes: list[Recipe]
) -> list[tuple[Backend, Recipe]]:
    """Return every pair that was named. What was left to the defaults is included only where it can work."""
    model, device = setup.model, setup.device

    def possible(backend: Backend, precision: str) -> bool:
        return registry.obstacle(backend, model, precision, device, workload.decodes) is None

    if not backends:
        quick = [x for x in registry.BACKENDS.values() if x.quick and x.takes(model)]
        backends = [backend for backend in quick if possible(backend, "fp32")] or quick or [registry.native(model)]
    usual = usual_precisions(
        gpu=device != "cpu", bf16=cpu_has_bf16(), calibrated=workload.can_calibrate, decoding=workload.decodes
    )
    usual = [model.stored_at] if precision_of(model.stored_at).reduced else usual
    # With a reference, the question is whether the file itself is right, and not what else could be built from it.
    is_checked_file = model.is_engine and not setup.is_own_reference and not precision_of(model.stored_at).reduced
    if is_checked_file or model.holds != model.stored_at:
        usual = [model.first_precision]
    return [
        (backend, recipe)
        for backend in backends
        for recipe in recipes or [Recipe(name) for name in usual if name == usual[0] or possible(backend, name)]
    ]
