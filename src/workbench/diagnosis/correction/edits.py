"""What the remedies change in a model, as data that leaves the search's worker and as code that a user can paste."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from workbench.backends.base import EXPORT_OPTIMISER
from workbench.core import trees
from workbench.diagnosis.match_reference import Fault, Pair
from workbench.judging import numeric

# A new export from the reference mends these. The other causes that have no code need the model to be rewritten.
_MENDED_BY_EXPORT = ("different weights", "different operator", "train mode", EXPORT_OPTIMISER.cause)


@dataclass(frozen=True)
class Edits:
    code: str = ""  # the source of `before` and `after`
    cuts: dict[int, str] = field(default_factory=dict)  # an output's position -> the earlier tensor that replaces it
    exports_again: bool = False  # The reference is built anew, in place of any other edit.
    options: dict[str, bool] = field(default_factory=dict)  # for that export

    def functions(self) -> dict[str, Callable[..., Any]]:
        scope: dict[str, Any] = {"__name__": "__main__"}  # so that they count as the user's code, and reach workers
        exec(self.code, scope)
        return {name: scope[name] for name in ("before", "after") if name in scope}


def code_of(faults: list[Fault]) -> str:
    """Return the lines that were tried as whole functions, which `wb.wrap` takes."""
    after = [line for fault in faults for line in fault.after]
    bodies = {
        ("before(inputs)", "inputs"): [line for fault in faults for line in fault.before],
        ("after(outputs, inputs)", "outputs"): [line for line in after if not line.startswith("reference[")],
        ("after_reference(reference, inputs)", "reference"): [line for line in after if line.startswith("reference[")],
    }
    parts = [
        "\n    ".join([f"def {header}:", *lines, f"return {result}"])
        for (header, result), lines in bodies.items()
        if lines
    ]
    imports = ["import torch"] if any("torch." in part for part in parts) else []
    return "\n\n".join([*imports, *parts])


def edits_for(pair: Pair) -> Edits | None:
    """Return the edits that mend all of the pair's faults, or None if only the model's author can."""
    without_code = [fault.cause for fault in pair.faults if not (fault.before or fault.after)]
    if not without_code and (cuts := _cuts(pair)) is not None:
        return Edits(code_of(pair.faults), cuts)
    can_export = pair.other and pair.other.has_torch_module and not pair.other.training and not pair.model.is_python
    if not can_export or not set(without_code) <= set(_MENDED_BY_EXPORT):
        return None
    return Edits(
        exports_again=True, options={EXPORT_OPTIMISER.name: False} if EXPORT_OPTIMISER.cause in without_code else {}
    )


def _cuts(pair: Pair) -> dict[int, str] | None:
    """For each output with a step too many, find the tensor before that step. Return None if one is not found."""
    extra = {ours: theirs for fault in pair.faults for ours, theirs in fault.extra_steps.items()}
    if not extra:
        return {}
    if not pair.model.has_editable_graph or not (graph := pair.ours):
        return None
    wanted = list(trees.tensors(pair.judge.reference.outputs[pair.failing]).values())

    def is_wanted(value: Any, want: torch.Tensor) -> bool:
        alike = isinstance(value, torch.Tensor) and (value.shape, value.dtype) == (want.shape, want.dtype)
        return alike and not numeric.judge(value, want, pair.holds.name, pair.numeric_limits).reason

    keys, cuts = [key for step in reversed(graph.steps) for key in step.keys], {}
    for ours, theirs in extra.items():
        if not (key := next((key for key in keys if is_wanted(graph.values[0][key], wanted[theirs])), None)):
            return None
        cuts[ours] = key
    return cuts
