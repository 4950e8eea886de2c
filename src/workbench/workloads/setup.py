"""The model, the reference model and the settings of one comparison, with the copies that its workers open."""

import copy
import functools
import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, Self

import torch

from workbench.backends import registry
from workbench.backends.building import device_for
from workbench.core import progress, sources
from workbench.core.arithmetic import FLOAT_FORMATS
from workbench.core.codes import Code, Note, code_of
from workbench.core.errors import InputError, WorkbenchError
from workbench.core.fingerprint import known_fingerprint
from workbench.core.precisions import AUTOCAST, precision_of
from workbench.core.snapshot import Snapshot
from workbench.loaders import load
from workbench.loaders.model import Model
from workbench.workers import supervisor
from workbench.workers.worker import Outcome
from workbench.workloads.settings import Settings

_IMPORTED_FROM_DISK = Note(
    "The model's code could not be sent as it is in memory, so workers imported it from disk.", Code.IMPORTED_FROM_DISK
)


@dataclass(frozen=True)
class FrozenModel:
    """A model as it was when the comparison first needed it."""

    snapshot: Snapshot
    fingerprint: str | None  # None if some of its content cannot be read
    identity: str  # what its builds are cached under


class ReferenceCrashed(Exception):
    """The reference lost its worker or ran out of memory, which fails every result."""

    def __init__(self, outcome: Outcome) -> None:
        self.outcome = outcome


class Setup:
    def __init__(self, model: Any, settings: Settings) -> None:
        self.settings, self.model = settings, load(model)
        self.other = None if settings.reference is None else load(settings.reference)
        if self.model.is_estimator:
            raise WorkbenchError(
                f"{self.model.name} is {self.model.description}, which no backend runs. Convert it to ONNX, "
                "such as with skl2onnx, and check that file with the estimator as reference=."
            )
        if self.other:
            self.model, self.other = self.other.beside(self.model)
        if self._can_share_draws():
            self.model, self.other = self.model.with_same_draws(), self.other and self.other.with_same_draws()
        self.device = device_for(self.model, settings.device)
        self.options = registry.checked_options(list(registry.BACKENDS.values()), settings.options)
        self.notes = [*self.model.notes(), *_notes_on_autocast(self.device)]
        self.later_imports: Sequence[str] = ()  # for the fork server to do while the reference runs

    def _can_share_draws(self) -> bool:
        """Two files pair their random nodes by name, unless each has only one. Expected outputs have other draws."""
        ours, theirs = self.model.random_nodes, self.original.random_nodes
        are_paired = ours == theirs or len(ours) == len(theirs) == 1
        can_be_fixed = self.model.can_fix_draws and self.original.can_fix_draws
        return can_be_fixed and are_paired and self.settings.expected is None

    @property
    def original(self) -> Model:
        """The model that the reference runs."""
        return self.other or self.model

    @property
    def is_own_reference(self) -> bool:
        return self.other is None and self.settings.expected is None

    @functools.cached_property
    def frozen(self) -> FrozenModel:
        return self._freeze(self.model)

    @functools.cached_property
    def frozen_original(self) -> FrozenModel:
        return self._freeze(self.other) if self.other else self.frozen

    def _freeze(self, model: Model) -> FrozenModel:
        progress.step("copying the model")
        with ThreadPoolExecutor(1) as beside:  # For a large model, the copy and the fingerprint each take seconds.
            digest = functools.partial(known_fingerprint, model)
            find_digest = beside.submit(digest).result if model.is_large else digest
            snapshot = Snapshot.of(model.portable() if self.settings.executor else model)
            fingerprint = find_digest() if snapshot.holds_code else None
        if not snapshot.holds_code:
            self.notes.append(_IMPORTED_FROM_DISK)
        return FrozenModel(snapshot, fingerprint, fingerprint or uuid.uuid4().hex)

    def fingerprints(self) -> dict[str, str | None]:
        """Return those of the model and of any other reference, without freezing either."""

        def of(source: Any, frozen_as: str) -> str | None:
            frozen = vars(self).get(frozen_as)
            return (frozen and frozen.fingerprint) or known_fingerprint(source)

        found = {"model": of(self.model, "frozen")}
        return found | {"reference": of(self.other, "frozen_original")} if self.other else found

    def with_settings(self, **changes: Any) -> Self:
        """Return a setup that shares this one's frozen models."""
        changed = copy.copy(self)
        changed.frozen, changed.frozen_original = self.frozen, self.frozen_original
        changed.settings = replace(self.settings, **changes)
        return changed

    def with_model(self, model: Model) -> Self:
        """Return a setup for another model beside the same reference."""
        changed = self.with_settings()
        changed.model = model
        del changed.frozen
        return changed

    def notes_on_reference(self) -> list[str]:
        if self.other:
            return [Note(f"About the reference: {note}", code_of(note)) for note in self.other.notes()]
        if not self.is_own_reference or not precision_of(self.model.holds).reduced:
            return []
        advice = f"This {self.model.holds} file is its own reference. Pass reference= to hold it to its source model."
        return [Note(advice, Code.OWN_REFERENCE)]

    def source_files(self) -> list[str]:
        return sources.files_of(self.model, self.other, self.settings.calibration)

    def task(self, label: str, function: Callable[..., Any], *arguments: Any, **more: Any) -> supervisor.Task:
        """Return a task within the user's limits. `more` holds further fields of the task."""
        fields = {"timeout": self.settings.timeout, "threads": self.settings.threads, "device": self.device} | more
        return supervisor.Task.of(function, *arguments, label=label, **fields)

    def run(self, task: supervisor.Task) -> Outcome:
        return supervisor.run(task, self.settings.executor)

    def run_original(
        self, function: Callable[..., Any], *arguments: Any, imports: Sequence[str] = (), per_step: bool = False
    ) -> Outcome:
        """Call `function(original, *arguments)` in a worker."""
        imports = [*registry.native(self.original).imports(self.original, "fp32"), *imports]
        fields = {"imports": imports, "per_step": per_step, "measures": False, "meanwhile": self.later_imports}
        return self.run(self.task("the reference", function, self.frozen_original.snapshot, *arguments, **fields))


def _notes_on_autocast(device: str) -> list[str]:
    """A caller's autocast does not reach the workers, so its user would take an fp32 verdict for one on autocast."""
    kinds = [kind for kind in (device.partition(":")[0], "cuda", "cpu") if torch.is_autocast_enabled(kind)]
    if not kinds:
        return []
    preset = f"autocast_{FLOAT_FORMATS[torch.get_autocast_dtype(kinds[0])]}"
    if preset not in AUTOCAST:
        return []
    text = f"The torch.autocast around this call does not apply to it. To check autocast, use the precision {preset}."
    return [Note(text, Code.INSIDE_AUTOCAST)]


def check_reference(outcome: Outcome) -> None:
    """A reference that raises has been given the wrong inputs. One that is unsupported leaves results unchecked."""
    if outcome.crashed or outcome.code == Code.OUT_OF_MEMORY:
        raise ReferenceCrashed(outcome)
    if outcome.failure is WorkbenchError:
        error = InputError(outcome.reason)
        error.add_note(outcome.log)
        raise error
