"""The Explorer's choice of a backend, a precision and a device, each marked where it cannot work."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from workbench.backends import registry
from workbench.core.errors import Unavailable, WorkbenchError
from workbench.core.precisions import OFFERED
from workbench.core.recipe import Recipe
from workbench.loaders.model import Model
from workbench.views import panel
from workbench.views.explorer.session import Key, Session
from workbench.views.recipe_picker import RecipePicker

USUAL_BACKEND = "onnxruntime"


def backend_for(model: Model, wanted: str = USUAL_BACKEND) -> str:
    """Return the wanted backend if it takes the model's format, and otherwise one that does."""
    return next(
        (name for name in (wanted, USUAL_BACKEND, *registry.BACKENDS) if registry.find(name).takes(model)), wanted
    )


class Pickers:
    def __init__(self, backend: str, precision: Any, device: str, recipes: Iterable[Recipe]) -> None:
        self.backend = panel.picker("Backend", list(registry.BACKENDS), registry.find(backend).name.lower(), "190px")
        self.precision = RecipePicker(OFFERED, precision, recipes)
        self.device = panel.picker("Device", list(dict.fromkeys(["cpu", "cuda", device])), device, "130px")
        self.all, self._is_quiet = [self.backend, self.precision, self.device], False

    def on_pick(self, action: Callable[[], object]) -> None:
        for picker in self.all:
            picker.observe(lambda _: self._is_quiet or action(), "value")

    @property
    def key(self) -> Key:
        return self.backend.value, self.precision.recipe, self.device.value

    @contextlib.contextmanager
    def _quietly(self) -> Iterator[None]:
        self._is_quiet = True
        try:
            yield
        finally:
            self._is_quiet = False

    def offer(self, recipe: Recipe) -> None:
        with self._quietly():
            self.precision.add(recipe)

    def choose(self, *values: str) -> None:
        """Set the pickers in their order, as far as they have these values. This does not count as a pick."""
        with self._quietly():
            for picker, value in zip(self.all, values, strict=False):
                if value in (x if isinstance(x, str) else x[1] for x in picker.options):
                    picker.value = value

    def follow(self, old: Model, new: Model) -> None:
        """Keep the reader's choice for another model, unless it was only the old one's default or cannot apply."""
        precision = new.first_precision if self.precision.value == old.first_precision else self.precision.value
        self.choose(backend_for(new, self.backend.value), precision)

    def mark(self, session: Session | None) -> WorkbenchError | None:
        """Mark the choices that cannot work, and return why the present one cannot. Without a session, all may."""

        def obstacle(backend: str, recipe_name: str, device: str) -> WorkbenchError | None:
            if session is None:
                return None
            precision = self.precision.recipes[recipe_name].precision
            error = registry.obstacle(registry.find(backend), session.model, precision, device, session.decodes)
            return None if session.settings.get("executor") and isinstance(error, Unavailable) else error

        with self._quietly():
            panel.mark_impossible(self.all, obstacle, list(registry.BACKENDS))
        return obstacle(*(picker.value for picker in self.all))
