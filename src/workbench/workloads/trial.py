"""One backend at one precision, as it is asked of a worker."""

from dataclasses import dataclass, field

from workbench.backends import registry
from workbench.backends.base import Backend
from workbench.core.precisions import AS_IS, Precision, precision_of
from workbench.loaders.model import Model


@dataclass(frozen=True)
class Trial:
    backend: Backend
    precision: str  # whose limits apply
    device: str
    options: dict[str, bool] = field(default_factory=dict)
    keep: tuple[str, ...] = ()  # layers that stay in fp32, or at 8 bits among 4-bit ones
    fp32_output_layers: tuple[str, ...] = ()
    timing: bool = False
    stateful: bool = True  # unless the reference has shown otherwise
    batches: tuple[int, ...] | None = None  # of the data, if not all are to be judged
    equals_reference: bool = False  # it is the reference's own build, which has been through the data already
    unchanged: bool = False  # as_is was asked for, so nothing is converted
    threads: int | None = None  # if not the comparison's
    briefly: bool = False  # a rough timing will do

    @property
    def asked(self) -> str:
        return AS_IS.name if self.unchanged else self.precision

    @property
    def label(self) -> str:
        return f"{self.backend.name} {self.asked}"

    @property
    def target(self) -> Precision:
        return precision_of(self.precision)

    def is_reference(self, model: Model) -> bool:
        built_at = registry.conversion(self.backend, model, self.asked)
        return self.backend.is_reference(model) and not precision_of(built_at).reduced
