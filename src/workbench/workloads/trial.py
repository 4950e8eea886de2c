"""One backend at one precision, as it is asked of a worker."""

from dataclasses import dataclass, field, replace

from workbench.backends import registry
from workbench.backends.base import Backend
from workbench.core.precisions import AS_IS, Precision, precision_of
from workbench.core.recipe import Recipe
from workbench.loaders.model import Model


@dataclass(frozen=True)
class Trial:
    backend: Backend
    recipe: Recipe  # whose limits apply
    device: str
    options: dict[str, bool] = field(default_factory=dict)
    timing: bool = False
    stateful: bool = True  # unless the reference has shown otherwise
    batches: tuple[int, ...] | None = None  # of the data, if not all are to be judged
    equals_reference: bool = False  # it is the reference's own build, which has been through the data already
    unchanged: bool = False  # as_is was asked for, so nothing is converted
    threads: int | None = None  # if not the comparison's
    is_repair: bool = False  # its recipe is what `repair` made of a precision
    briefly: bool = False  # a rough timing will do

    @property
    def precision(self) -> str:
        return self.recipe.precision

    @property
    def built_with(self) -> Recipe:
        return Recipe.preset(AS_IS.name) if self.unchanged else self.recipe

    def at(self, precision: str) -> "Trial":
        """Return the same trial at a plain precision."""
        return replace(self, recipe=Recipe.preset(precision))

    @property
    def asked(self) -> str:
        return self.built_with.precision

    @property
    def label(self) -> str:
        return f"{self.backend.name} {self.built_with.name}"

    @property
    def target(self) -> Precision:
        return precision_of(self.precision)

    def is_reference(self, model: Model) -> bool:
        built_at = registry.conversion(self.backend, model, self.asked)
        return self.backend.is_reference(model) and not precision_of(built_at).reduced
