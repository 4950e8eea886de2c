"""Whether a transformers model can do without the weights that its checkpoint lacks."""

from collections.abc import Mapping
from typing import Any

import torch

from workbench.core import trees
from workbench.core.signature import Spec

_FREE_SIZE = 2  # for the axes of the trial input that may have any size


def runs_without(module: Any, missing: list[str], hints: Mapping[str, Spec | None]) -> bool:
    """Say whether a forward pass leaves these weights unread, as it does those that serve only in training.

    They are filled with NaN for good, so that a call that reads one after all cannot give a plausible answer.
    """
    state = module.state_dict(keep_vars=True)
    weights = [state[name] for name in missing if name in state and state[name].is_floating_point()]
    specs = {name: spec for name, spec in hints.items() if spec and spec.shape}
    if len(weights) < len(missing) or len(specs) < len(hints):
        return False
    for weight in weights:
        weight.detach().fill_(torch.nan)
    # NaN can vanish in a comparison or a choice of the largest, so autograd follows these weights too.
    others = [x for x in module.parameters() if x.requires_grad and not any(x is weight for weight in weights)]
    for parameter in others:
        parameter.requires_grad_(False)
    try:
        with torch.enable_grad():
            outputs = module(**{name: _ones(spec, module.dtype) for name, spec in specs.items()})
    except Exception:  # a pass that fails shows nothing
        return False
    finally:
        for parameter in others:
            parameter.requires_grad_(True)
    return not any(x.requires_grad or x.isnan().any() for x in trees.tensors(outputs).values())


def _ones(spec: Spec, floats: torch.dtype) -> torch.Tensor:
    shape = [size if isinstance(size, int) else _FREE_SIZE for size in spec.shape or ()]
    return torch.ones(shape, dtype=floats if spec.dtype == torch.float32 else spec.dtype)
